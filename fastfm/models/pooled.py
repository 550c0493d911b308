"""What FM and NFM share: they see a sample only through P, the sum over i < j of e_i * e_j."""

import re
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from fastfm import ops
from fastfm.layers import FieldEmbedding
from fastfm.layers.hooks import is_plain, runs_only_forward
from fastfm.models.base import PairModel
from fastfm.models.ranking import Part, bag_lengths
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
        table, linear = self.embedding, self.linear
        pools = table.pools_fields(user.offsets) or table.pools_fields(items.offsets)
        # To pool bags, `terms` calls the table, and each table has its own settings.
        if not (self._is_unchanged() and runs_only_forward(self)) or (
            pools
            and not (is_plain(table, FieldEmbedding) and _settings(table) == _settings(linear))
        ):
            return super().score_parts(user, items, dense)
        context, candidates = _arguments(table, user, 0), _arguments(table, items, user.bags)
        try:
            logits = None if pools or dense is not None else self._in_one_call(candidates, context)
            if logits is not None:
                return logits
            user_pairs, user_sum, user_first = _sums(table, linear.weight, context, user)
            pairs, total, first = _sums(table, linear.weight, candidates, items)
        except (IndexError, ValueError) as error:
            raise _as_for_whole_samples(error, table, user, items) from None
        # P = P_user + P_item + S_user * S_item, with S the sum of embeddings.
        pairs = torch.addcmul(pairs + user_pairs, total, user_sum)
        terms = first + user_first + self.pair_term(pairs, self.for_mlp(dense))
        return self.add_plain_terms(terms, dense)

    def _is_unchanged(self) -> bool:
        """Whether it is FM or NFM itself, with no method replaced, so that shortcuts are right."""
        own = self.__dict__
        return "pair_layers" in type(self).__dict__ and not (
            "terms" in own or "pair_term" in own or "add_plain_terms" in own
        )

    def _in_one_call(self, samples: Arguments, context: Arguments | None = None) -> Tensor | None:
        """The logits, if `pooled_model` can give them."""
        weight = samples["weight"]
        if (
            needs_function(torch.is_grad_enabled())
            or not is_eager_cpp(weight)
            or weight.itemsize < 4
            or self.linear_dense_dim
            or not self._is_unchanged()
        ):
            return None
        layers = self.pair_layers(weight)
        if layers is None:
            return None
        linear: Any = self._modules["linear"]
        return pooled_model(layers, linear.weight, self.bias.item(), samples, context)


def _settings(table: FieldEmbedding) -> tuple[object, ...]:
    return table.pooling, table.padding_idx, table.sparse


def _arguments(table: FieldEmbedding, part: Part, first_field: int) -> Arguments:
    weight, end = table.weight, first_field + part.bags + 1
    starts = table.layout.field_starts(weight)
    return {
        "ids": part.ids,
        "weight": weight,
        "values": part.values,
        "offsets": part.offsets,
        "field_starts": None if starts is None else starts[first_field:end],
        "padding_idx": table.padding_idx,
        "sparse": table.sparse,
    }


def _as_for_whole_samples(
    error: Exception, table: FieldEmbedding, user: Part, items: Part
) -> Exception:
    """A lookup does not know which part it has, and counts that part's fields from 0."""
    try:
        bag_lengths(user, items)
        ops.embedding_bag(**_arguments(table, user, 0))
    except (IndexError, ValueError) as earlier:
        return earlier
    before = user.ids.numel() if table.layout.num_fields is None else user.bags
    return type(error)(re.sub(r"(?<=in field )\d+", lambda n: str(int(n[0]) + before), str(error)))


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
