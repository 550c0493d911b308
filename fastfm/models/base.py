"""What the models share: their tables, and their input."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from fastfm.layers import FieldEmbedding
from fastfm.layers.features import Features, FieldLayout
from fastfm.models.ranking import Given, Part, for_each_candidate, read_parts, whole_samples
from fastfm.ops.checks import FLOATS, check_tensor, whole, wrong_shape


class Model(nn.Module, ABC):
    """Called as model(ids, values=None, offsets=None, *, dense=None), which gives logits [B].

    `features` lists each field's size, and ids count from 0 in each; or it is the number of rows,
    and ids are global. Ids are [B, F], or [N] with `offsets`:

    - With field sizes or `num_fields`, offsets is [B * F + 1], and `pooling` ("mean" or "sum")
      makes one vector of each field's bag.
    - With neither, offsets is [B + 1], and every pair of ids in a sample interacts.

    With `linear_dense_dim`, dense [B, linear_dense_dim] has weights of its own in the linear term.
    `sparse=True` gives the tables sparse gradients.
    """

    # Whether it works on one vector for each field, and so must know the field of a ragged id.
    uses_fields = False
    has_linear_table = True
    dense_dim = 0  # the width of `dense` in the MLP's input

    def __init__(
        self,
        features: Features,
        linear_dense_dim: int,
        num_fields: int | None,
        pooling: str,
        sparse: bool,
    ) -> None:
        super().__init__()
        if self.has_linear_table:
            self.linear = FieldEmbedding(
                features, 1, num_fields=num_fields, pooling=pooling, sparse=sparse, init_std=0.0
            )
        self.bias = nn.Parameter(torch.zeros(1))
        width = self.linear_dense_dim = whole("linear_dense_dim", linear_dense_dim, least=0)
        self.dense_weight = nn.Parameter(torch.zeros(width)) if width else None

    def reset_parameters(self) -> None:
        """Resets this module's own parameters; as in torch, each child resets its own."""
        nn.init.zeros_(self.bias)
        if self.dense_weight is not None:
            nn.init.zeros_(self.dense_weight)

    def take_dense(self, dense_dim: int) -> int:
        """Called by a model whose MLP takes `dense`."""
        self.dense_dim = whole("dense_dim", dense_dim, least=0)
        if self.dense_dim and self.linear_dense_dim not in (0, self.dense_dim):
            raise ValueError(
                f"dense_dim and linear_dense_dim are widths of the same input, "
                f"so they cannot be {dense_dim} and {self.linear_dense_dim}"
            )
        return self.dense_dim

    def for_mlp(self, dense: Tensor | None) -> Tensor | None:
        if dense is not None and not (self.dense_dim or self.linear_dense_dim):
            raise ValueError(
                f"this {type(self).__name__} was built without dense_dim or linear_dense_dim, so "
                "it has no place for dense; a number can also be the value of a field of size 1"
            )
        return dense if self.dense_dim else None

    @abstractmethod
    def terms(
        self, ids: Tensor, values: Tensor | None, offsets: Tensor | None, dense: Tensor | None
    ) -> Tensor:
        """[B]: the logits, but for the bias and the linear term of `dense`."""

    def forward(
        self,
        ids: Tensor,
        values: Tensor | None = None,
        offsets: Tensor | None = None,
        *,
        dense: Tensor | None = None,
    ) -> Tensor:
        return self.add_plain_terms(self.terms(ids, values, offsets, self.for_mlp(dense)), dense)

    def score(self, context: Given, candidates: Given, *, dense: Tensor | None = None) -> Tensor:
        """Logits [N] of N candidates for one user, as `forward` gives them on whole samples.

        `context` [C] holds the ids of the first C fields, and `candidates` [N, F - C] the rest.
        Either may be a tuple (ids, values, offsets). One row of `dense` stands for all N.
        """
        user, items = read_parts(context, candidates, self.layout.num_fields, self.bias.device)
        return self.score_parts(user, items, for_each_candidate(dense, items.samples))

    def score_parts(self, user: Part, items: Part, dense: Tensor | None) -> Tensor:
        inputs = whole_samples(user, items, self.layout.num_fields is not None)
        logits: Tensor = self(*inputs, dense=dense)
        return logits

    @property
    def layout(self) -> FieldLayout:
        """How ids are arranged, which all tables share."""
        table: Any = self.linear if self.has_linear_table else self.embedding
        layout: FieldLayout = table.layout
        return layout

    def add_plain_terms(self, terms: Tensor, dense: Tensor | None) -> Tensor:
        """Adds the bias and the linear term of `dense`."""
        logits = terms + self.bias
        if self.dense_weight is None:
            return logits
        numbers = checked_dense(dense, logits, "linear_dense_dim", self.linear_dense_dim)
        # Not a matrix product, which autocast would cut to 16 bits.
        return logits + (numbers * self.dense_weight).sum(1)

    def tables(self) -> list[nn.Parameter]:
        """The parameters that are indexed by id."""
        tables = (module for module in self.modules() if isinstance(module, nn.Embedding))
        return [parameter for table in tables for parameter in table.parameters()]


class PairModel(Model):
    """A model with an embedding table beside its linear one."""

    embedding_std = 0.01
    embedding_type = FieldEmbedding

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
        features = FieldLayout(features, num_fields).features  # An iterator can be read only once.
        super().__init__(features, linear_dense_dim, num_fields, pooling, sparse)
        self.dim = whole("dim", dim)
        self.embedding = self.embedding_type(
            features,
            dim,
            num_fields=num_fields,
            pooling=pooling,
            sparse=sparse,
            init_std=self.embedding_std,
        )
        self.add_tables()

    def add_tables(self) -> None:
        """For a model that has more than these two."""


class FieldModel(PairModel):
    """A model with weights for each field."""

    uses_fields = True

    def __init__(
        self,
        features: Features,
        dim: int,
        linear_dense_dim: int,
        num_fields: int | None,
        pooling: str,
        sparse: bool,
    ) -> None:
        super().__init__(
            features,
            dim,
            linear_dense_dim=linear_dense_dim,
            num_fields=num_fields,
            pooling=pooling,
            sparse=sparse,
        )
        self.num_fields = self.embedding.layout.known_fields(type(self).__name__)


def checked_dense(dense: Tensor | None, like: Tensor, option: str, width: int) -> Tensor:
    """`dense` in the dtype of `like`, if it has that batch and the width that `option` gave."""
    if dense is None:
        raise ValueError(f"dense is missing, but the model was built with {option}={width}")
    check_tensor("dense", dense, FLOATS, like.device)
    if dense.shape != (like.shape[0], width):
        raise wrong_shape("dense", dense, f"[B, {option}] = [{like.shape[0]}, {width}]")
    return dense.to(like.dtype)


def join_dense(x: Tensor, dense: Tensor | None, dense_dim: int) -> Tensor:
    """An MLP's input: x [B, width] beside dense [B, dense_dim]."""
    return torch.cat([x, checked_dense(dense, x, "dense_dim", dense_dim)], 1) if dense_dim else x
