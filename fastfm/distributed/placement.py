"""Which rank holds each row.

Rows are shuffled by a rule that depends on their count alone, and each rank holds one stretch of
the result. So frequent ids spread out even if they are neighbours, and a checkpoint can be cut anew
for any number of ranks. Checkpoints hold shuffled tables: never change the rule.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import torch
from torch import Tensor

MAX_ROWS = 1 << 40
_LOW_BITS = 20


@dataclass(frozen=True)
class Placement:
    rows: int
    ranks: int

    @cached_property
    def _stride(self) -> int:
        """The golden section of the rows scatters any run of them evenly."""
        golden = (math.isqrt(5 * self.rows**2) - self.rows) // 2
        return next(step for step in count(golden) if math.gcd(step, self.rows) == 1)

    @property
    def stretch(self) -> int:
        """The most rows that a rank holds. As in torch.chunk, the last ranks have fewer."""
        return -(-self.rows // self.ranks)

    def span(self, rank: int) -> range:
        return range(self.rows)[rank * self.stretch : (rank + 1) * self.stretch]

    def places(self, rows: Tensor) -> Tensor:
        return self._times(rows, self._stride)

    def rows_at(self, places: range, device: torch.device) -> Tensor:
        inverse = pow(self._stride, -1, self.rows)
        return self._times(places.start + torch.arange(len(places), device=device), inverse)

    def _times(self, x: Tensor, factor: int) -> Tensor:
        """x * factor % rows, in two parts that stay within 64 bits."""
        low, high = x & ((1 << _LOW_BITS) - 1), x >> _LOW_BITS
        return (low * factor + high * ((factor << _LOW_BITS) % self.rows)) % self.rows
