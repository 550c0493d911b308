"""Calls csrc/bi_interaction.cpp, which takes any strides but that of the last axis."""

from torch import Tensor

from fastfm.ops import cpu
from fastfm.ops.checks import with_dense_rows


def forward(x: Tensor, pairs: Tensor) -> None:
    cpu.kernels.bi_interaction_forward(with_dense_rows(x), pairs)


def backward(x: Tensor, grad_pairs: Tensor, grad_x: Tensor) -> None:
    cpu.kernels.bi_interaction_backward(with_dense_rows(x), grad_pairs, grad_x)
