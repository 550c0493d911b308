"""What every reader gives: a Source of Rows, which remember where they stood."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[Any]
Arrow = Any  # pyarrow has no annotations

MAX_COLUMNS = 4096
# The columns of the sparse forms. All but the label hold a list in each row.
LABEL, IDS, VALUES, FIELDS = "label", "(ids)", "(values)", "(fields)"


def folded(name: str) -> str:
    """Names of columns match whatever their letter case and the spaces around them."""
    return name.strip().casefold()


def quoted(text: object) -> str:
    """A user's text, fit for a message: short, and with no control characters."""
    text = str(text)
    return repr(text if len(text) <= 40 else f"{text[:37]}...")


def listed(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(quoted, names[:most])) + more


@dataclass(frozen=True)
class Rows:
    """A chunk of a file or table. `origin` goes before a number in `lines`, as in "a.csv, line"."""

    columns: dict[str, Arrow]
    lines: Array
    origin: str

    def __len__(self) -> int:
        return len(self.lines)

    def filter(self, keep: Array) -> "Rows":
        if keep.all():
            return self
        mask = pa.array(keep)
        columns = {name: column.filter(mask) for name, column in self.columns.items()}
        return Rows(columns, self.lines[keep], self.origin)

    def place(self, row: int, column: str | None = None) -> str:
        where = "" if column is None else f", column {quoted(column)}"
        return f"{self.origin} {self.lines[row]}{where}"

    def refuse(self, bad: Array, column: str, problem: str) -> None:
        """Raises ValueError at the first bad row, if any, quoting its cell before the problem."""
        if bad.any():
            row = int(np.argmax(bad))
            cell = self.columns[column][row].as_py()
            shown = "a blank" if cell in (None, "") or cell != cell else quoted(cell)
            raise ValueError(f"{self.place(row, column)}: {shown} {problem}")


# Rows that can be gone through many times.
Passes = Callable[[], Iterator[Rows]]


@dataclass
class Source:
    """`form` is "table", "libsvm", "libffm" or "matrix".

    `chunks` takes the wanted columns, as {name to give it: its position}. A file is read only once.
    """

    name: str
    form: str
    columns: list[str]
    chunks: Callable[[dict[str, int]], Iterator[Rows]]
    # The kind of each column that the format itself declares.
    declared: dict[str, str] = field(default_factory=dict)
    # Like `chunks`, for a format in which spreadsheets leave rows of empty cells.
    filled_chunks: Callable[[dict[str, int]], Iterator[Rows]] | None = None

    def __post_init__(self) -> None:
        if len(self.columns) > MAX_COLUMNS:
            raise ValueError(
                f"{self.name} has {len(self.columns):,} columns, and the limit is {MAX_COLUMNS:,}; "
                "give such data as libSVM or as a sparse matrix"
            )
        self._positions: dict[str, int] = {}
        for position, name in enumerate(self.columns):
            if self._positions.setdefault(folded(name), position) != position:
                raise ValueError(f"{self.name} has two columns named {quoted(name)}")

    def has(self, name: str) -> bool:
        return folded(name) in self._positions

    def find(self, names: Sequence[str]) -> dict[str, int]:
        missing = [name for name in names if not self.has(name)]
        if missing:
            raise ValueError(
                f"{self.name} has no column {listed(missing)}; it has {listed(self.columns)}"
            )
        return {name: self._positions[folded(name)] for name in names}

    def spelled(self, names: Sequence[str]) -> list[str]:
        """These names as the source itself spells them."""
        return [self.columns[position] for position in self.find(names).values()]

    def read(self, names: Sequence[str], has_labels: bool = False) -> Iterator[Rows]:
        """Without labels, a row of empty cells may be a sample whose features are all missing."""
        chunks = self.filled_chunks if has_labels and self.filled_chunks else self.chunks
        return (rows for rows in chunks(self.find(names)) if len(rows))
