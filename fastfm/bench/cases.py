"""What gets timed: an op or a model, in one pass, on one workload."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastfm import ops
from fastfm.bench import stock
from fastfm.bench.workloads import WORKLOADS
from fastfm.models import MODELS

# Rotating them keeps the cache from being what is measured.
BATCHES = 8

FORWARD, DENSE, SPARSE, ADAGRAD = "forward", "backward", "sparse backward", "sparse + Adagrad"
PASSES = {
    "bi_interaction": (FORWARD, DENSE),
    "embedding": (FORWARD, DENSE, SPARSE),
    "embedding_bag": (FORWARD, DENSE, SPARSE, ADAGRAD),
    "lookup_bi_interaction": (FORWARD, DENSE, SPARSE, ADAGRAD),
    **dict.fromkeys(MODELS, (FORWARD, DENSE, SPARSE, ADAGRAD)),
}


@dataclass(frozen=True)
class Case:
    subject: str
    mode: str  # Each pass includes the forward.
    workload: str
    batch: int
    dtype: str = "float32"

    @property
    def sparse(self) -> bool:
        return self.mode in (SPARSE, ADAGRAD)


@dataclass(frozen=True)
class Work:
    """What any implementation has to do."""

    moved_bytes: float
    zeroed_bytes: float = 0
    flops: float = 0


@dataclass(frozen=True)
class Setup:
    ours: Callable[..., Any]
    stock: Callable[..., Any]
    batches: list[tuple[Tensor, ...]]
    parameters: list[Tensor]
    work: Work


def set_up(case: Case, device: torch.device) -> Setup:
    torch.manual_seed(0)
    build = _set_up_interaction if case.subject == "bi_interaction" else _set_up_lookup
    return build(case, device, getattr(torch, case.dtype))


def _set_up_interaction(case: Case, device: torch.device, dtype: torch.dtype) -> Setup:
    workload = WORKLOADS[case.workload]
    shape = case.batch, len(workload.field_sizes), workload.dim
    batches: list[tuple[Tensor, ...]] = [
        (torch.randn(shape, device=device, dtype=dtype, requires_grad=True),)
        for _ in range(BATCHES)
    ]
    x = batches[0][0]
    one_way = x.nbytes + x[:, 0].nbytes
    moved = one_way if case.mode == FORWARD else 2 * one_way + x.nbytes
    return Setup(ops.bi_interaction, stock.bi_interaction, batches, [], Work(moved))


def _set_up_lookup(case: Case, device: torch.device, dtype: torch.dtype) -> Setup:
    workload = WORKLOADS[case.workload]
    drawn = (workload.batch(case.batch, seed, device) for seed in range(BATCHES))
    batches: list[tuple[Tensor, ...]] = [(ids, values.to(dtype)) for ids, values, _ in drawn]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    multiplies = 0
    if case.subject in MODELS:
        model = MODELS[case.subject](workload.rows, workload.dim, sparse=case.sparse)
        model.to(device, dtype)
        tables: list[Tensor] = [*model.tables()]
        parameters: list[Tensor] = [*model.parameters()]
        ours, theirs = model, partial(stock.logits, model)
        multiplies = sum(m.weight.numel() for m in model.modules() if isinstance(m, nn.Linear))
    else:
        widths = [workload.dim, 1] if case.subject == "lookup_bi_interaction" else [workload.dim]
        parameters = tables = [
            nn.Parameter(torch.empty(workload.rows, width, device=device, dtype=dtype))
            for width in widths
        ]
        ours, theirs = (_over(getattr(s, case.subject), tables, case.sparse) for s in (ops, stock))
    for table in tables:
        nn.init.normal_(table, std=0.05)

    work = _lookup_work(case, ours, batches[0], tables, multiplies)
    return Setup(ours, theirs, batches, parameters, work)


def _over(op: Callable[..., Any], tables: list[Tensor], sparse: bool) -> Callable[..., Any]:
    weight = tables[0]
    keywords = {"linear": tables[1]} if len(tables) > 1 else {}
    return lambda ids, values: op(ids, weight, values, sparse=sparse, **keywords)


def _lookup_work(
    case: Case,
    ours: Callable[..., Any],
    batch: tuple[Tensor, ...],
    tables: list[Tensor],
    multiplies: int,
) -> Work:
    """Ids, values and results move once each way, and each distinct row once for each use."""
    with torch.no_grad():
        results = as_tuple(ours(*batch))
    one_way = sum(tensor.nbytes for tensor in (*batch, *results))
    rows = batch[0].unique().numel() * sum(table[0].nbytes for table in tables)
    flops = 2 * case.batch * multiplies
    if case.mode == FORWARD:
        return Work(one_way + rows, flops=flops)
    # Adagrad reads the gradient, and reads and writes both the row and its accumulator.
    row_moves = 2 + 5 * (case.mode == ADAGRAD)
    zeroed = 0 if case.sparse else sum(table.nbytes for table in tables)
    return Work(2 * one_way + row_moves * rows, zeroed, 3 * flops)


def as_tuple(results: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)
