"""Ops that weigh each field of x [B, F, K] by a gate [B, F]. All three are one kernel.

The gate of squeeze and excitation is s = relu(relu(mean_k(x) @ w1.T) @ w2.T), where w1 is [R, F]
and w2 is [F, R]. Every argument may have any float dtype; results have that of x.
"""

from torch import Tensor

from fastfm import reference
from fastfm.ops.backend import choose_backend
from fastfm.ops.checks import check_fields
from fastfm.ops.gate.function import fused_gate
from fastfm.ops.gate.inputs import check_excitation, check_per_field, past_triton_limit


def gated_fm(x: Tensor, gate: Tensor, first: Tensor | None = None) -> Tensor:
    """[B, F, K] -> [B]: the sum of gate_i first_i, and over i < j of <gate_i x_i, gate_j x_j>.

    `gate` and `first` are [B, F].
    """
    check_fields(x)
    check_per_field("gate", gate, x)
    if first is not None:
        check_per_field("first", first, x)
    backend = choose_backend(x, past_triton_limit(x, None))
    if backend == "reference":
        return reference.gated_fm(x, gate, first)
    return fused_gate((x, None, None, None, gate, first), True, False, backend)[0]


def se_reweight(x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    """[B, F, K] -> [B, F, K]: x_i * s_i."""
    check_fields(x)
    check_excitation(x, w1, w2, None)
    backend = choose_backend(x, past_triton_limit(x, w1))
    if backend == "reference":
        return reference.se_reweight(x, w1, w2)
    return fused_gate((x, w1, w2, None, None, None), False, False, backend)[0]


def se_fm(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    *,
    project: Tensor | None = None,
    gate_bias: Tensor | None = None,
    first: Tensor | None = None,
    return_gate: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """[B, F, K] -> [B]: `gated_fm` with m = s @ project.T + gate_bias, in one pass over x.

    `project` is [F, F]; `gate_bias` and `first` are [B, F]. With `return_gate` the result is
    (result, m), both differentiable.
    """
    check_fields(x)
    check_excitation(x, w1, w2, project)
    if gate_bias is not None:
        check_per_field("gate_bias", gate_bias, x)
    if first is not None:
        check_per_field("first", first, x)
    backend = choose_backend(x, past_triton_limit(x, w1))
    if backend == "reference":
        return reference.se_fm(
            x, w1, w2, project=project, gate_bias=gate_bias, first=first, return_gate=return_gate
        )
    tensors = x, w1, w2, project, gate_bias, first
    result, gate = fused_gate(tensors, True, bool(return_gate), backend)
    return result if gate is None else (result, gate)
