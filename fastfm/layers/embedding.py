"""Embedding tables over the fused lookups."""

import torch
from torch import Tensor, nn

from fastfm import ops
from fastfm.layers.features import Features, FieldLayout, positive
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
        super().__init__(self.layout.rows, positive("dim", dim), sparse=sparse)

    def reset_parameters(self) -> None:
        prefer_huge_pages(self.weight)
        # Small, since a pair sum grows with the square of the scale and of the number of fields.
        nn.init.normal_(self.weight, std=self.init_std)

    def forward(
        self, ids: Tensor, values: Tensor | None = None, offsets: Tensor | None = None
    ) -> Tensor:
        weight, fields = self.weight, self.layout.num_fields
        self.layout.check(ids, offsets)
        starts = self.layout.field_starts(weight)
        if offsets is None:
            return ops.embedding(ids, weight, values, field_starts=starts, sparse=self.sparse)
        if fields is None:
            raise ValueError("offsets need fields: give num_fields, or features as field sizes")
        pooled = ops.embedding_bag(
            ids, weight, values, offsets, mode=self.pooling, field_starts=starts, sparse=self.sparse
        )
        return pooled.view(pooled.shape[0] // fields, fields, self.embedding_dim)

    def pools_fields(self, offsets: Tensor | None) -> bool:
        """Whether these offsets mark each field's bag, rather than each sample's."""
        return offsets is not None and self.layout.num_fields is not None

    def sum(self, ids: Tensor, values: Tensor | None, offsets: Tensor | None) -> Tensor:
        """[B, dim]: the sum of each sample's embeddings."""
        if self.pools_fields(offsets):
            return torch.sum(self(ids, values, offsets), 1)
        weight = self.weight
        self.layout.check(ids, offsets)
        starts = self.layout.field_starts(weight)
        return ops.embedding_bag(
            ids, weight, values, offsets, field_starts=starts, sparse=self.sparse
        )


class EmbeddingBag(nn.EmbeddingBag):
    """Takes the place of nn.EmbeddingBag, with the same arguments and state dict.

    `mode="max"`, `max_norm`, `scale_grad_by_freq` and nested inputs run torch's own code.
    """

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if (
            self.mode == "max"
            or self.max_norm is not None
            or self.scale_grad_by_freq
            or getattr(input, "is_nested", False)
        ):
            return super().forward(input, offsets, per_sample_weights)
        if offsets is not None and not self.include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full((1,), input.shape[0])])
        return ops.embedding_bag(
            input,
            self.weight,
            per_sample_weights,
            offsets,
            mode=self.mode,
            padding_idx=self.padding_idx,
            sparse=self.sparse,
        )
