"""Calls csrc/field_attention.cpp and csrc/pair_attention.cpp."""

from collections.abc import Sequence

from torch import Tensor

from fastfm.ops import cpu
from fastfm.ops.checks import Tensors, laid_out_for_cpp
from fastfm.ops.registry import empty_gradients


def field_attention_forward(tensors: Tensors, heads: int, scale: float, out: Tensor) -> None:
    cpu.kernels.field_attention_forward(laid_out_for_cpp(*tensors), heads, scale, out)


def field_attention_backward(
    tensors: Tensors, heads: int, scale: float, grad_out: Tensor, wanted: Sequence[bool]
) -> Tensors:
    laid_out = laid_out_for_cpp(*tensors)
    gradients = [*empty_gradients(*laid_out, wanted)]
    cpu.kernels.field_attention_backward(laid_out, heads, scale, grad_out, gradients)
    return gradients


def pair_attention_forward(tensors: Tensors, out: Tensor) -> None:
    cpu.kernels.pair_attention_forward(laid_out_for_cpp(*tensors), out)


def pair_attention_backward(tensors: Tensors, grad_out: Tensor, wanted: Sequence[bool]) -> Tensors:
    laid_out = laid_out_for_cpp(*tensors)
    gradients = [*empty_gradients(*laid_out, wanted)]
    cpu.kernels.pair_attention_backward(laid_out, grad_out, gradients)
    return gradients
