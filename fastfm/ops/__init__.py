"""The fused ops. `fastfm.reference` has each one in plain PyTorch."""

from fastfm.ops import cpu as cpu  # Loads the extension now, so that it notices any later fork.
from fastfm.ops.attention import field_attention, pair_attention
from fastfm.ops.gate import gated_fm, se_fm, se_reweight
from fastfm.ops.interaction import bi_interaction
from fastfm.ops.lookup import (
    embedding,
    embedding_bag,
    field_aware_fm,
    field_aware_products,
    lookup_bi_interaction,
)

__all__ = [
    "bi_interaction",
    "embedding",
    "embedding_bag",
    "field_attention",
    "field_aware_fm",
    "field_aware_products",
    "gated_fm",
    "lookup_bi_interaction",
    "pair_attention",
    "se_fm",
    "se_reweight",
]
