"""Turns a file's ids into rows of a table that is no larger than the training data needs."""

import torch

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

    def unseen_share(self, samples: Samples) -> float:
        """The share of the samples' ids that training never saw."""
        return float(torch.isin(samples.ids, self.ids, invert=True).sum()) / max(
            1, samples.ids.numel()
        )

    def encode(self, samples: Samples) -> Samples:
        """Rows and float32 values: [B, F] if all samples are equally long, which is faster."""
        rows = torch.searchsorted(self.ids, samples.ids).clamp_(max=len(self) - 1)
        scales = self.scales[rows]
        known = (self.ids[rows] == samples.ids) & (scales > 0)
        raw = 1 if samples.values is None else samples.values
        values = torch.where(known, raw / scales, 0).clamp_(-MAX_VALUE, MAX_VALUE).float()
        offsets = samples.offsets
        if offsets is not None and (offsets.diff() == offsets[1]).all():
            shape = len(samples), int(offsets[1])
            rows, values, offsets = rows.view(shape), values.view(shape), None
        return Samples(rows.int(), None if (values == 1).all() else values, offsets, samples.labels)
