"""All that a model knows of its data: the encoder, the task and the label's column."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from fastfm.data import cells
from fastfm.data.encoder import Encoder, State
from fastfm.data.rows import Array, Rows, Source, listed
from fastfm.data.samples import Samples
from fastfm.data.sparse_encoder import SparseEncoder
from fastfm.data.table_encoder import TableEncoder
from fastfm.training.storage import prefixed, under
from fastfm.training.tasks import TASKS, Binary, Task

log = logging.getLogger(__name__)

USUAL_LABELS = "label", "click", "clicked", "is_click", "target", "y", "rating"
# That a column has only new values says little on fewer rows than these.
TELLING_ROWS = 100
MAX_WEIGHT = 1e30


@dataclass(frozen=True)
class Roles:
    """The names of the columns that do more than hold a feature."""

    label: str | None = None
    weight: str | None = None
    group: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in (self.label, self.weight, self.group) if name is not None]


def find_label(source: Source, name: str | None, trained_on: str | None) -> str:
    """The named column, or else the one that the model was trained on, or else a usual one."""
    if name is not None:
        return source.spelled([name])[0]
    if trained_on is not None and source.has(trained_on):
        return source.spelled([trained_on])[0]
    found = source.spelled([name for name in USUAL_LABELS if source.has(name)])
    if len(found) != 1:
        raise ValueError(
            f"{source.name}: name the label's column with --label; "
            f"it is one of {listed(found or source.columns, 40)}, if the first row is a header"
        )
    return found[0]


@dataclass(frozen=True)
class Coding:
    encoder: Encoder
    task: Task
    label: str

    def check_roles(self, roles: Roles) -> None:
        if roles.group is not None and not isinstance(self.task, Binary):
            raise ValueError("--group gives AUC within groups, which needs a binary task")

    def read(self, source: Source, roles: Roles) -> Iterator[Rows]:
        """Notes what is surprising in the first chunk, which shows a systematic fault."""
        names = [*self.encoder.needs(source, learning=False), *roles.names]
        if not names and source.form == "table":
            names = source.columns[:1]  # There must be something to count the rows by.
        has_labels = roles.label is not None or source.has(self.label)
        for i, rows in enumerate(source.read(names, has_labels)):
            if i == 0 and (len(rows) >= TELLING_ROWS or log.isEnabledFor(logging.INFO)):
                for note, is_total in self.encoder.surprises(rows):
                    level = logging.WARNING if is_total else logging.INFO
                    log.log(level, f"{rows.origin}s {rows.lines[0]} to {rows.lines[-1]}: {note}")
            yield rows

    def encode(self, rows: Rows, roles: Roles) -> Samples:
        beside: dict[str, Array] = {}
        if roles.label is not None:
            beside["labels"] = self.task.targets(rows, roles.label)
        if roles.weight is not None:
            weights = cells.finite_numbers(rows, roles.weight, "weight")
            problem = f"is no weight, which must be from 0 to {MAX_WEIGHT}"
            rows.refuse((weights < 0) | (weights > MAX_WEIGHT), roles.weight, problem)
            beside["weights"] = weights.astype(np.float32)
        if roles.group is not None:
            texts = cells.single_texts(rows, roles.group)
            beside["groups"] = texts.keys().view(np.int64)[texts.codes]
        tensors = {name: torch.from_numpy(array) for name, array in beside.items()}
        return replace(self.encoder.encode(rows), **tensors)

    def state(self) -> State:
        tree, arrays = self.encoder.state()
        task = {"name": self.task.name, **asdict(self.task)}
        return {"label": self.label, "task": task, "encoder": tree}, prefixed("encoder", arrays)

    @classmethod
    def restore(cls, tree: dict[str, Any], arrays: dict[str, Array]) -> "Coding":
        kind = TableEncoder if tree["encoder"]["form"] == "table" else SparseEncoder
        task = dict(tree["task"])
        encoder = kind.restore((tree["encoder"], under("encoder", arrays)))
        return cls(encoder, TASKS[task.pop("name")](**task), tree["label"])
