"""Logistic regression."""

from torch import Tensor

from fastfm.layers.features import Features
from fastfm.models.base import Model, refuse_dense


class LR(Model):
    """logit = bias + sum_i w_i x_i.

    It has no embeddings, and takes `dim` only so that every model is built alike.
    """

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        num_fields: int | None = None,
        pooling: str = "mean",
        sparse: bool = False,
    ) -> None:
        super().__init__(features, num_fields, pooling, sparse)

    def forward(
        self,
        ids: Tensor,
        values: Tensor | None = None,
        offsets: Tensor | None = None,
        *,
        dense: Tensor | None = None,
    ) -> Tensor:
        refuse_dense(self, dense)
        return self.linear.sum(ids, values, offsets).squeeze(1) + self.bias
