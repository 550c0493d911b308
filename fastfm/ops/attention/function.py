"""Allocation and autograd for the attention ops, on either back end.

A back end's module has <op>_forward(tensors, *options, out), and
<op>_backward(tensors, *options, grad_out, wanted), which returns gradients in any float dtype.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fastfm.ops.registry import (
    any_tracked,
    differentiable,
    empty_gradients,
    in_dtypes_of,
    kernel_loader,
    register,
)
from fastfm.tracing import is_watched

_kernels = kernel_loader("fastfm.ops.attention")


def _define(op: str, inputs: str, empty_result: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Returns call(tensors, *options, backend). `inputs` declares the tensors and the options."""
    count = inputs.count("Tensor")

    def forward(*arguments: Any) -> Tensor:
        out = empty_result(*arguments)
        run = getattr(_kernels(arguments[-1]), f"{op}_forward")
        run(arguments[:count], *arguments[count:-1], out)
        return out

    def backward(*arguments: Any) -> tuple[Tensor | None, ...]:
        tensors, (*options, backend, grad_out, wanted) = arguments[:count], arguments[count:]
        run = getattr(_kernels(backend), f"{op}_backward")
        return in_dtypes_of(tensors, run(tensors, *options, grad_out.contiguous(), wanted))

    forward_op = register(f"_{op}({inputs}, str backend) -> Tensor", forward, empty_result)
    backward_op = register(
        f"_{op}_backward({inputs}, str backend, Tensor grad_out, bool[{count}] wanted) "
        f"-> ({', '.join(['Tensor?'] * count)})",
        backward,
        empty_gradients,
    )

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.options = inputs[count:]

    def gradients(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        run = backward_op if is_watched(grad_out) else backward
        results = run(*ctx.saved_tensors, *ctx.options, grad_out, ctx.needs_input_grad[:count])
        return *results, *(None for _ in ctx.options)

    fused = differentiable(op.title().replace("_", ""), forward_op, forward, save, gradients)

    def call(tensors: tuple[Tensor | None, ...], *options: Any) -> Tensor:
        result: Tensor = fused(tensors[0], any_tracked(tensors), *tensors, *options)
        return result

    return call


fused_field_attention = _define(
    "field_attention",
    "Tensor x, Tensor wq, Tensor wk, Tensor wv, Tensor? wr, int heads, float scale",
    lambda x, wq, *others: x.new_empty(x.shape[0], x.shape[1], wq.shape[1]),
)
fused_pair_attention = _define(
    "pair_attention",
    "Tensor x, Tensor w, Tensor b, Tensor h",
    lambda x, *others: x.new_empty(x.shape[0], x.shape[2]),
)
