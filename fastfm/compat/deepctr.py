"""The rules for DeepCTR-Torch's layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfm import ops
from fastfm.compat.rules import Rule, are_fields, author, excitation_rule, pair_sums, reweighted


def _fm(layer: Any, inputs: Tensor) -> Tensor | None:
    return pair_sums(inputs, summed=True)


def _bi_interaction(layer: Any, inputs: Tensor) -> Tensor | None:
    return ops.bi_interaction(inputs).unsqueeze(1) if are_fields(inputs) else None


def _squeeze_excitation(layer: Any, inputs: Tensor) -> Tensor | None:
    return reweighted(layer, inputs)


def _interacting(layer: Any, inputs: Tensor) -> Tensor | None:
    if not are_fields(inputs):
        return None
    _forget(layer, "normalized_att_scores")
    weights = layer.W_Query, layer.W_key, layer.W_Value, layer.W_Res if layer.use_res else None
    scale = None if layer.scaling else 1.0
    return ops.field_attention(inputs, *weights, heads=layer.head_num, scale=scale)


def _afm(layer: Any, inputs: Sequence[Tensor]) -> Tensor | None:
    is_list = isinstance(inputs, list | tuple) and len(inputs) > 1 and are_fields(inputs[0])
    x = torch.cat(tuple(inputs), 1) if is_list else None
    if x is None or x.shape[1] != len(inputs):
        return None
    _forget(layer, "normalized_att_score")
    pooled = ops.pair_attention(x, layer.attention_W, layer.attention_b, layer.projection_h[:, 0])
    result: Tensor = layer.dropout(pooled) @ layer.projection_p
    return result


def _forget(layer: Any, scores: str) -> None:
    """The peer keeps its last scores. We never build them, and old ones must not pass for new."""
    if hasattr(layer, scores):
        delattr(layer, scores)


LAYERS = "deepctr_torch.layers.interaction"
RULES = {
    f"{LAYERS}.FM": Rule(_fm),
    f"{LAYERS}.BiInteractionPooling": Rule(_bi_interaction),
    f"{LAYERS}.SENETLayer": excitation_rule(_squeeze_excitation),
    f"{LAYERS}.InteractingLayer": Rule(_interacting, lambda layer: hasattr(layer, "scaling")),
    f"{LAYERS}.AFMLayer": Rule(_afm),
}


def check_sparse(module: Any) -> str | None:
    if not author(module, "get_regularization_loss").startswith("deepctr_torch."):
        return None
    children = module.named_modules()
    tables = {id(m.weight): name for name, m in children if isinstance(m, torch.nn.Embedding)}
    for weights, l1, l2 in module.regularization_weight:
        for weight in weights:
            name = tables.get(id(weight[1] if isinstance(weight, tuple) else weight))
            if name and (l1 > 0 or l2 > 0):
                return (
                    f"the penalty on all of {name} makes its gradient dense; build the model with "
                    "l2_reg_embedding=0 and l2_reg_linear=0 or, where that leaves a penalty, "
                    "take it out of model.regularization_weight"
                )
    optimizer = getattr(module, "optim", None)
    if optimizer is not None and not _takes_sparse_gradients(optimizer):
        return (
            f"it was compiled with torch's {type(optimizer).__name__}, which refuses them as it "
            "is set up; compile it with fastfm.optim.Adam(model.parameters())"
        )
    return None


def _takes_sparse_gradients(optimizer: Any) -> bool:
    if not author(optimizer, "step").startswith("torch."):
        return True
    is_bare = not any(g.get("weight_decay") or g.get("fused") for g in optimizer.param_groups)
    return is_bare and isinstance(optimizer, torch.optim.SGD | torch.optim.Adagrad)
