"""Bi-Interaction of embeddings that are already looked up."""

import torch
from torch import Tensor

from fastfm import reference
from fastfm.ops.backend import choose_backend
from fastfm.ops.checks import check_fields
from fastfm.ops.interaction.function import fused_bi_interaction


def bi_interaction(x: Tensor) -> Tensor:
    """[B, F, K] -> [B, K]: the sum over i < j of x[:, i] * x[:, j]."""
    check_fields(x)
    backend = choose_backend(x)
    if backend == "reference":
        return reference.bi_interaction(x)
    pairs: Tensor = fused_bi_interaction(x, x.requires_grad and torch.is_grad_enabled(), x, backend)
    return pairs
