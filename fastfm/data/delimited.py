"""Reads CSV and TSV: with a header, or raw Criteo without one."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from fastfm.data.cells import TEXT, is_blank, matches, standardised
from fastfm.data.kinds import NUMERIC
from fastfm.data.parallel import in_parallel
from fastfm.data.rows import LABEL, Array, Arrow, Rows, Source
from fastfm.data.spreadsheets import refuse_thousands_points, refuse_totals
from fastfm.data.text import MAX_LINE_CHARACTERS, Block, count_of

log = logging.getLogger(__name__)

SEPARATORS = ",\t;|"
HEAD_ROWS = 64
CRITEO_COUNTS = [f"I{i}" for i in range(1, 14)]
CRITEO = [LABEL, *CRITEO_COUNTS, *(f"C{i}" for i in range(1, 27))]
_CRITEO_ROW = re.compile(r"([01],)?((-?\d+(\.0)?)?,){13}(([0-9a-f]{8})?,){26}")

Record = tuple[int, list[str]]  # its first line, and its cells


@dataclass(frozen=True)
class Layout:
    name: str
    separator: str
    width: int


def open_delimited(name: str, head: Block, rest: Iterator[Block]) -> Source:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    tables = {separator: _head_records(head, separator) for separator in SEPARATORS}
    separator = max(tables, key=lambda separator: _regularity(tables[separator]))
    records = tables[separator]
    if not records:
        raise ValueError(f"{name} has no rows")
    place = _header_place(records)
    line, cells = records[place]
    if place:
        log.info(f"{name}: skipping what stands above the table, which starts at line {line}")

    is_criteo = _is_criteo(cells)
    if is_criteo:
        columns, skipped = CRITEO[-len(cells) :], line - 1
    else:
        columns = [cell.strip() or f"column {i}" for i, cell in enumerate(cells, 1)]
        skipped = line + sum(cell.count("\n") for cell in cells)
    body = Block(head.text.split(b"\n", skipped)[-1], 1 + skipped, head.line_count - skipped)
    layout = Layout(name, separator, len(columns))
    if not is_criteo:  # A separator at the end of each line makes no column.
        while not any(_filled(cells[len(columns) - 1 :]) for _, cells in records[place:]):
            columns.pop()

    def chunks(wanted: dict[str, int], skip_empty: bool = False) -> Iterator[Rows]:
        blocks, skipped = _whole_records(chain([body], rest), separator), []
        for rows, empty in in_parallel(partial(_parse, layout, wanted), blocks):
            if skip_empty and empty.any():
                skipped.append(rows.lines[empty])
                rows = rows.filter(~empty)
            yield rows
        if count := sum(map(len, skipped)):
            more = "s, from here on" * (count > 1)
            log.warning(f"{name}, line {skipped[0][0]}: skipped {count:,} empty row{more}")

    declared = dict.fromkeys(CRITEO_COUNTS if is_criteo else [], NUMERIC)
    return Source(name, "table", columns, chunks, declared, partial(chunks, skip_empty=True))


def _records(block: Block, separator: str, strict: bool) -> Iterator[Record]:
    """Leaves out blank lines. Slower than Arrow, but it knows each record's line."""
    lines = (line.decode() for line in io.BytesIO(block.text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = block.first_line
    try:
        for cells in reader:
            if len(cells) > 1 or (cells and (cells[0].strip() or cells == [""])):
                yield line, cells
            line = block.first_line + reader.line_num
    except csv.Error as error:
        raise csv.Error(line) from error


def _head_records(head: Block, separator: str) -> list[Record]:
    records = islice(_records(head, separator, strict=False), HEAD_ROWS)
    return [(line, cells) for line, cells in records if _filled(cells)]


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_criteo(cells: list[str]) -> bool:
    return _CRITEO_ROW.fullmatch("".join(f"{cell.strip()}," for cell in cells)) is not None


def _regularity(records: list[Record]) -> tuple[int, int]:
    """How many records share the commonest width above 1, and that width."""
    widths = Counter(len(cells) for _, cells in records if len(cells) > 1)
    width, count = widths.most_common(1)[0] if widths else (1, 0)
    return (count, width) if 3 * count >= len(records) else (0, 1)


def _header_place(records: list[Record]) -> int:
    """Titles and notes above a table are much emptier than its rows."""
    _, width = _regularity(records)
    most = max(_filled(cells) for _, cells in records if len(cells) == width or width == 1)

    def is_title(cells: list[str]) -> bool:
        return not _is_criteo(cells) and (2 * _filled(cells) <= most or len(cells) <= 2 < width)

    return next((i for i, (_, cells) in enumerate(records) if not is_title(cells)), 0)


def _closes_its_quotes(block: Block, separator: str) -> bool:
    """Counting them would not do: a quote inside a cell, as in 5" disk, is plain text."""
    cell = rf' *("([^"]|"")*"|[^" {separator}\n][^{separator}\n]*)?[{separator}\n]'
    return bool(matches(pa.array([block.text], pa.large_binary()), f"^({cell})*$")[0])


def _whole_records(blocks: Iterable[Block], separator: str) -> Iterator[Block]:
    """Moves a last record that is cut inside quotes into the next block."""
    cut = Block(b"", 0, 0)
    for block in blocks:
        if cut.text:
            block = Block(cut.text + block.text, cut.first_line, cut.line_count + block.line_count)
            cut = Block(b"", 0, 0)
        if b'"' in block.text and not _closes_its_quotes(block, separator):
            *_, (line, _) = _records(block, separator, strict=False)
            kept = line - block.first_line
            tail = block.text.split(b"\n", kept)[-1]
            if len(tail) <= MAX_LINE_CHARACTERS:
                cut = Block(tail, line, block.line_count - kept)
                block = Block(block.text[: -len(tail)], block.first_line, kept)
        if block.text:
            yield block
    if cut.text:
        yield cut


def _parse(layout: Layout, wanted: dict[str, int], block: Block) -> tuple[Rows, Array]:
    """The rows, and which of them have only empty cells."""
    positions = sorted({0, *wanted.values()})
    parsed = _one_to_a_line(layout, positions, block) or _any_records(layout, positions, block)
    cells = {position: standardised(column, "") for position, column in parsed[0].items()}
    rows = Rows({name: cells[i] for name, i in wanted.items()}, parsed[1], f"{layout.name}, line")
    refuse_totals(cells[0], rows)
    if layout.separator != ",":
        refuse_thousands_points(rows)
    empty = is_blank(cells[0])
    for column in cells.values():
        empty = empty & is_blank(column) if empty.any() else empty
    if empty.any():  # There may be columns that were not read.
        records = _records(block, layout.separator, strict=False)
        empty = np.isin(rows.lines, [line for line, record in records if not _filled(record)])
    return rows, empty


def _one_to_a_line(
    layout: Layout, positions: list[int], block: Block
) -> tuple[dict[int, Arrow], Array] | None:
    """The usual block, read by Arrow; or None if it has blank lines, line breaks or faults."""
    if b'"' in block.text and (
        f'{layout.separator} "'.encode() in block.text or count_of('"', block.text) % 2
    ):
        return None
    names = [str(position) for position in range(layout.width)]
    types = {names[position]: pa.dictionary(pa.int32(), TEXT) for position in positions}
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(block.text),
            arrow_csv.ReadOptions(
                use_threads=False, block_size=len(block.text) + 1, column_names=names
            ),
            arrow_csv.ParseOptions(delimiter=layout.separator),
            arrow_csv.ConvertOptions(
                check_utf8=False, column_types=types, include_columns=list(types)
            ),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != block.line_count:
        return None
    lines = np.arange(block.first_line, block.first_line + block.line_count)
    return dict(zip(positions, table.columns, strict=True)), lines


def _any_records(
    layout: Layout, positions: list[int], block: Block
) -> tuple[dict[int, Arrow], Array]:
    lines, table = [], []
    try:
        for line, cells in _records(block, layout.separator, strict=True):
            if len(cells) != layout.width and not _filled(cells):
                continue
            if len(cells) < layout.width or _filled(cells[layout.width :]):
                raise ValueError(
                    f"{layout.name}, line {line} has {len(cells)} "
                    f"cell{'s' * (len(cells) > 1)}, but the table has {layout.width} columns"
                )
            lines.append(line)
            table.append(cells)
    except csv.Error as error:
        raise ValueError(
            f"{layout.name}, line {error}: a cell starts with a quote but does not end with one; "
            'write a quote inside a cell as ""'
        ) from None
    columns = {i: pa.array([cells[i] for cells in table], TEXT) for i in positions}
    return columns, np.array(lines, np.int64)
