"""What serving.py and interfaces.py share: a row of results, and the command that writes them."""

import argparse
import csv
from collections.abc import Iterable

import torch

from fastfm.bench import timing
from fastfm.bench.cases import BATCHES
from fastfm.bench.timing import Run
from fastfm.environment import describe_hardware

Row = dict[str, object]
SECONDS = 0.5


def timed_row(
    device: torch.device,
    subject: str,
    shape: str,
    job: str,
    against: str,
    ours: Run,
    other: Run,
    calls: int = BATCHES,
) -> Row:
    """Each run makes that many calls."""
    seconds = timing.median_seconds({"ours": ours, "other": other}, device, SECONDS)
    times = (1e6 * time / calls for time in seconds.values())
    return result_row(device, subject, shape, job, against, *times)


def result_row(
    device: torch.device,
    subject: str,
    shape: str,
    job: str,
    against: str,
    ours: float,
    other: float,
) -> Row:
    return {
        "subject": subject,
        "shape": shape,
        "job": job,
        "against": against,
        "ours_us": round(ours, 1),
        "other_us": round(other, 1),
        "speedup": round(other / ours, 3),
        "hardware": describe_hardware(device),
    }


def write_rows(description: str, rows: Iterable[Row]) -> None:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--csv", metavar="FILE")
    path, done = parser.parse_args().csv, []
    timing.reset_memory()
    for row in rows:
        print(*list(row.values())[:-1], sep="\t", flush=True)
        done.append(row)
    if path:
        with open(path, "w", newline="") as file:
            writer = csv.DictWriter(file, list(done[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(done)
