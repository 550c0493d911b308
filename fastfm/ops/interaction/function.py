"""Allocation and autograd for Bi-Interaction, on either back end."""

from typing import Any

from torch import Tensor

from fastfm.ops.registry import differentiable, kernel_loader, register
from fastfm.tracing import is_watched

_kernels = kernel_loader("fastfm.ops.interaction")


def _empty_pairs(x: Tensor, backend: str) -> Tensor:
    batch, _, dim = x.shape
    return x.new_empty(batch, dim)


def _forward(x: Tensor, backend: str) -> Tensor:
    pairs = _empty_pairs(x, backend)
    _kernels(backend).forward(x, pairs)
    return pairs


def _empty_gradient(x: Tensor, grad_pairs: Tensor, backend: str) -> Tensor:
    return x.new_empty(*x.shape)


def _backward(x: Tensor, grad_pairs: Tensor, backend: str) -> Tensor:
    grad_x = _empty_gradient(x, grad_pairs, backend)
    _kernels(backend).backward(x, grad_pairs.contiguous(), grad_x)
    return grad_x


_forward_op = register("_bi_interaction(Tensor x, str backend) -> Tensor", _forward, _empty_pairs)
_backward_op = register(
    "_bi_interaction_backward(Tensor x, Tensor grad_pairs, str backend) -> Tensor",
    _backward,
    _empty_gradient,
)


def _save(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    x, ctx.backend = inputs
    ctx.save_for_backward(x)


def _gradients(ctx: Any, grad_pairs: Tensor) -> tuple[Tensor, None]:
    run = _backward_op if is_watched(grad_pairs) else _backward
    return run(ctx.saved_tensors[0], grad_pairs, ctx.backend), None


fused_bi_interaction = differentiable("BiInteraction", _forward_op, _forward, _save, _gradients)
