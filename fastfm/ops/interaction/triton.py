"""Bi-Interaction in Triton. One kernel sums the fields, then writes the pairs or the gradient."""

import triton
import triton.language as tl
from torch import Tensor

from fastfm.ops import gpu
from fastfm.ops.gpu import join_pairs, join_totals, without


@triton.jit(do_not_specialize=["batch"])
def bi_interaction_kernel(
    x: tl.tensor,  # [B, F, K]
    grad_pairs: tl.tensor,  # [B, K], or None in the forward
    out: tl.tensor,  # the pairs [B, K], or the gradient [B, F, K]
    batch: int,
    FIELDS: tl.constexpr,
    DIM: tl.constexpr,
    SUM: tl.constexpr,
    BAGS: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64) * BAGS + tl.arange(0, BAGS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    lane = tl.arange(0, LANES)[None, :, None]
    pooled = sample[:, None] * DIM + column[None, :]
    inside = (sample < batch)[:, None] & (column < DIM)[None, :]
    first_field = sample[:, None, None] * (FIELDS * DIM) + column[None, None, :]

    high = tl.zeros((BAGS, LANES, COLUMNS), SUM)
    low = tl.zeros_like(high)
    pairs = tl.zeros_like(high)
    for start in range(0, FIELDS, LANES * UNROLL):
        for step in tl.static_range(UNROLL):
            field = start + step * LANES + lane
            mask = inside[:, None, :] & (field < FIELDS)
            term = tl.load(x + first_field + field * DIM, mask, 0.0).to(SUM)
            if grad_pairs is None:
                pairs += high * term
                high += term
            else:
                high, low = join_totals(high, low, term, 0.0)

    if grad_pairs is None:
        tl.store(out + pooled, tl.reduce((high, pairs), 1, join_pairs)[1], inside)
    else:
        total, rest = tl.reduce((high, low), 1, join_totals)
        grad = tl.load(grad_pairs + pooled, inside, 0.0).to(SUM)[:, None, :]
        # This second read of the sample comes from the cache.
        for start in range(0, FIELDS, LANES * UNROLL):
            for step in tl.static_range(UNROLL):
                field = start + step * LANES + lane
                mask = inside[:, None, :] & (field < FIELDS)
                term = tl.load(x + first_field + field * DIM, mask, 0.0).to(SUM)
                others = without(total[:, None, :], rest[:, None, :], term)
                tl.store(out + first_field + field * DIM, grad * others, mask)


def _launch(x: Tensor, grad_pairs: Tensor | None, out: Tensor) -> None:
    batch, fields, dim = x.shape
    tile = gpu.pooling_tile(fields, dim, x.itemsize, warps=4)
    gpu.launch(
        bi_interaction_kernel,
        (gpu.cdiv(batch, tile["BAGS"]), gpu.cdiv(dim, tile["COLUMNS"])),
        x.device,
        x=x.contiguous(),
        grad_pairs=grad_pairs,
        out=out,
        batch=batch,
        FIELDS=fields,
        DIM=dim,
        SUM=gpu.sum_type(x.dtype),
        **tile,
    )


def forward(x: Tensor, pairs: Tensor) -> None:
    _launch(x, None, pairs)


def backward(x: Tensor, grad_pairs: Tensor, grad_x: Tensor) -> None:
    _launch(x, grad_pairs, grad_x)
