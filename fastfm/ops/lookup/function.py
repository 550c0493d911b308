"""Allocation and autograd for the lookups, on either back end."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastfm.ops.checks import sum_dtype
from fastfm.ops.lookup.inputs import LookupInputs, Wanted
from fastfm.ops.registry import differentiable, kernel_loader, register
from fastfm.tracing import is_watched

# The pooled rows, the linear term, and what the backward needs: with "pairs" each bag's total as a
# sum and what rounding took from it, [B, 2, K]; with "mean" one over each bag's count, [B].
Outputs = tuple[Tensor, Tensor | None, Tensor | None]

_INPUTS = (
    "Tensor ids, Tensor weight, Tensor? values, Tensor? offsets, Tensor? linear, "
    "Tensor? field_starts, SymInt padding_row, str pooling, str backend"
)

_kernels = kernel_loader("fastfm.ops.lookup")
_inputs: Callable[[Any], LookupInputs] = partial(tuple.__new__, LookupInputs)  # _make, but faster


def _pooled_shape(
    ids: Tensor, weight: Tensor, offsets: Tensor | None, pooling: str
) -> tuple[int, ...]:
    if pooling == "none":
        return *ids.shape, weight.shape[1]
    if pooling == "field_products":
        return ids.shape[0], ids.shape[1] * (ids.shape[1] - 1) // 2
    bags = ids.shape[0] if offsets is None else offsets.shape[0] - 1
    return (bags,) if pooling == "field_sum" else (bags, weight.shape[1])


def _empty_outputs(*arguments: Any) -> Outputs:
    ids, weight, _, offsets, linear, _, _, pooling, _, _, tracked = arguments
    shape = _pooled_shape(ids, weight, offsets, pooling)
    bags, saved = shape[0], None
    if tracked and pooling in ("pairs", "mean"):
        kept = (bags, 2, shape[1]) if pooling == "pairs" else (bags,)
        saved = weight.new_empty(*kept, dtype=sum_dtype(weight.dtype))
    return weight.new_empty(*shape), None if linear is None else weight.new_empty(bags), saved


def _forward(*arguments: Any) -> Outputs:
    outputs = _empty_outputs(*arguments)
    _kernels(arguments[8]).forward(_inputs(arguments[:8]), *outputs)
    return outputs


def _empty_gradients(*arguments: Any) -> tuple[Tensor | None, ...]:
    inputs, wanted = _inputs(arguments[:8]), arguments[-1]
    return tuple(
        tensor.new_empty(tensor.shape) if tensor is not None and is_wanted else None
        for tensor, is_wanted in zip(
            (inputs.weight, inputs.values, inputs.linear), wanted, strict=True
        )
    )


def _backward(*arguments: Any, sparse: bool = False) -> tuple[Tensor | None, ...]:
    inputs = _inputs(arguments[:8])
    backend, saved, grad_out, grad_first, wanted = arguments[8:]
    if grad_first is not None:
        grad_first = grad_first.contiguous()
    rows, grad_weight, grad_values, grad_linear = _kernels(backend).backward(
        inputs, saved, grad_out.contiguous(), grad_first, Wanted._make(wanted), sparse
    )
    if grad_values is not None and inputs.values is not None:
        grad_values = grad_values.to(inputs.values.dtype)
    if inputs.weight.itemsize < 4:
        grad_weight, grad_linear = (
            None if wide is None else wide.to(inputs.weight.dtype)
            for wide in (grad_weight, grad_linear)
        )
    if sparse:
        table_rows = inputs.weight.shape[0]
        grad_weight = _sparse_gradient(rows, grad_weight, table_rows)
        grad_linear = _sparse_gradient(rows, grad_linear, table_rows)
    return grad_weight, grad_values, grad_linear


def _sparse_gradient(rows: Tensor, entries: Tensor | None, table_rows: int) -> Tensor | None:
    if entries is None:
        return None
    shape = table_rows, entries.shape[1]
    return torch.sparse_coo_tensor(rows, entries, shape, check_invariants=False)


# torch 2.11 warns once that those checks are off by accident, even when they are off on request.
with warnings.catch_warnings(), torch.device("cpu"):
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    _sparse_gradient(torch.zeros(1, 0, dtype=torch.int64), torch.zeros(0, 1), 1)


_forward_op = register(
    f"_lookup({_INPUTS}, bool sparse, bool tracked) -> (Tensor, Tensor?, Tensor?)",
    _forward,
    _empty_outputs,
)
_backward_op = register(
    f"_lookup_backward({_INPUTS}, Tensor? saved, Tensor grad_out, Tensor? grad_first, "
    "bool[3] wanted) -> (Tensor?, Tensor?, Tensor?)",
    _backward,
    _empty_gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    saved = output[2]
    ctx.save_for_backward(*inputs[:6], saved)
    ctx.options, ctx.sparse = inputs[6:9], inputs[9]
    ctx.set_materialize_grads(False)
    if saved is not None:
        ctx.mark_non_differentiable(saved)


def _gradients(
    ctx: Any, grad_out: Tensor | None, grad_first: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    *tensors, saved = ctx.saved_tensors
    needs = ctx.needs_input_grad
    wanted = needs[1] and grad_out is not None, needs[2], needs[4] and grad_first is not None
    if grad_out is None:
        if grad_first is None:
            return (None,) * len(needs)
        grad_out = grad_first.new_zeros(
            _pooled_shape(tensors[0], tensors[1], tensors[3], ctx.options[1])
        )

    arguments = *tensors, *ctx.options, saved, grad_out, grad_first, wanted
    if ctx.sparse:
        weight, values, linear = _backward(*arguments, sparse=True)
    else:
        weight, values, linear = (_backward_op if is_watched(grad_out) else _backward)(*arguments)
    return None, weight, values, None, linear, None, None, None, None, None, None


_call = differentiable("Lookup", _forward_op, _forward, _save, _gradients)


def fused_lookup(
    ids: Tensor,
    weight: Tensor,
    values: Tensor | None,
    offsets: Tensor | None,
    linear: Tensor | None,
    field_starts: Tensor | None,
    padding_row: int,
    pooling: str,
    backend: str,
    sparse: bool,
) -> Outputs:
    grad_enabled = torch.is_grad_enabled()
    tables = grad_enabled and (
        weight.requires_grad or (linear is not None and linear.requires_grad)
    )
    tracked = tables or (grad_enabled and values is not None and values.requires_grad)
    sparse = bool(sparse) and tables
    # A compiled graph cannot hold a sparse gradient, so such a lookup runs between graphs.
    call = torch.compiler.disable(_call) if sparse and torch.compiler.is_compiling() else _call
    inputs = ids, weight, values, offsets, linear, field_starts, padding_row, pooling
    outputs: Outputs = call(weight, tracked, *inputs, backend, sparse, tracked)
    return outputs
