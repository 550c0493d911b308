"""What each epoch trains with, when to stop, and which epoch to keep. There are no tensors here.

A small, noisy file is overfitted within an epoch and needs a strong prior, but such a prior keeps
true interactions from ever forming. So a small file gets a second, cautious round from the same
first weights, and the validation rows choose between the two.
"""

import math
from dataclasses import dataclass, field

from fastfm.training.metrics import Metrics
from fastfm.training.recipes import Settings
from fastfm.training.tasks import Task

# Smaller gains still count for the best epoch, but do not keep training going.
MIN_GAIN = 1e-4
# A small file still needs a few dozen steps an epoch.
STEPS_AN_EPOCH, MIN_BATCH, MAX_BATCH = 48, 8, 16384
SMALL_FILE_ROWS = 200_000

CAUTIOUS_STEPS_AN_EPOCH = 16


@dataclass
class Progress:
    """All that the loop remembers, but for tensors."""

    losses: list[float] = field(default_factory=list)
    valid: list[Metrics] = field(default_factory=list)
    best_epoch: int = 0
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

    def batch_size(self, rows: int) -> int:
        steps = CAUTIOUS_STEPS_AN_EPOCH if self.first_round else STEPS_AN_EPOCH
        return min(max(math.ceil(rows / steps), MIN_BATCH), MAX_BATCH)

    def rates_and_decays(self, settings: Settings, rows: int) -> list[tuple[float, float]]:
        """The learning rate and weight decay of each group, in the order that Settings names."""
        if self.first_round:
            pairs = zip(settings.cautious_rates, settings.cautious_l2, strict=True)
            return [(min(rate, settings.lr) * self.decay, l2 / rows) for rate, l2 in pairs]
        l2 = settings.l2 or 0.0
        return [(settings.lr * self.decay, decay) for decay in (l2, l2, 0.0, 0.0)]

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
        if merit > max(earlier, default=-math.inf):
            self.best_epoch = self.epochs

    def judge_by_loss(self, settings: Settings) -> None:
        """Without validation rows the rate still falls on a plateau, but training goes on."""
        self._decay_unless(-self.losses[-1], [-loss for loss in self.losses[:-1]], settings)

    def _decay_unless(self, merit: float, earlier: list[float], settings: Settings) -> bool:
        gained = merit > max(earlier, default=-math.inf) + MIN_GAIN
        self.decay *= 1 if gained else settings.lr_decay
        return gained

    def begin_cautious_round(self) -> None:
        self.first_round, self.stale_epochs, self.decay = self.epochs, 0, 1.0
