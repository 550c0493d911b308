"""Our optimisers, each beside torch's namesake or its rule written out."""

from functools import partial

import pytest
import torch
from torch import nn

from fastfm import optim


class PlainRowwise(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                grad = p.grad.to_dense().reshape(len(p), -1)
                total = self.state[p].setdefault("sum", p.new_zeros(len(p), 1))
                total += grad.square().mean(1, keepdim=True)
                p -= group["lr"] * (grad / (total.sqrt() + 1e-10)).view_as(p)


# SparseAdam adds eps before the bias correction and Adam after it, so here it is too small to show.
RULES = {
    "sgd": (optim.SGD, torch.optim.SGD),
    "adagrad": (optim.Adagrad, torch.optim.Adagrad),
    "rowwise": (partial(optim.Adagrad, rowwise=True), PlainRowwise),
    "adam": (partial(optim.Adam, eps=1e-20), partial(torch.optim.SparseAdam, eps=1e-20)),
}
each_rule = pytest.mark.parametrize("rule", RULES)


def ours(rule, parameters, lr=0.05, **options):
    return RULES[rule][0](parameters, lr=lr, **options)


def twins(*shape, dtype=torch.float64, device="cpu"):
    """A parameter, and its copy in float64 on the CPU."""
    start = torch.randn(shape).to(dtype)
    return nn.Parameter(start.to(device, copy=True)), nn.Parameter(start.double().clone())


def sparse_gradient(parameter, entries, used_rows=None):
    """Uncoalesced, with skewed ids. In float64, but exact in the parameter's dtype."""
    rows = (torch.rand(entries) ** 3 * (used_rows or len(parameter))).long()
    # Sums stay far from 0, where Adagrad and Adam would blow rounding up into a full step.
    sign = torch.randn(parameter.shape).sign()[rows]
    values = (sign * (0.5 + torch.rand_like(sign))).to(parameter.dtype).double()
    return torch.sparse_coo_tensor(rows[None], values, parameter.shape, check_invariants=True)


def give(gradient, *parameters):
    for parameter in parameters:
        parameter.grad = gradient.to(parameter.device, parameter.dtype, copy=True)


def assert_same(got, want, tolerance=1e-9):
    torch.testing.assert_close(got.detach().cpu().double(), want.detach(), rtol=0, atol=tolerance)
