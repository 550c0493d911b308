"""Wide & Deep (Cheng et al., 2016)."""

from torch import Tensor

from fastfm.models.deep import DeepModel


class WideDeep(DeepModel):
    """logit = bias + sum_i w_i x_i + head(MLP(flatten(e)))."""

    def terms(
        self, ids: Tensor, values: Tensor | None, offsets: Tensor | None, dense: Tensor | None
    ) -> Tensor:
        e = self.embedding(ids, values, offsets)
        return (self.linear.sum(ids, values, offsets) + self.mlp_head(e, dense)).squeeze(1)
