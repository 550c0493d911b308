"""Embedding tables over the fused lookups."""

from typing import Any

import torch
from torch import Tensor, nn

from fastfm import ops
from fastfm.layers.features import Features, FieldLayout
from fastfm.ops.checks import whole, wrong_shape
from fastfm.ops.cpu import prefer_huge_pages


class FieldEmbedding(nn.Embedding):
    """One table for all fields: ids [B, F] -> [B, F, dim].

    `features` lists each field's size, and ids count from 0 in each; or it is the table's size, and
    ids are global. A field may hold several ids: then ids are [N], `offsets` is [B * F + 1], and
    `pooling` ("mean" or "sum") makes one vector of each field's bag.
    """

    def __init__(
        self,
        features: Features,
        dim: int,
        *,
        num_fields: int | None = None,
        pooling: str = "mean",
        sparse: bool = False,
        init_std: float = 0.01,
    ) -> None:
        if pooling not in ("mean", "sum"):
            raise ValueError(f'pooling must be "mean" or "sum", not {pooling!r}')
        self.layout = FieldLayout(features, num_fields)
        self.pooling = pooling
        self.init_std = init_std
        super().__init__(self.layout.rows, whole("dim", dim), sparse=sparse)

    def reset_parameters(self) -> None:
        prefer_huge_pages(self.weight)
        # Small, since a pair sum grows with the square of the scale and of the number of fields.
        nn.init.normal_(self.weight, std=self.init_std)

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, embeddings: Tensor, freeze: bool = True, **options: Any
    ) -> "FieldEmbedding":
        """A layer over these rows. `options` are the constructor's; ids are global by default."""
        rows, dim = embeddings.shape
        with torch.device("meta"):
            layer = cls(**{"features": rows, "dim": dim, **options})
        if layer.weight.shape != embeddings.shape:
            raise wrong_shape("embeddings", embeddings, str(list(layer.weight.shape)))
        layer.weight = nn.Parameter(embeddings, requires_grad=not freeze)
        return layer

    def replace_rows(self, rows: Tensor) -> None:
        """Any number of them, so ids must be global. The parameter stays the same object."""
        assert isinstance(self.layout.features, int)
        self.layout = FieldLayout(len(rows), self.layout.num_fields)
        self.num_embeddings, self.weight.data = len(rows), rows

    def grow(self, size: int) -> None:
        """Adds freshly drawn rows."""
        rows = self.weight.new_empty(size, self.embedding_dim)
        prefer_huge_pages(rows)
        rows[: self.num_embeddings] = self.weight.detach()
        nn.init.normal_(rows[self.num_embeddings :], std=self.init_std)
        self.replace_rows(rows)

    def lookup_arguments(
        self, ids: Tensor, values: Tensor | None, offsets: Tensor | None
    ) -> dict[str, Any]:
        """The keywords with which an op looks these ids up, once their shapes fit the fields."""
        weight = self.weight
        arguments = {"ids": ids, "weight": weight, "values": values}
        if offsets is not None:
            arguments["offsets"] = offsets
        return arguments | self.lookup_options(ids, offsets, weight)

    def lookup_options(self, ids: Tensor, offsets: Tensor | None, weight: Tensor) -> dict[str, Any]:
        self.layout.check(ids, offsets)
        starts = self.layout.field_starts(weight)
        return {"padding_idx": self.padding_idx, "field_starts": starts, "sparse": self.sparse}

    def forward(
        self, ids: Tensor, values: Tensor | None = None, offsets: Tensor | None = None
    ) -> Tensor:
        arguments, fields = self.lookup_arguments(ids, values, offsets), self.layout.num_fields
        if offsets is None:
            return ops.embedding(**arguments)
        if fields is None:
            raise ValueError("offsets need fields: give num_fields, or features as field sizes")
        pooled = ops.embedding_bag(mode=self.pooling, **arguments)
        return pooled.view(pooled.shape[0] // fields, fields, self.embedding_dim)

    def pools_fields(self, offsets: Tensor | None) -> bool:
        """Whether these offsets mark each field's bag, rather than each sample's."""
        return offsets is not None and self.layout.num_fields is not None

    def sum(self, ids: Tensor, values: Tensor | None, offsets: Tensor | None) -> Tensor:
        """[B, dim]: the sum of each sample's embeddings."""
        if self.pools_fields(offsets):
            return torch.sum(self(ids, values, offsets), 1)
        return ops.embedding_bag(**self.lookup_arguments(ids, values, offsets))


class EmbeddingBag(nn.EmbeddingBag):
    """Takes the place of nn.EmbeddingBag, with the same arguments and state dict.

    `mode="max"`, `max_norm`, `scale_grad_by_freq` and nested inputs run torch's own code.
    """

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if not can_fuse_bags(self) or getattr(input, "is_nested", False):
            return super().forward(input, offsets, per_sample_weights)
        return fused_bags(self, input, offsets, per_sample_weights)


def can_fuse_bags(layer: nn.EmbeddingBag) -> bool:
    return layer.mode != "max" and layer.max_norm is None and not layer.scale_grad_by_freq


def fused_bags(
    layer: nn.EmbeddingBag, ids: Tensor, offsets: Tensor | None, values: Tensor | None
) -> Tensor:
    if offsets is not None and not layer.include_last_offset:
        if offsets.ndim != 1:
            raise wrong_shape("offsets", offsets, "[B]")
        offsets = torch.cat([offsets, offsets.new_full((1,), ids.shape[0])])
    options: dict[str, Any] = {"padding_idx": layer.padding_idx, "sparse": layer.sparse}
    return ops.embedding_bag(ids, layer.weight, values, offsets, mode=layer.mode, **options)
