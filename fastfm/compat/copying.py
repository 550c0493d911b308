"""What the converters share: building our model beside a peer's, and filling it."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastfm.compat.rules import author, full_name
from fastfm.layers import MLP
from fastfm.models import Model


class CannotConvert(ValueError):
    def __init__(self, what: str, why: str) -> None:
        super().__init__(f"cannot convert {what}: {why}")


def build(kind: type[Model], table: Tensor, *arguments: Any, **options: Any) -> Any:
    """On the device of the peer's table, and in its dtype."""
    with torch.device(table.device):
        return kind(*arguments, **options).to(table.dtype)


def expect(module: Any, kind: type | str) -> Any:
    """The module, if it is still of the class that the peer puts there."""
    name = kind if isinstance(kind, str) else full_name(kind)
    # Batch norm's forward is in a private base class.
    is_kind = isinstance(module, kind) if isinstance(kind, type) else author(module) == kind
    if not is_kind:
        raise CannotConvert(full_name(type(module)), f"it stands where {name} should")
    return module


def copy_linear(ours: nn.Linear, theirs: Any, columns: Any = slice(None)) -> None:
    """Their inputs are these columns of ours. The bias of a head is left to the caller."""
    ours.weight.zero_()[:, columns] = expect(theirs, nn.Linear).weight
    if ours.bias is not None:
        ours.bias.copy_(bias_of(theirs))


def bias_of(linear: nn.Linear) -> Tensor:
    return linear.weight.new_zeros(linear.out_features) if linear.bias is None else linear.bias


def copy_norm(ours: Any, theirs: Any) -> None:
    if not (expect(theirs, nn.BatchNorm1d).affine and theirs.track_running_stats):
        raise CannotConvert(repr(theirs), "our batch norm has weights and running statistics")
    ours.load_state_dict(theirs.state_dict())
    ours.eps, ours.momentum = theirs.eps, theirs.momentum


def copy_mlp(
    ours: MLP,
    linears: Sequence[Any],
    norms: Sequence[Any],
    activations: Sequence[nn.Module],
    columns: Any = slice(None),
) -> None:
    """`norms` may be empty. `columns` is for the first layer."""
    layers: list[Any] = [*ours.layers]
    for depth, layer in enumerate(layers):
        copy_linear(layer.linear, linears[depth], slice(None) if depth else columns)
        if norms:
            copy_norm(layer.norm, norms[depth])
        layer.activation = _own_activation(activations[depth])


def _own_activation(activation: nn.Module) -> nn.Module:
    """A copy that needs no peer."""
    name = author(activation)
    if name == "deepctr_torch.layers.activation.Identity":
        return nn.Identity()
    if not name.startswith("torch.nn."):
        raise CannotConvert(f"the activation {name}", "only those of torch.nn convert")
    return copy.deepcopy(activation)
