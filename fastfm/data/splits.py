"""Sets rows aside to validate and to test: at random, or the latest."""

import numpy as np

from fastfm.data import cells, dates
from fastfm.data.rows import Array, Rows

PARTS = TRAINING, VALIDATION, TEST = "training", "validation", "test"


def split(
    count: int, valid_share: float, test_share: float, seed: int, times: Array | None = None
) -> Array:
    """Each row's place in PARTS. `valid_share` is of the rows that are not for testing.

    With times, rows of the same time stay together, so the shares are as near as can be.
    """
    test = max(1, round(test_share * count)) if test_share else 0
    valid = max(1, round(valid_share * (count - test))) if valid_share else 0
    sizes = [count - valid - test, valid, test]
    advice = "to set some aside; give --valid and --test"
    if sizes[0] < 1:
        raise ValueError(f"there are too few rows {advice}")
    if times is None:
        parts = np.arange(3, dtype=np.int8).repeat(sizes)
        np.random.default_rng(seed).shuffle(parts)
        return parts

    distinct, counts = np.unique(times, return_counts=True)
    before = np.cumsum(counts) - counts
    parts, end = np.zeros(count, np.int8), len(distinct)
    held_out = [part for part in (1, 2) if sizes[part]]
    if len(distinct) <= len(held_out):
        raise ValueError(f"the time column has too few distinct times {advice}")
    for earlier, part in reversed(list(enumerate(held_out, 1))):
        wanted = sum(sizes[:part])
        end = earlier + int(np.abs(before[earlier:end] - wanted).argmin())
        parts[(times >= distinct[end]) & (parts == 0)] = part
    return parts


def read_times(rows: Rows, name: str) -> Array:
    """Numbers as they are, and dates as nanoseconds."""
    column = rows.columns[name]
    times, words = cells.as_numbers(column)
    if words.any() and cells.is_text(column):
        times = dates.instants(column.dictionary)[np.asarray(column.indices)]
    problem = "is no time; write a number, or a date with the year first, as in 2024-01-31 13:45"
    rows.refuse(~np.isfinite(times), name, problem)
    return times
