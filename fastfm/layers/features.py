"""How a model's ids are arranged: by field or global, one to a field or several."""

from collections.abc import Iterable
from itertools import accumulate
from typing import SupportsIndex

import torch
from torch import Tensor

from fastfm.ops.checks import INTEGERS, check_tensor, whole, wrong_shape
from fastfm.tracing import is_recorded

# The rows of each field, or of the whole table.
Features = SupportsIndex | Iterable[SupportsIndex]


def _running_starts(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(sizes)], device=device)


class FieldLayout:
    """Holds sizes as Python ints, since a buffer would hold garbage after meta-device init."""

    def __init__(self, features: Features, num_fields: int | None) -> None:
        self.num_fields = None if num_fields is None else whole("num_fields", num_fields)
        self._starts: dict[torch.device, Tensor] = {}
        self.features: int | tuple[int, ...]
        if not isinstance(features, Iterable) or getattr(features, "ndim", 1) == 0:
            self.rows = self.features = whole("features", features)
            return
        sizes = self.features = tuple(whole("each size in features", size) for size in features)
        if not sizes:
            raise ValueError("features must list at least one field")
        if self.num_fields not in (None, len(sizes)):
            raise ValueError(f"num_fields is {num_fields}, but features lists {len(sizes)} fields")
        self.rows, self.num_fields = sum(sizes), len(sizes)

    def __getstate__(self) -> dict[str, object]:
        # A model that was once on a GPU must load where there is none.
        return {**vars(self), "_starts": {}}

    def known_fields(self, user: str) -> int:
        if self.num_fields is None:
            raise ValueError(
                f"{user} has weights for each field, so it needs num_fields, "
                "or features as a list of field sizes"
            )
        return self.num_fields

    def field_starts(self, weight: Tensor) -> Tensor | None:
        """[F + 1] on the table's device, or None if ids are global."""
        if isinstance(self.features, int):
            return None
        device = weight.device
        if is_recorded(weight):
            return _running_starts(self.features, device)
        if device not in self._starts:
            # A tensor made in inference mode could not be saved for a later backward.
            with torch.inference_mode(False):
                self._starts[device] = _running_starts(self.features, device)
        return self._starts[device]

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
