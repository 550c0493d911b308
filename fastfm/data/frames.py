"""Reads what is already in memory: data frames, Arrow tables, arrays and sparse matrices."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from fastfm.data.cells import as_lists, standardised
from fastfm.data.entries import SparseEntries
from fastfm.data.kinds import CATEGORICAL
from fastfm.data.parallel import in_parallel
from fastfm.data.rows import IDS, VALUES, Array, Arrow, Rows, Source

CHUNK_CELLS = 1 << 21


def chunk_rows(width: float) -> int:
    return max(256, int(CHUNK_CELLS / max(width, 8)))


def from_batches(
    batches: Iterable[Arrow], names: dict[str, Any], origin: str, first_row: int
) -> Iterator[Rows]:
    """`names` is {name to give a column: its name or position in the batches}."""

    def numbered() -> Iterator[tuple[int, Arrow]]:
        start = first_row
        for batch in batches:
            yield start, batch
            start += len(batch)

    def convert(item: tuple[int, Arrow]) -> Rows:
        start, batch = item
        columns = {name: standardised(batch.column(key), name) for name, key in names.items()}
        return Rows(columns, np.arange(start, start + len(batch)), origin)

    return in_parallel(convert, numbered())


def to_arrow(column: Any) -> Arrow:
    """One column of numpy, pandas or Arrow. Objects of mixed types are taken as text."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    with suppress(pa.ArrowException, OverflowError, TypeError):
        array = pa.array(column, from_pandas=True)
        kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
        if not isinstance(kind, pa.BaseExtensionType):  # such as intervals and UUIDs
            return array
    texts = [None if _is_missing(cell) else str(cell) for cell in np.asarray(column).tolist()]
    return pa.array(texts, pa.large_string())


def _is_missing(cell: object) -> bool:
    return (
        cell is None or (isinstance(cell, float) and cell != cell) or repr(cell) in ("<NA>", "NaT")
    )


def from_columns(name: str, names: list[str], columns: list[Any]) -> Source:
    def chunks(wanted: dict[str, int]) -> Iterator[Rows]:
        table = pa.table({key: to_arrow(columns[position]) for key, position in wanted.items()})
        size = chunk_rows(len(wanted))
        slices = (table.slice(start, size) for start in range(0, len(table), size))
        return from_batches(slices, {key: key for key in wanted}, f"{name}, row", 0)

    # A pandas Categorical says that its numbers are names.
    marked = (key for key, x in zip(names, columns, strict=True) if _is_pandas_category(x))
    return Source(name, "table", names, chunks, dict.fromkeys(marked, CATEGORICAL))


def _is_pandas_category(column: Any) -> bool:
    categories = getattr(getattr(column, "dtype", None), "categories", None)
    return categories is not None and categories.dtype.kind in "iuf"


def from_matrix(name: str, matrix: Any, beside: dict[str, Array]) -> Source:
    """A CSR matrix, whose columns are ids as in libSVM. `beside` holds labels and the like."""
    others = list(beside.values())

    def chunks(wanted: dict[str, int]) -> Iterator[Rows]:
        count = matrix.shape[0]
        size = chunk_rows(matrix.nnz / max(count, 1))
        for start in range(0, count, size):
            part = matrix[start : start + size].astype(np.float64)
            part.sum_duplicates()
            offsets = part.indptr.astype(np.int64)
            rows = Rows(
                {
                    IDS: as_lists(part.indices.astype(np.uint64), offsets),
                    VALUES: as_lists(part.data, offsets),
                    **{
                        key: standardised(to_arrow(others[i][start : start + size]), key)
                        for key, i in wanted.items()
                    },
                },
                np.arange(start, start + part.shape[0]),
                f"{name}, row",
            )
            for entry in np.flatnonzero(~np.isfinite(part.data))[:1]:
                place = SparseEntries.of(rows).place(int(entry))
                raise ValueError(
                    f"{place}, column {part.indices[entry]}: a sparse matrix cannot hold NaN or inf"
                )
            yield rows

    return Source(name, "matrix", list(beside), chunks)
