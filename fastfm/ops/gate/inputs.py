"""The arguments of the gated ops, and their checks."""

from typing import NamedTuple

from torch import Tensor

from fastfm.ops.checks import FLOATS, check_tensor, wrong_shape

# A Triton program holds all of a sample's fields in registers, and those of 16 samples to excite.
TRITON_MAX_FIELDS = 1024
TRITON_MAX_EXCITED = 128


class GateInputs(NamedTuple):
    """The gate is the excitation plus `bias`, of which one may be absent.

    csrc/module.cpp reads these by position.
    """

    x: Tensor
    w1: Tensor | None
    w2: Tensor | None
    project: Tensor | None
    bias: Tensor | None
    first: Tensor | None
    pooled: bool  # The result is the FM, [B], rather than the reweighted x.


# One for each tensor in GateInputs, in any float dtype; None where it is not wanted.
Gradients = list[Tensor | None]


def check_per_field(name: str, tensor: Tensor, x: Tensor) -> None:
    check_tensor(name, tensor, FLOATS, x.device)
    if tensor.shape != x.shape[:2]:
        raise wrong_shape(name, tensor, f"[B, F] = {list(x.shape[:2])}")


def check_excitation(x: Tensor, w1: Tensor, w2: Tensor, project: Tensor | None) -> None:
    fields, device = x.shape[1], x.device
    check_tensor("w1", w1, FLOATS, device)
    shape = w1.shape
    if len(shape) != 2 or shape[0] == 0 or shape[1] != fields:
        raise wrong_shape("w1", w1, f"[R, F] with R >= 1 and x's F = {fields}")
    check_tensor("w2", w2, FLOATS, device)
    if w2.shape != (fields, shape[0]):
        raise wrong_shape("w2", w2, f"[F, R] = [{fields}, {shape[0]}]")
    if project is not None:
        check_tensor("project", project, FLOATS, device)
        if project.shape != (fields, fields):
            raise wrong_shape("project", project, f"[F, F] = [{fields}, {fields}]")


def past_triton_limit(x: Tensor, w1: Tensor | None) -> str | None:
    if w1 is None:
        return f"{TRITON_MAX_FIELDS} fields" if x.shape[1] > TRITON_MAX_FIELDS else None
    hidden, fields = w1.shape
    too_large = hidden > TRITON_MAX_EXCITED or fields > TRITON_MAX_EXCITED
    return f"{TRITON_MAX_EXCITED} rows and columns in w1" if too_large else None
