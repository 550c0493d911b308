"""Launches the gated ops' Triton kernels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastfm.ops import gpu
from fastfm.ops.checks import sum_dtype
from fastfm.ops.gate.inputs import GateInputs, Gradients
from fastfm.ops.gate.triton_kernels import STRIP, gate_backward_kernel, gate_forward_kernel

WARPS = 8
# Bytes of x for each thread. With more, kernels spill registers at 39 fields.
FORWARD_BYTES, BACKWARD_BYTES = 256, 128
PROGRAMS_PER_PROCESSOR = 2
WEIGHTS = range(1, 4)  # their places in GateInputs


def _arguments(inputs: GateInputs, bytes_per_thread: int) -> dict[str, Any]:
    """The inputs, and a tile chosen by F and K alone, so that a new B compiles nothing."""
    x, w1 = inputs.x, inputs.w1
    batch, fields, dim = x.shape
    hidden, least = (0, 1) if w1 is None else (w1.shape[0], STRIP.value)
    elements = WARPS * gpu.WARP * bytes_per_thread // sum_dtype(x.dtype).itemsize
    height = gpu.next_power_of_2(max(fields, least))
    columns = min(gpu.next_power_of_2(dim), elements // (height * least), gpu.MAX_COLUMNS)
    return {
        **dict(zip(GateInputs._fields[:6], gpu.laid_out(inputs[:6]), strict=True)),
        "batch": batch,
        "POOLED": inputs.pooled,
        "FIELDS": fields,
        "HIDDEN": hidden,
        "DIM": dim,
        "SUM": gpu.sum_type(x.dtype),
        "HEIGHT": height,
        "UNITS": gpu.next_power_of_2(max(hidden, least)),
        "SAMPLES": min(elements // (height * columns), STRIP.value),
        "COLUMNS": columns,
        "num_warps": WARPS,
        "num_stages": 1,
    }


def forward(inputs: GateInputs, out: Tensor, gate: Tensor | None) -> None:
    arguments = _arguments(inputs, FORWARD_BYTES)
    grid = (gpu.cdiv(arguments["batch"], arguments["SAMPLES"]),)
    gpu.launch(gate_forward_kernel, grid, out.device, **arguments, out=out, gate_out=gate)


def backward(
    inputs: GateInputs, grad_out: Tensor, grad_gate: Tensor | None, wanted: Sequence[bool]
) -> Gradients:
    """Each program sums its own share of a weight's gradient: no atomics, and the same bits."""
    x, arguments = inputs.x, _arguments(inputs, BACKWARD_BYTES)
    wide = sum_dtype(x.dtype)
    programs = gpu.cdiv(arguments["batch"], arguments["SAMPLES"])
    if inputs.w1 is not None:
        programs = min(programs, PROGRAMS_PER_PROCESSOR * gpu.processors(x.device))

    def allocate(place: int, tensor: Any) -> Tensor:
        if place in WEIGHTS:
            return x.new_empty(programs, *tensor.shape, dtype=wide)
        return x.new_empty(tensor.shape, dtype=x.dtype if tensor.dtype is x.dtype else wide)

    gradients = [allocate(i, t) if wanted[i] else None for i, t in enumerate(inputs[:6])]
    gpu.launch(
        gate_backward_kernel,
        (programs,),
        x.device,
        **arguments,
        grad_out=grad_out,
        grad_gate_out=grad_gate,
        **{f"grad_{name}": g for name, g in zip(GateInputs._fields[:6], gradients, strict=True)},
    )
    return [g.sum(0) if g is not None and i in WEIGHTS else g for i, g in enumerate(gradients)]
