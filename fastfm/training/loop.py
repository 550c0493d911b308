"""The one training loop."""

import copy
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from fastfm import optim
from fastfm.data.samples import Samples
from fastfm.distributed.ranks import ranks_of
from fastfm.models import Model
from fastfm.training import loader
from fastfm.training.metrics import format_metrics
from fastfm.training.recipes import Pace, Settings
from fastfm.training.schedule import SMALL_FILE_ROWS, Progress
from fastfm.training.scoring import DIVERGED, evaluate, fitting
from fastfm.training.step import TrainStep
from fastfm.training.tasks import Task, mean

log = logging.getLogger(__name__)

# L2 needs dense gradients, so unless it is asked for, only tables up to this size get it.
SMALL_TABLE_NUMBERS = 1 << 22
# Reading the loss waits for the GPU.
STEPS_BETWEEN_CHECKS = 256


@contextmanager
def seeded(device: torch.device, *seeds: int) -> Iterator[int]:
    """Seeds torch's generators, and puts them back after. Gives a seed for other uses."""
    seed, other = np.random.SeedSequence(seeds).generate_state(2).tolist()
    with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield other


class Trainer:
    """Each epoch draws its random numbers from the seed and its own number, so runs can resume."""

    def __init__(self, model: Model, task: Task, settings: Settings, seed: int) -> None:
        self.model, self.task, self.settings, self.seed = model, task, settings, seed
        self.progress = Progress()
        self.best_weights: dict[str, Tensor] = {}
        self._step: TrainStep | None = None
        linear = next(model.linear.parameters()) if model.has_linear_table else None
        tables = set(model.tables())
        others = [parameter for parameter in model.parameters() if parameter not in tables]
        groups = [
            [] if linear is None else [linear],
            [table for table in model.tables() if table is not linear],
            [parameter for parameter in others if parameter.ndim > 1],
            [parameter for parameter in others if parameter.ndim <= 1],
        ]
        self.optimizer = optim.Adam([{"params": group} for group in groups], lr=settings.lr)
        numbers = sum(ranks_of(model).each(sum(map(torch.numel, tables))))
        if settings.l2 is None and numbers > SMALL_TABLE_NUMBERS:
            self.settings = replace(settings, l2=0.0)
        self._first_weights = (
            copy.deepcopy(model.state_dict()) if self.settings.l2 is None else None
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_step": None}  # It may hold CUDA graphs.

    @property
    def has_converged(self) -> bool:
        return self.progress.stale_epochs >= self.settings.patience

    def fit(
        self,
        train: Samples,
        valid: Samples | None,
        after_epoch: Callable[["Trainer"], None] | None = None,
    ) -> None:
        """With validation samples it may stop early, and ends on the best epoch's weights."""
        progress = self.progress
        train = loader.placed(train, self.model.bias.device)
        while progress.epochs < self.settings.epochs and not self.has_converged:
            self._epoch(train)
            report = f"epoch {progress.epochs:>3}  train loss {progress.losses[-1]:.4f}"
            if valid is None:
                progress.judge_by_loss(self.settings)
            else:
                self._validate(valid)
                report += f"  valid {format_metrics(progress.valid[-1])}"
            if self.has_converged and self._restart_cautiously(len(train)):
                report += "\nthe rows are few, so a second round tries L2 and a lower rate"
            if after_epoch is not None:
                after_epoch(self)
            log.info(report)
        if self.best_weights:
            self.model.load_state_dict(self.best_weights)
            kept = progress.best_epoch or "0, the model as it came: no epoch improved on it"
            log.info(f"keeping epoch {kept}")

    def partial_fit(self, train: Samples) -> None:
        """One epoch. The tables may have grown since the last."""
        for table in self.model.tables():
            state = self.optimizer.state.get(table, {})
            for name, moment in state.items():
                if moment.ndim and len(moment) < len(table):
                    state[name] = functional.pad(moment, (0, 0, 0, len(table) - len(moment)))
        self._epoch(loader.placed(train, self.model.bias.device))

    def compete_with_start(self, valid: Samples) -> None:
        """Makes the model as it is now epoch 0."""
        self.progress.valid_before = evaluate(self.model, self.task, valid)
        self.keep_weights()

    def _validate(self, valid: Samples) -> None:
        metrics = evaluate(self.model, self.task, valid)
        self.progress.judge(metrics, self.task, len(valid), self.settings)
        if self.progress.best_epoch == self.progress.epochs:
            self.keep_weights()

    def keep_weights(self) -> None:
        for name, weight in self.model.state_dict().items():
            if name not in self.best_weights:
                self.best_weights[name] = torch.empty_like(weight, device="cpu")
            self.best_weights[name].copy_(weight)

    def _restart_cautiously(self, rows: int) -> bool:
        if self._first_weights is None or self.progress.first_round or rows >= SMALL_FILE_ROWS:
            return False
        self.model.load_state_dict(self._first_weights)
        self.optimizer.state.clear()
        self.progress.begin_cautious_round()
        return True

    def _set_options(self, rows: int, size: int) -> None:
        options = self.progress.rates_and_decays(self.settings, rows)
        least = self.settings.least_batch
        for group, (rate, decay) in zip(self.optimizer.param_groups, options, strict=True):
            group.update(lr=rate * math.sqrt(min(rows / least, 1)), weight_decay=decay)
        pace = Pace([rate for rate, _ in options], max(size, least))
        self.progress.paces.append(asdict(pace))
        # L2 is to decay whole tables, and a sparse gradient would decay only its own rows.
        sparse = not self.optimizer.param_groups[0]["weight_decay"]
        for module in self.model.modules():
            if isinstance(module, nn.Embedding) and module.sparse != sparse:
                module.sparse, self._step = sparse, None  # Its graphs have the other kind.

    def _even_batch_size(self, rows: int) -> int:
        """A last batch of a few rows would be the noisiest step, just before validation."""
        steps = math.ceil(rows / fitting(self.model, self.progress.batch_size(self.settings, rows)))
        return math.ceil(rows / steps)

    def _epoch(self, train: Samples) -> None:
        progress, device, rows = self.progress, self.model.bias.device, len(train)
        ranks = ranks_of(self.model)
        size = min(self.settings.batch_size or self._even_batch_size(rows), rows)
        total = torch.zeros((), dtype=torch.float64, device=device)
        start, epoch = time.perf_counter(), progress.epochs + 1
        if progress.mean_weight is None:
            progress.mean_weight = 1.0 if train.weights is None else mean(train.weights.cpu(), None)
        unit = progress.mean_weight
        self._set_options(rows, size)
        step = self._step = self._step or TrainStep(self.model, self.optimizer, self.task.loss)
        self.model.train()
        with seeded(device, self.seed, epoch) as seed, torch.enable_grad():
            generator = torch.Generator().manual_seed(seed)
            order = map(ranks.share, loader.shuffled(rows, size, generator))
            if ranks.rank:  # All ranks shuffle alike, but each drops out by itself.
                torch.manual_seed(seed + ranks.rank)
            # The bar shows only on a terminal, and only if the epoch is slow.
            quiet = None if log.isEnabledFor(logging.INFO) else True
            bar = tqdm(
                order, f"epoch {epoch}", math.ceil(rows / size), False, disable=quiet, delay=1
            )
            unused = _unused_norms(self.model)
            for i, batch in enumerate(loader.batches(train, bar, device), 1):
                weight = None if batch.weights is None else batch.weights / unit
                loss = step(*batch.inputs, target=batch.labels, weight=weight)
                if len(batch):
                    total.add_(loss, alpha=len(batch))
                while unused:
                    norm, momentum = unused.pop()
                    norm.momentum = momentum
                if i % STEPS_BETWEEN_CHECKS == 0 and not ranks.sum(total).isfinite():
                    break
        total = ranks.sum(total)
        if not total.isfinite():
            raise FloatingPointError(DIVERGED)
        progress.losses.append(float(total) / rows)
        progress.samples += rows
        progress.seconds += time.perf_counter() - start


def _unused_norms(model: Model) -> list[tuple[Any, float | None]]:
    """Makes them take their first batch's statistics whole. Returns the momenta to put back.

    Their variance starts at 1, and that of fresh pairs is a millionth of it. It would take over a
    hundred steps to get there, and until then the model would predict without its layers.
    """
    norms = [m for m in model.modules() if isinstance(m, nn.BatchNorm1d)]
    unused = [(norm, norm.momentum) for norm in norms if not norm.num_batches_tracked]
    for norm, _ in unused:
        norm.momentum = 1.0
    return unused
