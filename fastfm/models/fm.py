"""The factorization machine (Rendle, 2010)."""

from torch import Tensor

from fastfm.models.base import PairModel


class FM(PairModel):
    """logit = bias + sum_i w_i x_i + sum_{i<j} <e_i, e_j>, where e_i = x_i v_i."""

    def terms(
        self, ids: Tensor, values: Tensor | None, offsets: Tensor | None, dense: Tensor | None
    ) -> Tensor:
        pairs, first = self.interact(ids, values, offsets)
        return first + pairs.sum(1)
