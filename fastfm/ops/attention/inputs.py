"""The checks on the attention ops' arguments."""

from numbers import Real

import torch
from torch import SymFloat, Tensor

from fastfm.ops.checks import FLOATS, check_tensor, wrong_shape

# A Triton program holds a sample, and one head's weights and their gradients.
TRITON_MAX_FIELDS = 128
TRITON_MAX_WIDTH = 64  # half of that in float64


def check_projections(
    x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wr: Tensor | None, heads: int
) -> int:
    """Returns D."""
    dim, device = x.shape[2], x.device
    check_tensor("wq", wq, FLOATS, device)
    shape = wq.shape
    if len(shape) != 2 or shape[0] != dim or shape[1] == 0 or shape[1] % heads:
        raise wrong_shape("wq", wq, f"[K, heads * D] with x's K = {dim}, {heads=} and D >= 1")
    others = [("wk", wk), ("wv", wv)] + ([] if wr is None else [("wr", wr)])
    for name, weight in others:
        check_tensor(name, weight, FLOATS, device)
        if weight.shape != shape:
            raise wrong_shape(name, weight, f"{list(shape)}, as wq has")
    return shape[1] // heads


def checked_scale(scale: object) -> float:
    # Not a tensor, which would lose its gradient. torch.compile cannot tell that a float is Real.
    if not isinstance(scale, float | int | Real | SymFloat):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}")
    return float(scale)


def check_scorer(x: Tensor, w: Tensor, b: Tensor, h: Tensor) -> int:
    """Returns A."""
    dim, device = x.shape[2], x.device
    check_tensor("w", w, FLOATS, device)
    shape = w.shape
    if len(shape) != 2 or shape[0] != dim or shape[1] == 0:
        raise wrong_shape("w", w, f"[K, A] with x's K = {dim} and A >= 1")
    for name, vector in ("b", b), ("h", h):
        check_tensor(name, vector, FLOATS, device)
        if vector.shape != (shape[1],):
            raise wrong_shape(name, vector, f"[A] = [{shape[1]}]")
    return shape[1]


def past_triton_limit(x: Tensor, name: str, width: int) -> str | None:
    """`width` is the op's own size, D or A, which `name` names."""
    _, fields, dim = x.shape
    most = TRITON_MAX_WIDTH // 2 if x.dtype is torch.float64 else TRITON_MAX_WIDTH
    if fields > TRITON_MAX_FIELDS or dim > most or width > most:
        return f"{TRITON_MAX_FIELDS} fields, with K and {name} up to {most} in {x.dtype}"
    return None
