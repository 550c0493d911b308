"""Reads a column's cells as text or as numbers, the same whichever file or frame they came from.

Text is dictionary-encoded, so the work is done once for each distinct value in a chunk.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfm._keys import hash_texts
from fastfm.data.dates import in_iso
from fastfm.data.rows import Array, Arrow, Rows, quoted

TEXT = pa.large_string()
NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
LIST_SEPARATOR = "|"
_BOOLEANS = pa.array(["True", "TRUE", "False", "FALSE"], TEXT)
_MISSING = r"(?i)^(|na|n/a|#n/a|<na>|-?nan|null|none|\\N|\?|-)$"
_PLAIN = rf"(?i)^({NUMBER}|[+-]?inf(inity)?)$"
_DECIMAL_COMMA = r"^[+-]?\d+,\d+([eE][+-]?\d+)?$"
_MAYBE_THOUSANDS = r"^[+-]?[1-9]\d{0,2},\d{3}$"
_GROUPED = r"\d{1,3}([,.' \x{a0}\x{202f}]\d{3})+([.,]\d+)?|\d+,\d+"
_AMOUNT = rf"[+-]?({_GROUPED}|\d+(\.\d+)?)"
# Numbers as people write them, which have more than one reading, or a unit.
_FORMATTED = (
    rf"^([+-]?\p{{Sc}} ?{_AMOUNT}|{_AMOUNT}( ?[%\p{{Sc}}]| \pL{{1,4}})?|\p{{Nd}}+(\.\p{{Nd}}+)?)$"
)


def matches(texts: Arrow, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(texts, pattern))


def are_formatted(texts: Arrow) -> Array:
    """Arrow takes a millisecond to compile that pattern, and most texts cannot match it."""
    candidates = matches(texts, "^[^A-Za-z]")
    return matches(texts, _FORMATTED) if candidates.any() else candidates


def is_text(column: Arrow) -> bool:
    return bool(pa.types.is_dictionary(column.type))


def is_list(column: Arrow) -> bool:
    kinds = pa.ListType, pa.LargeListType, pa.FixedSizeListType
    return isinstance(column.type, kinds)


def standardised(column: Arrow, name: str) -> Arrow:
    """The column as numbers, as tidy text with no nulls, or as lists of either."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    kind = column.type
    if is_list(column):
        lengths = np.asarray(pc.list_value_length(column).fill_null(0))
        return as_lists(standardised(column.flatten(), name), offsets_of(lengths))
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return column.cast(pa.float32()) if pa.types.is_float16(kind) else column
    if is_text(column):
        small = len(column.dictionary) <= len(column) and column.dictionary.null_count == 0
        if column.null_count or not (small and kind.value_type in (pa.string(), TEXT)):
            return standardised(column.dictionary_decode(), name)
    else:
        try:
            column = column.cast(TEXT)
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
            raise ValueError(
                f"column {quoted(name)} holds {kind}; make it text or numbers, or ignore it"
            ) from error
        if pa.types.is_timestamp(kind):  # as text files have it, whatever the unit
            column = pc.replace_substring_regex(column, r"( 00:00:00)?(\.0+)?$", "")
        column = (column.fill_null("") if column.null_count else column).dictionary_encode()
    return pa.DictionaryArray.from_arrays(column.indices, _tidy(column.dictionary), safe=False)


def _tidy(texts: Arrow) -> Arrow:
    texts = in_iso(pc.utf8_trim_whitespace(texts.cast(TEXT)))
    # Not NFC, which some releases of Arrow get wrong: keys must be the same under all.
    return texts if np.asarray(pc.string_is_ascii(texts)).all() else pc.utf8_normalize(texts, "NFD")


