"""A narrow MLP as one C++ kernel each way. It is the models' own, and serves eager CPU calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfm.ops import cpu
from fastfm.ops.registry import empty_gradients, needs_function, refuse_second_derivative
from fastfm.tracing import PLAIN

# Wider layers leave the cache, and torch's BLAS is built for those.
MAX_WEIGHTS = 1 << 16

# Each layer's weight [outputs, inputs], then its bias or None.
Parameters = Sequence[Any]


def can_fuse(x: Tensor, parameters: Parameters) -> bool:
    """For inputs as wide as x, which is_eager_cpp. Bad shapes are for torch's own layers."""
    dtype, inputs, weights = x.dtype, x.shape[1], 0
    for layer in range(0, len(parameters), 2):
        shape, bias = parameters[layer].shape, parameters[layer + 1]
        if len(shape) != 2 or shape[1] != inputs:
            return False
        weights += shape[0] * inputs
        inputs = shape[0]
        if weights > MAX_WEIGHTS or not (bias is None or bias.shape == (inputs,)):
            return False
    for p in parameters:
        if not (
            p is None or (type(p) in PLAIN and p.dtype is dtype and p.is_cpu and p.is_contiguous())
        ):
            return False
    return weights > 0


def perceptron(x: Tensor, parameters: Parameters) -> Tensor:
    """[B, inputs] -> [B, outputs]: linear layers, with a ReLU after each but the last."""
    if x.itemsize < 4:  # Few processors multiply 16-bit matrices as fast as float32 ones.
        wide = [None if p is None else p.float() for p in parameters]
        return perceptron(x.float(), wide).to(x.dtype)
    if needs_function(torch.is_grad_enabled()):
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
