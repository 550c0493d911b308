"""What the attention kernels share. A place in a tensor is a pair: offsets, and their mask."""

import triton
import triton.language as tl


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.dot(a, b, input_precision=PRECISION, out_dtype=a.dtype)


@triton.jit
def by_group(a: tl.tensor, TRANSPOSED: tl.constexpr, GROUPS: tl.constexpr) -> tl.tensor:
    if GROUPS > 1:
        a = a.reshape(GROUPS, a.shape[0] // GROUPS, a.shape[1])
        if TRANSPOSED:
            a = a.permute(0, 2, 1)
    elif TRANSPOSED:
        a = a.T
    return a


@triton.jit
def dot_each(
    a: tl.tensor, b: tl.tensor, FORM: tl.constexpr, GROUPS: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """A product for each of GROUPS equal runs of rows. FORM is "a b", "a b^T" or "a^T b"."""
    left, right = by_group(a, FORM == "a^T b", GROUPS), by_group(b, FORM == "a b^T", GROUPS)
    product = dot(left, right, PRECISION)
    if GROUPS > 1:
        product = product.reshape(GROUPS * product.shape[1], product.shape[2])
    return product


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    """As in torch, NaN passes."""
    return tl.where(x <= 0, 0.0, x)


@triton.jit
def in_tensor(
    row: tl.tensor,
    present: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of these rows' first SIZE columns, and their mask."""
    column = tl.arange(0, PADDED)[None, :]
    return row * STRIDE + column, present & (column < SIZE)


@triton.jit
def load(tensor: tl.tensor, place: tl.tuple, SUM: tl.constexpr) -> tl.tensor:
    return tl.load(tensor + place[0], place[1], 0.0).to(SUM)


@triton.jit
def add_in_order(target: tl.tensor, place: tl.tuple, terms: tl.tensor) -> None:
    """One program makes every addition to an element, so the barrier fixes their order."""
    tl.debug_barrier()
    tl.atomic_add(target + place[0], terms, place[1], "relaxed")
