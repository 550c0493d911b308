"""What the encoders of tables and of sparse rows have in common."""

from dataclasses import dataclass
from typing import Any, Protocol

from fastfm.data.rows import Array, Passes, Rows, Source
from fastfm.data.samples import Samples

MAX_ROWS = 2**31 - 1
# The weights of the models that weigh fields grow with the square of their number.
MAX_FIELDS = 1024

# What is stored: a tree for JSON, and named arrays.
State = tuple[dict[str, Any], dict[str, Array]]


@dataclass(frozen=True)
class Choices:
    """What the user says of the columns. `min_count=None` picks one by the data."""

    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    multi: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    min_count: int | None = None
    hash_size: int | None = None


class Encoder(Protocol):
    """Turns rows into global ids below `rows`. It is fitted on training rows only."""

    form: str
    # How a model is to pool a field that holds several ids.
    pooling: str

    @property
    def rows(self) -> int: ...

    @property
    def fields(self) -> list[str]:
        """Their names, in the order of a sample's ids. Empty if samples have no fields."""

    def needs(self, source: Source, learning: bool) -> list[str]:
        """The columns to read. Raises ValueError if the source is of another form."""

    def check_choices(self, choices: Choices) -> None:
        """Raises ValueError if they ask for another encoding than this."""

    def extend(self, training: Passes, min_count: int | None) -> Array:
        """Gives new rows to new values. Returns the row that each had, or -1 for none."""

    def forget_counts(self) -> None:
        """Frees the counts of the values that have no row yet."""

    def encode(self, rows: Rows) -> Samples:
        """With labels of 0."""

    def surprises(self, rows: Rows) -> list[tuple[str, bool]]:
        """Notes on what these rows hold and training did not; and for each, whether it is all."""

    def describe(self) -> list[str]: ...

    def state(self) -> State: ...


def check_form(source: Source, fitted: str) -> None:
    names = {"table": "a table", "libsvm": "libSVM rows", "libffm": "libFFM rows"}
    given, fitted = (names.get(form, names["libsvm"]) for form in (source.form, fitted))
    if given != fitted:
        raise ValueError(f"{source.name} holds {given}, but the model is for {fitted}")


def check_size(rows: int) -> int:
    if rows > MAX_ROWS:
        raise ValueError(f"the table would have {rows:,} rows, and the limit is {MAX_ROWS:,}")
    return rows
