"""The factorization machine (Rendle, 2010)."""

from torch import Tensor

from fastfm.models.pooled import PooledModel
from fastfm.ops.perceptron import Parameters


class FM(PooledModel):
    """logit = bias + sum_i w_i x_i + sum_{i<j} <e_i, e_j>, where e_i = x_i v_i."""

    def pair_term(self, pairs: Tensor, dense: Tensor | None) -> Tensor:
        return pairs.sum(1)

    def pair_layers(self, table: Tensor) -> Parameters:
        return []
