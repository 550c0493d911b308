"""The field-aware factorization machine (Juan et al., 2016)."""

from torch import Tensor

from fastfm import ops
from fastfm.layers import FieldAwareEmbedding
from fastfm.models.base import PairModel


class FFM(PairModel):
    """logit = bias + sum_i w_i x_i + sum_{i<j} x_i x_j <v_ij, v_ji>.

    v_ij is the vector of `dim` numbers that field i's id keeps for field j.
    """

    uses_fields = True
    embedding_type = FieldAwareEmbedding
    embedding: FieldAwareEmbedding

    def terms(
        self, ids: Tensor, values: Tensor | None, offsets: Tensor | None, dense: Tensor | None
    ) -> Tensor:
        table = self.embedding
        if offsets is not None:
            first = self.linear.sum(ids, values, offsets).squeeze(1)
            return first + table.products(ids, values, offsets).sum(1)
        arguments = table.lookup_arguments(ids, values, None)
        pairs, linear = ops.field_aware_fm(linear=self.linear.weight, **arguments)
        assert linear is not None
        return linear + pairs
