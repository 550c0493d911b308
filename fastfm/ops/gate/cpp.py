"""Calls csrc/gate.cpp."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastfm.ops import cpu
from fastfm.ops.checks import laid_out_for_cpp
from fastfm.ops.gate.inputs import GateInputs, Gradients
from fastfm.ops.registry import empty_gradients


def _laid_out(inputs: GateInputs) -> tuple[Any, ...]:
    return *laid_out_for_cpp(*inputs[:6]), inputs.pooled


def forward(inputs: GateInputs, out: Tensor, gate: Tensor | None) -> None:
    cpu.kernels.gate_forward(_laid_out(inputs), out, gate)


def backward(
    inputs: GateInputs, grad_out: Tensor, grad_gate: Tensor | None, wanted: Sequence[bool]
) -> Gradients:
    laid_out = _laid_out(inputs)
    gradients = [*empty_gradients(*laid_out, wanted)]
    cpu.kernels.gate_backward(laid_out, grad_out, grad_gate, gradients)
    return gradients
