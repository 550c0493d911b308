"""Where the command line encodes its files to: nameless files, or a folder for later runs too."""

import hashlib
import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

from fastfm.data.store import NewFile, mapped_samples
from fastfm.training import storage
from fastfm.training.coding import Coding
from fastfm.training.dataset import SPILL, Dataset
from fastfm.version import __version__

log = logging.getLogger(__name__)

INDEX = "index.safetensors"


def nameless_file(name: str) -> IO[bytes]:
    """Gone however the process ends."""
    return TemporaryFile()


def cached(
    root: Path, inputs: Iterable[Path], options: object, prepare: Callable[[NewFile], Dataset]
) -> Dataset:
    """What `prepare` gives, or gave before for these unchanged files and options."""
    stamps = []
    for path in inputs:
        found = path.stat()
        if not path.is_file():
            raise ValueError(f"--cache needs plain files, which {path} is not")
        stamps.append((str(path.resolve()), found.st_size, found.st_mtime_ns, found.st_ctime_ns))
    key = repr((__version__, stamps, options)).encode(errors="surrogateescape")
    folder = root / hashlib.sha256(key).hexdigest()[:24]
    if folder.exists():
        log.info(f"reading the encoded rows in {folder}")
        return _open(folder)

    root.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".partial", dir=root) as scratch:
        partial = Path(scratch, "rows")
        partial.mkdir()

        def new_file(name: str) -> IO[bytes]:
            return TemporaryFile(dir=root) if name == SPILL else (partial / name).open("w+b")

        dataset = prepare(new_file)
        tree, arrays = dataset.coding.state()
        tree["sizes"] = {
            part: {name: tensor.nbytes for name, tensor in samples.tensors.items()}
            for part, samples in dataset.parts.items()
        }
        storage.write(partial / INDEX, "cache", tree, arrays | {"former_rows": dataset.former_rows})
        try:
            partial.rename(folder)
        except OSError:
            if not folder.exists():  # Otherwise another run, or rank, was faster.
                raise
    return dataset


def _open(folder: Path) -> Dataset:
    tree, arrays = storage.read(folder / INDEX, "cache")
    parts = {}
    for part, sizes in tree["sizes"].items():
        paths = {name: folder / f"{part}.{name}" for name in sizes}
        if any(not path.exists() or path.stat().st_size != sizes[n] for n, path in paths.items()):
            raise ValueError(f"the cache {folder} is damaged; delete it")
        with ExitStack() as stack:
            files: dict[str, IO[bytes]] = {
                name: stack.enter_context(path.open("rb")) for name, path in paths.items()
            }
            parts[part] = mapped_samples(files)
    return Dataset(Coding.restore(tree, arrays), parts, arrays["former_rows"])
