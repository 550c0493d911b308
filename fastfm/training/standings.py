"""What a comparison found: each model's runs, and which differences are more than noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastfm.training.metrics import Metrics

# The scored rows fall into so many groups, for a jackknife.
GROUPS = 20
# How often a table of equally good models may call any of them behind.
FALSE_ALARMS = 0.05


@dataclass(frozen=True)
class Run:
    """`metrics` are on the `rows` of `part`, and `without_group` on all but one group of them."""

    part: str
    rows: int
    metrics: Metrics
    without_group: list[Metrics]
    valid: Metrics
    parameters: int
    epochs: int
    seconds: float


@dataclass
class Entry:
    """One model at one size. After a failure, its earlier runs count for nothing."""

    model: str
    dim: int | None
    runs: list[Run] = field(default_factory=list)
    failure: str | None = None

    @property
    def name(self) -> str:
        return self.model if self.dim is None else f"{self.model} at dim {self.dim}"

    def over_seeds(self, metric: str) -> Any:
        """NaN where the rows cannot give the metric."""
        return np.array([run.metrics[metric] for run in self.runs], float)


def ranking_metric(entries: Sequence[Entry]) -> str:
    """AUC, or RMSE, or on rows of one label log loss. No entry may have failed."""
    return next(name for name, value in entries[0].runs[0].metrics.items() if value is not None)


def summarise(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """One row for each entry, all with the same keys. None stands for what is not known."""
    done = [entry for entry in entries if entry.failure is None]
    figures = {id(entry): _figures(entry) | {"standing": _standing(entry, done)} for entry in done}
    blank = dict.fromkeys(next(iter(figures.values()), ()))
    return [
        {"model": e.model, "dim": e.dim, **figures.get(id(e), blank), "failure": e.failure}
        for e in entries
    ]


def _figures(entry: Entry) -> dict[str, Any]:
    runs, first = entry.runs, entry.runs[0]
    numbers = {}
    for metric in first.metrics:
        found = entry.over_seeds(metric)
        numbers[metric] = found.mean()
        numbers[f"{metric}_spread"] = found.std(ddof=1) if len(runs) > 1 else math.nan
    for metric in first.valid:
        numbers[f"valid_{metric}"] = np.array([run.valid[metric] for run in runs], float).mean()
    numbers["epochs"] = np.mean([run.epochs for run in runs])
    numbers["seconds"] = np.mean([run.seconds for run in runs])
    known = {name: None if math.isnan(x) else float(x) for name, x in numbers.items()}
    return known | {"parameters": first.parameters, "seeds": len(runs), "scored_on": first.part}


def _standing(entry: Entry, done: Sequence[Entry]) -> str:
    metric = ranking_metric(done)
    pick = max if metric == "auc" else min
    best = pick(done, key=lambda other: other.over_seeds(metric).mean())
    if entry is best:
        return "best"
    return "behind" if _differ(entry, best, metric, len(done)) else "tied"


def _differ(a: Entry, b: Entry, metric: str, models: int) -> bool:
    """The test of Games and Howell, which allows for the best having been picked among several.

    The gap varies with the seeds and with the rows. Both models score the same rows, so it is their
    gap that the jackknife follows.
    """
    from scipy.stats import studentized_range

    left_out = [
        np.array([[x[metric] for x in run.without_group] for run in entry.runs], float).mean(0)
        for entry in (a, b)
    ]
    gaps, seeds = left_out[0] - left_out[1], [entry.over_seeds(metric) for entry in (a, b)]
    if not len(gaps) or np.isnan(gaps).any():  # too few rows, or too few of one label
        return False
    # Each variance, with its degrees of freedom.
    parts = [((GROUPS - 1) * gaps.var(), GROUPS - 1)]
    parts += [(x.var(ddof=1) / len(x), len(x) - 1) for x in seeds if len(x) > 1]
    variance, gap = sum(part for part, _ in parts), abs(seeds[0].mean() - seeds[1].mean())
    if not variance:
        return bool(gap)
    freedom = 1 / sum((part / variance) ** 2 / count for part, count in parts)
    return bool(studentized_range.sf(gap / math.sqrt(variance / 2), models, freedom) < FALSE_ALARMS)
