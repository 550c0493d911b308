"""What FIFM, IFM and their relatives share: an FM whose fields are weighed anew in each sample."""

from abc import abstractmethod

from torch import Tensor, nn

from fastfm import ops
from fastfm.layers import FieldAttention
from fastfm.layers.mlp import through_head
from fastfm.models.base import FieldModel


class GatedModel(FieldModel):
    """logit = bias + sum_i m_i w_i x_i + sum_{i<j} m_i m_j <e_i, e_j>, with a gate m [B, F]."""

    @abstractmethod
    def gate(self, e: Tensor, dense: Tensor | None) -> Tensor:
        """m [B, F], from the embeddings [B, F, dim]."""

    def logits(self, e: Tensor, first: Tensor, dense: Tensor | None) -> Tensor:
        """[B], without the bias. `first` [B, F] holds each field's w x."""
        return ops.gated_fm(e, self.gate(e, dense), first)

    def terms(
        self, ids: Tensor, values: Tensor | None, offsets: Tensor | None, dense: Tensor | None
    ) -> Tensor:
        e, first = self.embedding(ids, values, offsets), self.linear(ids, values, offsets)
        return self.logits(e, first.squeeze(2), dense)

    def field_importance(
        self,
        ids: Tensor,
        values: Tensor | None = None,
        offsets: Tensor | None = None,
        *,
        dense: Tensor | None = None,
    ) -> Tensor:
        """[B, F]: the gate m with which `forward` weighs each field of each sample."""
        return self.gate(self.embedding(ids, values, offsets), self.for_mlp(dense))


class AttentionScores(nn.Module):
    """[B, F, dim] -> [B, F]: the vector-wise part of a gate, flatten(attention(e)) @ S_vec.T."""

    def __init__(self, num_fields: int, dim: int, heads: int, head_dim: int | None) -> None:
        super().__init__()
        self.attention = FieldAttention(dim, heads, head_dim)
        self.head = nn.Linear(num_fields * self.attention.out_features, num_fields, bias=False)

    def forward(self, e: Tensor) -> Tensor:
        return through_head(None, self.head, self.attention(e).flatten(1))