def offsets_of(lengths: Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def as_lists(items: Arrow, offsets: Array) -> Arrow:
    return pa.LargeListArray.from_arrays(offsets, items)


class Texts(NamedTuple):
    """Cell i holds distinct[codes[i]]. A missing value is the empty text."""

    distinct: Arrow
    codes: Array

    def keys(self) -> Array:
        """A 64-bit hash of each distinct text."""
        _, offsets, text = self.distinct.buffers()
        start = self.distinct.offset
        offsets = np.frombuffer(offsets, np.int64)[start : start + len(self.distinct) + 1]
        return hash_texts(offsets, np.frombuffer(text or b"", np.uint8))

    def counts(self) -> Array:
        return np.bincount(self.codes, minlength=len(self.distinct))


def as_texts(column: Arrow) -> Texts:
    """7, 7.0 and "7.0" are all "7", since a blank turns a column of integers into floats."""
    if not is_text(column):
        column = column.dictionary_encode(null_encoding="encode")
        return Texts(_number_texts(column.dictionary), np.asarray(column.indices))
    texts = column.dictionary
    if np.asarray(pc.ends_with(texts, ".0")).any():
        texts = pc.replace_substring_regex(texts, r"^(-?\d+)\.0$", r"\1")
    is_boolean = pc.is_in(texts, _BOOLEANS)
    if is_boolean.true_count:
        texts = pc.if_else(is_boolean, pc.ascii_lower(texts), texts)
    return Texts(texts, np.asarray(column.indices))


def _number_texts(numbers: Arrow) -> Arrow:
    texts = numbers.cast(TEXT)
    if pa.types.is_floating(numbers.type):
        x = np.asarray(numbers)
        whole = (x == np.floor(x)) & (np.abs(x) < 2.0**63)
        integers = pa.array(np.where(whole, x, 0).astype(np.int64)).cast(TEXT)
        texts = pc.if_else(np.isnan(x), None, pc.if_else(whole, integers, texts))
    return texts.fill_null("")


def as_bags(column: Arrow) -> tuple[Texts, Array]:
    """The items of lists, or of texts such as "Action|Comedy", and each row's offset in them.

    An empty list has one blank item.
    """
    if not is_list(column):
        texts, codes = as_texts(column)
        parts = pc.split_pattern(texts, LIST_SEPARATOR)
        items = standardised(parts.flatten(), "")
        column = as_lists(items, np.asarray(parts.offsets, np.int64)).take(codes)
    distinct, codes = as_texts(column.flatten())
    lengths = np.asarray(pc.list_value_length(column))
    if not lengths.all():
        codes = np.insert(codes, offsets_of(lengths)[:-1][lengths == 0], len(distinct))
        distinct, lengths = pa.concat_arrays([distinct, pa.array([""], TEXT)]), lengths.clip(1)
    return Texts(distinct, codes), offsets_of(lengths)


def as_numbers(column: Arrow) -> tuple[Array, Array]:
    """Each cell in float64, and whether it is a word. Words and missing values are NaN."""
    if is_list(column):
        return np.full(len(column), np.nan), np.ones(len(column), bool)
    if not is_text(column):
        return np.asarray(column, np.float64), np.zeros(len(column), bool)
    texts, codes = column.dictionary, np.asarray(column.indices)
    try:
        numbers = np.asarray(pc.if_else(pc.equal(texts, ""), None, texts).cast(pa.float64()))
        return numbers[codes], np.zeros(len(codes), bool)
    except pa.ArrowInvalid:
        numbers, words = _spelled_numbers(texts)
        return numbers[codes], words[codes]


def _spelled_numbers(texts: Arrow) -> tuple[Array, Array]:
    commas = matches(texts, _DECIMAL_COMMA)
    if (commas & ~matches(texts, _MAYBE_THOUSANDS)).any() and not matches(texts, r"\.").any():
        texts = pc.if_else(commas, pc.replace_substring(texts, ",", "."), texts)
    for word, digit in ("true", "1"), ("false", "0"):
        texts = pc.replace_substring_regex(texts, f"(?i)^{word}$", digit)
    plain = matches(texts, _PLAIN)
    numbers = np.asarray(pc.if_else(plain, texts, None).cast(pa.float64()))
    return numbers, ~(plain | matches(texts, _MISSING))


def finite_numbers(rows: Rows, name: str, role: str) -> Array:
    """A column that must hold a number in every row."""
    numbers, _ = as_numbers(rows.columns[name])
    rows.refuse(~np.isfinite(numbers), name, f"is no {role}, which must be a finite number")
    return numbers


def single_texts(rows: Rows, name: str) -> Texts:
    column = rows.columns[name]
    rows.refuse(np.array([is_list(column)]), name, "is a list, where one value is needed")
    return as_texts(column)


def is_blank(column: Arrow) -> Array:
    if is_text(column):
        return np.asarray(pc.equal(column.dictionary, "").take(column.indices))
    if is_list(column):
        return np.asarray(pc.equal(pc.list_value_length(column), 0))
    return np.asarray(column.is_null(nan_is_null=True))
