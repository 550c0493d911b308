"""DeepFM (Guo et al., 2017)."""

from collections.abc import Iterable

from torch import Tensor, nn

from fastfm import ops
from fastfm.layers import MLP
from fastfm.layers.features import Features
from fastfm.layers.mlp import Activation, through_head
from fastfm.models.base import FieldModel, join_dense


class DeepFM(FieldModel):
    """logit = bias + sum_i w_i x_i + sum_{i<j} <e_i, e_j> + head(MLP(flatten(e))), on one lookup.

    `dense` [B, dense_dim] joins the MLP's input.
    """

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
        self.head = nn.Linear(self.mlp.out_features, 1, bias=False)

    def terms(
        self, ids: Tensor, values: Tensor | None, offsets: Tensor | None, dense: Tensor | None
    ) -> Tensor:
        e = self.embedding(ids, values, offsets)
        deep = through_head(self.mlp, self.head, join_dense(e.flatten(1), dense, self.dense_dim))
        first = self.linear.sum(ids, values, offsets)
        return ops.bi_interaction(e).sum(1) + (first + deep).squeeze(1)
