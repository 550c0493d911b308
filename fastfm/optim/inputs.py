"""What every back end's update takes."""

from typing import NamedTuple

from torch import Tensor


class Settings(NamedTuple):
    """A parameter group's numbers. The kernels read them by position."""

    lr: float
    lr_decay: float = 0.0
    eps: float = 0.0
    decay: float = 0.0  # adds the weight to its gradient
    decoupled_decay: float = 0.0  # shrinks the weight
    beta1: float = 0.0
    beta2: float = 0.0
    sign: float = 1.0  # -1 to maximise


class Update(NamedTuple):
    """One parameter's step. All tensors are contiguous. csrc/module.cpp reads these by position."""

    rule: str  # "sgd", "adagrad", "rowwise" or "adam"
    weight: Tensor  # seen as rows of `dim` elements
    dim: int
    # [U, dim] in the dtype of sums, for `rows`; or without them, like the weight.
    grad: Tensor
    rows: Tensor | None  # [U], distinct. On the GPU, those below 0 are to be skipped.
    state: list[Tensor]  # in the dtype of sums: like the weight, or one number a row
    step: Tensor | None  # float32, which the back end counts up; None if the rule has no use for it
    settings: Settings | Tensor  # for Triton, a float64 tensor that a graph can replay
    grad_scale: Tensor | None
    merge: object  # if not None, `grad` has the entries [N, dim], and this is the C++ merge of them
