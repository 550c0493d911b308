"""Launches the attention ops' Triton kernels.

Tiles are chosen by the shape of a sample alone, so that a new B compiles nothing. In a backward
each program sums its own share of the weights' gradients, so the bits repeat.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from fastfm.ops import gpu
from fastfm.ops.attention import triton_field_kernels as field
from fastfm.ops.attention import triton_pair_kernels as pair
from fastfm.ops.checks import Tensors, sum_dtype

LEAST = 16  # the shortest side of a tensor core's product
WARPS_PER_PROCESSOR = 8


def _side(size: int) -> int:
    return gpu.next_power_of_2(max(size, LEAST))


def _precision(dtype: torch.dtype) -> str:
    """Tensor cores reach float32's accuracy in six bfloat16 products, and 16 bits in three."""
    if dtype is torch.float64 or triton.knobs.runtime.interpret:
        return "ieee"
    if dtype is not torch.float32:
        return "bf16x3"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "bf16x6"


def _arguments(names: str, tensors: Tensors) -> dict[str, Any]:
    x = tensors[0]
    batch, fields, dim = x.shape
    return {
        **dict(zip(names.split(), gpu.laid_out(tensors), strict=True)),
        "batch": batch,
        "FIELDS": fields,
        "DIM": dim,
        "COLUMNS": _side(dim),
        "SUM": gpu.sum_type(x.dtype),
        "PRECISION": _precision(x.dtype),
        "num_stages": 1,
    }


def _programs(arguments: dict[str, Any], rounds: int = 1) -> int:
    """Enough to fill the GPU this many times. Each loops over its share of the batch."""
    at_once = gpu.processors(arguments["x"].device) * WARPS_PER_PROCESSOR // arguments["num_warps"]
    return min(gpu.cdiv(arguments["batch"], arguments["SAMPLES"]), rounds * at_once)


def _field_arguments(tensors: Tensors, heads: int, scale: float) -> dict[str, Any]:
    arguments = _arguments("x wq wk wv wr", tensors)
    fields, head_dim = arguments["FIELDS"], tensors[1].shape[1] // heads
    height, width = _side(fields), max(arguments["COLUMNS"], _side(head_dim))
    # One warp needs no barriers, and can hold a sample if it is narrow.
    warps = 1 if width == LEAST else 4
    samples = warps if height * width <= 1024 else 1
    return arguments | {
        "scale": scale,
        "HEADS": heads,
        "HEAD_DIM": head_dim,
        "SAMPLES": samples,
        "STRIP": height if samples < warps and height == 2 * LEAST else LEAST,
        "HEIGHT": height,
        "HEAD_COLUMNS": _side(head_dim),
        "RELOAD": samples * height * width >= 4096,
        "num_warps": warps,
    }


def field_attention_forward(tensors: Tensors, heads: int, scale: float, out: Tensor) -> None:
    arguments = _field_arguments(tensors, heads, scale)
    grid = _programs(arguments, rounds=2), heads
    gpu.launch(field.field_attention_forward_kernel, grid, out.device, **arguments, out=out)


def field_attention_backward(
    tensors: Tensors, heads: int, scale: float, grad_out: Tensor, wanted: Sequence[bool]
) -> Tensors:
    x, wq, *_, wr = tensors
    arguments, wide = _field_arguments(tensors, heads, scale), sum_dtype(x.dtype)
    programs = _programs(arguments)
    grad_x = x.new_zeros(x.shape, dtype=wide) if wanted[0] else None
    shares = None
    if any(wanted[1:]):
        shares = x.new_empty(programs, 3 if wr is None else 4, *wq.shape, dtype=wide)
    outputs = {"grad_out": grad_out, "grad_x": grad_x, "shares": shares}
    gpu.launch(field.field_attention_backward_kernel, (programs,), x.device, **arguments, **outputs)
    return grad_x, *_weight_gradients(shares, range(4), wanted[1:])


def _pair_arguments(tensors: Tensors) -> dict[str, Any]:
    arguments = _arguments("x w b h", tensors)
    fields, units = max(1, arguments["FIELDS"]), tensors[1].shape[1]
    # The tile that leaves the fewest rows empty. Rows are shared among warps 16 at a time.
    rows = max((64, 128), key=lambda rows: rows // fields / rows)
    return arguments | {
        "FIELDS": fields,
        "batch": arguments["batch"] if arguments["FIELDS"] else 0,
        "UNITS": units,
        "SAMPLES": rows // fields,
        "ROWS": rows,
        "UNIT_COLUMNS": _side(units),
        "num_warps": rows // LEAST,
    }


def pair_attention_forward(tensors: Tensors, out: Tensor) -> None:
    arguments = _pair_arguments(tensors)
    if arguments["batch"] == 0:  # There may be samples, but without fields.
        out.zero_()
    grid = (gpu.cdiv(arguments["batch"], arguments["SAMPLES"]),)
    gpu.launch(pair.pair_attention_forward_kernel, grid, out.device, **arguments, out=out)


def pair_attention_backward(tensors: Tensors, grad_out: Tensor, wanted: Sequence[bool]) -> Tensors:
    x, (dim, units) = tensors[0], tensors[1].shape
    arguments = _pair_arguments(tensors)
    programs = _programs(arguments, rounds=2)
    grad_x = x.new_zeros(x.shape, dtype=sum_dtype(x.dtype)) if wanted[0] else None
    shares = None
    if any(wanted[1:]):
        shares = x.new_empty(programs, dim + 2, units, dtype=sum_dtype(x.dtype))
    outputs = {"grad_out": grad_out, "grad_x": grad_x, "shares": shares}
    weights = arguments["COLUMNS"] * arguments["UNIT_COLUMNS"]
    # Warps cannot share a product as small as w's gradient, so each sums that of its own rows.
    arguments["GROUPS"] = arguments["num_warps"] if weights <= 1024 else 1
    arguments["RELOAD"] = weights >= 1024
    gpu.launch(pair.pair_attention_backward_kernel, (programs,), x.device, **arguments, **outputs)
    return grad_x, *_weight_gradients(shares, [slice(dim), dim, dim + 1], wanted[1:])


def _weight_gradients(
    shares: Any, parts: Sequence[int | slice], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Each is summed apart, since a registered op's results must not share memory."""
    return [
        shares[:, part].sum(0) if is_wanted else None
        for part, is_wanted in zip(parts, wanted, strict=True)
    ]
