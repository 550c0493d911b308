"""Layers that combine a sample's field embeddings."""

from torch import Tensor, nn

from fastfm import ops


class BiInteraction(nn.Module):
    """[B, F, K] -> [B, K]: the sum over i < j of x[:, i] * x[:, j]."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.bi_interaction(x)
