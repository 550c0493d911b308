"""One training step: forward, loss, backward and update."""

import copy
import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from fastfm.distributed.sharding import ShardedModel
from fastfm.ops.checks import FLOATS, check_tensor, whole, wrong_shape
from fastfm.optim.base import RowOptimizer, parameters_of
from fastfm.training.graphs import GraphCache

LossFunction = Callable[..., Tensor]


class TrainStep:
    """`loss = step(*model_inputs, target=y, weight=None)` does exactly one update.

    Other keywords, such as `dense`, go to the model. `weight` [B] multiplies each sample's loss
    before the mean. Gradients are cleared before and after.

    On CUDA, with an optimiser from `fastfm.optim`, a batch shape that keeps coming is captured as
    one graph and replayed. Up to `max_graphs` shapes are; any other runs as plain calls.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_fn: LossFunction,
        *,
        max_graphs: int = 8,
    ) -> None:
        self.model, self.optimizer, self.loss_fn = model, optimizer, loss_fn
        self.graphs = GraphCache(whole("max_graphs", max_graphs, least=0))

    def __call__(
        self, *inputs: Any, target: Tensor, weight: Tensor | None = None, **keywords: Any
    ) -> Tensor:
        if not isinstance(target, Tensor):
            raise TypeError(f"target must be a tensor, not {type(target).__name__}")
        if weight is not None:
            check_tensor("weight", weight, FLOATS, target.device)
            if weight.shape != target.shape[:1]:
                raise wrong_shape("weight", weight, f"[B] = {list(target.shape[:1])}")
        optimizer = self.optimizer
        replays = self.graphs.suits(target) and not _spans_ranks(self.model)
        if not (replays and isinstance(optimizer, RowOptimizer)):
            return self._run(inputs, keywords, target, weight)

        optimizer.refresh_device_settings()
        signature = self._signature(optimizer)
        loss = self.graphs.run(self._run, (inputs, keywords, target, weight), signature)
        # A replay runs none of the Python that does this.
        increment_version([p for p in parameters_of(optimizer) if p.requires_grad])
        torch.clear_autocast_cache()
        return loss

    def _signature(self, optimizer: RowOptimizer) -> list[object]:
        """What a graph depends on beside the batch. If any of it changes, graphs are made anew."""
        modules = [*self.model.modules()]
        if isinstance(self.loss_fn, nn.Module):
            modules += self.loss_fn.modules()
        tensors = (x for m in modules for x in (*m._parameters.values(), *m._buffers.values()))
        return [
            self.loss_fn,
            *optimizer.graph_signature(),
            # "p" is a dropout's rate.
            *((id(module), module.training, vars(module).get("p")) for module in modules),
            *((x.data_ptr(), x.requires_grad) for x in tensors if x is not None),
        ]

    def _run(
        self,
        inputs: tuple[Any, ...],
        keywords: dict[str, Any],
        target: Tensor,
        weight: Tensor | None,
    ) -> Tensor:
        parameters = *parameters_of(self.optimizer), *self.model.parameters()
        _clear_gradients(parameters)
        device = target.device.type
        forward: AbstractContextManager[Any] = nullcontext()
        backward: AbstractContextManager[Any] = nullcontext()
        if torch.is_autocast_enabled(device):
            # Autocast's cache would keep the weights of an earlier step.
            forward = torch.autocast(device, torch.get_autocast_dtype(device), cache_enabled=False)
            backward = torch.autocast(device, enabled=False)
        with forward:
            loss = self._loss(inputs, keywords, target, weight)
        with backward:
            loss.backward()
            self.optimizer.step()
        _clear_gradients(parameters)
        torch.clear_autocast_cache()
        return loss.detach()

    def _loss(
        self,
        inputs: tuple[Any, ...],
        keywords: dict[str, Any],
        target: Tensor,
        weight: Tensor | None,
    ) -> Tensor:
        if isinstance(self.model, ShardedModel):  # Its batch may be empty, if others are not.
            _check_reduction(self.model, self.loss_fn)
        elif target.shape[:1] == (0,):
            raise ValueError("the batch is empty, so it has no loss")
        logits = self.model(*inputs, **keywords)
        if weight is None:
            loss = self.loss_fn(logits, target)
            return loss.mean() if loss.ndim else loss
        loss_fn, reduction = _unreduced(self.loss_fn)
        if reduction not in ("mean", "sum", "none", None):
            raise ValueError(f'weight needs a reduction of "mean" or "sum", not {reduction!r}')
        losses = loss_fn(logits, target)
        if losses.shape[:1] != weight.shape:
            raise ValueError(
                "weight needs each sample's loss: loss_fn must return those, "
                "or have a `reduction` as torch's losses do"
            )
        weighted = losses * weight.view(-1, *[1] * (losses.ndim - 1))
        return weighted.sum() if reduction == "sum" else weighted.mean()


def _clear_gradients(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def _spans_ranks(model: nn.Module) -> bool:
    """Ranks would capture at different steps, since each goes by its own batches' shapes."""
    return isinstance(model, ShardedModel | nn.parallel.DistributedDataParallel)


def _check_reduction(model: ShardedModel, loss_fn: LossFunction) -> None:
    stated = _unreduced(loss_fn)[1]
    reduction = "mean" if stated == "none" else stated
    if reduction not in (None, model.reduction):
        raise ValueError(f"the loss is a {reduction}, so call shard with reduction={reduction!r}")


def _unreduced(loss_fn: LossFunction) -> tuple[LossFunction, object]:
    """The function with reduction="none", if it has that option, and the reduction that it had."""
    if isinstance(loss_fn, nn.Module):
        twin: Any = copy.copy(loss_fn)
        twin.reduction = "none"
        return twin, getattr(loss_fn, "reduction", None)
    option = inspect.signature(loss_fn).parameters.get("reduction")
    if option is None:
        return loss_fn, None
    return partial(loss_fn, reduction="none"), option.default
