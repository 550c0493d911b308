"""Decides how to take each column of a table, from all of its training rows."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fastfm.data import cells
from fastfm.data.rows import Array, Rows, folded, quoted

CATEGORICAL, MULTI, NUMERIC, INTEGER = "categorical", "multi", "numeric", "integer"
IGNORE = "ignore"
KINDS = CATEGORICAL, NUMERIC, MULTI, IGNORE  # that a user can give
NO_NUMBER = "is not a number; write it plainly, as in 1234.5, or name the column as categorical"

# Whole numbers under such a name only name things.
_ID_NAME = re.compile(
    r"(.*[^a-z])?(id|cat|code|zip|key)|.{4,}(?<!b)(?<!pa)(?<!val)id"
    r"|user|item|row|index|column 1|unnamed: 0|__index_level_\d+__"
)
# Spellings that a number would lose: 007, 1e5 in hex, and more digits than a float holds.
_CODE = r"^(0\d+|\d+e\d+|-?\d{16,})$"
EXACT_INTEGERS = 2**53
# Up to this many amounts such as "64 GB" make good categories.
FEW_VALUES = 32


@dataclass
class Profile:
    """Counts of a column's cells."""

    name: str
    total: int = 0
    numbers: int = 0
    fractions: int = 0
    codes: int = 0
    words: int = 0
    formatted: int = 0
    lists: int = 0
    most_distinct: int = 0
    long_integers: bool = False
    holds_vectors: bool = False
    first_word: str = ""  # with its place

    def add(self, rows: Rows) -> None:
        column = rows.columns[self.name]
        self.total += len(rows)
        if cells.is_list(column):
            self.lists += len(rows)
            if pa.types.is_floating(column.type.value_type):
                items = np.asarray(column.flatten())
                self.holds_vectors |= bool((items > np.floor(items)).any())
            return
        if cells.is_text(column):
            self._add_texts(cells.Texts(column.dictionary, np.asarray(column.indices)))
        if not self.fractions and self.words > self.formatted:
            return  # It is text, whatever comes; and text is slow to try as numbers.
        numbers, words = cells.as_numbers(column)
        self.numbers += int(np.count_nonzero(~np.isnan(numbers)))
        self.fractions += int(np.count_nonzero(numbers > np.floor(numbers)))
        if pa.types.is_integer(column.type) and (np.abs(numbers) >= EXACT_INTEGERS).any():
            self.long_integers = True
        if words.any():
            self._add_words(rows, words)

    def _add_texts(self, texts: cells.Texts) -> None:
        counts = texts.counts()
        self.most_distinct = max(self.most_distinct, int(np.count_nonzero(counts)))
        self.lists += int(
            counts[cells.matches(texts.distinct, re.escape(cells.LIST_SEPARATOR))].sum()
        )
        is_code = cells.matches(texts.distinct, _CODE) & (counts > 0)
        self.codes += int(counts[is_code].sum())
        codes = texts.distinct.filter(pa.array(is_code))
        self.long_integers |= bool(cells.matches(codes, r"\d{16}").any())

    def _add_words(self, rows: Rows, words: Array) -> None:
        column = rows.columns[self.name]
        formatted = cells.are_formatted(column.dictionary)[np.asarray(column.indices)]
        self.words += int(words.sum())
        self.formatted += int((formatted & words).sum())
        if not self.first_word:
            row = int(np.argmax(words))
            self.first_word = f"{rows.place(row, self.name)}: {quoted(column[row].as_py())}"

    def kind(self) -> str:
        """Raises ValueError where numbers stand beside what should have been one."""
        if self.holds_vectors:
            raise ValueError(
                f"column {quoted(self.name)} holds lists of fractions; "
                "give each of their places a column, or ignore it"
            )
        if 10 * self.lists >= self.total:
            return MULTI
        if self.words:
            stray = self.fractions and 10 * self.words <= self.numbers
            many = self.fractions or self.most_distinct > FEW_VALUES
            if stray or (self.formatted == self.words and many):
                raise ValueError(f"{self.first_word} {NO_NUMBER}")
            return CATEGORICAL
        if self.fractions:
            return NUMERIC
        is_name = self.codes or self.long_integers or _ID_NAME.fullmatch(folded(self.name))
        return CATEGORICAL if is_name or not self.numbers else INTEGER
