"""Text a block of lines at a time, so that blocks can be worked on side by side."""

from collections.abc import Iterator
from typing import NamedTuple, TextIO

import numpy as np
import pyarrow as pa
from pyarrow import csv

from fastfm.data.rows import Array

BLOCK_CHARACTERS = 1 << 22
MAX_LINE_CHARACTERS = 1 << 24


class Block(NamedTuple):
    """UTF-8, with a line feed after every line."""

    text: bytes
    first_line: int
    line_count: int


def count_of(character: str, text: bytes) -> int:
    # bytes.count is several times slower, and holds the GIL.
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(character)))


def read_blocks(file: TextIO, name: str) -> Iterator[Block]:
    """`file` must keep the bytes that it cannot decode, as errors="surrogateescape" does."""
    line = 1
    while text := file.read(BLOCK_CHARACTERS):
        text += "" if text.endswith("\n") else file.readline(MAX_LINE_CHARACTERS)
        if len(text) - text.rfind("\n", 0, -1) - 1 > MAX_LINE_CHARACTERS:
            line += text.count("\n", 0, -1)
            raise ValueError(
                f"{name}, line {line} is past the limit of {MAX_LINE_CHARACTERS:,} characters"
            )
        try:
            encoded = (text if text.endswith("\n") else text + "\n").encode()
        except UnicodeEncodeError as error:
            line += text.count("\n", 0, error.start)
            raise ValueError(f"{name}, line {line} is not UTF-8 text; save it as UTF-8") from None
        block = Block(encoded, line, count_of("\n", encoded))
        yield block
        line += block.line_count


def one_to_a_line(numbers: Array) -> str:
    """Each with the fewest digits that give it back."""
    sink = pa.BufferOutputStream()
    csv.write_csv(pa.table([numbers], ["number"]), sink, csv.WriteOptions(include_header=False))
    return str(sink.getvalue(), "ascii")
