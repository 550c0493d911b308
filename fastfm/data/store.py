"""Keeps chunks and samples in memory-mapped files, so that they may be larger than memory."""

import io
import mmap
import warnings
from collections.abc import Callable, Iterable
from typing import IO, Any

import numpy as np
import pyarrow as pa
import torch

from fastfm.data.rows import Passes, Rows
from fastfm.data.samples import Samples

# Opens an empty binary file of this name, to write and then to map.
NewFile = Callable[[str], IO[bytes]]

_DTYPES = {"ids": np.int32, "offsets": np.int64, "groups": np.int64}  # The others are float32.
_FILL = 1 << 20


def contents(file: IO[bytes]) -> Any:
    """A buffer that outlives the file's handle."""
    if isinstance(file, io.BytesIO):
        return file.getvalue()
    file.flush()
    is_empty = file.seek(0, io.SEEK_END) == 0
    return b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def spill(chunks: Iterable[Rows], file: IO[bytes]) -> Passes:
    """Text is parsed once, and then gone through in Arrow's own layout."""
    ends, origin = [0], ""
    for rows in chunks:
        batch = pa.record_batch([rows.lines, *rows.columns.values()], ["", *rows.columns])
        # A stream for each chunk, since each has its own dictionaries.
        with pa.ipc.new_stream(file, batch.schema) as stream:
            stream.write_batch(batch)
        ends.append(file.tell())
        origin = rows.origin
    buffer = pa.py_buffer(contents(file))

    def chunk(start: int, end: int) -> Rows:
        batch = pa.ipc.open_stream(buffer[start:end]).read_next_batch()
        lines, *columns = batch.columns
        return Rows(
            dict(zip(batch.schema.names[1:], columns, strict=True)), lines.to_numpy(), origin
        )

    return lambda: map(chunk, ends, ends[1:])


class SampleWriter:
    """Joins chunks. Values and offsets are left out for as long as no chunk needs them."""

    def __init__(self, new_file: NewFile, has_fields: bool) -> None:
        self.new_file, self.has_fields = new_file, has_fields
        self.files: dict[str, IO[bytes]] = {}
        self.entries = self.width = 0

    def append(self, samples: Samples) -> None:
        arrays = {name: tensor.numpy().ravel() for name, tensor in samples.tensors.items()}
        count, width = samples.ids.numel(), samples.ids.shape[1] if samples.offsets is None else 0
        if not self.files:
            self.width = width
        if "values" in arrays and "values" not in self.files:
            for start in range(0, self.entries, _FILL):
                self._write("values", np.ones(min(_FILL, self.entries - start)))
        elif "values" in self.files and "values" not in arrays:
            arrays["values"] = np.ones(count)

        if "offsets" not in self.files and (not width or width != self.width):
            bag = self._bag(self.width)
            for start in range(0, self.entries + 1, _FILL * bag):
                self._write(
                    "offsets", np.arange(start, min(start + _FILL * bag, self.entries + 1), bag)
                )
        if "offsets" in self.files:
            offsets = np.arange(0, count + 1, self._bag(width)) if width else arrays["offsets"]
            arrays["offsets"] = self.entries + offsets[1:]

        for name, array in arrays.items():
            self._write(name, array)
        self.entries += count

    def _bag(self, width: int) -> int:
        """The ids to a bag, in [B, width]."""
        return 1 if self.has_fields else max(width, 1)

    def _write(self, name: str, array: Any) -> None:
        if name not in self.files:
            self.files[name] = self.new_file(name)
        self.files[name].write(array.astype(_DTYPES.get(name, np.float32), copy=False).data)

    def finish(self) -> Samples:
        return mapped_samples(self.files)


def mapped_samples(files: dict[str, IO[bytes]]) -> Samples:
    """Over the files that a SampleWriter wrote. They are read-only."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        tensors: dict[str, Any] = {
            name: torch.from_numpy(np.frombuffer(contents(file), _DTYPES.get(name, np.float32)))
            for name, file in files.items()
        }
    if "offsets" not in tensors:
        for name in tensors.keys() & {"ids", "values"}:
            tensors[name] = tensors[name].view(len(tensors["labels"]), -1)
    return Samples(
        tensors.pop("ids"), tensors.pop("values", None), tensors.pop("offsets", None), **tensors
    )
