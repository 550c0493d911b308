"""The cross network of DCN."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastfm.ops.checks import FLOATS, check_tensor, whole, wrong_shape

Parts = Sequence[Tensor]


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
        b = self.b
        (*dots, _), (*shifts, _) = self._dots(x, self.w, b)
        return torch.addcmul(b.sum(0), x, self._multiple(dots, shifts))

    def project(self, x: Tensor, weight: Tensor) -> Tensor:
        """self(x) @ weight.T, without building self(x)."""
        (*dots, dot), (*shifts, shift) = self._dots(x, torch.cat([self.w, weight]), self.b)
        return torch.addcmul(shift, self._multiple(dots, shifts), dot)

    @staticmethod
    def _dots(x: Tensor, vectors: Tensor, b: Tensor) -> tuple[Parts, Parts]:
        """Each vector's product with x0, and with the sum of the biases before it.

        There is a part for each layer, and a last one for any vectors after the layers'.
        """
        check_tensor("x", x, FLOATS)
        if x.ndim != 2 or x.shape[1] != b.shape[1]:
            raise wrong_shape("x", x, f"[B, {b.shape[1]}]")
        layers = b.shape[0]
        sizes = [1] * layers + [vectors.shape[0] - layers]
        dots = functional.linear(x, vectors).to(x.dtype).split_with_sizes(sizes, 1)
        # Not a matrix product, which autocast would cut to 16 bits.
        shifts = (vectors.unsqueeze(1) * b).sum(2).tril(-1).sum(1)
        return dots, shifts.split_with_sizes(sizes)

    @staticmethod
    def _multiple(dots: Parts, shifts: Parts) -> Tensor:
        """[B, 1]: that of x0 in the last layer's result."""
        multiple = dots[0] + 1
        for dot, shift in zip(dots[1:], shifts[1:], strict=True):
            multiple = torch.addcmul(multiple + shift, multiple, dot)
        return multiple

    def extra_repr(self) -> str:
        return f"{self.w.shape[1]}, num_layers={len(self.w)}"
