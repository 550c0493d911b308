"""Opens a file of any format, which its content tells."""

import io
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import pyarrow as pa
from xopen import xopen

from fastfm.data.delimited import open_delimited
from fastfm.data.frames import chunk_rows, from_batches
from fastfm.data.libsvm import open_libsvm, sparse_form
from fastfm.data.rows import Arrow, Rows, Source
from fastfm.data.text import read_blocks

PARQUET, ZIP = b"PAR1", b"PK\x03\x04"


class _Decompressed(io.RawIOBase):
    """Names the file in errors, of which each decompressor has classes of its own."""

    def __init__(self, file: Any, path: Path) -> None:
        self.file, self.path = file, path

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self.file.readinto(buffer))
        except Exception as error:
            raise ValueError(f"{self.path} is damaged or cut short: {error}") from error


@contextmanager
def open_file(path: Path) -> Iterator[Source]:
    """Text is read once from start to end, so it may come from a pipe."""
    with ExitStack() as stack:
        raw = stack.enter_context(xopen(path, "rb", threads=0))
        file = io.BufferedReader(_Decompressed(raw, path), 1 << 16)
        start = file.peek(4)[:4]
        if start == ZIP:
            raise ValueError(f"{path} is a zip archive or a workbook; unpack it, or save it as CSV")
        if start == PARQUET:
            if not (isinstance(raw, io.BufferedReader) and raw.seekable()):
                raw = stack.enter_context(TemporaryFile())
                shutil.copyfileobj(file, raw)
            yield _open_parquet(raw, str(path))
            return
        blocks = read_blocks(io.TextIOWrapper(file, "utf-8-sig", "surrogateescape"), str(path))
        head = next(blocks, None)
        if head is None:
            raise ValueError(f"{path} has no rows")
        form = sparse_form(head)
        if form is None:
            yield open_delimited(str(path), head, blocks)
        else:
            yield open_libsvm(str(path), form, head, blocks)


def _open_parquet(file: BinaryIO, name: str) -> Source:
    from pyarrow.parquet import ParquetFile

    @contextmanager
    def naming_the_file() -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = " ".join(str(error).split())
            raise ValueError(f"{name} is damaged or cut short: {cause}") from error

    with naming_the_file():
        parquet = ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
        columns = parquet.schema_arrow.names

    def batches(names: list[str]) -> Iterator[Arrow]:
        with naming_the_file():
            for batch in parquet.iter_batches(chunk_rows(len(names)), columns=names):
                batch.validate(full=True)  # Arrow's reader trusts the file's text to be UTF-8.
                yield batch

    def chunks(wanted: dict[str, int]) -> Iterator[Rows]:
        names = {name: columns[position] for name, position in wanted.items()}
        return from_batches(batches(list(dict.fromkeys(names.values()))), names, f"{name}, row", 1)

    return Source(name, "table", columns, chunks)
