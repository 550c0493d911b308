"""What each epoch trains with, when to stop, and which epoch to keep. There are no tensors here.

A small, noisy file is overfitted within an epoch and needs a strong prior, but such a prior keeps
true interactions from ever forming. So a small file gets a second, cautious round from the same
first weights, and the validation rows choose between the two.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from fastfm.training.metrics import Metrics
from fastfm.training.recipes import Pace, Settings
from fastfm.training.tasks import Task

# Smaller gains still count for the best epoch, but do not keep training going.
MIN_GAIN = 1e-4
# A small file still needs a few dozen steps an epoch.
STEPS_AN_EPOCH, MAX_BATCH = 48, 16384
SMALL_FILE_ROWS = 200_000

CAUTIOUS_STEPS_AN_EPOCH = 16
# The linear table's penalty eases with each cautious epoch, so that stopping early also tunes it.
EASING, MOST_EASING = 0.9, 0.2


@dataclass
class Progress:
    """All that the loop remembers, but for tensors."""

    losses: list[float] = field(default_factory=list)
    valid: list[Metrics] = field(default_factory=list)
    # Of a model that was trained before. It is kept, as epoch 0, unless some epoch beats it.
    valid_before: Metrics | None = None
    best_epoch: int = 0
    paces: list[dict[str, Any]] = field(default_factory=list)
    stale_epochs: int = 0
    decay: float = 1.0
    # The epochs of the first round, once the cautious one has begun.
    first_round: int = 0
    mean_weight: float | None = None
    samples: int = 0
    seconds: float = 0.0

    @property
    def epochs(self) -> int:
        return len(self.losses)

    @property
    def best_valid(self) -> Metrics:
        return [self.valid_before or {}, *self.valid][self.best_epoch]

    @property
    def kept_pace(self) -> Pace:
        return Pace(**self.paces[self.best_epoch - 1])

    def batch_size(self, settings: Settings, rows: int) -> int:
        steps = CAUTIOUS_STEPS_AN_EPOCH if self.first_round else STEPS_AN_EPOCH
        return max(min(math.ceil(rows / steps), MAX_BATCH), settings.least_batch)

    def rates_and_decays(self, settings: Settings, rows: int) -> list[tuple[float, float]]:
        """The learning rate and weight decay of each group, in the order of Pace."""
        if self.first_round:
            rates = [min(rate, settings.lr) for rate in settings.cautious_rates]
            decays = [x / rows for x in settings.cautious_l2]
            decays[0] *= max(EASING ** (self.epochs - self.first_round), MOST_EASING)
        else:
            rates = settings.rates or [settings.lr] * 4
            mild = [x / max(rows, SMALL_FILE_ROWS) for x in settings.mild_l2]
            decays = [*(mild if settings.l2 is None else [settings.l2] * 2), 0.0, 0.0]
        return [(rate * self.decay, x) for rate, x in zip(rates, decays, strict=True)]

    def judge(self, metrics: Metrics, task: Task, rows: int, settings: Settings) -> None:
        """Takes the last epoch's metrics on so many validation rows."""
        self.valid.append(metrics)
        # On few rows the first round often wins by luck, so it must win by a margin.
        favour = 1 - min(0.02, 20 / rows)
        *earlier, merit = (
            task.merit(x, rows, favour if 0 < self.first_round <= i else 1)
            for i, x in enumerate(self.valid)
        )
        gained = self._decay_unless(merit, earlier[self.first_round :], settings)
        self.stale_epochs = 0 if gained else self.stale_epochs + 1
        if self.valid_before is not None:
            earlier.append(task.merit(self.valid_before, rows))
        if merit > max(earlier, default=-math.inf):
            self.best_epoch = self.epochs

    def judge_by_loss(self, settings: Settings) -> None:
        """Without validation rows the rate still falls on a plateau, but training goes on."""
        self._decay_unless(-self.losses[-1], [-loss for loss in self.losses[:-1]], settings)

    def _decay_unless(self, merit: float, earlier: list[float], settings: Settings) -> bool:
        gained = merit > max(earlier, default=-math.inf) + MIN_GAIN
        self.decay *= settings.epoch_decay * (1 if gained else settings.lr_decay)
        return gained

    def begin_cautious_round(self) -> None:
        self.first_round, self.stale_epochs, self.decay = self.epochs, 0, 1.0
