"""FBGEMM's table-batched embedding: lookup, backward and Adagrad on the rows.

Its backward includes the update. Both sides start from the same tables and upstream gradients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import fastfm
from fastfm.bench import stock, timing
from fastfm.bench.cases import as_tuple
from fastfm.bench.timing import Run
from peer_steps.common import CPU, INIT_STD, LR, Result, Task, compare, each_batch

ALIGNMENT = 4  # Its rows are a multiple of this wide, so a linear weight needs padding.
EPS = 1e-10


@dataclass(frozen=True)
class Config:
    per_field: bool = False  # a table for each field
    pooled: bool = True  # It weighs the rows by the values only when it pools them.
    rowwise: bool = False
    int32: bool = False
    joined: bool = False  # The linear weight is a further column of the embedding's row.
    compiled: bool = False  # the Bi-Interaction

    def __str__(self) -> str:
        words = {
            "row-wise Adagrad on both sides" if self.rowwise else "exact Adagrad": True,
            "a table a field" if self.per_field else "one table": True,
            "unpooled": not self.pooled,
            "int32 ids": self.int32,
            "linear weight in the embedding's row": self.joined,
            "no bounds check": True,
        }
        return ", ".join(text for text, applies in words.items() if applies)


@dataclass(frozen=True)
class Side:
    """`forward(*prepare(ids, values))` gives the results. Only `forward` is timed."""

    prepare: Callable[[Tensor, Tensor], Sequence[Tensor]]
    forward: Callable[..., Any]
    update: Callable[[], None] = lambda: None


def _table(task: Task, config: Config, weight: Tensor) -> nn.Module:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    sizes = task.workload.field_sizes if config.per_field else (len(weight),)
    place = tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
    if weight.is_cuda:
        place = tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA
    weight = functional.pad(weight, (0, -weight.shape[1] % ALIGNMENT))
    rules = tbe.OptimType
    table = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(size, weight.shape[1], *place) for size in sizes],
        optimizer=rules.EXACT_ROWWISE_ADAGRAD if config.rowwise else rules.EXACT_ADAGRAD,
        learning_rate=LR,
        eps=EPS,
        pooling_mode=tbe.PoolingMode.SUM if config.pooled else tbe.PoolingMode.NONE,
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
        embedding_table_index_type=_id_dtype(config),
        embedding_table_offset_type=_id_dtype(config),
        device=weight.device,
    )
    for target, source in zip(table.split_embedding_weights(), weight.split(sizes), strict=True):
        target.copy_(source)
    return table


def _id_dtype(config: Config) -> torch.dtype:
    return torch.int32 if config.int32 else torch.int64


def _bags(task: Task, config: Config, size: int, ids: Tensor, values: Tensor) -> list[Tensor]:
    """Ids [B * F], offsets and values [B * F], in bags of `size`, table after table."""
    if config.per_field:
        ids, values = task.local(ids).T, values.T
    dtype = _id_dtype(config)
    offsets = torch.arange(0, ids.numel() + 1, size, dtype=dtype, device=ids.device)
    return [ids.flatten().to(dtype), offsets, values.flatten()]


def _peer_sum(task: Task, config: Config, weight: Tensor) -> Side:
    table, fields = _table(task, config, weight), len(task.workload.field_sizes)
    if not config.per_field:
        return Side(partial(_bags, task, config, fields), table)
    return Side(
        partial(_bags, task, config, 1),
        lambda *bags: table(*bags).view(task.batch, fields, -1).sum(1),
    )


def _peer_fm(task: Task, config: Config, weight: Tensor, linear: Tensor) -> Side:
    batch, fields, dim = task.batch, len(task.workload.field_sizes), task.workload.dim
    table = _table(task, config, torch.cat([weight, linear], 1) if config.joined else weight)
    pooled = replace(config, pooled=True)
    first = None if config.joined else _peer_sum(task, pooled, linear)

    def interact(rows: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        if not config.pooled:
            rows = rows * values.unsqueeze(1)
        if config.per_field and not config.pooled:
            rows = rows.view(fields, batch, -1).transpose(0, 1)
        else:
            rows = rows.view(batch, fields, -1)
        if config.joined:
            return stock.bi_interaction(rows[..., :dim]), rows[..., dim].sum(1)
        return (stock.bi_interaction(rows),)

    interaction = torch.compile(interact, dynamic=False) if config.compiled else interact

    def prepare(ids: Tensor, values: Tensor) -> list[Tensor]:
        return [
            *_bags(task, config, 1, ids, values),
            *(first.prepare(ids, values) if first else ()),
        ]

    def forward(ids: Tensor, offsets: Tensor, values: Tensor, *bags: Tensor) -> tuple[Tensor, ...]:
        results = interaction(table(ids, offsets, values if config.pooled else None), values)
        return (*results, first.forward(*bags)[:, 0]) if first else results

    return Side(prepare, forward)


def _ours(op: Callable[..., Any], rowwise: bool, tables: Sequence[Tensor]) -> Side:
    weight, *others = parameters = [nn.Parameter(table.clone()) for table in tables]
    keywords = {"linear": others[0]} if others else {}
    optimizer = fastfm.optim.Adagrad(parameters, lr=LR, eps=EPS, rowwise=rowwise)

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return Side(
        lambda ids, values: (ids, values),
        lambda ids, values: op(ids, weight, values, sparse=True, **keywords),
        update,
    )


def _run(task: Task, side: Side, expected: Sequence[Tensor], upstream: Sequence[Tensor]) -> Run:
    """Checks the first batch's results, so that a wrong layout cannot win."""
    batches = [side.prepare(ids, values) for ids, values, _ in task.batches]
    for got, want in zip(as_tuple(side.forward(*batches[0])), expected, strict=True):
        torch.testing.assert_close(got.detach(), want, rtol=1e-3, atol=1e-5)

    def step(*batch: Tensor) -> None:
        torch.autograd.backward(as_tuple(side.forward(*batch)), upstream)
        side.update()

    return each_batch(step, batches)


