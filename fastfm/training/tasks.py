"""What a model predicts: how labels become targets, the loss, and the metrics."""

import math
from collections.abc import Callable
from typing import Protocol

from torch import Tensor
from torch.nn import functional

Metrics = dict[str, float]


class Task(Protocol):
    """Fitted on the training labels."""

    name: str
    # The best constant output, at which a model's bias starts.
    baseline: float

    def targets(self, labels: Tensor, part: str) -> Tensor:
        """float32 [B]. Raises ValueError, naming the `part` of the data, at unusable labels."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor: ...

    def metrics(self, outputs: Tensor, targets: Tensor) -> Metrics: ...

    def merit(self, metrics: Metrics) -> float:
        """What early stopping makes as large as it can."""


class Binary:
    """The larger of two labels is the positive one."""

    name = "binary"

    def __init__(self, labels: Tensor) -> None:
        self.classes = labels.unique()
        if len(self.classes) != 2:
            raise ValueError(
                f"a binary task needs two labels, but the training rows have {len(self.classes)}"
            )
        rate = float((labels == self.classes[1]).double().mean())
        self.baseline = math.log(rate / (1 - rate))

    def targets(self, labels: Tensor, part: str) -> Tensor:
        negative, positive = self.classes.tolist()
        # 0 and -1 are two spellings of one label.
        negatives = (0, -1) if positive == 1 and negative in (0, -1) else (negative,)
        found = labels.unique().tolist()
        for label in found:
            if label != positive and label not in negatives:
                raise ValueError(
                    f"the {part} rows have the label {label:g}, "
                    f"but the training rows have only {negative:g} and {positive:g}"
                )
        if positive not in found or len(found) == 1:
            raise ValueError(
                f"AUC needs both labels, but all {len(labels)} {part} rows have {found[0]:g}; "
                "give --valid and --test files that have both"
            )
        return labels.eq(positive).float()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, targets)

    def metrics(self, outputs: Tensor, targets: Tensor) -> Metrics:
        from sklearn.metrics import roc_auc_score

        return {
            "auc": float(roc_auc_score(targets.cpu().numpy(), outputs.cpu().numpy())),
            "logloss": float(self.loss(outputs.double(), targets.double())),
        }

    def merit(self, metrics: Metrics) -> float:
        return metrics["auc"]


class Regression:
    """Models learn standardised labels, so that one learning rate suits any unit."""

    name = "regression"
    baseline = 0.0

    def __init__(self, labels: Tensor) -> None:
        self.mean = float(labels.mean())
        self.scale = float(labels.std(correction=0)) or 1.0

    def targets(self, labels: Tensor, part: str) -> Tensor:
        targets = ((labels - self.mean) / self.scale).float()
        if not (math.isfinite(self.scale) and targets.isfinite().all()):
            raise ValueError(f"the {part} rows have labels too large to learn")
        return targets

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.mse_loss(outputs, targets)

    def metrics(self, outputs: Tensor, targets: Tensor) -> Metrics:
        return {"rmse": self.scale * math.sqrt(self.loss(outputs.double(), targets.double()))}

    def merit(self, metrics: Metrics) -> float:
        return -metrics["rmse"] / self.scale


TASKS: dict[str, Callable[[Tensor], Task]] = {"binary": Binary, "regression": Regression}


def choose_task(name: str | None, labels: Tensor) -> Task:
    """The named task, or without a name the one that the labels suggest."""
    if name is None:
        distinct = labels.unique()
        if len(distinct) == 1:
            raise ValueError(f"there is nothing to learn: every training label is {labels[0]:g}")
        if distinct[:4].tolist() == [-1, 0, 1]:
            raise ValueError(
                "the training labels are -1, 0 and 1: "
                "spell the negative one way, or give --task regression"
            )
        name = "binary" if len(distinct) == 2 else "regression"
    return TASKS[name](labels)


def format_metrics(metrics: Metrics) -> str:
    titles = {"auc": "AUC", "logloss": "log loss", "rmse": "RMSE"}
    return "  ".join(f"{titles[name]} {value:#.4g}" for name, value in metrics.items())
