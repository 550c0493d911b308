"""The arguments of a lookup, and their checks. Kernels check the contents of ids and offsets."""

from numbers import Integral
from typing import NamedTuple

from torch import Tensor

from fastfm.ops.checks import FLOATS, INTEGERS, check_tensor, wrong_shape

NO_PADDING = -1
FIELD_AWARE = "field_products", "field_sum"


class LookupInputs(NamedTuple):
    """csrc/module.cpp reads these by position."""

    ids: Tensor
    weight: Tensor
    values: Tensor | None
    offsets: Tensor | None
    linear: Tensor | None
    field_starts: Tensor | None
    padding_row: int
    pooling: str  # "none", "sum", "mean", "pairs" or one of FIELD_AWARE


class Wanted(NamedTuple):
    """Which gradients a backward must compute."""

    weight: bool
    values: bool
    linear: bool


# Rows [1, U] if the tables' gradients are sparse, then the gradients of weight, values and linear,
# each in the dtype that it was summed in.
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]


def check_lookup(
    ids: Tensor,
    weight: Tensor,
    values: Tensor | None,
    offsets: Tensor | None,
    linear: Tensor | None,
    field_starts: Tensor | None,
    padding_idx: int | None,
    sparse: bool,
) -> int:
    """Raises unless shapes, dtypes and devices fit. Returns the padding row, or NO_PADDING."""
    check_tensor("weight", weight, FLOATS)
    table = weight.shape
    if len(table) != 2 or table[1] == 0:
        raise wrong_shape("weight", weight, "[V, K] with K >= 1")
    if sparse and weight.itemsize < 4:
        raise TypeError(
            f"sparse=True needs a float32 or float64 weight, not {weight.dtype}: "
            "torch cannot add 16-bit sparse gradients correctly"
        )

    device = weight.device
    check_tensor("ids", ids, INTEGERS, device)
    shape = ids.shape
    if offsets is None:
        if ids.ndim != 2:
            raise wrong_shape("ids", ids, "[B, F] when there are no offsets")
    else:
        check_tensor("offsets", offsets, INTEGERS, device)
        if ids.ndim != 1:
            raise wrong_shape("ids", ids, "[N] when there are offsets")
        if offsets.ndim != 1 or offsets.shape[0] == 0:
            raise wrong_shape("offsets", offsets, "[B + 1]")
        if offsets.shape[0] == 1 and shape[0] != 0:
            raise ValueError(f"offsets must run from 0 to the number of ids, {shape[0]}")

    if values is not None:
        check_tensor("values", values, FLOATS, device)
        if values.shape != shape:
            raise wrong_shape("values", values, f"{list(shape)}, like ids")
    if linear is not None:
        check_tensor("linear", linear, (weight.dtype,), device)
        if linear.shape != (table[0], 1):
            raise wrong_shape("linear", linear, f"[{table[0]}, 1]")
    if field_starts is not None:
        check_tensor("field_starts", field_starts, INTEGERS, device)
        if offsets is None:
            if field_starts.shape != (shape[-1] + 1,):
                raise wrong_shape("field_starts", field_starts, f"[F + 1] = [{shape[-1] + 1}]")
        elif field_starts.ndim != 1 or field_starts.shape[0] < 2:
            raise wrong_shape("field_starts", field_starts, "[F + 1] with F >= 1")

    if padding_idx is None:
        return NO_PADDING
    if not isinstance(padding_idx, (int, Integral)):
        raise TypeError(f"padding_idx must be an integer, not {type(padding_idx).__name__}")
    if not -table[0] <= padding_idx < table[0]:
        raise ValueError(f"padding_idx is {padding_idx}, but the table has {table[0]} rows")
    return int(padding_idx if padding_idx >= 0 else padding_idx + table[0])


def check_field_vectors(ids: Tensor, weight: Tensor) -> None:
    """After check_lookup, for the field-aware ops."""
    fields = ids.shape[1]
    if fields == 0:
        raise wrong_shape("ids", ids, "[B, F] with F >= 1")
    if weight.shape[1] % fields:
        raise wrong_shape("weight", weight, f"[V, F * K], for the F = {fields} fields of ids")
