"""The product-based neural network (Qu et al., 2016), with inner products."""

import torch
from torch import Tensor

from fastfm.models.deep import DeepModel


class PNN(DeepModel):
    """logit = bias + head(MLP(concat(flatten(e), <e_i, e_j> for each i < j))).

    It has no linear table.
    """

    has_linear_table = False
    mlp_takes_pairs = True

    def terms(
        self, ids: Tensor, values: Tensor | None, offsets: Tensor | None, dense: Tensor | None
    ) -> Tensor:
        e, fields = self.embedding(ids, values, offsets), self.num_fields
        i, j = torch.triu_indices(fields, fields, 1, device=e.device)
        places = (i * fields + j).expand(e.shape[0], -1)
        products = (e @ e.mT).flatten(1).gather(1, places).to(e.dtype)
        return self.scores(torch.cat([e.flatten(1), products], 1), dense).squeeze(1)
