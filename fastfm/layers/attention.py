"""Attention among a sample's fields."""

import torch
from torch import Tensor, nn

from fastfm import reference
from fastfm.layers.features import whole
from fastfm.ops.checks import check_fields, wrong_shape


class FieldAttention(nn.Module):
    """[B, F, dim] -> [B, F, out_features]: `reference.field_attention`, with a residual.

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
        check_fields(x)
        if x.shape[2] != self.dim:
            raise wrong_shape("x", x, f"[B, F, {self.dim}]")
        return reference.field_attention(x, self.wq, self.wk, self.wv, self.wr, heads=self.heads)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, heads={self.heads}, head_dim={self.head_dim}"
