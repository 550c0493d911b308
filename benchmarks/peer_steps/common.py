"""What the peers' modules share: the batches, our training step and the timing."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

import fastfm
from fastfm.bench import timing
from fastfm.bench.cases import BATCHES, FIELD_AWARE
from fastfm.bench.timing import Run
from fastfm.bench.workloads import Workload, workload_named
from fastfm.models import MODELS

CPU = torch.device("cpu")
HIDDEN, DEEP_HIDDEN, ATTENTION_DIM, CROSS_LAYERS = (128, 128), (256, 128), 16, 3  # our defaults
FIELD_AWARE_DIM = 4  # the default of libFFM, xLearn and DeepCTR-Torch
LR = 0.01
INIT_STD = 0.01


@dataclass(frozen=True)
class Task:
    name: str
    batch: int
    device: torch.device
    seconds: float

    @property
    def workload(self) -> Workload:
        return workload_named(self.name)

    @cached_property
    def batches(self) -> list[tuple[Tensor, ...]]:
        """Global ids [B, F], values [B, F], labels [B]."""
        return [self.workload.batch(self.batch, seed, self.device) for seed in range(BATCHES)]

    def dim_of(self, model: str) -> int:
        return FIELD_AWARE_DIM if model.lower() in FIELD_AWARE else self.workload.dim

    def local(self, ids: Tensor) -> Tensor:
        """Ids [B, F] that count from 0 in each field."""
        sizes = ids.new_tensor(self.workload.field_sizes)
        return ids - (sizes.cumsum(0) - sizes)


@dataclass(frozen=True)
class Result:
    """Microseconds a batch. `device` is where both sides ran."""

    ours_us: float
    peer_us: float
    note: str
    device: torch.device


def each_batch(step: Callable[..., object], batches: Iterable[Sequence[Tensor]]) -> Run:
    """The batches are made here, so that no side is timed converting them."""
    ready = list(batches)

    def run() -> None:
        for batch in ready:
            step(*batch)

    return run


def our_training(task: Task, name: str) -> Run:
    workload = task.workload
    fields = len(workload.field_sizes)
    model = MODELS[name.lower()](workload.rows, task.dim_of(name), num_fields=fields, sparse=True)
    optimizer = fastfm.optim.Adagrad(model.to(task.device).parameters(), lr=LR)
    step = fastfm.TrainStep(model, optimizer, functional.binary_cross_entropy_with_logits)
    return each_batch(lambda ids, values, labels: step(ids, values, target=labels), task.batches)


def dense_training(task: Task, model: nn.Module, id_dtype: torch.dtype) -> Run:
    """For a model that takes each field's own ids, gives probabilities and has dense gradients."""
    can_fuse = task.device.type == "cpu" or torch.__version__ >= "2.13"
    options = {"fused": True} if can_fuse else {"foreach": True}
    optimizer = torch.optim.Adagrad(model.to(task.device).parameters(), lr=LR, **options)
    return peer_training(task, model, id_dtype, optimizer)


def peer_training(
    task: Task, model: nn.Module, id_dtype: torch.dtype, optimizer: torch.optim.Optimizer
) -> Run:
    def step(ids: Tensor, labels: Tensor) -> None:
        functional.binary_cross_entropy(model(ids).view(-1), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return each_batch(step, ((task.local(ids).to(id_dtype), y) for ids, _, y in task.batches))


def compare(task: Task, ours: Run, peer: Run, note: str) -> Result:
    seconds = timing.median_seconds({"ours": ours, "peer": peer}, task.device, task.seconds)
    ours_us, peer_us = (1e6 * seconds[side] / BATCHES for side in ("ours", "peer"))
    return Result(ours_us, peer_us, note, task.device)


def step_title(model: str) -> str:
    return f"{model} step" + f", K = {FIELD_AWARE_DIM}" * (model.lower() in FIELD_AWARE)
