"""Readies a model and its trainer for a dataset: a new model, or an earlier one with new rows."""

import logging
import os
from contextlib import nullcontext

import torch

from fastfm.data.splits import TRAINING, VALIDATION
from fastfm.distributed import shard
from fastfm.distributed.ranks import ranks_of
from fastfm.training.coding import Coding
from fastfm.training.dataset import Dataset
from fastfm.training.launch import machines
from fastfm.training.loop import Trainer, seeded
from fastfm.training.predictor import Predictor
from fastfm.training.recipes import Recipe

log = logging.getLogger(__name__)


def start(
    dataset: Dataset,
    recipe: Recipe,
    earlier: Predictor | None,
    seed: int,
    device: torch.device,
    sharded: bool = False,
) -> tuple[Predictor, Trainer]:
    """Weights are drawn on the CPU, so that every device starts alike; or if sharded, in place."""
    coding = dataset.coding
    _check_memory(recipe, coding, device)
    with seeded(device if sharded else torch.device("cpu"), seed):
        if earlier is None:
            with torch.device("meta") if sharded else nullcontext():
                predictor = Predictor.build(recipe, coding)
        else:
            predictor, earlier.coding = earlier, coding
            predictor.add_rows(dataset.former_rows)
            log.info(f"{len(dataset.former_rows):,} new values get rows of their own")
        model = shard(predictor.model, device=device) if sharded else predictor.model.to(device)
    if earlier is None:
        predictor.start_at(coding.task.baseline(dataset.parts[TRAINING]))
    for line in dataset.describe():
        log.info(line)
    place = f"{device.type} in {ranks_of(model).size} ranks" if sharded else device
    log.info(f"{type(model).__name__} on {place}, for {coding.task.describe()}")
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
    needed = copies * coding.encoder.rows * sum(table.nbytes for table in tables) / machines()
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
