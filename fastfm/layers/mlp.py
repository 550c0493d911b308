"""The dense layers on top of the interactions."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import pairwise
from numbers import Real
from types import BuiltinFunctionType

from torch import Tensor, nn
from torch.nn import functional

from fastfm.layers.features import whole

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
