"""Checks one case against the reference, then times it beside stock PyTorch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastfm.bench import timing
from fastfm.bench.cases import ADAGRAD, BATCHES, FORWARD, Case, Setup, as_tuple, set_up
from fastfm.models import MODELS
from fastfm.ops.backend import use_backend

Step = Callable[..., tuple[Tensor, ...]]


@dataclass(frozen=True)
class Result:
    """Times are microseconds a call. None means that stock PyTorch cannot run that way."""

    case: Case
    launch: str  # "eager", or "graph" for CUDA graphs
    ours: float
    eager: float | None
    compiled: float | None
    floor: float
    zeroing: float  # The part of the floor that clears dense gradients.
    our_bytes: int
    stock_bytes: int

    @property
    def speedup(self) -> float | None:
        """Over the faster of eager and compiled."""
        stock = [time for time in (self.eager, self.compiled) if time is not None]
        return min(stock) / self.ours if stock else None


def measure(
    case: Case, device: torch.device, rates: timing.Rates, seconds: float, compile_stock: bool
) -> Iterator[Result]:
    setup = set_up(case, device)
    functions = {"ours": setup.ours, "eager": setup.stock}
    # torch.compile cannot return a sparse gradient.
    if compile_stock and not case.sparse:
        torch.compiler.reset()
        functions["compiled"] = torch.compile(setup.stock, dynamic=False)
    with torch.no_grad():
        upstream = tuple(map(torch.randn_like, as_tuple(setup.ours(*setup.batches[0]))))
    steps = {name: _step(case, setup, function, upstream) for name, function in functions.items()}

    with torch.set_grad_enabled(case.mode != FORWARD):
        _check(case, steps, setup.batches[0])
        if case.mode == ADAGRAD:
            optimizer = torch.optim.Adagrad(setup.parameters, initial_accumulator_value=0.1)
            steps = {name: _with_update(step, setup, optimizer) for name, step in steps.items()}
        runs = {name: partial(_each_batch, step, setup) for name, step in steps.items()}
        times = {"eager": timing.median_seconds(runs, device, seconds)}
        # Coalescing a sparse gradient waits for the GPU, in a way that as_cuda_graph cannot see.
        if device.type == "cuda" and case.mode != ADAGRAD:
            captured = {name: timing.as_cuda_graph(run) for name, run in runs.items()}
            graphs = {name: graph for name, graph in captured.items() if graph is not None}
            if "ours" in graphs:
                times["graph"] = timing.median_seconds(graphs, device, seconds)
        peaks = {
            name: timing.peak_bytes(partial(step, *setup.batches[0]), device)
            for name, step in steps.items()
        }

    work = setup.work
    zeroing = 1e6 * work.zeroed_bytes / rates.zeroed_bytes
    floor = zeroing + 1e6 * (work.moved_bytes / rates.copied_bytes + work.flops / rates.flops)
    our_bytes = peaks.pop("ours")
    for launch, totals in times.items():
        each = {name: total / BATCHES * 1e6 for name, total in totals.items()}
        calls = each["ours"], each.get("eager"), each.get("compiled")
        yield Result(case, launch, *calls, floor, zeroing, our_bytes, min(peaks.values()))


def _step(
    case: Case, setup: Setup, function: Callable[..., Any], upstream: tuple[Tensor, ...]
) -> Step:
    """One call of the pass. It returns the results, then any gradients."""
    if case.mode == FORWARD:
        return lambda *batch: as_tuple(function(*batch))

    def forward_and_backward(*batch: Tensor) -> tuple[Tensor, ...]:
        results = as_tuple(function(*batch))
        return *results, *torch.autograd.grad(results, setup.parameters or batch, upstream)

    return forward_and_backward


def _with_update(step: Step, setup: Setup, optimizer: torch.optim.Optimizer) -> Step:
    def update(*batch: Tensor) -> tuple[Tensor, ...]:
        gradients = step(*batch)[-len(setup.parameters) :]
        for parameter, gradient in zip(setup.parameters, gradients, strict=True):
            parameter.grad = gradient
        with torch.sparse.check_sparse_tensor_invariants(False):
            optimizer.step()
        optimizer.zero_grad()
        return ()

    return update


def _each_batch(step: Step, setup: Setup) -> None:
    for batch in setup.batches:
        step(*batch)


def _check(case: Case, steps: dict[str, Step], batch: tuple[Tensor, ...]) -> None:
    with use_backend("reference"):
        expected = steps["ours"](*batch)
    exact = case.dtype in ("float32", "float64")
    # A ReLU that rounding tips over changes a gradient by more than rounding.
    has_relu = case.subject in MODELS or case.subject.startswith("se_")
    tolerance = max(1e-4 if exact else 1e-2, has_relu * (1e-2 if exact else 0.3))
    for name, step in steps.items():
        # In 16 bits, stock PyTorch is far from the reference by its own rounding.
        if name == "ours" or exact:
            for got, want in zip(step(*batch), expected, strict=True):
                if not _norm(got - want) <= tolerance * _norm(want):
                    raise RuntimeError(f"{name} differs from the reference on {case}")


def _norm(tensor: Tensor) -> float:
    entries = tensor.coalesce().values() if tensor.is_sparse else tensor
    return float(torch.linalg.vector_norm(entries.detach().float()))
