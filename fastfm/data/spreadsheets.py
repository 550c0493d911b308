"""Refuses what a spreadsheet's export holds that would else be read, wrongly."""

import re
from collections.abc import Iterator

import numpy as np

from fastfm.data.cells import as_texts, is_blank, matches
from fastfm.data.rows import Array, Arrow, Rows


def refuse_totals(first_column: Arrow, rows: Rows) -> None:
    """A last row of totals would pass for a sample with huge numbers."""
    filled = np.flatnonzero(~is_blank(first_column))
    if len(filled) < 2:
        return
    (distinct, codes), last = as_texts(first_column), int(filled[-1])
    is_total = distinct[codes[last]].as_py().casefold() in ("total", "totals", "grand total")
    is_lone = is_total and np.count_nonzero(codes == codes[last]) == 1
    if is_lone and any(is_blank(column)[last] for column in rows.columns.values()):
        raise ValueError(f"{rows.place(last)} looks like a row of totals; remove it")


def refuse_thousands_points(rows: Rows) -> None:
    """Beside a column with decimal commas, 1.234 is more likely a thousand than a fraction."""
    for name, found in _columns_with(rows, r"-?[1-9]\d{0,2}(\.\d{3})+", "."):
        if any(_columns_with(rows, r"-?\d+,\d+", ",")):
            rows.refuse(found, name, "may group thousands; write numbers without that")


def _columns_with(rows: Rows, pattern: str, mark: str) -> Iterator[tuple[str, Array]]:
    """The columns of only integers and such cells, with the rows that hold the mark."""
    for name, column in rows.columns.items():
        texts = column.dictionary
        # The first few settle it for most columns.
        if all(matches(some, rf"^(-?\d*|{pattern})$").all() for some in (texts[:4], texts)):
            found = matches(texts, re.escape(mark))
            if found.any():
                yield name, found[np.asarray(column.indices)]
