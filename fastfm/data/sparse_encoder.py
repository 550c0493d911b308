"""Encodes libSVM, libFFM and sparse matrices, whose features are numbered already."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fastfm.data import fields
from fastfm.data.encoder import Choices, State, check_form, check_size
from fastfm.data.entries import SparseEntries
from fastfm.data.rows import Array, Passes, Rows, Source
from fastfm.data.samples import Samples
from fastfm.data.vocabulary import UNKNOWN, Vocabulary

# Keeps predictions finite where a value is far beyond any that training saw.
MAX_VALUE = 1e6
# Rows of one length are faster, and let a GPU replay its step: worth this many times the entries.
MAX_PADDING = 1.5
ABSENT = 0
_ARRAYS = "scales", "field_marks", "field_of"


@dataclass
class SparseEncoder:
    """Each feature of the training rows gets a row, however large its id.

    Its values are divided by their largest size, so that raw counts cannot blow a pair sum up. Any
    other feature, and padding, is row 0 with the value 0.
    """

    form: str
    min_count: int
    padded_length: int = 0
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    scales: Array = field(default_factory=lambda: np.array([np.inf]))
    # Both are empty for a model that needs no fields.
    field_marks: Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    field_of: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    pooling = "sum"

    @classmethod
    def fit(
        cls, training: Passes, source: Source, choices: Choices, with_fields: bool
    ) -> "SparseEncoder":
        encoder = cls(source.form, choices.min_count or 1)
        encoder.check_choices(choices)
        encoder._learn(training)
        if not len(encoder.vocabulary):
            often = f" that comes {encoder.min_count} times" * (encoder.min_count > 1)
            raise ValueError(f"no training row of {source.name} has a feature{often}")
        if with_fields:
            encoder.field_marks = fields.find_fields(source.form, lambda: encoder._found(training))
            encoder._assign_fields(training)
        return encoder

    @classmethod
    def restore(cls, state: State) -> "SparseEncoder":
        tree, arrays = state
        vocabulary = Vocabulary(arrays["keys"], np.arange(1, len(arrays["scales"])))
        stored: dict[str, Any] = tree | {name: arrays[name] for name in _ARRAYS}
        return cls(vocabulary=vocabulary, **stored)

    def state(self) -> State:
        tree = {name: getattr(self, name) for name in ("form", "min_count", "padded_length")}
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        return tree, {"keys": self.vocabulary.arrays()["keys"], **arrays}

    @property
    def rows(self) -> int:
        return len(self.scales)

    @property
    def largest_id(self) -> int:
        return int(self.vocabulary.arrays()["keys"].max())

    @property
    def fields(self) -> list[str]:
        word = "from column" if self.form == "matrix" else "field"
        first = int(self.form == "libsvm")
        return [f"{word} {mark + first}" for mark in self.field_marks.tolist()]

    def needs(self, source: Source, learning: bool) -> list[str]:
        check_form(source, self.form)
        return []

    def check_choices(self, choices: Choices) -> None:
        if choices != Choices(min_count=choices.min_count):
            raise ValueError("options for columns and hashing need a table, not sparse rows")

    def extend(self, training: Passes, min_count: int | None) -> Array:
        self.min_count, before = min_count or self.min_count, self.rows
        self._learn(training)
        if len(self.field_marks):
            self._assign_fields(training)
        return np.full(self.rows - before, UNKNOWN)

    def _learn(self, training: Passes) -> None:
        longest = rows_seen = entries_seen = 0
        for entries in map(SparseEntries.of, training()):
            keys, sizes = entries.keys, np.abs(entries.values)
            if not sizes.all():
                keys, sizes = keys[sizes > 0], sizes[sizes > 0]
            self.vocabulary.count(keys, 1, sizes)
            longest = max(longest, int(entries.lengths.max()))
            rows_seen, entries_seen = rows_seen + len(entries.rows), entries_seen + len(entries.ids)
        self.padded_length = longest if longest * rows_seen <= MAX_PADDING * entries_seen else 0
        self.scales = np.append(self.scales, self.vocabulary.admit(self.min_count, self.rows))
        check_size(self.rows)

    def _find(self, entries: SparseEntries) -> Array:
        ids = self.vocabulary.find(entries.keys)
        return np.maximum(ids, ABSENT, out=ids)

    def _found(self, training: Passes) -> Iterator[tuple[SparseEntries, Array]]:
        for entries in map(SparseEntries.of, training()):
            yield entries, self._find(entries) * (entries.values != 0)

    def _assign_fields(self, training: Passes) -> None:
        new = self.rows - len(self.field_of)
        self.field_of = np.pad(self.field_of, (0, new), constant_values=UNKNOWN)
        fields.assign_fields(
            self.form, lambda: self._found(training), self.field_marks, self.field_of
        )

    def forget_counts(self) -> None:
        self.vocabulary.forget_counts()

    def encode(self, rows: Rows) -> Samples:
        entries = SparseEntries.of(rows)
        ids, lengths, labels = self._find(entries), entries.lengths, torch.zeros(len(rows))
        with np.errstate(over="ignore"):
            values = (entries.values / self.scales.take(ids)).astype(np.float32)
        values.clip(-MAX_VALUE, MAX_VALUE, out=values)
        if len(self.field_marks):
            return fields.arrange(entries, ids, values, self.field_of[ids], len(self.field_marks))
        shape = len(rows), self.padded_length
        if not 0 < self.padded_length >= lengths.max():
            return Samples.of(ids, values, entries.offsets, labels)
        if len(ids) == shape[0] * shape[1]:
            return Samples.of(ids.reshape(shape), values.reshape(shape), None, labels)
        filled = np.arange(shape[1]) < lengths[:, None]
        padded_ids, padded_values = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        padded_ids[filled], padded_values[filled] = ids, values
        return Samples.of(padded_ids, padded_values, None, labels)

    def surprises(self, rows: Rows) -> list[tuple[str, bool]]:
        entries = SparseEntries.of(rows)
        new = (self._find(entries) == ABSENT)[entries.values != 0]
        if not new.any():
            return []
        return [(f"{new.mean():.2%} of the ids are new, and count as absent", bool(new.all()))]

    def describe(self) -> list[str]:
        in_fields = f" in {len(self.field_marks)} fields" if len(self.field_marks) else ""
        return [f"  {len(self.vocabulary):,} features{in_fields}"]
