"""Launches the attention ops' Triton kernels.

Tiles are chosen by the shape of a sample alone, so that a new B compiles nothing. In a backward
each program sums its own share of the weights' gradients, so the bits repeat. It computes
every gradient, wanted or not: without some, the compiler may ask for too much shared memory.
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
WARPS_PER_PROCESSOR = 8  # as many as fit, if each thread takes all 255 registers
MAX_TF32_WIDTH = 32  # Wider tiles would pass the 99 KB of shared memory that a consumer GPU has.


def _side(size: int) -> int:
    return gpu.next_power_of_2(max(size, LEAST))


def _precision(dtype: torch.dtype, width: int) -> str:
    """Tensor cores reach float32's accuracy in six bfloat16 products, and 16 bits in three."""
    if dtype is torch.float64 or triton.knobs.runtime.interpret:
        return "ieee"
    if dtype is not torch.float32:
        return "bf16x3"
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and width <= MAX_TF32_WIDTH else "bf16x6"


def _arguments(names: str, tensors: Tensors, width: int) -> dict[str, Any]:
    """`width` is the op's own size, D or A."""
    x = tensors[0]
    batch, fields, dim = x.shape
    return {
        **dict(zip(names.split(), gpu.laid_out(tensors), strict=True)),
        "batch": batch,
        "FIELDS": fields,
        "DIM": dim,
        "COLUMNS": _side(dim),
        "SUM": gpu.sum_type(x.dtype),
        "PRECISION": _precision(x.dtype, max(dim, width)),
        "num_stages": 1,
    }


def _programs(arguments: dict[str, Any], rounds: int = 1) -> int:
    """Enough to fill the GPU this many times. Each loops over its share of the batch."""
    at_once = gpu.processors(arguments["x"].device) * WARPS_PER_PROCESSOR // arguments["num_warps"]
    return min(gpu.cdiv(arguments["batch"], arguments["SAMPLES"]), rounds * at_once)


def _field_arguments(tensors: Tensors, heads: int, scale: float) -> dict[str, Any]:
    head_dim = tensors[1].shape[1] // heads
    arguments = _arguments("x wq wk wv wr", tensors, head_dim)
    height, width = _side(arguments["FIELDS"]), max(arguments["COLUMNS"], _side(head_dim))
    # One warp needs no barriers, and can hold a sample if it is narrow.
    warps = 1 if width == LEAST else 4
    is_small = height * width <= 1024 and tensors[0].dtype is not torch.float64
    samples = warps if is_small else 1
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
    _, wq, _, _, wr = tensors
    arguments = _field_arguments(tensors, heads, scale)
    share = 3 if wr is None else 4, *wq.shape
    grad_x, shares = _backward(field.field_attention_backward_kernel, arguments, grad_out, share)
    return _wanted_gradients(grad_x, shares, range(4), wanted)


def _pair_arguments(tensors: Tensors) -> dict[str, Any]:
    units = tensors[1].shape[1]
    arguments = _arguments("x w b h", tensors, units)
    fields = max(1, arguments["FIELDS"])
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
    dim, units = tensors[1].shape
    arguments = _pair_arguments(tensors)
    size = arguments["COLUMNS"] * arguments["UNIT_COLUMNS"] * sum_dtype(grad_out.dtype).itemsize
    # Warps cannot share a product as small as w's gradient, so each sums that of its own rows.
    groups = arguments["num_warps"] if size <= 4096 and grad_out.itemsize < 8 else 1
    arguments |= {"GROUPS": groups, "RELOAD": size >= 4096}
    kernel = pair.pair_attention_backward_kernel
    grad_x, shares = _backward(kernel, arguments, grad_out, (dim + 2, units))
    return _wanted_gradients(grad_x, shares, [slice(dim), dim, dim + 1], wanted)


def _backward(
    kernel: Any, arguments: dict[str, Any], grad_out: Tensor, share: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """The gradient of x, and each program's share of the others, in the dtype of their sums."""
    x, programs = arguments["x"], _programs(arguments)
    grad_x = x.new_zeros(x.shape, dtype=sum_dtype(x.dtype))
    shares = grad_x.new_empty(programs, *share)
    outputs = {"grad_out": grad_out, "grad_x": grad_x, "shares": shares}
    gpu.launch(kernel, (programs,), x.device, **arguments, **outputs)
    return grad_x, shares


def _wanted_gradients(
    grad_x: Tensor, shares: Tensor, parts: Sequence[int | slice], wanted: Sequence[bool]
) -> Tensors:
    """Each weight's part is summed apart, since an op's results must not share memory."""
    weights = zip(parts, wanted[1:], strict=True)
    sums = (shares[:, part].sum(0) if is_wanted else None for part, is_wanted in weights)
    return grad_x if wanted[0] else None, *sums
