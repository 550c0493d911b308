"""Turns a file's ids into rows of a table that is no larger than the training data needs."""

import torch
from torch import Tensor

from fastfm.data.samples import Samples

# Keeps predictions finite where a value is far beyond any that training saw.
MAX_VALUE = 1e6


class Vocabulary:
    """Fitted on the training samples alone.

    Each id gets a row, however large the id. Each feature's values are divided by their largest
    size, so that raw counts cannot blow a pair sum up. A feature that training never saw, or saw
    only as 0, counts as absent.
    """

    def __init__(self, train: Samples) -> None:
        if train.ids.numel() == 0:
            raise ValueError("no training row has a feature")
        self.ids, rows = train.ids.flatten().unique(return_inverse=True)
        self.scales = torch.ones(len(self.ids), dtype=torch.float64)
        if train.values is not None:
            sizes = train.values.flatten().double().abs()
            self.scales.scatter_reduce_(0, rows, sizes, "amax", include_self=False)

    def __len__(self) -> int:
        return len(self.ids)

    def _find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's row, and whether training saw the id. An unseen one gets some other's row."""
        rows = torch.searchsorted(self.ids, ids).clamp_(max=len(self) - 1)
        return rows, self.ids[rows] == ids

    def unseen_share(self, samples: Samples) -> float:
        """The share of the samples' ids that training never saw."""
        _, seen = self._find(samples.ids)
        return int((~seen).sum()) / max(1, seen.numel())

    def encode(self, samples: Samples) -> Samples:
        """Rows and float32 values: [B, F] if all samples are equally long, which is faster."""
        rows, seen = self._find(samples.ids)
        scales = self.scales[rows]
        known = seen & (scales > 0)
        raw = 1 if samples.values is None else samples.values
        values = torch.where(known, raw / scales, 0).clamp_(-MAX_VALUE, MAX_VALUE).float()
        offsets = samples.offsets
        if offsets is not None and (offsets.diff() == offsets[1]).all():
            shape = len(samples), int(offsets[1])
            rows, values, offsets = rows.view(shape), values.view(shape), None
        return Samples(rows.int(), None if (values == 1).all() else values, offsets, samples.labels)
