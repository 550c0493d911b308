"""Launches the lookups' Triton kernels."""

from typing import Any

import torch
from torch import Tensor

from fastfm import reference
from fastfm.ops import gpu
from fastfm.ops.checks import sum_dtype, with_dense_rows
from fastfm.ops.lookup.inputs import Gradients, LookupInputs, Wanted
from fastfm.ops.lookup.triton_kernels import lookup_backward_kernel, lookup_forward_kernel

# The backward's tile, for one warp. A wider one needs twice the registers.
BACKWARD_ENTRIES = gpu.WARP
BACKWARD_COLUMNS = 16


def _shared_arguments(inputs: LookupInputs, saved: Tensor | None) -> dict[str, Any]:
    ids, weight, values, offsets, linear, field_starts, padding_row, pooling = inputs
    weight = with_dense_rows(weight)
    if offsets is None:
        bags, fields = ids.numel() if pooling == "none" else ids.shape[0], ids.shape[1]
    else:
        bags, fields = len(offsets) - 1, 1 if field_starts is None else len(field_starts) - 1
    return {
        "ids": ids.contiguous(),
        "weight": weight,
        "values": None if values is None else values.contiguous(),
        "offsets": None if offsets is None else offsets.contiguous(),
        "linear": linear,
        "field_starts": None if field_starts is None else field_starts.contiguous(),
        "saved": saved,
        "entries": ids.numel(),
        "bags": bags,
        "table_rows": weight.shape[0],
        "padding_row": padding_row,
        "POOLING": pooling,
        "FIELDS": fields,
        "DIM": weight.shape[1],
        "ROW_STRIDE": weight.stride(0),
        "LINEAR_STRIDE": 0 if linear is None else linear.stride(0),
        "SUM": gpu.sum_type(weight.dtype),
    }


def forward(inputs: LookupInputs, out: Tensor, first: Tensor | None, saved: Tensor | None) -> None:
    if out.is_cpu:
        # Triton's interpreter skips device_assert.
        reference.table_rows(inputs.ids, inputs.weight, inputs.offsets, inputs.field_starts)
    arguments = _shared_arguments(inputs, saved)
    dim = arguments["DIM"]
    if inputs.pooling == "none":
        tile = gpu.pooling_tile(1, dim, out.itemsize, warps=4)
        tile["BAGS"] *= 4  # A bag of one has no steps to unroll.
    else:
        length = arguments["FIELDS"] if inputs.offsets is None else None
        tile = gpu.pooling_tile(length, dim, out.itemsize, warps=1)
    grid = gpu.cdiv(arguments["bags"], tile["BAGS"]), gpu.cdiv(dim, tile["COLUMNS"])
    gpu.launch(lookup_forward_kernel, grid, out.device, **arguments, out=out, first=first, **tile)


def backward(
    inputs: LookupInputs,
    saved: Tensor | None,
    grad_out: Tensor,
    grad_first: Tensor | None,
    wanted: Wanted,
    sparse: bool,
) -> Gradients:
    """A sparse gradient has one entry an id, since counting distinct rows needs a host sync."""
    ids, weight = inputs.ids, inputs.weight
    arguments = _shared_arguments(inputs, saved)
    entries, (table_rows, dim), wide = ids.numel(), weight.shape, sum_dtype(weight.dtype)
    # Atomics add in any order; torch can add listed entries in a fixed one.
    listed = sparse or torch.are_deterministic_algorithms_enabled()

    def allocate(columns: int) -> Tensor:
        if listed:
            return weight.new_empty(entries, columns, dtype=wide)
        return weight.new_zeros(table_rows, columns, dtype=wide)

    def finish(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or rows is None or sparse:
            return gradient
        table = gradient.new_zeros(table_rows, gradient.shape[1])
        return table.index_put_((rows[0],), gradient, accumulate=True)

    columns = min(gpu.next_power_of_2(dim), BACKWARD_COLUMNS)
    tiles = gpu.cdiv(dim, columns)
    rows = ids.new_empty(1, entries, dtype=torch.int64) if listed else None
    grad_weight = allocate(dim) if wanted.weight else None
    grad_linear = allocate(1) if wanted.linear else None
    grad_values = ids.new_empty(*ids.shape, tiles, dtype=wide) if wanted.values else None
    # Ragged rows of a click log are about equally long, so their mean length lines fields up too.
    width = max(1, ids.shape[1] if inputs.offsets is None else entries // max(1, arguments["bags"]))
    gpu.launch(
        lookup_backward_kernel,
        (gpu.cdiv(entries, width * BACKWARD_ENTRIES) * width, tiles),
        weight.device,
        **arguments,
        grad_out=grad_out,
        grad_first=grad_first,
        rows=rows,
        grad_weight=grad_weight,
        grad_values=grad_values,
        grad_linear=grad_linear,
        width=width,
        ENTRIES=BACKWARD_ENTRIES,
        COLUMNS=columns,
        num_warps=1,
    )
    if grad_values is not None:
        grad_values = grad_values.sum(-1) if tiles > 1 else grad_values.view(ids.shape)
    return rows, finish(grad_weight), grad_values, finish(grad_linear)
