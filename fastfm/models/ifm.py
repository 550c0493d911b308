"""The input-aware factorization machine (Yu et al., 2019), and its dual (Lu et al., 2020)."""

from collections.abc import Iterable

from torch import Tensor, nn

from fastfm.layers import MLP
from fastfm.layers.features import Features
from fastfm.layers.mlp import Activation, through_head
from fastfm.models.base import join_dense
from fastfm.models.gated import AttentionScores, GatedModel


class MLPGatedModel(GatedModel):
    """Scores each field with an MLP over all embeddings, beside `dense` [B, dense_dim]."""

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        hidden: Iterable[int] = (256, 128),
        dropout: float = 0.0,
        batch_norm: bool = False,
        activation: Activation = "relu",
        dense_dim: int = 0,
        linear_dense_dim: int = 0,
        num_fields: int | None = None,
        pooling: str = "mean",
        sparse: bool = False,
    ) -> None:
        super().__init__(features, dim, linear_dense_dim, num_fields, pooling, sparse)
        width = self.num_fields * dim + self.take_dense(dense_dim)
        self.mlp = MLP(width, hidden, dropout=dropout, batch_norm=batch_norm, activation=activation)
        self.head = nn.Linear(self.mlp.out_features, self.num_fields, bias=False)

    def scores(self, e: Tensor, dense: Tensor | None) -> Tensor:
        return through_head(self.mlp, self.head, join_dense(e.flatten(1), dense, self.dense_dim))


class IFM(MLPGatedModel):
    """The gated FM with m = F * softmax(head(MLP(flatten(e)))), which is positive with mean 1."""

    def gate(self, e: Tensor, dense: Tensor | None) -> Tensor:
        return self.num_fields * self.scores(e, dense).softmax(1, dtype=e.dtype)


class DIFM(MLPGatedModel):
    """The gated FM with m = linear(flatten(attention(e))) + head(MLP(flatten(e)))."""

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        heads: int = 2,
        head_dim: int | None = None,
        hidden: Iterable[int] = (256, 128),
        dropout: float = 0.0,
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
            hidden=hidden,
            dropout=dropout,
            batch_norm=batch_norm,
            activation=activation,
            dense_dim=dense_dim,
            linear_dense_dim=linear_dense_dim,
            num_fields=num_fields,
            pooling=pooling,
            sparse=sparse,
        )
        self.vector = AttentionScores(self.num_fields, dim, heads, head_dim)

    def gate(self, e: Tensor, dense: Tensor | None) -> Tensor:
        gate: Tensor = self.vector(e).to(e.dtype) + self.scores(e, dense)
        return gate
