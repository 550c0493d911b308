"""Launches the lookups' Triton kernels."""

from typing import Any

import torch
from torch import Tensor

from fastfm import reference
from fastfm.ops import gpu
from fastfm.ops.checks import sum_dtype, with_dense_rows
from fastfm.ops.lookup.inputs import FIELD_AWARE, Gradients, LookupInputs, Wanted
from fastfm.ops.lookup.triton_field_kernels import (
    field_aware_backward_kernel,
    field_aware_forward_kernel,
)
from fastfm.ops.lookup.triton_kernels import lookup_backward_kernel, lookup_forward_kernel

# The backward's tile, for one warp. A wider one needs twice the registers.
BACKWARD_ENTRIES = gpu.WARP
BACKWARD_COLUMNS = 16
# The field-aware tiles: their warps, and the elements that each thread takes.
FIELD_FORWARD_TILE, FIELD_BACKWARD_TILE = (4, 8), (1, 8)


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


def _field_arguments(
    arguments: dict[str, Any], count: int, tile: tuple[int, int]
) -> dict[str, Any]:
    """For the field-aware kernels, whose programs take `count` vectors in all."""
    (warps, elements), dim = tile, arguments["DIM"] // arguments["FIELDS"]
    columns = min(gpu.next_power_of_2(dim), gpu.MAX_COLUMNS)
    vectors = warps * gpu.WARP * min(elements, 2 * columns) // columns
    unused = "offsets", "saved", "entries", "bags", "POOLING"
    return {name: value for name, value in arguments.items() if name not in unused} | {
        "SUMMED": arguments["POOLING"] == "field_sum",
        "DIM": dim,
        "VECTORS": min(gpu.next_power_of_2(count), vectors),
        "COLUMNS": columns,
        "num_warps": warps,
    }


def forward(inputs: LookupInputs, out: Tensor, first: Tensor | None, saved: Tensor | None) -> None:
    if out.is_cpu:
        # Triton's interpreter skips device_assert.
        reference.table_rows(inputs.ids, inputs.weight, inputs.offsets, inputs.field_starts)
    arguments = _shared_arguments(inputs, saved)
    if inputs.pooling in FIELD_AWARE:
        grid: tuple[int, ...] = (arguments["bags"],)
        arguments = _field_arguments(arguments, arguments["FIELDS"] ** 2 // 2, FIELD_FORWARD_TILE)
        gpu.launch(field_aware_forward_kernel, grid, out.device, **arguments, out=out, first=first)
        return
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

    tiles = 1
    if inputs.pooling in FIELD_AWARE:
        kernel, bags = field_aware_backward_kernel, arguments["bags"]
        arguments = _field_arguments(arguments, arguments["FIELDS"], FIELD_BACKWARD_TILE)
        arguments["bags"], programs = bags, entries
    else:
        columns = min(gpu.next_power_of_2(dim), BACKWARD_COLUMNS)
        kernel, tiles = lookup_backward_kernel, gpu.cdiv(dim, columns)
        # Ragged rows of a click log are about equally long, so their mean length lines fields up.
        mean_length = entries // max(1, arguments["bags"])
        width = max(1, ids.shape[1] if inputs.offsets is None else mean_length)
        programs = gpu.cdiv(entries, width * BACKWARD_ENTRIES) * width
        arguments |= {
            "width": width,
            "ENTRIES": BACKWARD_ENTRIES,
            "COLUMNS": columns,
            "num_warps": 1,
        }
    rows = ids.new_empty(1, entries, dtype=torch.int64) if listed else None
    grad_weight = allocate(dim) if wanted.weight else None
    grad_linear = allocate(1) if wanted.linear else None
    grad_values = ids.new_empty(*ids.shape, tiles, dtype=wide) if wanted.values else None
    gpu.launch(
        kernel,
        (programs, tiles),
        weight.device,
        **arguments,
        grad_out=grad_out,
        grad_first=grad_first,
        rows=rows,
        grad_weight=grad_weight,
        grad_values=grad_values,
        grad_linear=grad_linear,
    )
    if grad_values is not None:
        grad_values = grad_values.sum(-1) if tiles > 1 else grad_values.view(ids.shape)
    return rows, finish(grad_weight), grad_values, finish(grad_linear)
