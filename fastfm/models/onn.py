"""The operation-aware neural network (Yang et al., 2020)."""

import torch
from torch import Tensor

from fastfm.layers import FieldAwareEmbedding
from fastfm.models.deep import DeepModel


class ONN(DeepModel):
    """logit = bias + sum_i w_i x_i + head(MLP(concat(flatten(e), x_i x_j <v_ij, v_ji>, i < j))).

    The v are as in FFM, in a table of their own.
    """

    mlp_takes_pairs = True

    def add_tables(self) -> None:
        table = self.embedding
        self.field_aware = FieldAwareEmbedding(
            table.layout.features,
            self.dim,
            num_fields=table.layout.known_fields("ONN"),
            pooling=table.pooling,
            sparse=table.sparse,
        )

    def terms(
        self, ids: Tensor, values: Tensor | None, offsets: Tensor | None, dense: Tensor | None
    ) -> Tensor:
        e = self.embedding(ids, values, offsets).flatten(1)
        x = torch.cat([e, self.field_aware.products(ids, values, offsets)], 1)
        return (self.linear.sum(ids, values, offsets) + self.mlp_head(x, dense)).squeeze(1)
