"""`fastfm train`: from files to a model file and its metrics."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from fastfm.data.files import open_file
from fastfm.data.frames import from_columns
from fastfm.data.splits import TEST, TRAINING, VALIDATION
from fastfm.data.store import NewFile
from fastfm.data.synthetic import synthetic_clicks
from fastfm.distributed.ranks import Ranks
from fastfm.training import plots, storage
from fastfm.training.cache import cached, nameless_file
from fastfm.training.checkpoint import Checkpoint, ShardedCheckpoint
from fastfm.training.dataset import Dataset, Plan, prepare
from fastfm.training.labels import label_name
from fastfm.training.metrics import Metrics
from fastfm.training.predictor import Predictor
from fastfm.training.recipes import RECIPES, Recipe
from fastfm.training.scoring import evaluate, field_importance
from fastfm.training.start import start

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Paths:
    """Without `train`, the rows are the synthetic click log."""

    train: Path | None = None
    valid: Path | None = None
    test: Path | None = None
    init: Path | None = None
    cache: Path | None = None
    out: Path | None = None
    plot: Path | None = None
    csv: Path | None = None

    @property
    def data(self) -> dict[str, Path]:
        given = {TRAINING: self.train, VALIDATION: self.valid, TEST: self.test}
        return {part: path for part, path in given.items() if path is not None}

    @property
    def checkpoint(self) -> Path | None:
        return self.out and Path(f"{self.out}.checkpoint")

    def check(self, resume: bool = False, sharded: bool = False) -> None:
        if self.train is None and self.data:
            raise ValueError("--valid and --test need a training file too")
        if resume and self.out is None:
            raise ValueError("--resume needs the --out of the run to go on with")
        if self.checkpoint and self.checkpoint.exists() and self.checkpoint.is_dir() != sharded:
            how = "without torchrun" if sharded else "under torchrun, on any number of ranks"
            raise ValueError(f"{self.checkpoint} can go on only {how}; or delete it")
        taken = list(self.data.values())
        for path in filter(None, (self.out, self.checkpoint, self.plot, self.csv)):
            if not (sharded and path == self.checkpoint):
                storage.check_writable(path)
            if any(path.resolve() == other.resolve() for other in taken):
                raise ValueError(f"{path} is in use by this run; name another file to write")
            taken += [path, *filter(None, [self.init])]
        if self.plot is not None:
            plots.check(self.plot)


@dataclass(frozen=True)
class Outcome:
    valid: Metrics
    test: Metrics | None
    samples_per_second: float


def train_and_test(
    paths: Paths,
    plan: Plan,
    model: str | None,
    dim: int | None,
    settings: dict[str, float | None],
    ranks: Ranks,
    resume: bool = False,
) -> Outcome:
    """A setting of None is the recipe's."""
    sharded = ranks.group is not None
    paths.check(resume, sharded)
    earlier = None if paths.init is None else Predictor.load(paths.init)
    if earlier is not None:
        _check_continues(earlier, plan, model, dim)
    recipe = earlier.recipe() if earlier else RECIPES[model or "nfm"]
    recipe = recipe.changed(dim, {}, **settings)
    dataset = load_dataset(paths, plan, recipe, earlier)
    if sharded and len(set(ranks.each(dataset.checksum()))) > 1:
        raise ValueError("the ranks read different rows; each needs the same files, whole")
    predictor, trainer = start(dataset, recipe, earlier, plan.seed, ranks.device, sharded)

    checkpoint = None
    if paths.checkpoint is not None:
        checkpoint = (ShardedCheckpoint if sharded else Checkpoint).of(
            paths.checkpoint, dataset, recipe, trainer
        )
        if resume:
            checkpoint.restore(trainer)
    parts, task, progress = dataset.parts, dataset.coding.task, trainer.progress
    trainer.fit(parts[TRAINING], parts[VALIDATION], checkpoint.save if checkpoint else None)

    predictor.pace = predictor.pace or progress.kept_pace
    test = evaluate(predictor.model, task, parts[TEST]) if TEST in parts else None
    if paths.out is not None and checkpoint:
        predictor.save(paths.out)
        log.info(f"saved {paths.out}")
        if trainer.has_converged and ranks.rank == 0:
            checkpoint.remove()
    if paths.plot is not None:
        importance = {}
        if fields := dataset.coding.encoder.fields:
            rises = field_importance(predictor.model, task, parts[VALIDATION])
            importance = dict(zip(fields, rises.tolist(), strict=True))
        if ranks.rank == 0:
            plots.draw(paths.plot, progress, importance)
    return Outcome(progress.best_valid, test, progress.samples / progress.seconds)


def load_dataset(
    paths: Paths, plan: Plan, recipe: Recipe, earlier: Predictor | None = None
) -> Dataset:
    plan = replace(
        plan,
        valid_share=0 if paths.valid else plan.valid_share,
        test_share=0 if paths.valid or paths.test else plan.test_share,
        with_fields=recipe.uses_fields,
    )

    def encode(new_file: NewFile) -> Dataset:
        with ExitStack() as stack:
            sources = {part: stack.enter_context(open_file(x)) for part, x in paths.data.items()}
            if not sources:
                clicks = synthetic_clicks()
                sources[TRAINING] = from_columns(
                    "the synthetic log", clicks.column_names, clicks.columns
                )
            log.info(f"reading {sources[TRAINING].name}")
            dataset = prepare(sources, plan, earlier.coding if earlier else None, new_file)
        dataset.coding.encoder.forget_counts()
        return dataset

    if paths.cache is None:
        return encode(nameless_file)
    inputs = [*paths.data.values(), *filter(None, [paths.init])]
    return cached(paths.cache, inputs, (list(paths.data), plan), encode)


def _check_continues(earlier: Predictor, plan: Plan, model: str | None, dim: int | None) -> None:
    task = earlier.coding.task.name
    kept = {"model": (model, earlier.name), "dim": (dim, earlier.dim), "task": (plan.task, task)}
    for option, (given, stored) in kept.items():
        if given not in (None, stored):
            raise ValueError(f"--{option} is {given}, but the model of --init has {stored}")
    earlier.coding.encoder.check_choices(plan.choices)
    if plan.positive is not None:
        classes = getattr(earlier.coding.task, "classes", [None, None])
        if label_name(plan.positive) != label_name(classes[1]):
            raise ValueError(f"the model of --init gives {earlier.coding.task.describe()}")
