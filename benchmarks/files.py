"""Times the way from a file to predictions, on Criteo-shaped rows, beside xLearn if it is there.

PYTHONPATH=PEERS python benchmarks/files.py [--rows 400000] [--only speed,growth,predict]

It needs Linux, and room for about 40 times the file in the temporary folder.
"""

import argparse
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pyarrow as pa
import torch
from peer_steps import xlearn
from pyarrow import csv, parquet

from fastfm.bench.workloads import WORKLOADS
from fastfm.data.files import open_file
from fastfm.data.splits import TRAINING
from fastfm.environment import describe_hardware
from fastfm.training.dataset import Plan
from fastfm.training.job import Paths, load_dataset
from fastfm.training.recipes import RECIPES
from fastfm.training.start import start

CPU, CRITEO, FM = torch.device("cpu"), WORKLOADS["criteo"], RECIPES["fm"]
REPEATS, EPOCHS = 5, 5
FASTFM = sys.executable, "-m", "fastfm"


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def write_files(folder: Path, rows: int) -> None:
    batch = ids, values, labels = CRITEO.batch(rows, 0)
    xlearn.write_libsvm(zip(*(x.split(4096) for x in batch), strict=True), folder / "rows.libsvm")
    xlearn.write_libsvm([CRITEO.batch(1000, 1)], folder / "few.libsvm")
    table = {"label": labels.int().numpy()}
    table |= {f"I{i}": (1 / values[:, i].clamp(1e-6)).long().numpy() for i in range(CRITEO.numeric)}
    table |= {f"C{i}": [f"x{x:07x}" for x in ids[:, i].tolist()] for i in range(CRITEO.numeric, 39)}
    parquet.write_table(pa.table(table), folder / "rows.parquet")
    for name, part in ("rows.csv", pa.table(table)), ("few.csv", pa.table(table)[:1000]):
        csv.write_csv(part, folder / name, csv.WriteOptions(quoting_style="none"))


def parse(path: Path) -> None:
    with open_file(path) as source:
        for _ in source.read(source.columns):
            pass


def xlearn_seconds(path: Path) -> dict[str, float]:
    """Its reading, as it reports it, and an epoch, as what more epochs add."""
    log, binary = path.with_name("stdout"), Path(f"{path}.bin")
    binary.unlink(missing_ok=True)  # or it would read that
    with xlearn.stdout_to(log):
        xlearn.fit_file(path, CRITEO.dim, 1)
        short, long = (
            seconds(lambda n=n: xlearn.fit_file(path, CRITEO.dim, n)) for n in (1, 1 + EPOCHS)
        )
    reading = re.search(r"reading problem: ([\d.]+)", log.read_text())[1]
    return {"xLearn: read libSVM": float(reading), "xLearn: FM epoch": (long - short) / EPOCHS}


def speed(folder: Path) -> None:
    libsvm = folder / "rows.libsvm"

    def encode(path: Path):
        few = path.with_name("few.libsvm" if path == libsvm else "few.csv")
        return load_dataset(Paths(path, valid=few), Plan(), FM, None)

    dataset = encode(libsvm)
    _, trainer = start(dataset, FM, None, 0, CPU)
    trainer.partial_fit(dataset.parts[TRAINING])
    runs: dict[str, list[float]] = {}
    for _ in range(REPEATS):
        found = xlearn_seconds(libsvm) if find_spec("xlearn") else {}
        for path in libsvm, folder / "rows.csv", folder / "rows.parquet":
            found[f"read {path.name}"] = seconds(lambda path=path: parse(path))
            found[f"read, fit the encoder, encode {path.name}"] = seconds(lambda p=path: encode(p))
        epochs = [
            seconds(lambda: trainer.partial_fit(dataset.parts[TRAINING])) for _ in range(EPOCHS)
        ]
        for name, value in (found | {"FM epoch": sum(epochs) / EPOCHS}).items():
            runs.setdefault(name, []).append(value)
    for path in folder.glob("rows.*"):
        print(f"{path.name}: {path.stat().st_size / 1e6:.0f} MB")
    for name, values in runs.items():
        print(f"{name:<45}{median(values):7.2f} s")


def watch(*command: object) -> tuple[float, float]:
    """Seconds, and the peak of private memory in MB, which leaves out mapped files."""
    began, peak = time.perf_counter(), 0
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"RssAnon:\s+(\d+)", status))])
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - began, peak / 1e3


def growth(folder: Path) -> None:
    """The long file is the short one ten times. A minimum count keeps the vocabularies alike."""
    for name in "rows.libsvm", "rows.csv":
        long = folder / f"long.{name}"
        with long.open("wb") as target:
            for i in range(10):
                with (folder / name).open("rb") as file:
                    if i and name.endswith("csv"):
                        file.readline()
                    shutil.copyfileobj(file, target)
        for path, times in (folder / name, 1), (long, 10):
            options = "--model", "fm", "--epochs", 1, "--device", "cpu", "--min-count", 2 * times
            took, memory = watch(*FASTFM, "train", path, *options)
            print(f"train on {name} x {times:<3}{took:7.1f} s{memory:7.0f} MB")
        long.unlink()


def predict(folder: Path) -> None:
    for form in "libsvm", "csv":
        model = folder / "model"
        watch(*FASTFM, "train", folder / f"rows.{form}", "--epochs", 1, "--out", model)
        commands = {
            "import torch": (sys.executable, "-c", "import torch"),
            "1,000 rows": (*FASTFM, "predict", model, folder / f"few.{form}"),
            "all rows": (*FASTFM, "predict", model, folder / f"rows.{form}"),
        }
        runs = [{name: watch(*x)[0] for name, x in commands.items()} for _ in range(REPEATS)]
        found = (f"{name} {median(run[name] for run in runs):.2f} s" for name in commands)
        print(f"predict {form}, NFM of {model.stat().st_size / 1e6:.0f} MB: {', '.join(found)}")


def main() -> None:
    parts = {part.__name__: part for part in (speed, growth, predict)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=400_000)
    parser.add_argument("--only", default=",".join(parts))
    options = parser.parse_args()
    print(f"{options.rows:,} rows, {describe_hardware(CPU)}")
    with TemporaryDirectory() as folder:
        write_files(Path(folder), options.rows)
        for name in options.only.split(","):
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
