"""Encodes tables: one field for each column."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from fastfm.data.cells import offsets_of
from fastfm.data.columns import Column
from fastfm.data.encoder import Choices, State, check_form, check_size
from fastfm.data.kinds import CATEGORICAL, IGNORE, KINDS, Profile
from fastfm.data.parallel import in_parallel
from fastfm.data.rows import Array, Passes, Rows, Source, folded, quoted
from fastfm.data.samples import Samples
from fastfm.data.vocabulary import Vocabulary

# The rows from which the edges of buckets are taken.
SAMPLE_ROWS = 20_000
# Below this, a thread costs more than it saves.
PARALLEL_ROWS = 4096
_STORED = "name", "kind", "hash_size", "long_integers", "start", "rare_share"


@dataclass
class TableEncoder:
    """`columns` are sorted by name, so that a file's order of columns changes nothing."""

    columns: list[Column]
    # Every column that training was offered, in its order, for arrays without names.
    inputs: list[str]
    rows: int
    min_count: int | None
    rows_counted: int = 0
    form = "table"
    pooling = "mean"

    @classmethod
    def fit(
        cls, training: Passes, count: int, inputs: dict[str, str | None], choices: Choices
    ) -> "TableEncoder":
        """`inputs` has each column's kind, or None where its cells are to decide."""
        kinds = {name: kind for name, kind in inputs.items() if kind != IGNORE}
        profiles = [Profile(name) for name, kind in kinds.items() if kind in (None, CATEGORICAL)]
        _each_chunk(training, [profile.add for profile in profiles])
        found = {profile.name: profile for profile in profiles}
        columns = []
        for name in sorted(kinds, key=folded):
            column = Column(name, kinds[name] or found[name].kind())
            column.hash_size = 0 if column.holds_numbers else choices.hash_size or 0
            column.long_integers = name in found and found[name].long_integers
            columns.append(column)
        encoder = cls(columns, list(inputs), 0, choices.min_count)

        stride = -(-count // SAMPLE_ROWS)
        numeric = [_Sampler(column, stride) for column in columns if column.holds_numbers]
        encoder._learn(training, [sampler.add for sampler in numeric])
        for sampler in numeric:
            sampler.column.fit_edges(np.concatenate(sampler.parts), stride)
        for column in columns:
            column.start = encoder.rows
            encoder.rows = check_size(encoder.rows + column.shared_count)
        return encoder

    @classmethod
    def restore(cls, state: State) -> "TableEncoder":
        tree, arrays = state
        columns = [
            Column(
                **stored,
                edges=arrays[f"{i}.edges"],
                vocabulary=Vocabulary(arrays[f"{i}.keys"], arrays[f"{i}.rows"]),
            )
            for i, stored in enumerate(tree["columns"])
        ]
        return cls(columns, tree["inputs"], tree["rows"], tree["min_count"], tree["rows_counted"])

    def state(self) -> State:
        tree = {name: getattr(self, name) for name in ("form", "inputs", "rows", "min_count")}
        tree["rows_counted"] = self.rows_counted
        tree["columns"] = [{key: getattr(c, key) for key in _STORED} for c in self.columns]
        return tree, {
            f"{i}.{name}": array
            for i, column in enumerate(self.columns)
            for name, array in {"edges": column.edges, **column.vocabulary.arrays()}.items()
        }

    @property
    def fields(self) -> list[str]:
        return [column.name for column in self.columns]

    def needs(self, source: Source, learning: bool) -> list[str]:
        check_form(source, self.form)
        return [c.name for c in self.columns if c.matters or (learning and source.has(c.name))]

    def check_choices(self, choices: Choices) -> None:
        kinds = {folded(column.name): column.kind for column in self.columns}
        for kind in KINDS:
            for name in getattr(choices, kind):
                if kinds.get(folded(name), IGNORE) != kind:
                    raise ValueError(f"the model was not trained with --{kind} {quoted(name)}")
        if choices.hash_size not in (None, *(column.hash_size for column in self.columns)):
            raise ValueError(f"the model was not trained with --hash {choices.hash_size}")

    def extend(self, training: Passes, min_count: int | None) -> Array:
        self.min_count = min_count or self.min_count
        return self._learn(training, [])

    def _learn(self, training: Passes, others: list[Callable[[Rows], None]]) -> Array:
        def count(column: Column, rows: Rows) -> None:
            if column.name in rows.columns:
                column.count(rows)

        counters = [partial(count, column) for column in self.columns if column.keeps_vocabulary]
        self.rows_counted += _each_chunk(training, [*counters, *others])
        former_rows = []
        for column in self.columns:
            min_count = self.min_count or column.usual_min_count(self.rows_counted)
            former_rows.append(column.admit(min_count, self.rows))
            self.rows = check_size(self.rows + len(former_rows[-1]))
        return np.concatenate(former_rows).astype(np.int64)

    def forget_counts(self) -> None:
        self.rows_counted = 0
        for column in self.columns:
            column.vocabulary.forget_counts()

    def encode(self, rows: Rows) -> Samples:
        count = len(rows)
        encoded = [
            column.encode(rows) if column.matters else (np.full(count, column.start), None)
            for column in self.columns
        ]
        labels = torch.zeros(count)
        if all(offsets is None for _, offsets in encoded):
            ids = np.stack([ids for ids, _ in encoded], dtype=np.int32, casting="same_kind")
            return Samples(torch.from_numpy(ids.T.copy()), None, None, labels)

        starts = [np.arange(count + 1) if offsets is None else offsets for _, offsets in encoded]
        offsets = offsets_of(np.diff(starts).T.ravel())
        ids = np.empty(offsets[-1], np.int32)
        for i, ((items, _), own) in enumerate(zip(encoded, starts, strict=True)):
            shifts = offsets[i : -1 : len(encoded)] - own[:-1]
            ids[np.arange(len(items)) + shifts.repeat(np.diff(own))] = items
        return Samples(torch.from_numpy(ids), None, torch.from_numpy(offsets), labels)

    def surprises(self, rows: Rows) -> list[tuple[str, bool]]:
        return [note for c in self.columns if c.matters and (note := c.surprise(rows))]

    def describe(self) -> list[str]:
        by_name = {column.name: column for column in self.columns}
        width = max(len(quoted(name)) for name in self.inputs)
        return [
            f"  {quoted(name):<{width}}  "
            + (f"{c.kind:<11}  {c.describe()}" if (c := by_name.get(name)) else "ignored")
            for name in self.inputs
        ]


def choose_columns(
    source: Source, others: Sequence[str], time: Sequence[str], choices: Choices
) -> dict[str, str | None]:
    """Each column's kind, if the user or the format gave one.

    Without a given kind, `others` such as the label are left out, and the time is ignored.
    """
    given: dict[str, str] = {}
    for kind in KINDS:
        for name in source.spelled(getattr(choices, kind)):
            if given.setdefault(name, kind) != kind:
                raise ValueError(f"column {quoted(name)} is named as {given[name]} and as {kind}")
    declared = source.declared | dict.fromkeys(time, IGNORE) | given
    kinds = {
        name: declared.get(name) for name in source.columns if name in given or name not in others
    }
    if set(kinds.values()) <= {IGNORE}:
        raise ValueError(f"{source.name} has no column to learn from")
    return kinds


class _Sampler:
    """Keeps the number in every stride-th row, wherever the chunks end."""

    def __init__(self, column: Column, stride: int) -> None:
        self.column, self.stride, self.seen = column, stride, 0
        self.parts: list[Array] = []

    def add(self, rows: Rows) -> None:
        numbers = self.column.numbers(rows)
        self.parts.append(numbers[-self.seen % self.stride :: self.stride].copy())
        self.seen += len(rows)


def _each_chunk(training: Passes, readers: Sequence[Callable[[Rows], None]]) -> int:
    """Shows each reader all chunks, in order. Returns the number of rows."""
    count = 0
    for rows in training():
        calls = [partial(reader, rows) for reader in readers]
        list((in_parallel if len(rows) >= PARALLEL_ROWS else map)(lambda call: call(), calls))
        count += len(rows)
    return count
