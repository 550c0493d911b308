"""Reads libSVM, libFM and libFFM: a label, then id:value or field:id:value, on each line.

With a line for each of those words, the text is a table with colons between its columns, which
Arrow's CSV reader takes. A label is a row that has only a value.
"""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from fastfm.data.cells import NUMBER, as_lists
from fastfm.data.parallel import in_parallel
from fastfm.data.rows import FIELDS, IDS, LABEL, VALUES, Rows, Source, quoted
from fastfm.data.text import Block

SHAPES = {"libsvm": "id:value", "libffm": "field:id:value"}
_TYPES = {FIELDS: pa.uint32(), IDS: pa.uint64(), VALUES: pa.float64()}
_NAMES = {"libsvm": [IDS, VALUES], "libffm": [FIELDS, IDS, VALUES]}
_ENTRY = {"libsvm": rf"(\d+):({NUMBER})", "libffm": rf"\d{{1,9}}:(\d+):({NUMBER})"}
_FIRST_ROW = re.compile(
    rf"(?:[ \t]*(?:#.*|{NUMBER}[ \t]*(?:#.*)?)?\n)*"  # comments, and rows without features
    rf"[ \t]*(?:{NUMBER}[ \t]+)?(?:qid:\d+[ \t]+)?\d+:(\d+:)?[^\s:]".encode()
)
_BREAK_AT_SPACES = bytes.maketrans(b" \t", b"\n\n")


def sparse_form(head: Block) -> str | None:
    """Which of these formats the file has, if any."""
    found = _FIRST_ROW.match(head.text)
    return None if found is None else "libffm" if found[1] else "libsvm"


def open_libsvm(name: str, form: str, head: Block, rest: Iterator[Block]) -> Source:
    def chunks(wanted: dict[str, int]) -> Iterator[Rows]:
        return in_parallel(partial(_parse, name, form, wanted), chain([head], rest))

    return Source(name, form, [LABEL], chunks)


def _parse(name: str, form: str, wanted: dict[str, int], block: Block) -> Rows:
    rows = _parse_plain(name, form, block)
    if rows is None:
        block = _without_extras(block)
        rows = _parse_plain(name, form, block)
    if rows is None:
        raise ValueError(f"{name}, {_first_fault(form, block)}")
    labels = rows.columns.pop(LABEL)
    rows.columns.update(dict.fromkeys(wanted, labels))
    return rows


def _parse_plain(name: str, form: str, block: Block) -> Rows | None:
    """None unless each line is empty, or starts with its label and has only entries after it."""
    names = _NAMES[form]
    blanks = b":" * (len(names) - 1)
    text = blanks + block.text.replace(b"\n", b"\n" + blanks).translate(_BREAK_AT_SPACES)
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(text),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
            arrow_csv.ParseOptions(delimiter=":", quote_char=False),
            arrow_csv.ConvertOptions(check_utf8=False, column_types=_TYPES, null_values=[""]),
        ).combine_chunks()
    except pa.ArrowInvalid:
        return None
    columns = {column: table[column].chunk(0) for column in names}
    is_entry = columns[IDS].is_valid()
    # The last line feed starts one more, empty, line.
    starts = np.asarray(pc.indices_nonzero(pc.invert(is_entry)), np.int64)
    if len(starts) != block.line_count + 1:
        return None
    entries = {column: cells.filter(is_entry) for column, cells in columns.items()}
    if any(cells.null_count for cells in entries.values()):
        return None
    offsets, labels = starts - np.arange(len(starts)), columns[VALUES].take(starts[:-1])
    is_row = np.asarray(labels.is_valid())
    if np.diff(offsets)[~is_row].any() or not np.isfinite(np.asarray(entries[VALUES])).all():
        return None
    offsets = offsets[np.append(is_row, True)]
    lists = {column: as_lists(cells, offsets) for column, cells in entries.items()}
    lines = block.first_line + np.flatnonzero(is_row)
    return Rows({LABEL: labels.drop_null(), **lists}, lines, f"{name}, line")


def _without_extras(block: Block) -> Block:
    """Drops comments, `qid:` and indents, and gives a row without a label the label NaN."""
    text = pa.array([block.text], pa.large_binary())
    for pattern, replacement in (
        (r"#.*", ""),
        (r"(?m)(?:^|[ \t])qid:\d+\b", ""),
        (r"(?m)^[ \t]+", ""),
        (r"(?m)^(\d+:)", r"nan \1"),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    return block._replace(text=text[0].as_py())


def _first_fault(form: str, block: Block) -> str:
    entry, label = re.compile(_ENTRY[form], re.ASCII), re.compile(f"{NUMBER}|nan", re.ASCII)
    for line, text in enumerate(block.text.decode().split("\n"), block.first_line):
        for column, word in enumerate(re.findall(r"[^ \t]+", text), 1):
            where = f"line {line}, column {column}: {quoted(word)}"
            if column == 1:
                if not label.fullmatch(word):
                    return f"{where} is not a numeric label"
            elif not (found := entry.fullmatch(word)):
                return f"{where} is not {SHAPES[form]}, in plain numbers"
            elif (
                len(found[1].lstrip("0")) > 20
                or int(found[1]) >= 2**64
                or np.isinf(float(found[2]))
            ):
                return f"{where} is too large"
    return f"lines {block.first_line} and on are not {SHAPES[form]}"
