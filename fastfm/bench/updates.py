"""The passes that end in an optimiser's update, with ours on one side and torch's on the other."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from fastfm import optim
from fastfm.bench.cases import OPTIMIZER, Case, Setup, as_tuple
from fastfm.ops.backend import use_backend
from fastfm.training.step import TrainStep

Step = Callable[..., Any]
Optimizer = torch.optim.Optimizer

# At a usual rate a model learns its few batches by heart. Its gradients then turn subnormal, which
# slows either side by chance.
LR = 1e-6


def update_steps(
    case: Case, setup: Setup, functions: Mapping[str, Step], upstream: tuple[Tensor, ...]
) -> dict[str, Step]:
    """A whole step for each of `functions`, of which "ours" and "eager" give sparse gradients."""
    _check_rule(case, setup.tables[0])
    labels = (upstream[0] > 0.7).to(upstream[0].dtype) if upstream else torch.empty(0)

    def backward(function: Step, *batch: Tensor) -> None:
        if case.subject == OPTIMIZER:
            setup.tables[0].grad = batch[0]
        elif isinstance(setup.ours, nn.Module):
            binary_cross_entropy_with_logits(function(*batch), labels).backward()
        else:
            torch.autograd.backward(as_tuple(function(*batch)), upstream)

    ours = getattr(optim, case.rule)(setup.parameters, LR)
    steps: dict[str, Step] = {}
    for name, function in functions.items():
        optimizers = [ours] if name == "ours" else _torch_optimizers(case, setup, name == "eager")
        steps[name] = partial(_step, partial(backward, function), optimizers)
    if isinstance(setup.ours, nn.Module):
        train = partial(TrainStep, setup.ours, ours, binary_cross_entropy_with_logits)
        steps["ours"] = partial(train(max_graphs=0), target=labels)
        if setup.tables[0].is_cuda:
            steps["ours graphed"] = partial(train(), target=labels)
    return steps


def _step(backward: Step, optimizers: Sequence[Optimizer], *batch: Tensor) -> None:
    backward(*batch)
    with torch.sparse.check_sparse_tensor_invariants(False):
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def _torch_optimizers(case: Case, setup: Setup, sparse: bool) -> list[Optimizer]:
    """Fused where torch has that, which is for dense gradients."""
    on_gpu, kind = setup.tables[0].is_cuda, getattr(torch.optim, case.rule)
    tables = set(setup.tables if sparse else ())
    dense = [parameter for parameter in setup.parameters if parameter not in tables]
    options: dict[str, Any] = {"fused": True}
    if on_gpu and case.rule == "Adam":
        options["capturable"] = True
    if on_gpu and case.rule == "Adagrad" and torch.__version__ < "2.13":
        options = {"foreach": True}
    optimizers = [kind(dense, LR, **options)] if dense else []
    if sparse:
        optimizers.append(
            (torch.optim.SparseAdam if case.rule == "Adam" else kind)(setup.tables, LR)
        )
    return optimizers


def _check_rule(case: Case, table: Tensor) -> None:
    """Two steps on a small table with many repeats, against the reference."""
    start = table.new_empty(100, table.shape[1]).normal_()
    ids = torch.randint(100, (5000,), device=table.device)
    upstream = table.new_empty(5000, table.shape[1]).uniform_()

    def change() -> Tensor:
        weight = nn.Parameter(start.clone())
        optimizer = getattr(optim, case.rule)([weight], lr=0.1)
        for _ in range(2):
            nn.functional.embedding(ids, weight, sparse=True).backward(upstream)
            optimizer.step()
        return weight.detach() - start

    with use_backend("reference"):
        expected = change()
    if not torch.allclose(change(), expected, rtol=1e-3):
        raise RuntimeError(f"our {case.rule} differs from the reference on {case}")
