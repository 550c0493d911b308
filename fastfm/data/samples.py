"""Encoded samples, in the form that models take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Samples:
    """Ids and values are [B, F], or [N] with offsets [B + 1] or, by field, [B * F + 1].

    `values` is None if all are 1. Labels, weights and groups are [B].
    """

    ids: Tensor
    values: Tensor | None
    offsets: Tensor | None
    labels: Tensor
    weights: Tensor | None = None
    groups: Tensor | None = None

    @classmethod
    def of(cls, ids: Any, values: Any, offsets: Any, labels: Tensor) -> "Samples":
        """From numpy arrays."""
        values = None if values is None or (values == 1).all() else torch.from_numpy(values)
        offsets = None if offsets is None else torch.from_numpy(offsets)
        return cls(torch.from_numpy(ids), values, offsets, labels)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def inputs(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.ids, self.values, self.offsets

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> "Samples":
        changed: dict[str, Any] = {name: function(x) for name, x in self.tensors.items()}
        return Samples(**(vars(self) | changed))

    def take(self, index: Tensor) -> "Samples":
        """The samples at these positions, in that order."""
        if self.offsets is None:
            return self.map(lambda x: x.index_select(0, index))
        per_sample = self.labels, self.weights, self.groups
        taken: list[Any] = [x if x is None else x.index_select(0, index) for x in per_sample]
        return Samples(*self.gather(self.slots(index)), *taken)

    def slots(self, index: Tensor) -> Tensor:
        """[len(index), F]: where these samples' fields are, among the ids or else the bags."""
        count = self.ids.shape[1] if self.offsets is None else (len(self.offsets) - 1) // len(self)
        return index[:, None] * count + torch.arange(count, device=index.device)

    def gather(self, slots: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """A model's inputs, from these slots."""
        entries, offsets = slots, None
        if self.offsets is not None:
            starts = self.offsets.take(slots.flatten())
            lengths = self.offsets.take(slots.flatten() + 1) - starts
            offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
            entries = (starts - offsets[:-1]).repeat_interleave(lengths)
            entries += torch.arange(len(entries), device=entries.device)
        values = None if self.values is None else self.values.take(entries)
        return self.ids.take(entries), values, offsets
