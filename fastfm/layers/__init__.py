"""nn.Modules over the fused ops."""

from fastfm.layers.embedding import EmbeddingBag, FieldEmbedding
from fastfm.layers.interaction import BiInteraction
from fastfm.layers.mlp import MLP

__all__ = ["MLP", "BiInteraction", "EmbeddingBag", "FieldEmbedding"]
