"""Measures what a sharded NFM sends, and times its step beside one process's.

torchrun --nproc-per-node 2 benchmarks/ranks.py [--workload criteo] [--batch 4096]
python benchmarks/ranks.py --estimate     the same count of bytes, for a billion rows
"""

import argparse
from dataclasses import replace
from statistics import fmean

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

import fastfm
from fastfm.bench import timing
from fastfm.bench.cases import BATCHES
from fastfm.bench.workloads import WORKLOADS, Workload
from fastfm.distributed.ranks import Ranks
from fastfm.environment import describe_hardware
from fastfm.training.launch import joined

ID_BYTES = NUMBER_BYTES = 4
BILLION = 10**9


def meta_model(workload: Workload) -> fastfm.NFM:
    with torch.device("meta"):
        return fastfm.NFM(workload.rows, workload.dim, sparse=True)


def expected_bytes(workload: Workload, batch: int, ranks: int) -> tuple[float, float]:
    """What a rank sends for each of its samples: ids and rows; and a ring's all-reduce."""
    model, others = meta_model(workload), (ranks - 1) / ranks
    distinct = fmean(len(workload.batch(batch, seed)[0].unique()) for seed in range(BATCHES))
    row_bytes = NUMBER_BYTES * sum(table.shape[1] for table in model.tables())
    dense = sum(map(torch.numel, model.parameters())) - sum(map(torch.numel, model.tables()))
    tables = distinct * others * (ID_BYTES + 2 * row_bytes)
    return tables / batch, 2 * others * NUMBER_BYTES * dense / batch


def estimate(batch: int) -> None:
    criteo = WORKLOADS["criteo-full"]
    scale = BILLION / criteo.rows
    sizes = tuple(round(size * scale) if size > 100_000 else size for size in criteo.categorical)
    workload = replace(criteo, categorical=sizes)
    with_adam = 3 * NUMBER_BYTES * workload.rows * (workload.dim + 1)
    for ranks in 8, 64:
        tables, dense = expected_bytes(workload, batch, ranks)
        print(
            f"{ranks} ranks, {workload.rows:,} rows: {with_adam / ranks / 1e9:.1f} GB a rank; "
            f"{tables:.0f} + {dense:.0f} bytes a sample, "
            f"{(tables + dense) * batch / 1e6:.1f} MB a step"
        )


def step_seconds(model: nn.Module, workload: Workload, batch: int, ranks: Ranks) -> float:
    """A fixed number of steps, so that every rank makes the same calls."""
    optimizer = fastfm.optim.Adagrad(model.parameters())
    step = fastfm.TrainStep(model, optimizer, binary_cross_entropy_with_logits)
    seeds = range(ranks.rank * BATCHES, (ranks.rank + 1) * BATCHES)
    batches = [workload.batch(batch, seed, ranks.device) for seed in seeds]

    def run() -> None:
        for ids, values, labels in batches:
            step(ids, values, target=labels)

    return timing.median_seconds({"step": run}, ranks.device, 0)["step"] / BATCHES


def measure(workload: Workload, batch: int, ranks: Ranks) -> None:
    timing.reset_memory()
    model = fastfm.distributed.shard(meta_model(workload))
    together = step_seconds(model, workload, batch, ranks)
    samples = (1 + timing.MIN_ROUNDS) * BATCHES * batch
    sent = ranks.each(model.ranks.sent_bytes / samples)
    if ranks.rank:
        return
    plain = fastfm.NFM(workload.rows, workload.dim, sparse=True).to(ranks.device)
    tables, dense = expected_bytes(workload, batch, ranks.size)
    print(
        f"{ranks.size} ranks, each with {describe_hardware(ranks.device)}\n"
        f"bytes a sample: {fmean(sent):.0f} for ids and rows (busiest rank {max(sent):.0f}, "
        f"expected {tables:.0f}), and {dense:.0f} for dense gradients by formula\n"
        f"a step: {together * 1e3:.1f} ms; one such process on one rank's batch, not sharded: "
        f"{step_seconds(plain, workload, batch, ranks) * 1e3:.1f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workload", choices=WORKLOADS, default="criteo")
    parser.add_argument("--batch", type=int, default=4096, help="for each rank")
    parser.add_argument("--device", help="default: a GPU for each rank, if there is one")
    parser.add_argument("--estimate", action="store_true")
    options = parser.parse_args()
    if options.estimate:
        return estimate(options.batch)
    with joined(options.device) as ranks:
        if ranks.group is None:
            parser.error("start it with torchrun, or give --estimate")
        measure(WORKLOADS[options.workload], options.batch, ranks)


if __name__ == "__main__":
    main()
