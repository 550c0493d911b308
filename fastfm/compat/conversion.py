"""convert(): a peer's trained model as one of ours."""

import torch
from torch import nn

from fastfm.compat import deepctr_models, torchfm_models
from fastfm.compat.copying import CannotConvert
from fastfm.compat.rules import author, has_lookup_options
from fastfm.models import Model

CONVERTERS = deepctr_models.CONVERTERS | torchfm_models.CONVERTERS
KNOWN_AUTHORS = ("torch.nn.", "torchfm.", "deepctr_torch.")


def convert(model: nn.Module, sparse: bool = False) -> Model:
    """A copy of a torchfm or DeepCTR-Torch model, whose logits give the same predictions.

    It takes the models that docs/migration.md lists, patched or not, and leaves them as they are.
    What it cannot convert, it refuses with a ValueError that names the cause.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    converter = CONVERTERS.get(author(model))
    if converter is None:
        raise CannotConvert(
            f"the forward of {author(model)}",
            "only FM, NFM, DeepFM, AFM, Wide&Deep, DCN, FFM and PNN of torchfm convert, and "
            "NFM, DeepFM, AFM, IFM and DIFM of DeepCTR-Torch",
        )
    for name, module in model.named_modules():
        _check_unchanged(name or "the model", module)
        if module.training != model.training:
            raise CannotConvert(name, "its mode is not the model's; call train() or eval() first")
    with torch.no_grad():
        return converter(model, sparse).train(model.training)


def _check_unchanged(name: str, module: nn.Module) -> None:
    if "forward" in vars(module) or not author(module).startswith(KNOWN_AUTHORS):
        raise CannotConvert(name, "it has a forward of its own")
    if module._forward_hooks or module._forward_pre_hooks:
        raise CannotConvert(name, "its forward hooks may change the result; remove them first")
    if isinstance(module, nn.Embedding) and has_lookup_options(module):
        raise CannotConvert(name, "our tables have no max_norm, padding_idx or scale_grad_by_freq")
