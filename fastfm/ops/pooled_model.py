"""FM and NFM as one C++ call, for eager CPU calls that will have no backward.

On a few samples, each further op and tensor would cost more than all the arithmetic.
"""

from typing import Any

from torch import Tensor

from fastfm.ops import cpu
from fastfm.ops.lookup.cpp import laid_out
from fastfm.ops.lookup.inputs import check_lookup
from fastfm.ops.perceptron import Parameters

# The arguments of `lookup_bi_interaction` by name, but for `linear`.
Arguments = dict[str, Any]


def pooled_model(
    parameters: Parameters,
    linear: Tensor,
    bias: float,
    samples: Arguments,
    context: Arguments | None = None,
) -> Tensor:
    """[B]: bias + first + perceptron(pairs), or with no layers bias + first + sum(pairs).

    `context` is one sample of the same tables, whose ids all the others have beside their own.
    """
    inputs = ids, weight, _, offsets, *_ = _checked(linear, **samples)
    shared = None if context is None else _checked(linear, **context)
    out: Tensor = weight.new_empty(ids.shape[0] if offsets is None else offsets.shape[0] - 1)
    cpu.kernels.pooled_model_forward(inputs, shared, parameters, bias, out)
    return out


def _checked(
    linear: Tensor,
    ids: Tensor,
    weight: Tensor,
    values: Tensor | None,
    offsets: Tensor | None = None,
    padding_idx: int | None = None,
    field_starts: Tensor | None = None,
    sparse: bool = False,
) -> tuple[Any, ...]:
    inputs = ids, weight, values, offsets, linear, field_starts
    return laid_out((*inputs, check_lookup(*inputs, padding_idx, sparse), "pairs"))
