"""The table of FFM and ONN."""

import torch
from torch import Tensor

from fastfm import ops
from fastfm.layers.embedding import FieldEmbedding
from fastfm.layers.features import Features, FieldLayout
from fastfm.ops.checks import whole


class FieldAwareEmbedding(FieldEmbedding):
    """A table [V, F * dim], in which each row holds one vector for each field that it may meet.

    It takes FieldEmbedding's arguments and inputs, but must know the number of fields.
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
        layout = FieldLayout(features, num_fields)
        fields = layout.known_fields("a field-aware table")
        super().__init__(
            layout.features,
            fields * whole("dim", dim),
            num_fields=fields,
            pooling=pooling,
            sparse=sparse,
            init_std=init_std,
        )

    def products(
        self, ids: Tensor, values: Tensor | None = None, offsets: Tensor | None = None
    ) -> Tensor:
        """[B, F (F - 1) / 2]: `ops.field_aware_products`, of each field's id or pooled bag."""
        if offsets is None:
            return ops.field_aware_products(**self.lookup_arguments(ids, values, None))
        pooled = self(ids, values, offsets)
        rows = pooled.flatten(0, 1)
        places = torch.arange(rows.shape[0], device=rows.device).view(pooled.shape[:2])
        return ops.field_aware_products(places, rows)
