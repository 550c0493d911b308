"""Calls csrc/gate.cpp."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastfm.ops import cpu
from fastfm.ops.checks import contiguous_as, sum_dtype, with_dense_rows
from fastfm.ops.gate.inputs import GateInputs, Gradients


def _laid_out(inputs: GateInputs) -> tuple[Any, ...]:
    """The inputs in the layout and dtypes that the kernels read."""
    wide = sum_dtype(inputs.x.dtype)
    small = [None if tensor is None else contiguous_as(tensor, wide) for tensor in inputs[1:6]]
    return with_dense_rows(inputs.x), *small, inputs.pooled


def forward(inputs: GateInputs, out: Tensor, gate: Tensor | None) -> None:
    cpu.kernels.gate_forward(_laid_out(inputs), out, gate)


def backward(
    inputs: GateInputs, grad_out: Tensor, grad_gate: Tensor | None, wanted: Sequence[bool]
) -> Gradients:
    laid_out = _laid_out(inputs)
    gradients = [
        tensor.new_empty(*tensor.shape) if is_wanted else None
        for tensor, is_wanted in zip(laid_out[:6], wanted, strict=True)
    ]
    cpu.kernels.gate_backward(laid_out, grad_out, grad_gate, gradients)
    return gradients
