"""The dense layers on top of the interactions."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import pairwise
from numbers import Real
from types import BuiltinFunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from fastfm.layers.hooks import is_plain
from fastfm.ops.checks import whole
from fastfm.ops.perceptron import can_fuse, perceptron, suits

Activation = str | Callable[[], nn.Module]

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
    "prelu": nn.PReLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "identity": nn.Identity,
}


class BatchNorm(nn.BatchNorm1d):
    """A batch of one has no variance, so it uses the running statistics and training goes on."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and input.shape[0] < 2:
            statistics = self.running_mean, self.running_var
            return functional.batch_norm(input, *statistics, self.weight, self.bias, eps=self.eps)
        return super().forward(input)


def stages(**modules: nn.Module | None) -> nn.Sequential:
    """The modules that are switched on. Names keep state dict keys the same whichever those are."""
    return nn.Sequential(OrderedDict((name, m) for name, m in modules.items() if m is not None))


def dropout_stage(name: str, rate: float) -> nn.Module | None:
    if not isinstance(rate, (float, Real)) or not 0 <= rate <= 1:
        raise ValueError(f"{name} must be one number from 0 to 1, not {rate!r}")
    return nn.Dropout(rate) if rate else None


class MLP(nn.Module):
    """[B, in_features] -> [B, out_features]. A layer is linear, batch norm, activation, dropout.

    `out_features` is the last of `hidden`. `activation` is a name or a module's class.
    """

    def __init__(
        self,
        in_features: int,
        hidden: Iterable[int],
        *,
        dropout: float = 0.0,
        batch_norm: bool = False,
        activation: Activation = "relu",
    ) -> None:
        super().__init__()
        if isinstance(activation, str):
            if activation.lower() not in ACTIVATIONS:
                raise ValueError(
                    f"activation must be one of {list(ACTIVATIONS)}, not {activation!r}"
                )
            activation = ACTIVATIONS[activation.lower()]
        if not callable(activation) or isinstance(activation, (nn.Module, BuiltinFunctionType)):
            raise TypeError(f"activation must be a name or a module's class, not {activation!r}")
        if not isinstance(hidden, Iterable):
            raise TypeError(f"hidden must list the layers' widths, such as (64,), not {hidden!r}")
        widths = [whole("in_features", in_features)]
        widths += [whole("each width in hidden", width) for width in hidden]
        self.out_features = widths[-1]
        self.layers = nn.ModuleList(
            stages(
                linear=nn.Linear(inputs, outputs),
                norm=BatchNorm(outputs) if batch_norm else None,
                activation=activation(),
                dropout=dropout_stage("dropout", dropout),
            )
            for inputs, outputs in pairwise(widths)
        )

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


def through_head(mlp: nn.Module | None, head: nn.Module, x: Tensor) -> Tensor:
    """head(mlp(x)), or head(x) without an MLP, as one kernel where that is the same and faster."""
    parameters = _relu_network(mlp, head) if suits(x) else None
    if parameters is not None and can_fuse(x, parameters):
        return perceptron(x, parameters)
    out: Tensor = head(x if mlp is None else mlp(x))
    return out


def _relu_network(mlp: Any, head: nn.Module) -> list[Any] | None:
    """Each layer's weight and bias, if nothing but ReLUs stands between them."""
    if not (mlp is None or is_plain(mlp, MLP)):
        return None
    linears = []
    for layer in () if mlp is None else mlp._modules["layers"]._modules.values():
        if not is_plain(layer, nn.Sequential):
            return None
        acting = [m for m in layer._modules.values() if m.training or not is_plain(m, nn.Dropout)]
        if len(acting) != 2 or not is_plain(acting[1], nn.ReLU):
            return None
        linears.append(acting[0])
    if not all(is_plain(linear, nn.Linear) for linear in (*linears, head)):
        return None
    return [x for linear in (*linears, head) for x in (linear.weight, linear.bias)]
