"""The input-aware factorization machine (Yu et al., 2019), and its dual (Lu et al., 2020)."""

from collections.abc import Iterable

from torch import Tensor

from fastfm.layers.features import Features
from fastfm.layers.mlp import Activation
from fastfm.models.deep import DeepModel
from fastfm.models.gated import AttentionScores, GatedModel


class IFM(DeepModel, GatedModel):
    """The gated FM with m = F * softmax(head(MLP(flatten(e)))), which is positive with mean 1."""

    scores_each_field = True

    def gate(self, e: Tensor, dense: Tensor | None) -> Tensor:
        return self.num_fields * self.mlp_head(e, dense).softmax(1, dtype=e.dtype)


class DIFM(DeepModel, GatedModel):
    """The gated FM with m = linear(flatten(attention(e))) + head(MLP(flatten(e)))."""

    scores_each_field = True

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
        gate: Tensor = self.vector(e).to(e.dtype) + self.mlp_head(e, dense)
        return gate
