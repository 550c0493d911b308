"""How a peer's module is recognised, and what the peers' rules share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from fastfm import ops
from fastfm.layers.hooks import is_plain
from fastfm.ops.backend import choose_backend
from fastfm.ops.checks import FLOATS, INTEGERS


@dataclass(frozen=True)
class Rule:
    """Takes the place of one class's forward.

    `fits(module)` says whether we compute the module's options. It is asked again at each call,
    since options and hooks can change. `forward` has the peer's own signature, and returns None to
    leave an input to the peer's code.
    """

    forward: Callable[..., Tensor | None]
    fits: Callable[[Any], bool] = lambda module: True


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def author(module: object, method: str = "forward") -> str:
    """The full name of the class that wrote this module's method, as it was before any patch."""
    for kind in type(module).__mro__:
        if method in vars(kind) and "fastfm_rule" not in vars(kind):
            return full_name(kind)
    return ""


def has_kernel(x: object, ndim: int, dtypes: tuple[torch.dtype, ...]) -> bool:
    """False also under use_backend("reference") and torch.func, and while exporting."""
    return (
        isinstance(x, Tensor)
        and x.dtype in dtypes
        and x.layout is torch.strided
        and not x.is_nested
        and x.ndim == ndim
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and choose_backend(x) != "reference"
    )


def are_fields(x: Any) -> bool:
    return has_kernel(x, 3, FLOATS) and x.shape[2] > 0


def are_ids(ids: object, ndim: int = 2) -> bool:
    return has_kernel(ids, ndim, INTEGERS)


def can_look_up(table: Any) -> bool:
    """Our lookups refuse to give a 16-bit table a sparse gradient."""
    dtype = table.weight.dtype
    return dtype in FLOATS and not (table.sparse and dtype.itemsize == 2)


def has_lookup_options(table: nn.Embedding) -> bool:
    """Whether it does more than read its rows."""
    return table.max_norm is not None or table.padding_idx is not None or table.scale_grad_by_freq


def pair_sums(x: Tensor, summed: bool) -> Tensor | None:
    """[B, F, K] -> [B, K], or its sum, [B, 1]."""
    if not are_fields(x):
        return None
    pairs = ops.bi_interaction(x)
    return pairs.sum(1, keepdim=True) if summed else pairs


def _has_plain_excitation(layer: Any) -> bool:
    stages, kinds = layer.excitation, (nn.Linear, nn.ReLU, nn.Linear, nn.ReLU)
    return (
        is_plain(stages, nn.Sequential)
        and len(stages) == len(kinds)
        and all(is_plain(stage, kind) for stage, kind in zip(stages, kinds, strict=True))
        and stages[0].bias is None
        and stages[2].bias is None
    )


def excitation_rule(forward: Callable[..., Tensor | None]) -> Rule:
    """For a layer whose `excitation` is a Sequential."""
    return Rule(forward, _has_plain_excitation)


def reweighted(layer: Any, x: Tensor) -> Tensor | None:
    first, _, second, _ = layer.excitation
    return ops.se_reweight(x, first.weight, second.weight) if are_fields(x) else None
