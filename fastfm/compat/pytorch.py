"""The rule for PyTorch's own nn.EmbeddingBag."""

from torch import Tensor, nn

from fastfm.compat.rules import Rule, are_ids, can_look_up, full_name
from fastfm.layers.embedding import can_fuse_bags, fused_bags

TABLES = (nn.Embedding, nn.EmbeddingBag)


def _bags(
    layer: nn.EmbeddingBag,
    input: Tensor,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
) -> Tensor | None:
    if not are_ids(input, 2 if offsets is None else 1):
        return None
    return fused_bags(layer, input, offsets, per_sample_weights)


RULES = {
    full_name(nn.EmbeddingBag): Rule(_bags, lambda bag: can_fuse_bags(bag) and can_look_up(bag))
}


def check_sparse(module: nn.Module) -> str | None:
    if not isinstance(module, TABLES):
        return None
    if not isinstance(module.weight, nn.Parameter):
        return "its weight is computed, as by pruning or a parametrization"
    if module.weight.dtype.itemsize == 2:
        return f"torch cannot add sparse tensors of {module.weight.dtype}; use autocast instead"
    if module.scale_grad_by_freq:
        return "torch has none with scale_grad_by_freq"
    if getattr(module, "mode", None) == "max":
        return 'torch has none with mode="max"'
    return None
