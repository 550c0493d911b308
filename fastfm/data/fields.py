"""Finds the field of each sparse feature, for the models that weigh fields."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from fastfm.data.cells import offsets_of
from fastfm.data.encoder import MAX_FIELDS
from fastfm.data.entries import SparseEntries
from fastfm.data.rows import Array
from fastfm.data.samples import Samples
from fastfm.data.vocabulary import UNKNOWN

# Each training chunk, with the table's row of each entry. That is 0 for an absent one.
Chunks = Callable[[], Iterator[tuple[SparseEntries, Array]]]


def _refusal(cause: str) -> ValueError:
    return ValueError(f"this model needs fields, but {cause}; lr, fm and nfm take any rows")


def find_fields(form: str, chunks: Chunks) -> Array:
    """One number for each field: its own in libFFM, its first column in a matrix, else its place.

    Without names, the longest rows count as having one feature of each field.
    """
    marks = np.zeros(0, np.uint64)
    for entries, _ in chunks():
        longest = int(entries.lengths.max())
        if entries.fields is not None:
            marks = np.union1d(marks, entries.fields)
        elif longest >= len(marks):
            first = np.arange(longest, dtype=np.uint64)
            if form == "matrix" and longest <= MAX_FIELDS:
                first = entries.ids[_of_length(entries, longest)].min(0)
            marks = first if longest > len(marks) else np.minimum(marks, first)
        if len(marks) > MAX_FIELDS:
            raise _refusal(f"there are {len(marks):,} or more, and the limit is {MAX_FIELDS:,}")
    return marks


def assign_fields(form: str, chunks: Chunks, marks: Array, field_of: Array) -> None:
    """Fills in `field_of`, for each row of the table where it is UNKNOWN."""
    if form == "libsvm":
        _assign_places(chunks, len(marks), field_of)
    for entries, rows in chunks():
        if form == "matrix":
            field_of[rows] = (np.searchsorted(marks, entries.ids, "right") - 1).clip(0)
        elif entries.fields is not None:
            for entry in np.flatnonzero(~np.isin(entries.fields, marks))[:1]:
                raise ValueError(
                    f"{entries.place(entry)}: the model has no field {entries.fields[entry]}"
                )
            field_of[rows] = np.searchsorted(marks, entries.fields)
        else:
            for entry in np.flatnonzero((field_of[rows] == UNKNOWN) & (rows > 0))[:1]:
                raise _refusal(
                    f"feature {entries.ids[entry]} ({entries.place(entry)}) is in none of the "
                    f"longest training rows, which have {len(marks)} features: write zeros out, "
                    "and a missing field as 0:0"
                )


def _of_length(entries: SparseEntries, length: int) -> Array:
    """[rows, length]: the entries of the rows that are so long."""
    return entries.offsets[:-1][entries.lengths == length, None] + np.arange(length)


def _assign_places(chunks: Chunks, count: int, field_of: Array) -> None:
    """A feature's field is its place in the longest rows, as written or else once sorted."""
    conflict = _try_places(chunks, count, field_of, by_id=False)
    if conflict and _try_places(chunks, count, field_of, by_id=True):
        raise _refusal(f"{conflict}: write each row in the order of its fields")


def _try_places(chunks: Chunks, count: int, field_of: Array, by_id: bool) -> str | None:
    """Changes `field_of` if each new feature keeps one place, or else says which does not."""
    trial = field_of.copy()
    for entries, rows in chunks():
        where = _of_length(entries, count)
        if by_id:
            where = np.take_along_axis(where, entries.ids[where].argsort(1), 1)
        places = np.broadcast_to(np.arange(count), where.shape)
        present = rows[where] > 0
        where, places = where[present], places[present]
        new = trial[rows[where]] == UNKNOWN
        trial[rows[where[new]][::-1]] = places[new][::-1]  # Reversed, so that the first one stays.
        for i in np.flatnonzero(trial[rows[where]] != places)[:1]:
            return (
                f"feature {entries.ids[where[i]]} stands at place {trial[rows[where[i]]] + 1} and "
                f"at place {places[i] + 1} ({entries.place(where[i])})"
            )
    field_of[:] = trial
    return None


def arrange(
    entries: SparseEntries, ids: Array, values: Array, fields: Array, count: int
) -> Samples:
    """[B, F], where a field without a feature has the value 0; or bags, if one has several."""
    size, present = len(entries.rows), values != 0
    slots = (np.arange(size).repeat(entries.lengths) * count + fields)[present]
    ids, values, labels = ids[present], values[present], torch.zeros(size)
    lengths = np.bincount(slots, minlength=size * count)
    if lengths.max() > 1:
        order = np.argsort(slots, kind="stable")
        return Samples.of(ids[order], values[order], offsets_of(lengths), labels)
    new_ids, new_values = np.zeros((size, count), np.int32), np.zeros((size, count), np.float32)
    new_ids.ravel()[slots], new_values.ravel()[slots] = ids, values
    return Samples.of(new_ids, new_values, None, labels)
