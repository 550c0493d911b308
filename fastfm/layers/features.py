"""How a model's ids are arranged: by field or global, one to a field or several."""

from collections.abc import Iterable
from itertools import accumulate
from operator import index
from typing import SupportsIndex

import torch
from torch import Tensor

from fastfm.ops.checks import INTEGERS, check_tensor, wrong_shape
from fastfm.tracing import is_recorded

# The rows of each field, or of the whole table.
Features = SupportsIndex | Iterable[SupportsIndex]


def positive(name: str, number: SupportsIndex) -> int:
    """The number as a Python int, if it is a whole one from 1 up."""
    if not isinstance(number, SupportsIndex):
        raise TypeError(f"{name} must be an integer, not {number!r}")
    if index(number) < 1:
        raise ValueError(f"{name} must be at least 1, not {number}")
    return index(number)


class FieldLayout:
    """Holds sizes as Python ints, since a buffer would hold garbage after meta-device init."""

    def __init__(self, features: Features, num_fields: int | None) -> None:
        self.num_fields = None if num_fields is None else positive("num_fields", num_fields)
        self.starts: tuple[int, ...] | None = None
        self._starts_on_device: Tensor | None = None
        if not isinstance(features, Iterable) or getattr(features, "ndim", 1) == 0:
            self.rows = positive("features", features)  # type: ignore[arg-type]
            return
        sizes = [positive("each field size in features", size) for size in features]
        if not sizes:
            raise ValueError("features must list at least one field")
        if self.num_fields not in (None, len(sizes)):
            raise ValueError(f"num_fields is {num_fields}, but features lists {len(sizes)} fields")
        self.num_fields = len(sizes)
        self.starts = (0, *accumulate(sizes))
        self.rows = self.starts[-1]

    def field_starts(self, weight: Tensor) -> Tensor | None:
        """[F + 1] on the table's device, or None if ids are global."""
        if self.starts is None:
            return None
        if is_recorded(weight):
            return torch.tensor(self.starts, device=weight.device)
        starts = self._starts_on_device
        if starts is None or starts.device != weight.device:
            # A tensor made in inference mode could not be saved for a later backward.
            with torch.inference_mode(False):
                starts = self._starts_on_device = torch.tensor(self.starts, device=weight.device)
        return starts

    def check(self, ids: Tensor, offsets: Tensor | None) -> None:
        """Raises unless each sample has this layout's number of fields."""
        fields = self.num_fields
        if fields is None:
            return
        if offsets is None:
            if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.shape[1] != fields:
                check_tensor("ids", ids, INTEGERS)
                raise wrong_shape("ids", ids, f"[B, {fields}], or [N] with offsets")
        else:
            check_tensor("offsets", offsets, INTEGERS)
            if offsets.ndim != 1 or (offsets.shape[0] - 1) % fields != 0:
                raise wrong_shape("offsets", offsets, f"[B * {fields} + 1], one bag to a field")
