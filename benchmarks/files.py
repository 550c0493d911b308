"""Times the way from a file to predictions, on Criteo-shaped rows, beside xLearn if it is there.

PYTHONPATH=PEERS python benchmarks/files.py [--rows 400000] [--only speed,ffm,growth,predict]

It needs Linux, and room for about 40 times the file in the temporary folder.
"""

import argparse
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pyarrow as pa
import torch
from peer_steps import xlearn
from peer_steps.common import FIELD_AWARE_DIM
from pyarrow import csv, parquet

from fastfm.bench.workloads import WORKLOADS
from fastfm.data.files import open_file
from fastfm.data.splits import TRAINING
from fastfm.environment import describe_hardware
from fastfm.training.dataset import Dataset, Plan
from fastfm.training.job import Paths, load_dataset
from fastfm.training.recipes import RECIPES, Recipe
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
    for form in "libsvm", "ffm":
        parts = zip(*(x.split(4096) for x in batch), strict=True)
        xlearn.write_libsvm(parts, folder / f"rows.{form}", fields=form == "ffm")
        xlearn.write_libsvm([CRITEO.batch(1000, 1)], folder / f"few.{form}", fields=form == "ffm")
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


def xlearn_seconds(path: Path, recipe: Recipe) -> dict[str, float]:
    """Its reading, as it reports it, and an epoch, as what more epochs add."""
    if not find_spec("xlearn"):
        return {}
    log, binary = path.with_name("stdout"), Path(f"{path}.bin")
    binary.unlink(missing_ok=True)  # or it would read that
    fit = partial(xlearn.fit_file, path, recipe.model, recipe.dim)
    with xlearn.stdout_to(log):
        fit(1)
        short, long = (seconds(partial(fit, n)) for n in (1, 1 + EPOCHS))
    reading = re.search(r"reading problem: ([\d.]+)", log.read_text())[1]
    epoch = (long - short) / EPOCHS
    return {f"xLearn: read {path.name}": float(reading), f"xLearn: {recipe.model} epoch": epoch}


def encode(path: Path, recipe: Recipe = FM) -> Dataset:
    few = path.with_stem("few").with_suffix(path.suffix.replace("parquet", "csv"))
    return load_dataset(Paths(path, valid=few), Plan(), recipe)


def report(measure: Callable[[], dict[str, float]]) -> None:
    runs = [measure() for _ in range(REPEATS)]
    for name in runs[0]:
        print(f"{name:<45}{median(run[name] for run in runs):7.2f} s", flush=True)


def epochs_beside_xlearn(path: Path, recipe: Recipe) -> None:
    dataset = encode(path, recipe)
    _, trainer = start(dataset, recipe, None, 0, CPU)
    epoch = partial(trainer.partial_fit, dataset.parts[TRAINING])
    epoch()

    def measure() -> dict[str, float]:
        ours = sum(seconds(epoch) for _ in range(EPOCHS)) / EPOCHS
        return xlearn_seconds(path, recipe) | {f"{recipe.model} epoch": ours}

    report(measure)


def speed(folder: Path) -> None:
    def measure() -> dict[str, float]:
        found = {}
        for path in (folder / f"rows.{form}" for form in ("libsvm", "csv", "parquet")):
            name = f"{path.name} ({path.stat().st_size / 1e6:.0f} MB)"
            found[f"read {name}"] = seconds(partial(parse, path))
            found[f"read and encode {name}"] = seconds(partial(encode, path))
        return found

    report(measure)
    epochs_beside_xlearn(folder / "rows.libsvm", FM)


def ffm(folder: Path) -> None:
    epochs_beside_xlearn(folder / "rows.ffm", RECIPES["ffm"].changed(FIELD_AWARE_DIM, {}))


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
    parts = {part.__name__: part for part in (speed, ffm, growth, predict)}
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
