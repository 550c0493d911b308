"""Batch norm over all ranks' samples. torch's SyncBatchNorm runs only on GPUs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastfm.distributed.ranks import Ranks
from fastfm.layers.mlp import BatchNorm
from fastfm.ops.checks import sum_dtype
from fastfm.ops.registry import refuse_second_derivative


class SharedBatchNorm(BatchNorm):
    ranks: Ranks
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        x = input.to(sum_dtype(input.dtype))
        count, mean, variance = self._statistics(x.detach())
        if count < 2:
            statistics = self.running_mean, self.running_var
            return functional.batch_norm(input, *statistics, self.weight, self.bias, eps=self.eps)
        self.num_batches_tracked += 1
        rate = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, new in (
            (self.running_mean, mean),
            (self.running_var, variance * count / (count - 1)),
        ):
            running.lerp_(new.to(running.dtype), rate)
        scale = (variance + self.eps).rsqrt()
        normal = Normalise.apply(x, mean.to(x.dtype), scale.to(x.dtype), count, self.ranks)
        return torch.addcmul(self.bias, normal, self.weight).to(input.dtype)

    def _statistics(self, x: Tensor) -> tuple[int, Tensor, Tensor]:
        """Each rank centres its samples, and ranks add up in float64, so that little cancels."""
        mean = x.sum(0) / max(len(x), 1)
        squares, mean = (x - mean).square().sum(0).double(), mean.double()
        own = torch.stack([torch.ones_like(mean), mean, mean.square()]) * len(x)
        own[2] += squares
        counts, sums, squares = self.ranks.sum(own)
        mean = sums / counts
        return int(counts[0]), mean, (squares / counts - mean.square()).clamp(min=0)


class Normalise(torch.autograd.Function):
    """(x - mean) * scale, where both come from all ranks' x."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mean: Tensor, scale: Tensor, count: int, ranks: Ranks
    ) -> Tensor:
        normal = (x - mean).mul_(scale)
        ctx.save_for_backward(normal, scale)
        ctx.count, ctx.ranks = count, ranks
        return normal

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        normal, scale = ctx.saved_tensors
        shift, slope = ctx.ranks.sum(torch.stack([grad.sum(0), (grad * normal).sum(0)])) / ctx.count
        return torch.addcmul(grad - shift, normal, -slope).mul_(scale), None, None, None, None
