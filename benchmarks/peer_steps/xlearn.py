"""xLearn's FM and FFM. It runs on the CPU, and offers whole fits from a file, not steps."""

import ctypes
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from fastfm.bench import timing
from fastfm.bench.cases import BATCHES
from peer_steps.common import CPU, LR, Result, Task, our_training, step_title

# Enough training that the noise in its start-up, which is subtracted, does not show.
TIMED_SAMPLES = 1 << 20
MIN_EPOCHS, MAX_EPOCHS = 4, 2000
NOTE = "on the CPU, lock-free Adagrad after each sample, parsing and start-up subtracted"


def write_libsvm(
    batches: Iterable[Sequence[torch.Tensor]], path: Path, fields: bool = False
) -> None:
    """With fields, it is libFFM."""
    with path.open("w") as file:
        for batch in batches:
            for ids, values, label in zip(*(part.tolist() for part in batch), strict=True):
                entries = (f"{row}:{value:g}" for row, value in zip(ids, values, strict=True))
                if fields:
                    entries = (f"{field}:{entry}" for field, entry in enumerate(entries))
                file.write(f"{label:g} {' '.join(entries)}\n")


@contextmanager
def stdout_to(path: Path) -> Iterator[None]:
    """Its C++ prints a banner and its progress, even when told to be quiet."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        with path.open("w") as file:
            os.dup2(file.fileno(), 1)
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


def fit_file(data: Path, name: str, dim: int, epochs: int) -> None:
    import xlearn

    os.environ.setdefault("USER", "fastfm")  # or it aborts, naming its log
    model = getattr(xlearn, f"create_{name.lower()}")()
    model.setTrain(str(data))
    model.setQuiet()  # no evaluation
    model.disableEarlyStop()
    model.disableNorm()
    options = {
        "task": "binary",
        "opt": "adagrad",
        "k": dim,
        "lr": LR,
        "lambda": 0,
        "init": 0.05,  # Without its norm, the default saturates the sigmoid.
        "epoch": epochs,
        "nthread": torch.get_num_threads(),
        "log": str(data.with_name("log")),
    }
    model.fit(options, "none")  # "none" saves no model


def step(name: str, task: Task) -> Result:
    task = replace(task, device=CPU)
    epochs = min(max(TIMED_SAMPLES // (BATCHES * task.batch), MIN_EPOCHS), MAX_EPOCHS)
    with TemporaryDirectory() as folder:
        data = Path(folder, "train.txt")
        write_libsvm(task.batches, data, fields=name == "FFM")
        fit = partial(fit_file, data, name, task.dim_of(name))
        runs = {
            "ours": our_training(task, name),
            "short": partial(fit, 1),
            "long": partial(fit, 1 + epochs),
        }
        with stdout_to(Path(folder, "stdout")):
            seconds = timing.median_seconds(runs, CPU, task.seconds)
    epoch = (seconds["long"] - seconds["short"]) / epochs
    if epoch <= 0:
        raise RuntimeError("xLearn's start-up varies by more than its training takes")
    return Result(1e6 * seconds["ours"] / BATCHES, 1e6 * epoch / BATCHES, NOTE, CPU)


JOBS = {step_title(name): partial(step, name) for name in ("FM", "FFM")}
