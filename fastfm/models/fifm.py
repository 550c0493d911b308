"""The feature importance factorization machine (Liao, Zou and Hu), and its deep form."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fastfm import ops
from fastfm.layers import MLP, SEFM
from fastfm.layers.features import Features
from fastfm.layers.mlp import Activation, through_head
from fastfm.models.base import join_dense
from fastfm.models.gated import AttentionScores, GatedModel

CHANNELS = ("bit", "vector")


class FIFM(GatedModel):
    """The gated FM with m = s(e) @ S_bit.T + flatten(attention(e)) @ S_vec.T.

    s is the gate of squeeze and excitation. `channels` names the terms of m to keep.
    """

    # m is in proportion to e, so pairs grow with its fourth power. From 0.01, SGD cannot start.
    embedding_std = 0.1

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        heads: int = 2,
        head_dim: int | None = None,
        reduction: int = 3,
        channels: Iterable[str] = CHANNELS,
        linear_dense_dim: int = 0,
        num_fields: int | None = None,
        pooling: str = "mean",
        sparse: bool = False,
    ) -> None:
        chosen = _channel_names(channels)
        super().__init__(features, dim, linear_dense_dim, num_fields, pooling, sparse)
        fields = self.num_fields
        self.bit = SEFM(fields, reduction) if "bit" in chosen else None
        self.bit_projection = nn.Parameter(torch.eye(fields)) if "bit" in chosen else None
        self.vector = AttentionScores(fields, dim, heads, head_dim) if "vector" in chosen else None

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.bit_projection is not None:
            nn.init.eye_(self.bit_projection)

    def fm_and_gate(self, e: Tensor, first: Tensor | None) -> tuple[Tensor, Tensor]:
        vector: Any = None if self.vector is None else self.vector(e)
        if self.bit is None:
            return ops.gated_fm(e, vector, first), vector.to(e.dtype)
        result, gate = self.bit(
            e, first, project=self.bit_projection, gate_bias=vector, return_gate=True
        )
        return result, gate

    def gate(self, e: Tensor, dense: Tensor | None) -> Tensor:
        return self.fm_and_gate(e, None)[1]

    def logits(self, e: Tensor, first: Tensor, dense: Tensor | None) -> Tensor:
        return self.fm_and_gate(e, first)[0]


class DeepFIFM(FIFM):
    """FIFM + head(MLP(flatten(m e))). `dense` [B, dense_dim] joins the MLP's input."""

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        heads: int = 2,
        head_dim: int | None = None,
        reduction: int = 3,
        channels: Iterable[str] = CHANNELS,
        hidden: Iterable[int] = (512, 512),
        dropout: float = 0.5,
        batch_norm: bool = False,
        activation: Activation = "relu",
        dense_dim: int = 0,
        linear_dense_dim: int = 0,
        num_fields: int | None = None,
        pooling: str = "mean",
        sparse: bool = False,
    ) -> None:
        super().__init__(
            features,
            dim,
            heads=heads,
            head_dim=head_dim,
            reduction=reduction,
            channels=channels,
            linear_dense_dim=linear_dense_dim,
            num_fields=num_fields,
            pooling=pooling,
            sparse=sparse,
        )
        width = self.num_fields * dim + self.take_dense(dense_dim)
        self.mlp = MLP(width, hidden, dropout=dropout, batch_norm=batch_norm, activation=activation)
        self.head = nn.Linear(self.mlp.out_features, 1, bias=False)

    def logits(self, e: Tensor, first: Tensor, dense: Tensor | None) -> Tensor:
        result, gate = self.fm_and_gate(e, first)
        weighed = join_dense((e * gate.unsqueeze(2)).flatten(1), dense, self.dense_dim)
        return result + through_head(self.mlp, self.head, weighed).squeeze(1)


def _channel_names(channels: Iterable[str]) -> list[str]:
    several = isinstance(channels, Iterable) and not isinstance(channels, str)
    names: list[Any] = list(channels) if several else [channels]
    if not names or any(name not in CHANNELS for name in names):
        raise ValueError(f"channels must name one or both of {CHANNELS}, not {channels!r}")
    return names
