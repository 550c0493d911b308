"""Allocation and autograd for the gated ops, on either back end."""

from typing import Any

from torch import Tensor

from fastfm.ops.gate.inputs import GateInputs
from fastfm.ops.registry import (
    any_tracked,
    differentiable,
    empty_gradients,
    in_dtypes_of,
    kernel_loader,
    register,
)
from fastfm.tracing import is_watched

# The result, and the gate if it was asked for.
Outputs = tuple[Tensor, Tensor | None]

_INPUTS = (
    "Tensor x, Tensor? w1, Tensor? w2, Tensor? project, Tensor? bias, Tensor? first, "
    "bool pooled, str backend"
)

_kernels = kernel_loader("fastfm.ops.gate")


def _empty_outputs(*arguments: Any) -> Outputs:
    x, _, _, _, _, _, pooled, _, return_gate = arguments
    batch, fields, dim = x.shape
    out = x.new_empty(batch) if pooled else x.new_empty(batch, fields, dim)
    return out, x.new_empty(batch, fields) if return_gate else None


def _forward(*arguments: Any) -> Outputs:
    outputs = _empty_outputs(*arguments)
    _kernels(arguments[7]).forward(GateInputs._make(arguments[:7]), *outputs)
    return outputs


def _backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    backend, grad_out, grad_gate, wanted = arguments[7:]
    if grad_gate is not None:
        grad_gate = grad_gate.contiguous()
    gradients = _kernels(backend).backward(
        GateInputs._make(arguments[:7]), grad_out.contiguous(), grad_gate, wanted
    )
    return in_dtypes_of(arguments[:6], gradients)


_forward_op = register(
    f"_gate({_INPUTS}, bool return_gate) -> (Tensor, Tensor?)", _forward, _empty_outputs
)
_backward_op = register(
    f"_gate_backward({_INPUTS}, Tensor grad_out, Tensor? grad_gate, bool[6] wanted) "
    "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    _backward,
    empty_gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.options = inputs[6:8]
    ctx.set_materialize_grads(False)


def _gradients(
    ctx: Any, grad_out: Tensor | None, grad_gate: Tensor | None
) -> tuple[Tensor | None, ...]:
    *tensors, first = ctx.saved_tensors
    wanted = ctx.needs_input_grad[:6]
    if grad_out is None:
        if grad_gate is None:
            return (None,) * len(ctx.needs_input_grad)
        # Only the gate was used, and `first` has no part in it.
        grad_out = grad_gate.new_zeros(grad_gate.shape[0])
        first, wanted = None, (*wanted[:5], False)
    run = _backward_op if is_watched(grad_out) else _backward
    return *run(*tensors, first, *ctx.options, grad_out, grad_gate, wanted), None, None, None


_call = differentiable("Gate", _forward_op, _forward, _save, _gradients)


def fused_gate(
    tensors: tuple[Tensor | None, ...], pooled: bool, return_gate: bool, backend: str
) -> Outputs:
    """`tensors` are those of GateInputs."""
    tracked = any_tracked(tensors)
    outputs: Outputs = _call(tensors[0], tracked, *tensors, pooled, backend, return_gate)
    return outputs