def _fastest(
    build: Callable[[Config], Run], config: Config, options: Sequence[str], device: torch.device
) -> tuple[Config, Run]:
    """Flips one option at a time and keeps what is faster, until no flip is left to try."""
    run, tried = build(config), {config}
    while True:
        flips = (replace(config, **{name: not getattr(config, name)}) for name in options)
        rival = next((flip for flip in flips if flip not in tried), None)
        if rival is None:
            return config, run
        tried.add(rival)
        runs = {"best": run, "rival": build(rival)}
        seconds = timing.median_seconds(runs, device, budget=0.2)
        # Without a margin, noise would keep the search going.
        if seconds["rival"] < 0.97 * seconds["best"]:
            config, run = rival, runs["rival"]
        del runs


def _compare(
    task: Task,
    op: Callable[..., Any],
    peer: Callable[..., Side],
    widths: Sequence[int],
    start: Config,
    options: Sequence[str],
) -> tuple[Result, Config]:
    import fbgemm_gpu

    if fbgemm_gpu.__variant__ == "cpu":
        task = replace(task, device=CPU)
    rows = task.workload.rows
    tables = [torch.randn(rows, width, device=task.device).mul_(INIT_STD) for width in widths]
    ids, values, _ = task.batches[0]
    with torch.no_grad():
        expected = as_tuple(_ours(op, True, tables).forward(ids, values))
    upstream = [torch.randn_like(result) for result in expected]
    run = partial(_run, task, expected=expected, upstream=upstream)

    config, fastest = _fastest(lambda c: run(peer(task, c, *tables)), start, options, task.device)
    ours = run(_ours(op, config.rowwise, tables))
    return compare(task, ours, fastest, f"on {task.device.type.upper()}, {config}"), config


def fm_rows(task: Task) -> Result:
    options = ["rowwise", "per_field", "pooled", "joined", "int32", "compiled"]
    op, widths = fastfm.ops.lookup_bi_interaction, [task.workload.dim, 1]
    # Each layout compiles anew, and past the limit torch would fall back to eager.
    with torch._dynamo.config.patch(recompile_limit=1 << len(options)):
        result, config = _compare(task, op, _peer_fm, widths, Config(compiled=True), options)
    interaction = "compiled" if config.compiled else "eager"
    return replace(result, note=f"{result.note}, {interaction} Bi-Interaction")


def pooled_sum(task: Task) -> Result:
    options = ["rowwise", "per_field", "int32"]
    op, widths = fastfm.ops.embedding_bag, [task.workload.dim]
    return _compare(task, op, _peer_sum, widths, Config(), options)[0]


JOBS = {"FM lookup and update": fm_rows, "pooled sum and update": pooled_sum}
