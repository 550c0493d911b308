"""Reads libSVM and libFM files: a label, then id:value pairs, on each line."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from xopen import xopen

from fastfm.data.samples import Samples

CHUNK_CHARACTERS = 1 << 24
_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_LABEL = rf"^{_NUMBER}$"
_PAIR = rf"^\d{{1,19}}:{_NUMBER}$"
_NOT_A_LABEL = "is not a numeric label; a libSVM row looks like `1 3:1 17:0.5`"


def read_libsvm(path: Path) -> Samples:
    """Ragged samples with the file's own ids, and its values and labels in float64.

    The file may be compressed. Comments, blank lines and `qid:` are skipped.
    """
    chunks, lines_before = [], 0
    for lines in _read_lines(path):
        chunks.append(_parse(pa.array(lines, pa.large_string()), path, lines_before))
        lines_before += len(lines)
    if not any(len(chunk[0]) for chunk in chunks):
        raise ValueError(f"{path} has no rows")
    labels, lengths, ids, values = (
        torch.from_numpy(np.concatenate(parts)) for parts in zip(*chunks, strict=True)
    )
    return Samples(ids, values, torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]), labels)


def _read_lines(path: Path) -> Iterator[list[str]]:
    with xopen(path, "rt", encoding="utf-8-sig", threads=0) as file:
        try:
            yield from iter(lambda: file.readlines(CHUNK_CHARACTERS), [])
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text") from error
        except Exception as error:  # Each decompressor has error classes of its own.
            raise ValueError(f"{path} is damaged or cut short: {error}") from error


def _parse(lines: Any, path: Path, lines_before: int) -> tuple[Any, ...]:
    """Labels, row lengths, ids and values, as numpy arrays."""
    lines = pc.utf8_trim_whitespace(pc.replace_substring_regex(lines, r"#.*|\sqid:\d+\b", ""))
    is_row = pc.not_equal(lines, "")
    line_numbers = pc.indices_nonzero(is_row).to_numpy() + lines_before + 1
    tokens = pc.utf8_split_whitespace(lines.filter(is_row))
    labels, pair_lists = pc.list_element(tokens, 0), pc.list_slice(tokens, 1)
    pairs = pair_lists.flatten()
    lengths = pc.list_value_length(pair_lists).to_numpy().astype(np.int64)

    def require(good: Any, texts: Any, problem: Callable[[str], str]) -> None:
        bad = np.flatnonzero(~np.asarray(good))
        if len(bad):
            row = bad[0] if texts is labels else np.searchsorted(lengths.cumsum(), bad[0], "right")
            text = texts[bad[0]].as_py()
            raise ValueError(f"{path}, line {line_numbers[row]}: {text[:40]!r} {problem(text)}")

    require(pc.match_substring_regex(labels, _LABEL), labels, lambda _: _NOT_A_LABEL)
    require(pc.match_substring_regex(pairs, _PAIR), pairs, _why_no_pair)
    halves = pc.split_pattern(pairs, ":")
    ids = pc.list_element(halves, 0).cast(pa.uint64()).to_numpy()
    values = pc.list_element(halves, 1).cast(pa.float64()).to_numpy()
    targets = labels.cast(pa.float64()).to_numpy()
    require(np.isfinite(targets), labels, lambda _: "is too large")
    require(np.isfinite(values), pairs, lambda _: "is too large")
    # Ids are only names, so those past 2^63 may wrap.
    return targets, lengths, ids.view(np.int64), values


def _why_no_pair(text: str) -> str:
    if text.count(":") == 2:
        return "looks like libFFM's field:id:value; only id:value can be read"
    return "is not id:value, with an id of up to 19 digits and a finite value such as 0.5"
