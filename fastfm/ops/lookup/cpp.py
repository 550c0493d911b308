"""Calls csrc/lookup_forward.cpp and csrc/lookup_backward.cpp."""

from typing import Any

import torch
from torch import Tensor

from fastfm.ops import cpu
from fastfm.ops.checks import contiguous_as, sum_dtype, with_dense_rows
from fastfm.ops.lookup.inputs import Gradients, LookupInputs, Wanted


def laid_out(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The fields of LookupInputs, in the layout and dtypes that the kernels read."""
    ids, weight, values, offsets, linear, field_starts, padding_row, pooling = inputs
    return (
        ids.contiguous(),
        with_dense_rows(weight),
        None if values is None else contiguous_as(values, sum_dtype(weight.dtype)),
        None if offsets is None else contiguous_as(offsets, torch.int64),
        linear,
        None if field_starts is None else contiguous_as(field_starts, torch.int64),
        padding_row,
        pooling,
    )


def forward(inputs: LookupInputs, out: Tensor, first: Tensor | None, saved: Tensor | None) -> None:
    cpu.kernels.lookup_forward(laid_out(inputs), out, first, saved)


def backward(
    inputs: LookupInputs,
    saved: Tensor | None,
    grad_out: Tensor,
    grad_first: Tensor | None,
    wanted: Wanted,
    sparse: bool,
) -> Gradients:
    """A sparse gradient has most repeated ids merged, but is not coalesced."""
    ids, weight = inputs.ids, inputs.weight
    (table_rows, dim), wide = weight.shape, sum_dtype(weight.dtype)
    arguments = laid_out(inputs), saved, grad_out, grad_first

    def allocate(height: int) -> tuple[Tensor | None, ...]:
        return (
            weight.new_empty(1, height, dtype=torch.int64) if sparse else None,
            weight.new_empty(height, dim, dtype=wide) if wanted.weight else None,
            weight.new_empty(height, 1, dtype=wide) if wanted.linear else None,
        )

    rows = grad_weight = grad_values = grad_linear = None
    if wanted.values:
        grad_values = ids.new_empty(ids.shape, dtype=wide)
        cpu.kernels.lookup_values_backward(*arguments, grad_values)
    if wanted.weight or wanted.linear:
        if sparse:
            rows, grad_weight, grad_linear = cpu.kernels.lookup_sparse_backward(
                *arguments, allocate
            )
        else:
            _, grad_weight, grad_linear = allocate(table_rows)
            cpu.kernels.lookup_dense_backward(*arguments, grad_weight, grad_linear)
    return rows, grad_weight, grad_values, grad_linear
