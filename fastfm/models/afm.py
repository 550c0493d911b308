"""The attentional factorization machine (Xiao et al., 2017)."""

from torch import Tensor, nn

from fastfm.layers import PairAttention
from fastfm.layers.features import Features
from fastfm.layers.mlp import dropout_stage, stages
from fastfm.models.base import PairModel


class AFM(PairModel):
    """logit = bias + sum_i w_i x_i + <p, dropout(sum_{i<j} a_ij e_i * e_j)>.

    a is the softmax of each pair's score, from a hidden layer of `attention_dim` units.
    """

    uses_fields = True

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        attention_dim: int = 16,
        dropout: float = 0.0,
        linear_dense_dim: int = 0,
        num_fields: int | None = None,
        pooling: str = "mean",
        sparse: bool = False,
    ) -> None:
        super().__init__(
            features,
            dim,
            linear_dense_dim=linear_dense_dim,
            num_fields=num_fields,
            pooling=pooling,
            sparse=sparse,
        )
        self.attention = PairAttention(dim, attention_dim)
        self.pool = stages(dropout=dropout_stage("dropout", dropout))
        self.head = nn.Linear(dim, 1, bias=False)

    def terms(
        self, ids: Tensor, values: Tensor | None, offsets: Tensor | None, dense: Tensor | None
    ) -> Tensor:
        pairs = self.pool(self.attention(self.embedding(ids, values, offsets)))
        logits: Tensor = self.linear.sum(ids, values, offsets) + self.head(pairs)
        return logits.squeeze(1)
