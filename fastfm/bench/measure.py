"""Checks one case against the reference, then times it beside stock PyTorch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastfm.bench import timing
from fastfm.bench.cases import BATCHES, FORWARD, OPTIMIZER, Case, Setup, as_tuple, set_up
from fastfm.bench.updates import Step, update_steps
from fastfm.models import MODELS
from fastfm.ops.backend import use_backend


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
    functions = _functions(case, setup, compile_stock)
    with torch.no_grad():
        upstream = tuple(map(torch.randn_like, as_tuple(setup.ours(*setup.batches[0]))))
    steps = {name: _step(case, setup, function, upstream) for name, function in functions.items()}

    with torch.set_grad_enabled(case.mode != FORWARD):
        if upstream:
            _check(case, steps, setup.batches[0])
        if case.rule:
            steps = update_steps(case, setup, functions, upstream)
        runs = {name: partial(_each_batch, step, setup) for name, step in steps.items()}
        graphed = runs.pop("ours graphed", None)
        times = {"eager": timing.median_seconds(runs, device, seconds)}
        if device.type == "cuda":
            # torch's sparse updates wait for the GPU, in a way that as_cuda_graph cannot see.
            names = [name for name in runs if not (case.rule and name == "eager")]
            captured = {name: timing.as_cuda_graph(runs[name]) for name in names}
            graphs = {name: graph for name, graph in captured.items() if graph is not None}
            if "ours" in graphs:
                graphs["ours"] = graphed or graphs["ours"]
                times["graph"] = timing.median_seconds(graphs, device, seconds)
        peaks = {
            name: timing.peak_bytes(partial(steps[name], *setup.batches[0]), device)
            for name in runs
        }

    work = setup.work
    zeroing = 1e6 * work.zeroed_bytes / rates.zeroed_bytes
    floor = zeroing + 1e6 * (work.moved_bytes / rates.copied_bytes + work.flops / rates.flops)
    our_bytes = peaks.pop("ours")
    for launch, totals in times.items():
        each = {name: total / BATCHES * 1e6 for name, total in totals.items()}
        eager = min((time for name, time in each.items() if "eager" in name), default=None)
        calls = each["ours"], eager, each.get("compiled")
        yield Result(case, launch, *calls, floor, zeroing, our_bytes, min(peaks.values()))


def _functions(case: Case, setup: Setup, compile_stock: bool) -> dict[str, Step]:
    """Ours, and each way in which stock PyTorch can run the case."""
    functions = {"ours": setup.ours, "eager": setup.stock(case.sparse)}
    if setup.other_stock is not None:
        functions["eager other"] = setup.other_stock
    # A whole step may be faster with dense gradients, for which torch has fused optimisers.
    if case.rule and case.subject != OPTIMIZER and case.fits_dense_gradients:
        functions["eager dense"] = setup.stock(False)
    # torch.compile cannot return a sparse gradient.
    if compile_stock and (not case.sparse or "eager dense" in functions):
        torch.compiler.reset()
        functions["compiled"] = torch.compile(setup.stock(False), dynamic=False)
    return functions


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


def _each_batch(step: Step, setup: Setup) -> None:
    for batch in setup.batches:
        step(*batch)


def _check(case: Case, steps: dict[str, Step], batch: tuple[Tensor, ...]) -> None:
    with use_backend("reference"):
        expected = steps["ours"](*batch)
    exact = case.dtype in ("float32", "float64")
    # A ReLU that rounding tips over changes a gradient by more than rounding.
    has_relu = case.subject in MODELS or "se_" in case.subject or "attention" in case.subject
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
