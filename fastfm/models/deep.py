"""What DeepFM and its relatives share: an MLP over all of a sample's embeddings."""

import math
from collections.abc import Iterable

from torch import Tensor, nn

from fastfm.layers import MLP
from fastfm.layers.features import Features
from fastfm.layers.mlp import Activation, through_head
from fastfm.models.base import FieldModel, join_dense


class DeepModel(FieldModel):
    """`dense` [B, dense_dim] joins the MLP's input."""

    scores_each_field = False  # rather than the whole sample
    mlp_takes_pairs = False  # one more input for each pair of fields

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
        width += math.comb(self.num_fields, 2) if self.mlp_takes_pairs else 0
        self.mlp = MLP(width, hidden, dropout=dropout, batch_norm=batch_norm, activation=activation)
        outputs = self.num_fields if self.scores_each_field else 1
        self.head = nn.Linear(self.mlp.out_features, outputs, bias=False)

    def mlp_head(self, e: Tensor, dense: Tensor | None) -> Tensor:
        """head(MLP(flatten(e))): [B, F] or [B, 1]."""
        return through_head(self.mlp, self.head, join_dense(e.flatten(1), dense, self.dense_dim))
