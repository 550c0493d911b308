"""Gives a row of the table to each key that the training rows hold often enough."""

from typing import Any

import numpy as np

from fastfm._keys import KeyIndex
from fastfm.data.rows import Array

UNKNOWN = -1


def _with_room(array: Array, size: int) -> Array:
    """The array, or a longer one. It at least doubles, so that growing is linear in all."""
    if size <= len(array):
        return array
    return np.pad(array, (0, max(size - len(array), len(array))))


class Keys:
    """A KeyIndex that can be pickled and copied."""

    def __init__(self, keys: Array | None = None) -> None:
        self.index = KeyIndex()
        if keys is not None:
            self.index.add(keys)

    def __reduce__(self) -> tuple[Any, ...]:
        return Keys, (self.index.keys(),)


class Vocabulary:
    """Keys are uint64. Counts last from one `admit` to the next, until `forget_counts`."""

    def __init__(self, keys: Array | None = None, rows: Array | None = None) -> None:
        self._known = Keys(keys)
        # The index gives -1 for an unknown key, which is the last of these.
        self._rows = np.append([] if rows is None else rows, UNKNOWN).astype(np.int32)
        self.forget_counts()

    def __len__(self) -> int:
        return len(self._rows) - 1

    def arrays(self) -> dict[str, Array]:
        """What the constructor takes."""
        return {"keys": self._known.index.keys(), "rows": self._rows[:-1]}

    def find(self, keys: Array) -> Array:
        """int32 rows, or UNKNOWN."""
        return self._rows.take(self._known.index.find(keys))

    def forget_counts(self) -> None:
        self._waiting = Keys()
        self._counts, self._notes = np.zeros(0, np.int64), np.zeros(0)
        self._total = 0

    def waiting_share(self, under: float = np.inf) -> float:
        """Of all that was counted, the share that has no row, and came under so many times."""
        return int(self._counts.sum(where=self._counts < under)) / max(self._total, 1)

    def count(self, keys: Array, counts: Array | int, notes: Array) -> None:
        """`notes` are numbers from 0 up, of which each key keeps its largest."""
        self._total += counts * len(keys) if isinstance(counts, int) else int(counts.sum())
        if len(self):
            new = self._known.index.find(keys) == UNKNOWN
            keys, counts, notes = keys[new], np.broadcast_to(counts, new.shape)[new], notes[new]
        codes = self._waiting.index.add(keys).astype(np.intp)
        self._counts = _with_room(self._counts, len(self._waiting.index))
        self._notes = _with_room(self._notes, len(self._waiting.index))
        np.add.at(self._counts, codes, counts)
        np.maximum.at(self._notes, codes, notes.astype(np.float64, copy=False))

    def admit(self, min_count: int, first_row: int) -> Array:
        """Gives rows from `first_row` on to the keys counted so often, and returns their notes."""
        codes = np.flatnonzero(self._counts >= min_count)
        if len(codes):
            keys = self._waiting.index.keys()[codes]
            # So that the order of the file's rows and entries does not matter.
            order = np.argsort(keys)
            codes = codes[order]
            self._known.index.add(keys[order])
            rows = np.arange(first_row, first_row + len(codes), dtype=np.int32)
            self._rows = np.concatenate([self._rows[:-1], rows, self._rows[-1:]])
            self._counts[codes] = 0
        return self._notes[codes]
