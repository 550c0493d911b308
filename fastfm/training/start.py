"""Readies a model and its trainer for a dataset: a new model, or an earlier one with new rows."""

import logging
import os

import torch

from fastfm.data.splits import TRAINING, VALIDATION
from fastfm.training.coding import Coding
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
    _check_memory(recipe, coding, device)
    with seeded(torch.device("cpu"), seed):
        if earlier is None:
            predictor = Predictor.build(recipe, coding)
            predictor.start_at(coding.task.baseline(dataset.parts[TRAINING]))
        else:
            predictor, earlier.coding = earlier, coding
            predictor.add_rows(dataset.former_rows)
            log.info(f"{len(dataset.former_rows):,} new values get rows of their own")
    for line in dataset.describe():
        log.info(line)
    model = predictor.model.to(device)
    log.info(f"{type(model).__name__} on {device}, for {coding.task.describe()}")
    trainer = Trainer(model, coding.task, recipe.settings, seed)
    if earlier is not None and VALIDATION in dataset.parts:
        trainer.compete_with_start(dataset.parts[VALIDATION])
    return predictor, trainer


def _check_memory(recipe: Recipe, coding: Coding, device: torch.device) -> None:
    """The system would grant the memory, and then kill the process for using it."""
    with torch.random.fork_rng([]):
        tables = Predictor.build(recipe, coding, rows=1).model.tables()
    # The best epoch's weights stay on the host. The CPU adds the current ones, Adam's two moments,
    # and with L2 a dense gradient.
    copies = 4 + bool(recipe.settings.l2) if device.type == "cpu" else 1
    needed = copies * coding.encoder.rows * sum(table.nbytes for table in tables)
    available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > available:
        raise ValueError(
            f"{recipe.model} at dim {recipe.dim} needs {needed / 1e9:,.0f} GB for its tables, and "
            f"this machine has {available / 1e9:,.0f}; lower the dim, or hash the categories"
        )


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator has no class of its own."""
    is_torchs = isinstance(error, RuntimeError) and "memory" in str(error)
    return is_torchs or isinstance(error, MemoryError)
