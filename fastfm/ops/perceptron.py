"""A narrow MLP as one C++ kernel each way. It is the models' own, and serves eager CPU calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastfm.ops import cpu
from fastfm.ops.backend import choose_backend
from fastfm.ops.registry import empty_gradients, refuse_second_derivative
from fastfm.tracing import is_watched

# Wider layers leave the cache, and torch's BLAS is built for those.
MAX_WEIGHTS = 1 << 16

# Each layer's weight [outputs, inputs], then its bias or None.
Parameters = Sequence[Any]


def suits(x: Tensor) -> bool:
    """Whether the kernel can take this input, in this mode."""
    if (
        is_watched(x)
        or not x.is_cpu
        or x.ndim != 2
        or x.dtype not in (torch.float32, torch.float64)
    ):
        return False
    return choose_backend(x) == "cpp" and not torch.is_autocast_enabled("cpu")


def can_fuse(x: Tensor, parameters: Parameters) -> bool:
    """For an x that suits. Anything else, bad shapes too, is for torch's own layers."""
    dtype = x.dtype
    inputs, weights = x.shape[1], 0
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        shape = weight.shape
        if shape[1:] != (inputs,) or not (bias is None or bias.shape == shape[:1]):
            return False
        weights += shape[0] * inputs
        inputs = shape[0]
    return 0 < weights <= MAX_WEIGHTS and all(
        p is None or (p.dtype is dtype and p.is_cpu and p.is_contiguous() and not is_watched(p))
        for p in parameters
    )


def perceptron(x: Tensor, parameters: Parameters) -> Tensor:
    """[B, inputs] -> [B, outputs]: linear layers, with a ReLU after each but the last."""
    if torch.is_grad_enabled() or forward_ad._current_level >= 0:
        out: Tensor = Perceptron.apply(x.contiguous(), *parameters)
        return out
    return _forward(x.contiguous(), parameters, None)


def _forward(x: Tensor, parameters: Parameters, saved: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape[0], parameters[-2].shape[0])
    cpu.kernels.perceptron_forward(x, list(parameters), saved, out)
    return out


class Perceptron(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> Tensor:
        saved = x.new_empty(x.shape[0] * sum(weight.shape[0] for weight in parameters[::2]))
        ctx.save_for_backward(saved, x, *parameters)
        return _forward(x, parameters, saved)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        saved, x, *parameters = ctx.saved_tensors
        grad_x, *gradients = empty_gradients(x, *parameters, ctx.needs_input_grad)
        upstream = grad_out.contiguous()
        cpu.kernels.perceptron_backward(x, parameters, saved, upstream, grad_x, gradients)
        return grad_x, *gradients
