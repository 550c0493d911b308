"""Connects kernels to autograd and to torch.compile.

The dispatcher costs more than a small kernel does, so eager calls go straight to the kernel. The
registered op serves whenever PyTorch is watching. Both paths share one backward formula.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch.autograd import forward_ad

from fastfm.ops.checks import Tensors
from fastfm.tracing import is_watched

_library = torch.library.Library("fastfm", "DEF")


def kernel_loader(package: str) -> Callable[[str], ModuleType]:
    """Maps a back end's name to the op's module of that name. Triton loads on first use."""
    return cache(lambda backend: import_module(f"{package}.{backend}"))


def register(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Defines torch.ops.fastfm.<name>. `fake` allocates the results of `run` and no more."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastfm::{name}", fake, lib=_library)
    return getattr(torch.ops.fastfm, name).default


def any_tracked(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def needs_function(tracked: bool) -> bool:
    """A Function refuses forward-mode tangents, which a bare kernel would drop."""
    return tracked or forward_ad._current_level >= 0


def empty_gradients(*arguments: Any) -> tuple[torch.Tensor | None, ...]:
    """The arguments start with tensors, and the last one says which of them want a gradient."""
    return tuple(
        tensor.new_empty(*tensor.shape) if is_wanted else None
        for tensor, is_wanted in zip(arguments, arguments[-1], strict=False)
    )


def in_dtypes_of(tensors: Tensors, gradients: Tensors) -> tuple[torch.Tensor | None, ...]:
    return tuple(
        gradient if gradient is None or gradient.dtype is x.dtype else gradient.to(x.dtype)
        for gradient, x in zip(gradients, tensors, strict=True)
    )


def refuse_second_derivative() -> None:
    """Call first in a backward."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "fastfm's kernels have no second derivative, so create_graph=True cannot work; "
            'run the forward under fastfm.use_backend("reference")'
        )


def differentiable(
    name: str,
    op: Any,
    run: Callable[..., Any],
    save: Callable[..., None],
    gradients: Callable[..., tuple[Any, ...]],
) -> Callable[..., Any]:
    """Returns call(tensor, tracked, *inputs), which is run(*inputs) with a backward.

    `tensor` is the main input, and `tracked` says whether any input needs a gradient.
    save(ctx, inputs, output) keeps what gradients(ctx, *grad_outputs) reads.
    """

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = run(*inputs)
        save(ctx, inputs, output)
        return output

    def backward(ctx: Any, *grad_outputs: Any) -> tuple[Any, ...]:
        refuse_second_derivative()
        return gradients(ctx, *grad_outputs)

    torch.library.register_autograd(op, backward, setup_context=save, lib=_library)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    # Function.apply's Python part costs microseconds, and serves only torch.func.
    apply = super(torch.autograd.Function, function).apply

    def call(tensor: torch.Tensor, tracked: bool, *inputs: Any) -> Any:
        if is_watched(tensor):
            return op(*inputs)
        if not needs_function(tracked):
            return run(*inputs)
        return (function.apply if torch._C._are_functorch_transforms_active() else apply)(*inputs)

    return call
