"""A chunk of libSVM, libFFM or matrix rows, as flat arrays."""

from dataclasses import dataclass

import numpy as np

from fastfm.data.rows import FIELDS, IDS, VALUES, Array, Rows

# Odd, so that no two fields give an id the same key. Model files hold these keys.
_FIELD_STEP = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class SparseEntries:
    rows: Rows
    ids: Array
    values: Array
    fields: Array | None
    offsets: Array

    @classmethod
    def of(cls, rows: Rows) -> "SparseEntries":
        def flat(name: str) -> Array:
            return np.asarray(rows.columns[name].flatten())

        offsets = np.asarray(rows.columns[IDS].offsets)
        fields = flat(FIELDS) if FIELDS in rows.columns else None
        return cls(rows, flat(IDS), flat(VALUES), fields, offsets - offsets[0])

    @property
    def keys(self) -> Array:
        """In libFFM the same id in two fields is two features."""
        return self.ids if self.fields is None else self.ids + self.fields * _FIELD_STEP

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def place(self, entry: int) -> str:
        return self.rows.place(int(np.searchsorted(self.offsets, entry, "right")) - 1)
