"""What all ops ask of their arguments. Each error names the argument."""

from collections.abc import Sequence
from operator import index
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.compiler import is_compiling

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32)

# An op's tensors, or their gradients. None stands for one that is absent, or not wanted.
Tensors = Sequence[Any]


def check_tensor(
    name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be an ordinary tensor, not a sparse or nested one")
    # Kernels read memory, which does not hold this sign. A compiled graph resolves it itself.
    if not is_compiling() and tensor.is_neg():
        raise TypeError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other inputs are on {device}")


def wrong_shape(name: str, tensor: Tensor, expected: str) -> ValueError:
    return ValueError(f"{name} must have shape {expected}, not {list(tensor.shape)}")


def check_fields(x: Tensor) -> None:
    check_tensor("x", x, FLOATS)
    if x.ndim != 3 or x.shape[2] == 0:
        raise wrong_shape("x", x, "[B, F, K] with K >= 1")


def whole(name: str, number: object, least: int = 1) -> int:
    """The number as a Python int, if it is a whole one from `least` up."""
    if not isinstance(number, int) and not isinstance(number, SupportsIndex):  # the slow check last
        raise TypeError(f"{name} must be an integer, not {number!r}")
    if index(number) < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return index(number)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which kernels sum elements of `dtype`."""
    return dtype if dtype is torch.float64 else torch.float32


def contiguous_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


def with_dense_rows(tensor: Tensor) -> Tensor:
    """The tensor, copied only if the elements along its last axis are not adjacent."""
    return tensor if tensor.stride()[-1] == 1 else tensor.contiguous()


def laid_out_for_cpp(x: Tensor, *small: Tensor | None) -> list[Any]:
    """x with dense rows, and the other tensors contiguous in the dtype of its sums."""
    wide = sum_dtype(x.dtype)
    return [with_dense_rows(x), *(None if t is None else contiguous_as(t, wide) for t in small)]
