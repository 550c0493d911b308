"""The product-based neural network (Qu et al., 2016), with inner products."""

from torch import Tensor

from fastfm.models.deep import DeepModel
from fastfm.ops.pair_products import with_pair_products


class PNN(DeepModel):
    """logit = bias + head(MLP(concat(flatten(e), <e_i, e_j> for each i < j))).

    It has no linear table.
    """

    has_linear_table = False
    mlp_takes_pairs = True

    def terms(
        self, ids: Tensor, values: Tensor | None, offsets: Tensor | None, dense: Tensor | None
    ) -> Tensor:
        x = with_pair_products(self.embedding(ids, values, offsets))
        return self.mlp_head(x, dense).squeeze(1)
