"""Our safetensors files: a tree of JSON beside the tensors, versioned and with a checksum."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch import Tensor

from fastfm.data.rows import Array

FORMAT_VERSION = 1


def check_writable(path: Path) -> None:
    """So that a run fails before it trains, not after."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder or a device; name a file to write")
    if (
        not os.access(path.resolve().parent, os.W_OK | os.X_OK)
        or not path.resolve().parent.is_dir()
    ):
        raise ValueError(f"{path} cannot be written: its folder is missing or read-only")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only once it is whole and on the disk."""
    check_writable(path)
    path = path.resolve()
    partial = path.with_name(f".{uuid4().hex[:12]}.partial")
    try:
        partial.touch()
        mode = (path if path.exists() else partial).stat().st_mode
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def checksum(text: str, arrays: Iterable[Array]) -> int:
    total = zlib.crc32(text.encode())
    for array in arrays:
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return total


def _checksum(tree: dict[str, Any], arrays: dict[str, Array]) -> int:
    names = sorted(arrays)
    layouts = [(name, arrays[name].dtype.name, arrays[name].shape) for name in names]
    return checksum(json.dumps([tree, layouts]), map(arrays.__getitem__, names))


def write(
    path: Path, kind: str, tree: dict[str, Any], tensors: Mapping[str, Array | Tensor]
) -> None:
    arrays = {
        name: np.asarray(x.cpu().numpy() if isinstance(x, Tensor) else x, order="C")
        for name, x in tensors.items()
    }
    tree = {"format_version": FORMAT_VERSION, "kind": kind, **tree}
    # One entry, since safetensors writes several in a random order.
    metadata = {"fastfm": json.dumps({**tree, "crc32": _checksum(tree, arrays)})}
    with replacing(path) as partial:
        try:
            save_file(arrays, partial, metadata)
        except SafetensorError as error:
            raise OSError(f"{path} cannot be written: {error}") from error


def read(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Array]]:
    path.open("rb").close()  # For Python's own errors, which name the file.
    try:
        with safe_open(path, "numpy") as file:
            tree = json.loads((file.metadata() or {})["fastfm"])
            version, expected = int(tree["format_version"]), tree.pop("crc32", None)
            names = file.keys() if version <= FORMAT_VERSION else []
            arrays = {name: file.get_tensor(name) for name in names}
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is damaged, or is no fastfm {kind}") from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this fastfm reads up to {FORMAT_VERSION}; "
            "upgrade to a newer one"
        )
    if _checksum(tree, arrays) != expected:
        raise ValueError(f"{path} is damaged: its checksum does not match")
    if tree["kind"] != kind:
        raise ValueError(f"{path} is a {tree['kind']}, not a {kind}")
    return tree, arrays


def prefixed(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{name}": value for name, value in named.items()}


def under(prefix: str, arrays: dict[str, Array]) -> dict[str, Array]:
    start = f"{prefix}."
    return {name[len(start) :]: x for name, x in arrays.items() if name.startswith(start)}


def tensors_under(prefix: str, arrays: dict[str, Array]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(x) for name, x in under(prefix, arrays).items()}
