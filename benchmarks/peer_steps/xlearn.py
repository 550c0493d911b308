"""xLearn's FM. It runs on the CPU, and offers whole fits from a file, not steps."""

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

import fastfm
from fastfm.bench import timing
from fastfm.bench.cases import BATCHES
from peer_steps.common import CPU, LR, Result, Task, our_training

# Enough training that the noise in its start-up, which is subtracted, does not show.
TIMED_SAMPLES = 1 << 20
MIN_EPOCHS, MAX_EPOCHS = 4, 2000
NOTE = "on the CPU, lock-free Adagrad after each sample, parsing and start-up subtracted"


def write_libsvm(batches: Iterable[Sequence[torch.Tensor]], path: Path) -> None:
    with path.open("w") as file:
        for batch in batches:
            for ids, values, label in zip(*(part.tolist() for part in batch), strict=True):
                entries = (f"{row}:{value:g}" for row, value in zip(ids, values, strict=True))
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


def fit_file(data: Path, dim: int, epochs: int) -> None:
    import xlearn

    os.environ.setdefault("USER", "fastfm")  # or it aborts, naming its log
    model = xlearn.create_fm()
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


def fm(task: Task) -> Result:
    task = replace(task, device=CPU)
    epochs = min(max(TIMED_SAMPLES // (BATCHES * task.batch), MIN_EPOCHS), MAX_EPOCHS)
    with TemporaryDirectory() as folder:
        data = Path(folder, "train.txt")
        write_libsvm(task.batches, data)
        fit = partial(fit_file, data, task.workload.dim)
        runs = {
            "ours": our_training(task, fastfm.FM),
            "short": partial(fit, 1),
            "long": partial(fit, 1 + epochs),
        }
        with stdout_to(Path(folder, "stdout")):
            seconds = timing.median_seconds(runs, CPU, task.seconds)
    epoch = (seconds["long"] - seconds["short"]) / epochs
    if epoch <= 0:
        raise RuntimeError("xLearn's start-up varies by more than its training takes")
    return Result(1e6 * seconds["ours"] / BATCHES, 1e6 * epoch / BATCHES, NOTE, CPU)


JOBS = {"FM step": fm}
