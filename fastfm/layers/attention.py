"""Attention among a sample's fields, and among their pairs."""

import torch
from torch import Tensor, nn

from fastfm import ops
from fastfm.ops.checks import whole, wrong_shape


class FieldAttention(nn.Module):
    """[B, F, dim] -> [B, F, out_features]: `ops.field_attention`, with a residual.

    `out_features` is heads * head_dim, and `head_dim` defaults to `dim`.
    """

    def __init__(self, dim: int, heads: int = 2, head_dim: int | None = None) -> None:
        super().__init__()
        self.dim, self.heads = whole("dim", dim), whole("heads", heads)
        self.head_dim = self.dim if head_dim is None else whole("head_dim", head_dim)
        self.out_features = self.heads * self.head_dim
        self.wq, self.wk, self.wv, self.wr = (
            nn.Parameter(torch.empty(self.dim, self.out_features)) for _ in range(4)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.dim**-0.5  # as in nn.Linear
        for weight in self.parameters():
            nn.init.uniform_(weight, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        _check_dim(x, self.dim)
        return ops.field_attention(x, self.wq, self.wk, self.wv, self.wr, heads=self.heads)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, heads={self.heads}, head_dim={self.head_dim}"


class PairAttention(nn.Module):
    """[B, F, dim] -> [B, dim]: `ops.pair_attention`, with `attention_dim` hidden units."""

    def __init__(self, dim: int, attention_dim: int) -> None:
        super().__init__()
        self.dim, self.attention_dim = whole("dim", dim), whole("attention_dim", attention_dim)
        self.w = nn.Parameter(torch.empty(self.dim, self.attention_dim))
        self.b, self.h = (nn.Parameter(torch.empty(self.attention_dim)) for _ in range(2))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight, inputs in (self.w, self.dim), (self.h, self.attention_dim):
            nn.init.uniform_(weight, -(inputs**-0.5), inputs**-0.5)  # as in nn.Linear
        # Products of embeddings start tiny, so any other bias would open or close a unit for all.
        nn.init.zeros_(self.b)

    def forward(self, x: Tensor) -> Tensor:
        _check_dim(x, self.dim)
        return ops.pair_attention(x, self.w, self.b, self.h)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, attention_dim={self.attention_dim}"


def _check_dim(x: Tensor, dim: int) -> None:
    """Names x, where the op would blame the weights."""
    if isinstance(x, Tensor) and x.shape[2:] != (dim,):
        raise wrong_shape("x", x, f"[B, F, {dim}]")
