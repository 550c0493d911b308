"""How one column of a table becomes ids."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastfm.data import cells
from fastfm.data.kinds import EXACT_INTEGERS, INTEGER, MULTI, NO_NUMBER, NUMERIC
from fastfm.data.rows import Array, Rows, quoted
from fastfm.data.vocabulary import UNKNOWN, Vocabulary

MAX_BUCKETS = 64
FREQUENT = 10


class Entries(NamedTuple):
    """Entry i has keys[codes[i]], or without codes keys[i]. A multi column also has offsets."""

    keys: Array
    shared_rows: Array  # the row of each key, unless it has one of its own
    codes: Array | None = None
    offsets: Array | None = None


@dataclass
class Column:
    """A value in the vocabulary has a row of its own. The others share rows from `start` on:

    - categories one "rare" row, or with `hash_size` that many, by their key;
    - numbers one row for the missing, then one for each bucket between the `edges`.
    """

    name: str
    kind: str
    hash_size: int = 0
    long_integers: bool = False
    start: int = 0
    rare_share: float = 0.0  # of the training cells
    edges: Array = field(default_factory=lambda: np.zeros(0))
    vocabulary: Vocabulary = field(default_factory=Vocabulary)

    @property
    def holds_numbers(self) -> bool:
        return self.kind in (NUMERIC, INTEGER)

    @property
    def keeps_vocabulary(self) -> bool:
        return self.kind != NUMERIC and not self.hash_size

    @property
    def shared_count(self) -> int:
        return len(self.edges) + 2 if self.holds_numbers else self.hash_size or 1

    @property
    def matters(self) -> bool:
        """False if every value gets the same row, as in a column of row ids."""
        return self.shared_count + len(self.vocabulary) > 1

    def numbers(self, rows: Rows) -> Array:
        column = rows.columns[self.name]
        numbers, words = cells.as_numbers(column)
        if self.kind == INTEGER and words.any() and cells.is_text(column):
            # Integers may be names, and then a word is just a new one.
            words &= cells.are_formatted(column.dictionary)[np.asarray(column.indices)]
        rows.refuse(words, self.name, NO_NUMBER)
        return numbers

    def entries(self, rows: Rows) -> Entries:
        if self.holds_numbers:
            numbers = self.numbers(rows)
            buckets = np.where(np.isnan(numbers), 0, 1 + np.searchsorted(self.edges, numbers))
            return Entries(_number_keys(numbers), self.start + buckets)
        column, offsets = rows.columns[self.name], None
        if self.long_integers and pa.types.is_floating(column.type):
            lost = "has lost digits as a float; read the column as text, or as nullable integers"
            rows.refuse(np.abs(np.asarray(column)) >= EXACT_INTEGERS, self.name, lost)
        if self.kind == MULTI:
            texts, offsets = cells.as_bags(column)
        else:
            texts = cells.single_texts(rows, self.name)
        keys = texts.keys()
        shared = (keys % np.uint64(self.hash_size or 1)).astype(np.int64)
        return Entries(keys, self.start + shared, texts.codes, offsets)

    def count(self, rows: Rows) -> None:
        keys, shared_rows, codes, _ = self.entries(rows)
        if codes is None:  # The missing have their row already.
            present = shared_rows != self.start
            self.vocabulary.count(keys[present], 1, shared_rows[present])
        else:
            counts = np.bincount(codes, minlength=len(keys))
            self.vocabulary.count(keys[counts > 0], counts[counts > 0], shared_rows[counts > 0])

    def usual_min_count(self, rows: int) -> int:
        """Integers that seldom repeat are likely a quantity, which buckets serve better."""
        if self.holds_numbers and self.vocabulary.waiting_share(under=FREQUENT) > 0.5:
            return FREQUENT
        return max(round(rows**0.1), 2)

    def admit(self, min_count: int, first_row: int) -> Array:
        """Returns the shared row that each newly frequent value had."""
        former_rows = self.vocabulary.admit(min_count, first_row)
        self.rare_share = self.vocabulary.waiting_share()
        return former_rows

    def fit_edges(self, sample: Array, stride: int) -> None:
        """Equally full buckets for the numbers without a row. `sample` has every stride-th."""
        sample = sample[np.isfinite(sample)]
        sample = np.sort(sample[self.vocabulary.find(_number_keys(sample)) == UNKNOWN])
        distinct = np.unique(sample)
        count = min(round((len(sample) * stride) ** (1 / 3)), MAX_BUCKETS)
        lows = distinct
        if len(distinct) > count:
            lows = np.unique(sample[np.arange(1, count) * len(sample) // count])
        # An edge goes each side of a value that fills a bucket alone, and never on a value, which
        # float32 or another parser might round across it.
        places = np.searchsorted(distinct, lows)
        common = np.searchsorted(sample, lows, "right") - np.searchsorted(sample, lows)
        places = np.union1d(places, places[common * count > len(sample)] + 1)
        places = places[(places > 0) & (places < len(distinct))]
        self.edges = distinct[places - 1] / 2 + distinct[places] / 2

    def encode(self, rows: Rows) -> tuple[Array, Array | None]:
        """Ids, and the offsets of a multi column."""
        keys, ids, codes, offsets = self.entries(rows)
        if len(self.vocabulary):
            own = self.vocabulary.find(keys)
            ids = np.where(own == UNKNOWN, ids, own)
        return ids if codes is None else ids[codes], offsets

    def surprise(self, rows: Rows) -> tuple[str, bool] | None:
        """Another spelling of a column's values would else turn them all rare, unnoticed."""
        column = rows.columns[self.name]
        if self.holds_numbers:
            strange, usual = cells.as_numbers(column)[1], 0.0
            example = column[int(strange.argmax())]
        elif self.keeps_vocabulary:
            texts = cells.as_bags(column)[0] if self.kind == MULTI else cells.as_texts(column)
            strange = (self.vocabulary.find(texts.keys()) == UNKNOWN)[texts.codes]
            usual = self.rare_share and min(2 * self.rare_share + 0.05, 0.999)
            example = texts.distinct[int(texts.codes[strange.argmax()])]
        else:
            return None
        if strange.mean() <= usual:
            return None
        note = (
            f"{strange.mean():.1%} of the values in {quoted(self.name)} are new or rare, "
            f"such as {quoted(example.as_py())}"
        )
        is_total = bool(strange.all())
        return note + "; are they spelled otherwise than in training?" * is_total, is_total

    def describe(self) -> str:
        buckets = f"{len(self.edges) + 1} bucket{'s' * bool(len(self.edges))}"
        if self.kind == NUMERIC:
            return buckets
        if self.hash_size:
            return f"hashed into {self.hash_size:,} rows"
        if not self.matters:
            return "no value is frequent enough, so it has no effect"
        values = f"{len(self.vocabulary):,} value{'s' * (len(self.vocabulary) != 1)}"
        return f"{values}, and {buckets if self.kind == INTEGER else 'a rare row'} for the others"


def _number_keys(numbers: Array) -> Array:
    return (numbers + 0.0).view(np.uint64)  # Adding 0 turns -0 into 0.
