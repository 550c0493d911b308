"""The neural factorization machine (He and Chua, 2017)."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fastfm.layers import MLP
from fastfm.layers.features import Features
from fastfm.layers.mlp import (
    Activation,
    BatchNorm,
    dropout_stage,
    fused_parameters,
    is_idle,
    stages,
    through_head,
)
from fastfm.models.base import join_dense
from fastfm.models.pooled import PooledModel
from fastfm.ops.perceptron import Parameters


class NFM(PooledModel):
    """logit = bias + sum_i w_i x_i + head(MLP(P)), where P = sum_{i<j} e_i * e_j.

    `batch_norm` acts on P as well as in the MLP, and `pool_dropout` on P alone. `dense`
    [B, dense_dim] joins P after both. `head` is "linear", a learned vector, or "sum".
    """

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        hidden: Iterable[int] = (128, 128),
        dropout: float = 0.0,
        pool_dropout: float = 0.0,
        batch_norm: bool = False,
        activation: Activation = "relu",
        head: str = "linear",
        dense_dim: int = 0,
        linear_dense_dim: int = 0,
        num_fields: int | None = None,
        pooling: str = "mean",
        sparse: bool = False,
    ) -> None:
        if head not in ("linear", "sum"):
            raise ValueError(f'head must be "linear" or "sum", not {head!r}')
        super().__init__(
            features,
            dim,
            linear_dense_dim=linear_dense_dim,
            num_fields=num_fields,
            pooling=pooling,
            sparse=sparse,
        )
        self.pool = stages(
            norm=BatchNorm(dim) if batch_norm else None,
            dropout=dropout_stage("pool_dropout", pool_dropout),
        )
        width = dim + self.take_dense(dense_dim)
        self.mlp = MLP(width, hidden, dropout=dropout, batch_norm=batch_norm, activation=activation)
        self.head = nn.Linear(self.mlp.out_features, 1, bias=False) if head == "linear" else None

    def pair_term(self, pairs: Tensor, dense: Tensor | None) -> Tensor:
        x = join_dense(pairs if is_idle(self.pool) else self.pool(pairs), dense, self.dense_dim)
        if self.head is None:
            return torch.sum(self.mlp(x), 1)
        return through_head(self.mlp, self.head, x).squeeze(1)

    def pair_layers(self, table: Tensor) -> Parameters | None:
        children: dict[str, Any] = self._modules  # faster than attributes
        if children.get("head") is None or self.dense_dim or not is_idle(children["pool"]):
            return None
        layers = fused_parameters(children["mlp"], children["head"], table)
        return layers if layers and layers[-2].shape[0] == 1 else None
