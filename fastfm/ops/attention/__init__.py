"""Attention among the fields of x [B, F, K], and among their pairs.

Neither op keeps its scores: the backward computes them again. The weights may have any float
dtype; results have that of x.
"""

from torch import Tensor

from fastfm import reference
from fastfm.ops.attention import inputs
from fastfm.ops.attention.function import fused_field_attention, fused_pair_attention
from fastfm.ops.backend import choose_backend
from fastfm.ops.checks import check_fields, whole


def field_attention(
    x: Tensor,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    wr: Tensor | None = None,
    *,
    heads: int,
    scale: float | None = None,
) -> Tensor:
    """[B, F, K] -> [B, F, H * D]: relu(concat over heads of softmax(scale Q K^T) V + x @ wr).

    The weights are [K, H * D], with head h in columns h * D to (h + 1) * D. `scale` defaults to
    D ** -0.5.
    """
    check_fields(x)
    heads = whole("heads", heads)
    head_dim = inputs.check_projections(x, wq, wk, wv, wr, heads)
    scale = head_dim**-0.5 if scale is None else inputs.checked_scale(scale)
    backend = choose_backend(x, inputs.past_triton_limit(x, "D", head_dim))
    if backend == "reference":
        return reference.field_attention(x, wq, wk, wv, wr, heads=heads, scale=scale)
    return fused_field_attention((x, wq, wk, wv, wr), heads, scale, backend)


def pair_attention(x: Tensor, w: Tensor, b: Tensor, h: Tensor) -> Tensor:
    """[B, F, K] -> [B, K]: the sum over i < j of a_ij (x_i * x_j).

    a is the softmax over all pairs of relu((x_i * x_j) @ w + b) @ h; w is [K, A], b and h are [A].
    """
    check_fields(x)
    units = inputs.check_scorer(x, w, b, h)
    backend = choose_backend(x, inputs.past_triton_limit(x, "A", units))
    if backend == "reference":
        return reference.pair_attention(x, w, b, h)
    return fused_pair_attention((x, w, b, h), backend)
