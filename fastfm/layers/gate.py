"""Layers that weigh a sample's fields by squeeze and excitation (Hu, Shen and Sun, 2018)."""

import torch
from torch import Tensor, nn

from fastfm import ops
from fastfm.ops.checks import whole, wrong_shape


class SEWeights(nn.Module):
    """The weights of the gate s = relu(relu(mean_k(x) @ w1.T) @ w2.T), [B, F].

    The hidden layer has num_fields // reduction units, and at least 2.
    """

    def __init__(self, num_fields: int, reduction: int = 3) -> None:
        super().__init__()
        fields = whole("num_fields", num_fields)
        hidden = max(2, fields // whole("reduction", reduction))
        self.w1 = nn.Parameter(torch.empty(hidden, fields))
        self.w2 = nn.Parameter(torch.empty(fields, hidden))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        # A closed ReLU passes no gradient, and so stays closed. Of two opposite hidden units one is
        # open, whatever the input, and with w2 positive so is every gate.
        hidden, fields = self.w1.shape
        pairs = hidden // 2
        self.w1.normal_(std=(2 / fields) ** 0.5)
        self.w1[pairs : 2 * pairs] = -self.w1[:pairs]
        self.w2.uniform_(0.5 / hidden, 3.5 / hidden)

    def check(self, x: Tensor) -> None:
        """Names x, where the op would blame the weights."""
        fields = self.w2.shape[0]
        if isinstance(x, Tensor) and x.shape[1:2] != (fields,):
            raise wrong_shape("x", x, f"[B, num_fields, K] with num_fields = {fields}")

    def extra_repr(self) -> str:
        return f"num_fields={self.w1.shape[1]}, hidden={self.w1.shape[0]}"


class SqueezeExcitation(SEWeights):
    """[B, F, K] -> [B, F, K]: each field times its gate, s_i x_i."""

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        return ops.se_reweight(x, self.w1, self.w2)


class SEFM(SEWeights):
    """[B, F, K] -> [B]: the FM of the fields s_i x_i. The keywords are those of `ops.se_fm`."""

    def forward(
        self,
        x: Tensor,
        first: Tensor | None = None,
        *,
        project: Tensor | None = None,
        gate_bias: Tensor | None = None,
        return_gate: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        self.check(x)
        return ops.se_fm(
            x,
            self.w1,
            self.w2,
            project=project,
            gate_bias=gate_bias,
            first=first,
            return_gate=return_gate,
        )
