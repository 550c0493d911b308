"""Labelled samples in the form that models take."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Samples:
    """Ids and values are [B, F], or [N] with offsets [B + 1]. `values` is None if all are 1."""

    ids: Tensor
    values: Tensor | None
    offsets: Tensor | None
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def inputs(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.ids, self.values, self.offsets

    def to(self, device: torch.device) -> "Samples":
        ids, values, offsets = (None if x is None else x.to(device) for x in self.inputs)
        assert ids is not None
        return Samples(ids, values, offsets, self.labels.to(device))

    def take(self, index: Tensor) -> "Samples":
        """The samples at these positions, in that order."""
        entries, offsets = index, None
        if self.offsets is not None:
            starts = self.offsets[index]
            lengths = self.offsets[index + 1] - starts
            offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
            entries = (starts - offsets[:-1]).repeat_interleave(lengths)
            entries += torch.arange(len(entries), device=entries.device)
        values = None if self.values is None else self.values.index_select(0, entries)
        return Samples(self.ids.index_select(0, entries), values, offsets, self.labels[index])

    def split(self, share: float, generator: torch.Generator) -> tuple["Samples", "Samples"]:
        """The rest, and a random `share` of the samples. Neither is empty."""
        if len(self) < 2:
            raise ValueError("there are too few rows to set some aside; give --valid and --test")
        order = torch.randperm(len(self), generator=generator)
        held_out = max(1, round(share * len(self)))
        return self.take(order[held_out:]), self.take(order[:held_out])
