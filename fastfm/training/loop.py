"""The one training loop."""

import copy
import math
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from fastfm import optim
from fastfm.data.samples import Samples
from fastfm.layers import FieldAttention, PairAttention
from fastfm.models import Model
from fastfm.models.base import PairModel
from fastfm.training.step import TrainStep
from fastfm.training.tasks import Metrics, Task, format_metrics

EVALUATION_BATCH = 16384
# Past the limits of its Triton kernels, attention holds up to `dim` numbers for each pair of fields
# in a batch. The CPU obeys this too, so that both train alike.
MAX_PAIR_NUMBERS = 1 << 29
# Smaller gains still count for the best epoch, but do not keep training going.
MIN_GAIN = 1e-4


@dataclass(frozen=True)
class Settings:
    """After each epoch without a gain the learning rate is multiplied by `lr_decay`, and after
    `patience` in a row training stops. `batch_size=None` picks one by the number of rows.
    """

    epochs: int = 100
    batch_size: int | None = None
    lr: float = 0.01
    l2: float = 0.0
    lr_decay: float = 0.5
    patience: int = 4


@dataclass(frozen=True)
class Fit:
    """The best epoch, and the validation metrics after each."""

    best_epoch: int
    history: list[Metrics]
    samples_per_second: float

    @property
    def valid(self) -> Metrics:
        return self.history[self.best_epoch - 1]


def fit(
    model: Model,
    task: Task,
    train: Samples,
    valid: Samples,
    settings: Settings,
    generator: torch.Generator,
) -> Fit:
    """Trains on samples whose labels are the task's targets, and keeps the best epoch's weights."""
    optimizer = _optimizer(model, settings)
    step = TrainStep(model, optimizer, task.loss)
    # A small file still needs a few dozen steps an epoch.
    batch_size = settings.batch_size or _fitting(model, min(max(len(train) // 48, 32), 4096))
    history: list[Metrics] = []
    best_epoch, best_merit, best_state = 0, -math.inf, {}
    stale, seconds = 0, 0.0

    for epoch in range(1, settings.epochs + 1):
        order = torch.randperm(len(train), generator=generator).to(train.ids.device)
        batches = order.split(min(batch_size, len(train)))
        start = time.perf_counter()
        loss = _train_epoch(step, train, batches, f"epoch {epoch}")
        seconds += time.perf_counter() - start
        history.append(evaluate(model, task, valid))
        print(
            f"epoch {epoch:>3}  train loss {loss:.4f}  valid {format_metrics(history[-1])}",
            file=sys.stderr,
        )

        merit = task.merit(history[-1])
        stale = 0 if merit > best_merit + MIN_GAIN else stale + 1
        if merit > best_merit:
            best_epoch, best_merit, best_state = epoch, merit, copy.deepcopy(model.state_dict())
        if stale >= settings.patience:
            break
        if stale:
            for group in optimizer.param_groups:
                group["lr"] *= settings.lr_decay

    model.load_state_dict(best_state)
    return Fit(best_epoch, history, len(history) * len(train) / seconds)


@torch.no_grad()
def evaluate(model: Model, task: Task, samples: Samples) -> Metrics:
    model.eval()
    order = torch.arange(len(samples), device=samples.ids.device)
    batches = order.split(_fitting(model, EVALUATION_BATCH))
    outputs = torch.cat([model(*samples.take(index).inputs) for index in batches])
    if not outputs.isfinite().all():
        raise FloatingPointError("training diverged; try a smaller learning rate or L2")
    return task.metrics(outputs, samples.labels)


def _fitting(model: Model, batch_size: int) -> int:
    """The batch size, or a smaller one if the model attends to very many or very wide fields."""
    attends = any(isinstance(m, FieldAttention | PairAttention) for m in model.modules())
    if not (attends and isinstance(model, PairModel)):
        return batch_size
    fields, dim = model.embedding.layout.num_fields or 1, max(16, model.embedding.embedding_dim)
    return max(1, min(batch_size, MAX_PAIR_NUMBERS // (fields**2 * dim)))


def _optimizer(model: Model, settings: Settings) -> torch.optim.Optimizer:
    tables = model.tables()
    decayed = set(tables)
    others = [parameter for parameter in model.parameters() if parameter not in decayed]
    groups: list[dict[str, Any]] = [
        {"params": tables, "weight_decay": settings.l2},
        {"params": others},
    ]
    return optim.Adam(groups, lr=settings.lr)


def _train_epoch(step: TrainStep, train: Samples, batches: tuple[Tensor, ...], title: str) -> float:
    """Returns the mean loss."""
    step.model.train()
    total = torch.zeros((), dtype=torch.float64, device=train.ids.device)
    # The bar shows only on a terminal, and only if the epoch is slow.
    for index in tqdm(batches, title, leave=False, disable=None, delay=1, unit="batch"):
        batch = train.take(index)
        total.add_(step(*batch.inputs, target=batch.labels), alpha=len(batch))
    return float(total) / len(train)
