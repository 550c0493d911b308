"""What all Triton kernels share: the launch, the tile rule, pair sums and adding to rows."""

from typing import Any

import torch
import triton
import triton.language as tl

from fastfm.ops.checks import Tensors, contiguous_as

WARP = 32
MAX_COLUMNS = 128
MAX_UNROLL = 16


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, **arguments: Any) -> None:
    """Runs a kernel on the tensors' device and that device's current stream."""
    if 0 in grid:
        return
    with torch.cuda.device(device if device.type == "cuda" else -1):
        # Both passes must round each term alike, or it would not drop out of its total.
        kernel[grid](**arguments, enable_fp_fusion=False, sanitize_overflow=False)


def processors(device: torch.device) -> int:
    if device.type != "cuda":  # the interpreter
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def laid_out(tensors: Tensors) -> Tensors:
    """Contiguous, and all in float64 if the first is.

    Triton cannot compile a float64 tl.dot of numbers that were loaded in fewer bits.
    """
    wide = tensors[0].dtype is torch.float64
    return [
        t if t is None else contiguous_as(t, torch.float64 if wide else t.dtype) for t in tensors
    ]


def sum_type(dtype: torch.dtype) -> Any:
    return tl.float64 if dtype is torch.float64 else tl.float32


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def pooling_tile(length: int | None, dim: int, itemsize: int, warps: int) -> dict[str, int]:
    """The tile [BAGS, LANES, COLUMNS] that pools bags of `length` rows (None if ragged).

    Each thread loads 16 bytes a step, and a bag stays within one warp. LANES rows of a bag are
    summed side by side, and UNROLL steps' loads are in flight together. The rule ignores the batch
    size, so that a new one compiles nothing.
    """
    columns = min(next_power_of_2(dim), MAX_COLUMNS)
    rows_per_warp = max(1, WARP // cdiv(columns * itemsize, 16))
    lanes = min(rows_per_warp, 4, next_power_of_2(length or 4))
    return {
        "BAGS": warps * rows_per_warp // lanes,
        "LANES": lanes,
        "COLUMNS": columns,
        "UNROLL": min(cdiv(length, lanes), MAX_UNROLL) if length else 4,
        "num_warps": warps,
    }


@triton.jit
def join_totals(
    high_a: tl.tensor, low_a: tl.tensor, high_b: tl.tensor, low_b: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Adds two totals, each a sum and what rounding took from it."""
    high = high_a + high_b
    taken = high - high_a
    return high, (low_a + low_b) + ((high_a - (high - taken)) + (high_b - taken))


@triton.jit
def join_pairs(
    sum_a: tl.tensor, pairs_a: tl.tensor, sum_b: tl.tensor, pairs_b: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Joins two sets of terms, each a sum and a sum over pairs."""
    return sum_a + sum_b, (pairs_a + pairs_b) + sum_a * sum_b


@triton.jit
def without(high: tl.tensor, low: tl.tensor, term: tl.tensor) -> tl.tensor:
    """The sum of a total's other terms, however much smaller than this one they are."""
    return (high - term) + low


@triton.jit
def add_to_rows(
    target: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    column: tl.tensor,
    grad: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Adds grad [entries, columns] to each entry's row of a table, where `row` is [entries, 1]."""
    is_column = column < DIM
    # Atomics queue on a hot row. The tile's first ids are likely to be the hot ones, so the
    # entries that equal them are summed here first.
    lane = tl.arange(0, row.shape[0])[:, None]
    for leader in tl.static_range(3):
        hot = tl.max(tl.where(present & (lane == leader), row, -1), 0, keep_dims=True)
        same = present & (row == hot)
        merged = tl.sum(tl.where(same, grad, 0.0), 0, keep_dims=True)
        tl.atomic_add(target + hot * DIM + column, merged, is_column & (hot >= 0), "relaxed")
        present &= ~same
    tl.atomic_add(target + row * DIM + column, grad, present & is_column, "relaxed")
