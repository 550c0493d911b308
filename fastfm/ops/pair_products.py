"""The input of PNN's MLP. It is that model's own, and a C++ kernel serves eager CPU calls."""

import math
from typing import Any

import torch
from torch import Tensor

from fastfm import reference
from fastfm.ops import cpu
from fastfm.ops.backend import is_eager_cpp
from fastfm.ops.checks import with_dense_rows
from fastfm.ops.registry import needs_function, refuse_second_derivative


def with_pair_products(x: Tensor) -> Tensor:
    """[B, F, K] -> [B, F * K + F (F - 1) / 2]: flatten(x), then <x_i, x_j> for each i < j."""
    if not is_eager_cpp(x):
        return torch.cat([x.flatten(1), reference.upper_triangle(x @ x.mT).to(x.dtype)], 1)
    if x.itemsize < 4:
        return with_pair_products(x.float()).to(x.dtype)
    out: Tensor = PairProducts.apply(x) if needs_function(torch.is_grad_enabled()) else _forward(x)
    return out


def _forward(x: Tensor) -> Tensor:
    batch, fields, dim = x.shape
    out = x.new_empty(batch, fields * dim + math.comb(fields, 2))
    cpu.kernels.pair_products_forward(with_dense_rows(x), out)
    return out


class PairProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _forward(x)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Tensor:
        refuse_second_derivative()
        x: Tensor = ctx.saved_tensors[0]
        grad_x = x.new_empty(*x.shape)
        cpu.kernels.pair_products_backward(with_dense_rows(x), grad_out.contiguous(), grad_x)
        return grad_x
