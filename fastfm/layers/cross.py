"""The cross network of DCN."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastfm.ops.checks import FLOATS, check_tensor, whole, wrong_shape


class CrossNetwork(nn.Module):
    """[B, in_features] -> the same. Each layer is x' = x0 (x . w) + b + x, where x0 is the input.

    Every x is a multiple of x0 plus the biases so far. So all layers together take one matrix
    product with x0, and then a few numbers for each sample.
    """

    def __init__(self, in_features: int, num_layers: int = 3) -> None:
        super().__init__()
        shape = whole("num_layers", num_layers), whole("in_features", in_features)
        self.w, self.b = nn.Parameter(torch.empty(shape)), nn.Parameter(torch.empty(shape))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.w, std=self.w.shape[1] ** -0.5)
        nn.init.zeros_(self.b)

    def forward(self, x: Tensor) -> Tensor:
        return x * self._multiple(self._dots(x, self.w)) + self.b.sum(0)

    def project(self, x: Tensor, weight: Tensor) -> Tensor:
        """self(x) @ weight.T, without building self(x)."""
        dots, layers = self._dots(x, torch.cat([self.w, weight])), len(self.w)
        return dots[:, layers:] * self._multiple(dots[:, :layers]) + (weight * self.b.sum(0)).sum(1)

    def _dots(self, x: Tensor, vectors: Tensor) -> Tensor:
        check_tensor("x", x, FLOATS)
        if x.ndim != 2 or x.shape[1] != self.w.shape[1]:
            raise wrong_shape("x", x, f"[B, {self.w.shape[1]}]")
        return functional.linear(x, vectors).to(x.dtype)

    def _multiple(self, dots: Tensor) -> Tensor:
        """[B, 1], from x0 . w for each layer."""
        earlier = functional.pad(self.b[:-1], (0, 0, 1, 0)).cumsum(0)
        shifts, multiple = (earlier * self.w).sum(1), torch.ones_like(dots[:, :1])
        for dot, shift in zip(dots.split(1, 1), shifts.unbind(), strict=True):
            multiple = multiple + (multiple * dot + shift)
        return multiple

    def extra_repr(self) -> str:
        return f"{self.w.shape[1]}, num_layers={len(self.w)}"
