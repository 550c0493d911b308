"""What a model predicts: how labels become targets, the loss, and the metrics."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastfm.data import cells
from fastfm.data.rows import Array, Passes, Rows, listed, quoted
from fastfm.data.samples import Samples
from fastfm.training.labels import label_name, meanings, positivity
from fastfm.training.metrics import Metrics, auc

# On so many validation rows, log loss counts as much as AUC.
FEW_ROWS = 4000
# Or a last trace of AUC would be bought with probabilities that are far too sure.
MIN_LOSS_SHARE = 0.02


def mean(values: Tensor, weights: Tensor | None) -> float:
    return float(np.average(values.numpy(), weights=None if weights is None else weights.numpy()))


@dataclass(frozen=True)
class Binary:
    """`classes` are the negative and the positive label, as the user has them."""

    classes: list[Any]
    name: ClassVar[str] = "binary"

    @classmethod
    def of(cls, labels: list[Any], positive: str | None = None) -> "Binary":
        """The later of two sorted labels is the positive one, unless their words say otherwise."""
        names = [label_name(label) for label in labels]
        if names[0] == names[1]:
            raise ValueError(f"the labels {listed(labels)} are two spellings of one")
        if positive is not None and label_name(positive) not in names:
            raise ValueError(f"there is no label {quoted(positive)}, only {listed(names)}")
        is_reversed = positivity(names[0]) > positivity(names[1])
        if positive is not None:
            is_reversed = label_name(positive) == names[0]
        return cls(labels[::-1] if is_reversed else labels)

    def targets(self, rows: Rows, column: str) -> Array:
        known = meanings(*map(label_name, self.classes))
        distinct, codes = cells.single_texts(rows, column)
        found = [known.get(label_name(text), np.nan) for text in distinct.to_pylist()]
        targets = np.array(found, np.float32)[codes]
        rows.refuse(np.isnan(targets), column, f"is neither of the labels {listed(self.classes)}")
        return targets

    def baseline(self, train: Samples) -> float:
        """The best constant output, at which a model's bias starts."""
        least = 0.5 / (len(train) + 1)
        rate = min(max(mean(train.labels, train.weights), least), 1 - least)
        return math.log(rate / (1 - rate))

    loss = staticmethod(functional.binary_cross_entropy_with_logits)

    def predictions(self, outputs: Tensor) -> Tensor:
        # In float32, torch rounds the last few of a batch otherwise than the rest.
        return outputs.double().sigmoid().float()

    def metrics(self, outputs: Tensor, samples: Samples) -> Metrics:
        weights = None if samples.weights is None else samples.weights.numpy()
        scored = outputs.numpy(), samples.labels.numpy(), weights
        metrics = {"auc": auc(*scored, None), "logloss": mean_loss(self, outputs, samples)}
        if samples.groups is not None:
            metrics["group_auc"] = auc(*scored, samples.groups.numpy())
        return metrics

    def merit(self, metrics: Metrics, rows: int, loss_factor: float = 1) -> float:
        """What early stopping makes as large as it can.

        AUC alone is noisy on few rows, and is perfect long before the probabilities are right.
        """
        share = max(1 / (1 + (rows / FEW_ROWS) ** 4), MIN_LOSS_SHARE)
        return (1 - share) * (metrics["auc"] or 0) - share * loss_factor * (metrics["logloss"] or 0)

    def describe(self) -> str:
        return f"the probability of {quoted(self.classes[1])}, against {quoted(self.classes[0])}"


@dataclass(frozen=True)
class Regression:
    """Models learn standardised labels, so that one learning rate suits any unit."""

    mean: float
    scale: float
    name: ClassVar[str] = "regression"

    @classmethod
    def fit(cls, training: Passes, column: str) -> "Regression":
        labels = np.concatenate([cells.finite_numbers(r, column, "label") for r in training()])
        with np.errstate(all="ignore"):
            task = cls(float(labels.mean()), float(labels.std()) or 1.0)
        if not math.isfinite(task.scale):
            raise ValueError(f"column {quoted(column)} has labels too large to learn")
        return task

    def targets(self, rows: Rows, column: str) -> Array:
        with np.errstate(over="ignore"):
            labels = cells.finite_numbers(rows, column, "label")
            targets = ((labels - self.mean) / self.scale).astype(np.float32)
        rows.refuse(np.isinf(targets), column, "is too large a label")
        return targets

    def baseline(self, train: Samples) -> float:
        return mean(train.labels, train.weights)

    loss = staticmethod(functional.mse_loss)

    def predictions(self, outputs: Tensor) -> Tensor:
        """In float64 where float32 would round the labels' spread away."""
        dtype = torch.float32 if abs(self.mean) < 100 * self.scale < 1e30 else torch.float64
        return (self.mean + self.scale * outputs.double()).to(dtype)

    def metrics(self, outputs: Tensor, samples: Samples) -> Metrics:
        return {"rmse": self.scale * math.sqrt(mean_loss(self, outputs, samples))}

    def merit(self, metrics: Metrics, rows: int, loss_factor: float = 1) -> float:
        return -loss_factor * (metrics["rmse"] or 0) / self.scale

    def describe(self) -> str:
        return "a number"


Task = Binary | Regression
TASKS: dict[str, type[Task]] = {task.name: task for task in (Binary, Regression)}


def mean_loss(task: Task, outputs: Tensor, samples: Samples) -> float:
    losses = task.loss(outputs.double(), samples.labels.double(), reduction="none")
    return mean(losses, samples.weights)
