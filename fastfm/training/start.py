"""Readies a model and its trainer for a dataset: a new model, or an earlier one with new rows."""

import logging

import torch

from fastfm.data.splits import TRAINING, VALIDATION
from fastfm.training.dataset import Dataset
from fastfm.training.loop import Trainer, seeded
from fastfm.training.predictor import Predictor
from fastfm.training.recipes import Recipe

log = logging.getLogger(__name__)


def start(
    dataset: Dataset, recipe: Recipe, earlier: Predictor | None, seed: int, device: torch.device
) -> tuple[Predictor, Trainer]:
    """Weights are drawn on the CPU, so that every device starts alike."""
    coding = dataset.coding
    with seeded(torch.device("cpu"), seed):
        if earlier is None:
            predictor = Predictor.build(recipe, coding)
            predictor.start_at(coding.task.baseline(dataset.parts[TRAINING]))
        else:
            predictor, earlier.coding = earlier, coding
            predictor.add_rows(dataset.former_rows)
            log.info(f"{len(dataset.former_rows):,} new values get rows of their own")
    for line in coding.encoder.describe():
        log.info(line)
    for part, samples in dataset.parts.items():
        log.info(f"{len(samples):,} {part} rows")
    model = predictor.model.to(device)
    log.info(f"{type(model).__name__} on {device}, for {coding.task.describe()}")
    trainer = Trainer(model, coding.task, recipe.settings, seed)
    if earlier is not None and VALIDATION in dataset.parts:
        trainer.compete_with_start(dataset.parts[VALIDATION])
    return predictor, trainer
