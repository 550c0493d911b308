"""Checks parameters' gradients, and merges the repeated rows of the sparse ones."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastfm.ops.backend import choose_backend
from fastfm.ops.checks import FLOATS, contiguous_as, sum_dtype
from fastfm.ops.registry import kernel_loader
from fastfm.optim.cpp import WIDE_ROW, SumRows
from fastfm.optim.reference import Merge

kernels = kernel_loader("fastfm.optim")


class Gradient(NamedTuple):
    """`values` is [U, dim] for the distinct `rows` [U]; or without them, like the parameter."""

    parameter: Tensor
    backend: str
    rows: Tensor | None
    values: Tensor
    merge: object = None  # as in Update


def merged_gradients(parameters: Iterable[Tensor], for_update: bool = False) -> list[Gradient]:
    """For each parameter that has a gradient. Nothing is changed.

    If they are only `for_update`, it may be left to sum a wide gradient's rows itself.
    """
    # A model's tables get their gradients from one lookup, and so can share a merge.
    merges: dict[tuple[object, ...], Merge] = {}
    gradients = []
    for parameter in parameters:
        grad = parameter.grad
        if grad is None:
            continue
        _check(parameter, grad)
        backend = choose_backend(parameter)
        if not grad.is_sparse:
            values = contiguous_as(grad, parameter.dtype)
            gradients.append(Gradient(parameter, backend, None, values))
            continue
        indices, shape = grad._indices(), grad.shape[: grad.sparse_dim()]
        key = indices.device, indices.data_ptr(), indices.shape, indices.stride(), shape
        if key not in merges:
            entry_rows = _flat_rows(indices, shape)
            merges[key] = kernels(backend).merge(entry_rows, math.prod(shape), parameter)
        rows, sum_rows = merges[key]
        values = contiguous_as(grad._values(), sum_dtype(parameter.dtype))
        values = values.view(indices.shape[1], math.prod(grad.shape[len(shape) :]))
        if for_update and isinstance(sum_rows, SumRows) and values.shape[1] >= WIDE_ROW:
            gradients.append(Gradient(parameter, backend, rows, values, sum_rows.merged))
        else:
            gradients.append(Gradient(parameter, backend, rows, sum_rows(values)))
    return gradients


def total_norm(gradients: Sequence[Gradient], order: float = 2.0) -> Tensor:
    """The norm of all gradients as one vector, in float32 or wider, on the first one's device."""
    norms = [_norm(gradient, order) for gradient in gradients] or [torch.zeros(())]
    norm: Tensor = torch.linalg.vector_norm(
        torch.stack([part.to(norms[0].device) for part in norms]), order
    )
    return norm


def _norm(gradient: Gradient, order: float) -> Tensor:
    """Of a sharded table, that of all ranks' parts, or each would clip by another amount."""
    values, ranks = gradient.values, getattr(gradient.parameter, "spread_over", None)
    filled = values if values.numel() else values.new_zeros(1)
    norm: Tensor = torch.linalg.vector_norm(filled, order, dtype=sum_dtype(values.dtype))
    if ranks is not None:
        norm = torch.linalg.vector_norm(ranks.join(norm[None], ranks.size), order)
    return norm


def clipping_scale(norm: Tensor, max_norm: float) -> Tensor:
    return torch.clamp(max_norm / (norm + 1e-6), max=1.0)  # as in torch


def _check(parameter: Tensor, grad: Tensor) -> None:
    if parameter.dtype not in FLOATS:
        raise TypeError(f"a parameter must be a real float, not {parameter.dtype}")
    if parameter.layout is not torch.strided:
        raise TypeError(f"a parameter must be dense, not {parameter.layout}")
    if grad.layout is not torch.strided and not (grad.is_sparse and grad.sparse_dim()):
        raise TypeError(f"a gradient must be dense, or COO with indices, not {grad.layout}")
    if grad.shape != parameter.shape or grad.device != parameter.device:
        raise ValueError(
            f"a parameter is {list(parameter.shape)} on {parameter.device}, "
            f"but its gradient is {list(grad.shape)} on {grad.device}"
        )


def _flat_rows(indices: Tensor, shape: Sequence[int]) -> Tensor:
    """[N], counting through all sparse axes."""
    rows = indices[0]
    for axis in range(1, len(shape)):
        rows = rows * shape[axis] + indices[axis]
    return rows.contiguous()
