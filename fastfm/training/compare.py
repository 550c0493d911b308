"""`fastfm compare`: trains several models on one split, each with the same seeds."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fastfm.data.encoder import MAX_FIELDS
from fastfm.data.samples import Samples
from fastfm.data.splits import TEST, TRAINING, VALIDATION
from fastfm.models import MODELS
from fastfm.models.base import PairModel
from fastfm.training.dataset import Dataset
from fastfm.training.metrics import Metrics, format_metrics
from fastfm.training.progress import quietly
from fastfm.training.recipes import RECIPES, Recipe
from fastfm.training.scoring import outputs_of
from fastfm.training.standings import GROUPS, Entry, Run
from fastfm.training.start import is_out_of_memory, start
from fastfm.training.tasks import Task

log = logging.getLogger(__name__)

# Each model's title, and how to train it.
Candidates = Sequence[tuple[str, Recipe]]


def candidates_of(
    models: Sequence[str], dims: Sequence[int], settings: Mapping[str, float | None]
) -> Candidates:
    """Each model at each size, but LR only once. A setting of None is the recipe's."""
    return [
        (model, RECIPES[model].changed(dim, {}, **settings))
        for model in dict.fromkeys(models)
        for dim in dict.fromkeys(dims if _has_embeddings(model) else dims[:1])
    ]


def _has_embeddings(model: str) -> bool:
    return issubclass(MODELS[model], PairModel)


def compare(
    load: Callable[[Recipe], Dataset],
    candidates: Candidates,
    seeds: Sequence[int],
    device: torch.device,
) -> Iterator[Entry]:
    """Gives each candidate's entry as it ends. Only rows that no model can use raise an error.

    `load` must split the rows alike for any recipe.
    """
    datasets = _datasets(load, [recipe for _, recipe in candidates])
    for title, recipe in candidates:
        dim = recipe.dim if _has_embeddings(recipe.model) else None
        entry, dataset = Entry(title, dim), datasets[recipe.uses_fields]
        try:
            if isinstance(dataset, ValueError):
                raise dataset
            for seed in seeds:
                run = _run(dataset, recipe, seed, device)
                entry.runs.append(run)
                log.info(f"{entry.name}, seed {seed}: {run.part} {format_metrics(run.metrics)}")
        except Exception as error:  # whatever it is, the other models still get their turn
            entry.failure = "out of memory" if is_out_of_memory(error) else str(error)
            entry.failure = " ".join(entry.failure.split()) or type(error).__name__
            log.info(f"{entry.name} failed: {entry.failure}")
        yield entry


def _datasets(
    load: Callable[[Recipe], Dataset], recipes: Sequence[Recipe]
) -> dict[bool, Dataset | ValueError]:
    """By whether a model uses fields. A table serves both; sparse rows are laid out anew."""
    first = min(recipes, key=lambda recipe: recipe.uses_fields)
    dataset = load(first)
    for line in dataset.describe():
        log.info(line)
    datasets: dict[bool, Dataset | ValueError] = dict.fromkeys([False, True], dataset)
    needing = [recipe for recipe in recipes if recipe.uses_fields]
    if needing and not 0 < len(dataset.coding.encoder.fields) <= MAX_FIELDS:
        try:
            datasets[True] = load(needing[0])
        except ValueError as error:
            datasets[True] = error
    return datasets


def _run(dataset: Dataset, recipe: Recipe, seed: int, device: torch.device) -> Run:
    parts, task = dataset.parts, dataset.coding.task
    with quietly():
        predictor, trainer = start(dataset, recipe, None, seed, device)
        began = time.perf_counter()
        trainer.fit(parts[TRAINING], parts[VALIDATION])
    seconds, part = time.perf_counter() - began, TEST if TEST in parts else VALIDATION
    samples = parts[part]
    outputs = outputs_of(predictor.model, samples)
    return Run(
        part,
        len(samples),
        task.metrics(outputs, samples),
        _without_each_group(task, outputs, samples),
        trainer.progress.best_valid,
        sum(parameter.numel() for parameter in predictor.model.parameters()),
        trainer.progress.epochs,
        seconds,
    )


def _without_each_group(task: Task, outputs: Tensor, samples: Samples) -> list[Metrics]:
    """Empty if too few rows count. The rows of one of the user's own groups stay together."""
    weights = torch.ones(len(samples)) if samples.weights is None else samples.weights
    counted = torch.nonzero(weights)[:, 0]
    if len(counted) < GROUPS:
        return []
    units = torch.arange(len(counted))
    if samples.groups is not None:
        distinct, numbers = samples.groups[counted].unique(return_inverse=True)
        units = numbers if len(distinct) >= GROUPS else units
    order = torch.randperm(int(units.max()) + 1, generator=torch.Generator().manual_seed(0))
    groups = order[units] % GROUPS
    labelled = Samples(torch.empty(len(samples), 0), None, None, samples.labels, samples.weights)
    rests = (counted[groups != group] for group in range(GROUPS))
    return [task.metrics(outputs[rest], labelled.take(rest)) for rest in rests]
