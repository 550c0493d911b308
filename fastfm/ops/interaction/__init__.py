"""Bi-Interaction of embeddings that are already looked up."""

import torch
from torch import Tensor

from fastfm import reference
from fastfm.ops.backend import choose_backend
from fastfm.ops.checks import FLOATS, check_tensor, wrong_shape
from fastfm.ops.interaction.function import fused_bi_interaction


def bi_interaction(x: Tensor) -> Tensor:
    """[B, F, K] -> [B, K]: the sum over i < j of x[:, i] * x[:, j]."""
    check_tensor("x", x, FLOATS)
    if x.ndim != 3 or x.shape[2] == 0:
        raise wrong_shape("x", x, "[B, F, K] with K >= 1")
    backend = choose_backend(x)
    if backend == "reference":
        return reference.bi_interaction(x)
    pairs: Tensor = fused_bi_interaction(x, x.requires_grad and torch.is_grad_enabled(), x, backend)
    return pairs
