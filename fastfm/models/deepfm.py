"""DeepFM (Guo et al., 2017)."""

from torch import Tensor

from fastfm import ops
from fastfm.models.deep import DeepModel


class DeepFM(DeepModel):
    """logit = bias + sum_i w_i x_i + sum_{i<j} <e_i, e_j> + head(MLP(flatten(e))), on one lookup.

    `dense` [B, dense_dim] joins the MLP's input.
    """

    def terms(
        self, ids: Tensor, values: Tensor | None, offsets: Tensor | None, dense: Tensor | None
    ) -> Tensor:
        e = self.embedding(ids, values, offsets)
        first = self.linear.sum(ids, values, offsets)
        return ops.bi_interaction(e).sum(1) + (first + self.mlp_head(e, dense)).squeeze(1)
