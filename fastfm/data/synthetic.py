"""A seeded click log whose clicks depend on planted interactions."""

import pyarrow as pa
import torch

from fastfm import ops

FIELDS = ("user", "ad", "site", "device", "hour", "country", "noise", "more_noise")
FIELD_SIZES = (2000, 500, 100, 8, 24, 30, 50, 10)
INTERACTING_PAIRS = ((0, 1), (1, 2), (3, 4), (2, 5))
RANK = 3


def synthetic_clicks(rows: int = 200_000, seed: int = 0) -> pa.Table:
    """Eight columns of skewed ids, and `click`, which is 1 in about a third of the rows."""
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.tensor(FIELD_SIZES)
    ranks = ((sizes + 1.0) ** torch.rand(rows, len(sizes), generator=generator)).long()
    ids = ranks.clamp(max=sizes) - 1

    table = torch.randn(sum(FIELD_SIZES), 1 + RANK, generator=generator)
    vectors = ops.embedding(ids + (sizes.cumsum(0) - sizes), table)
    logits = 0.3 * vectors[:, :6, 0].sum(1)
    for i, j in INTERACTING_PAIRS:
        logits += 0.7 * (vectors[:, i, 1:] * vectors[:, j, 1:]).sum(1)
    clicks = torch.bernoulli((logits - logits.mean() - 1.2).sigmoid(), generator=generator)
    return pa.table([*ids.numpy().T, clicks.int().numpy()], [*FIELDS, "click"])
