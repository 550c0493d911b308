"""Logistic regression."""

from torch import Tensor

from fastfm.layers.features import Features
from fastfm.models.base import Model


class LR(Model):
    """logit = bias + sum_i w_i x_i.

    It has no embeddings, and takes `dim` only so that every model is built alike.
    """

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        linear_dense_dim: int = 0,
        num_fields: int | None = None,
        pooling: str = "mean",
        sparse: bool = False,
    ) -> None:
        super().__init__(features, linear_dense_dim, num_fields, pooling, sparse)

    def terms(
        self, ids: Tensor, values: Tensor | None, offsets: Tensor | None, dense: Tensor | None
    ) -> Tensor:
        return self.linear.sum(ids, values, offsets).squeeze(1)
