"""What FM and NFM share: they see a sample only through P, the sum over i < j of e_i * e_j."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from fastfm import ops
from fastfm.layers import FieldEmbedding
from fastfm.layers.hooks import runs_only_forward
from fastfm.models.base import PairModel
from fastfm.models.ranking import Part
from fastfm.ops.backend import is_eager_cpp
from fastfm.ops.perceptron import Parameters
from fastfm.ops.pooled_model import Arguments, pooled_model
from fastfm.ops.registry import needs_function


class PooledModel(PairModel):
    @abstractmethod
    def pair_term(self, pairs: Tensor, dense: Tensor | None) -> Tensor:
        """[B], from P [B, dim]."""

    @abstractmethod
    def pair_layers(self, table: Tensor) -> Parameters | None:
        """The same term as layers for `pooled_model`, if it is such, over this table's rows."""

    def terms(
        self, ids: Tensor, values: Tensor | None, offsets: Tensor | None, dense: Tensor | None
    ) -> Tensor:
        table, linear = self.embedding, self.linear
        if table.pools_fields(offsets):
            pairs = ops.bi_interaction(table(ids, values, offsets))
            return linear.sum(ids, values, offsets).squeeze(1) + self.pair_term(pairs, dense)
        arguments = table.lookup_arguments(ids, values, offsets)
        pairs, first = ops.lookup_bi_interaction(linear=linear.weight, **arguments)
        assert first is not None
        return first + self.pair_term(pairs, dense)

    def forward(
        self,
        ids: Tensor,
        values: Tensor | None = None,
        offsets: Tensor | None = None,
        *,
        dense: Tensor | None = None,
    ) -> Tensor:
        table: Any = self._modules["embedding"]
        if dense is None and not (torch.is_grad_enabled() or table.pools_fields(offsets)):
            logits = self._in_one_call(table.lookup_arguments(ids, values, offsets))
            if logits is not None:
                return logits
        return super().forward(ids, values, offsets, dense=dense)

    def score_parts(self, user: Part, items: Part, dense: Tensor | None) -> Tensor:
        kind = type(self)
        unchanged = kind.forward is PooledModel.forward and kind.terms is PooledModel.terms
        if not (unchanged and runs_only_forward(self)):
            return super().score_parts(user, items, dense)
        try:
            return self._score_apart(user, items, dense)
        except IndexError:
            # Whole samples fail too, and name the field by the model's own count.
            super().score_parts(user, items, dense)
            raise

    def _score_apart(self, user: Part, items: Part, dense: Tensor | None) -> Tensor:
        """P = P_user + P_item + S_user * S_item, with S the sum of embeddings."""
        table = self.embedding
        weight = table.weight
        starts = table.layout.field_starts(weight)
        options: Arguments = {"padding_idx": table.padding_idx, "sparse": table.sparse}
        context, candidates = (
            {
                **options,
                **{
                    "ids": part.ids,
                    "weight": weight,
                    "values": part.values,
                    "offsets": part.offsets,
                },
                "field_starts": None if starts is None else starts[start : start + part.bags + 1],
            }
            for part, start in ((user, 0), (items, user.bags))
        )
        pools = table.pools_fields(user.offsets) or table.pools_fields(items.offsets)
        logits = None if pools or dense is not None else self._in_one_call(candidates, context)
        if logits is not None:
            return logits
        user_pairs, user_sum, user_first = _sums(table, self.linear.weight, context, user)
        pairs, total, first = _sums(table, self.linear.weight, candidates, items)
        pairs = torch.addcmul(pairs + user_pairs, total, user_sum)
        terms = first + user_first + self.pair_term(pairs, self.for_mlp(dense))
        return self.add_plain_terms(terms, dense)

    def _in_one_call(self, samples: Arguments, context: Arguments | None = None) -> Tensor | None:
        """The logits, if `pooled_model` can give them."""
        weight = samples["weight"]
        if (
            needs_function(torch.is_grad_enabled())
            or not is_eager_cpp(weight)
            or weight.itemsize < 4
            or self.linear_dense_dim
            or type(self).terms is not PooledModel.terms
        ):
            return None
        layers = self.pair_layers(weight)
        if layers is None:
            return None
        linear: Any = self._modules["linear"]
        return pooled_model(layers, linear.weight, self.bias.item(), samples, context)


def _sums(
    table: FieldEmbedding, linear: Tensor, arguments: Arguments, part: Part
) -> tuple[Tensor, Tensor, Tensor]:
    """P and S, each [samples, dim], and the linear term [samples]."""
    if table.pools_fields(part.offsets):
        shape, of_linear = (part.samples, part.bags), arguments.copy()
        of_linear["weight"] = linear
        e = ops.embedding_bag(mode=table.pooling, **arguments).unflatten(0, shape)
        terms = ops.embedding_bag(mode=table.pooling, **of_linear).view(shape)
        return ops.bi_interaction(e), e.sum(1), terms.sum(1)
    pairs, first = ops.lookup_bi_interaction(linear=linear, **arguments)
    assert first is not None
    return pairs, ops.embedding_bag(**arguments), first
