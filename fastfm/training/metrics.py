"""AUC, over all rows or within groups."""

import numpy as np

from fastfm.data.rows import Array

# None where the rows cannot give the metric, as AUC with one label.
Metrics = dict[str, float | None]

TITLES = {"auc": "AUC", "group_auc": "group AUC", "logloss": "log loss", "rmse": "RMSE"}


def auc(scores: Array, targets: Array, weights: Array | None, groups: Array | None) -> float | None:
    """The mean of each group's AUC by its weight, over the groups that have both labels.

    Ties count half. scikit-learn has no groups, and takes a second to import.
    """
    order = np.argsort(scores) if groups is None else np.lexsort((scores, groups))
    scores, sizes = scores[order], 1.0 if weights is None else weights[order].astype(np.float64)
    new_group = np.zeros(len(order), bool) if groups is None else _changes(groups[order])
    new_group[0] = True
    ties = np.flatnonzero(new_group | _changes(scores))
    positive = np.add.reduceat(sizes * targets[order].astype(np.float64), ties)
    negative = np.add.reduceat(sizes * (1 - targets[order]).astype(np.float64), ties)

    starts = np.flatnonzero(new_group[ties])
    below = np.cumsum(negative) - negative
    below -= below[starts].repeat(np.diff(starts, append=len(ties)))
    wins, positives, negatives = (
        np.add.reduceat(x, starts) for x in (positive * (below + negative / 2), positive, negative)
    )
    both = (positives > 0) & (negatives > 0)
    if not both.any():
        return None
    each = wins[both] / (positives * negatives)[both]
    return float(np.average(each, weights=(positives + negatives)[both]))


def _changes(values: Array) -> Array:
    return np.append(True, values[1:] != values[:-1])


def format_metrics(metrics: Metrics) -> str:
    return "  ".join(
        f"{TITLES[name]} {'needs both labels' if value is None else f'{value:#.4g}'}"
        for name, value in metrics.items()
    )
