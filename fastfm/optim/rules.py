"""The optimisers. Each takes the arguments of its namesake in torch.optim, and has its rule.

`foreach`, `fused` and `capturable` have no effect. With `max_grad_norm`, a step uses gradients
clipped to that total norm, and leaves `.grad` as it is. Weight decay acts on the rows that a
gradient has: all of a dense one's, but only a sparse one's own.
"""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fastfm.optim.base import Group, RowOptimizer, number
from fastfm.optim.inputs import Settings


def _options(arguments: Group) -> Group:
    """A constructor's arguments, from its locals()."""
    return {k: v for k, v in arguments.items() if k not in ("self", "params", "__class__")}


def _sign(group: Group) -> float:
    return -1.0 if group["maximize"] else 1.0


class SGD(RowOptimizer):
    """Without momentum, which would move rows that the batch never touched."""

    UNSUPPORTED = ("momentum", "dampening", "nesterov")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, _options(locals()))

    def rule(self, group: Group) -> str:
        return "sgd"

    def settings(self, group: Group) -> Settings:
        return Settings(number(group, "lr"), decay=number(group, "weight_decay"), sign=_sign(group))


class Adagrad(RowOptimizer):
    """`rowwise=True` keeps one accumulator for each row of a parameter: of its mean square."""

    STATE = ("sum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        rowwise: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, _options(locals()))

    def rule(self, group: Group) -> str:
        return "rowwise" if group["rowwise"] else "adagrad"

    def initial_state(self, group: Group) -> float:
        return float(number(group, "initial_accumulator_value"))

    def settings(self, group: Group) -> Settings:
        return Settings(
            number(group, "lr"),
            lr_decay=number(group, "lr_decay"),
            eps=number(group, "eps"),
            decay=number(group, "weight_decay"),
            sign=_sign(group),
        )


class Adam(RowOptimizer):
    """A row outside a sparse gradient keeps its moments and its weights, as in SparseAdam."""

    UNSUPPORTED = ("amsgrad",)
    STATE = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, _options(locals()))

    def rule(self, group: Group) -> str:
        return "adam"

    def settings(self, group: Group) -> Settings:
        if not isinstance(group["betas"], (tuple, list)) or len(group["betas"]) != 2:
            raise ValueError(f"betas must be two numbers, not {group['betas']!r}")
        beta1, beta2 = (number(group, "betas", beta, below=1) for beta in group["betas"])
        decay, decoupled = number(group, "weight_decay"), group["decoupled_weight_decay"]
        return Settings(
            number(group, "lr"),
            eps=number(group, "eps"),
            decay=0.0 if decoupled else decay,
            decoupled_decay=decay if decoupled else 0.0,
            beta1=beta1,
            beta2=beta2,
            sign=_sign(group),
        )
