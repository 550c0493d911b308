"""From files to a trained model's metrics."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fastfm.data.fields import FieldOrder
from fastfm.data.samples import Samples
from fastfm.data.synthetic import synthetic_clicks
from fastfm.data.vocabulary import Vocabulary
from fastfm.training.loop import evaluate, fit
from fastfm.training.recipes import Recipe
from fastfm.training.tasks import Metrics, choose_task

TEST_SHARE, VALID_SHARE = 0.2, 0.1


@dataclass(frozen=True)
class Outcome:
    valid: Metrics
    test: Metrics | None
    samples_per_second: float


def train_and_test(
    train_path: Path | None,
    valid_path: Path | None,
    test_path: Path | None,
    *,
    recipe: Recipe,
    task_name: str | None,
    seed: int,
    device: torch.device,
) -> Outcome:
    """Without a training file, uses the synthetic click log. Progress goes to standard error."""
    generator = torch.Generator().manual_seed(seed)
    parts = _read_parts(train_path, valid_path, test_path, generator)
    task = choose_task(task_name, parts["training"].labels)
    vocabulary = Vocabulary(parts["training"])
    print(f"{train_path or 'synthetic click log'}: {len(vocabulary):,} features", file=sys.stderr)
    for part, samples in parts.items():
        unseen = 0 if part == "training" else vocabulary.unseen_share(samples)
        if unseen == 1:
            raise ValueError(f"the {part} rows share no feature with the training rows")
        note = f"; {unseen:.2%} of their ids are new, and count as absent" if unseen else ""
        print(f"{len(samples):,} {part} rows{note}", file=sys.stderr)
    parts = {
        part: replace(vocabulary.encode(samples), labels=task.targets(samples.labels, part))
        for part, samples in parts.items()
    }
    num_fields = None
    if recipe.model.uses_fields:
        fields = FieldOrder(parts["training"], vocabulary)
        num_fields = fields.count
        parts = {part: fields.arrange(samples, part) for part, samples in parts.items()}
    parts = {part: samples.to(device) for part, samples in parts.items()}

    torch.manual_seed(seed)
    model = recipe.build(len(vocabulary), num_fields).to(device)
    torch.nn.init.constant_(model.bias, task.baseline)
    print(f"{type(model).__name__}, {task.name}, on {device}", file=sys.stderr)
    result = fit(model, task, parts["training"], parts["validation"], recipe.settings, generator)
    print(f"keeping epoch {result.best_epoch}", file=sys.stderr)
    test = evaluate(model, task, parts["test"]) if "test" in parts else None
    return Outcome(result.valid, test, result.samples_per_second)


def _read_parts(
    train_path: Path | None,
    valid_path: Path | None,
    test_path: Path | None,
    generator: torch.Generator,
) -> dict[str, Samples]:
    """The training and validation samples, and any test samples."""
    valid = test = None
    if train_path is None:
        if valid_path or test_path:
            raise ValueError("--valid and --test need a training file too")
        train = synthetic_clicks()
    else:
        from fastfm.data.libsvm import read_libsvm

        train = read_libsvm(train_path)
        valid, test = (read_libsvm(path) if path else None for path in (valid_path, test_path))
    if valid is None:
        if test is None:
            train, test = train.split(TEST_SHARE, generator)
        train, valid = train.split(VALID_SHARE, generator)
    return {"training": train, "validation": valid} | ({} if test is None else {"test": test})
