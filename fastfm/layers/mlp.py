"""The dense layers on top of the interactions."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import pairwise
from numbers import Real
from types import BuiltinFunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from fastfm.layers.hooks import has_global_hooks, is_hooked, is_plain
from fastfm.ops.backend import is_eager_cpp
from fastfm.ops.checks import whole
from fastfm.ops.perceptron import can_fuse, perceptron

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


def is_idle(steps: nn.Module) -> bool:
    """Whether these stages would give their input back, as none at all do."""
    if not is_plain(steps, nn.Sequential):
        return False
    for step in steps._modules.values():
        if step is None or step.training or not is_plain(step, nn.Dropout):
            return False
    return True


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
    parameters = fused_parameters(mlp, head, x) if is_eager_cpp(x) and x.ndim == 2 else None
    if parameters is not None:
        return perceptron(x, parameters)
    out: Tensor = head(x if mlp is None else mlp(x))
    return out


def fused_parameters(mlp: Any, head: nn.Module, x: Tensor) -> list[Any] | None:
    """Each layer's weight and bias, if only ReLUs stand between them and the kernel takes x.

    It runs on every call, so it reads the modules' dicts: their attributes cost a microsecond each.
    """
    if has_global_hooks() or not (mlp is None or (type(mlp) is MLP and not is_hooked(mlp))):
        return None
    acting: list[Any] = []
    for layer in () if mlp is None else vars(mlp)["_modules"]["layers"]._modules.values():
        if type(layer) is not nn.Sequential or is_hooked(layer):
            return None
        acting += layer._modules.values()
    parameters: list[Any] = []
    expected: type = nn.Linear
    for module in (*acting, head):
        kind = type(module)
        if is_hooked(module):
            return None
        if kind is expected is nn.Linear:
            own = module._parameters
            if "weight" not in own or "bias" not in own:
                return None
            parameters += own["weight"], own["bias"]
            expected = nn.ReLU
        elif kind is expected:
            expected = nn.Linear
        elif kind is not nn.Dropout or module.training:
            return None
    return parameters if type(head) is nn.Linear and can_fuse(x, parameters) else None
