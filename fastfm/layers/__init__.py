"""nn.Modules over the fused ops."""

from fastfm.layers.attention import FieldAttention, PairAttention
from fastfm.layers.cross import CrossNetwork
from fastfm.layers.embedding import EmbeddingBag, FieldEmbedding
from fastfm.layers.field_aware import FieldAwareEmbedding
from fastfm.layers.gate import SEFM, SqueezeExcitation
from fastfm.layers.interaction import BiInteraction
from fastfm.layers.mlp import MLP

__all__ = [
    "MLP",
    "SEFM",
    "BiInteraction",
    "CrossNetwork",
    "EmbeddingBag",
    "FieldAttention",
    "FieldAwareEmbedding",
    "FieldEmbedding",
    "PairAttention",
    "SqueezeExcitation",
]
