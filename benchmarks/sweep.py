"""Times every op and model beside eager PyTorch, on shapes far from the named workloads.

python benchmarks/sweep.py [--only NAME,...] [--csv FILE]

For a shape of your own, use `fastfm bench --workloads`.
"""

import argparse
import csv
import math
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from fastfm.bench.cases import (
    ADAGRAD,
    FIELD_AWARE,
    FORWARD,
    OPTIMIZER,
    PASSES,
    Case,
)
from fastfm.bench.suite import run_suite, select_cases
from fastfm.environment import choose_device
from fastfm.models import FIELD_MODELS, MODELS

# Each holds both sides to its limit.
SETTINGS = {
    "": {},
    "one thread": {"OMP_NUM_THREADS": "1"},
    "avx2": {
        "FASTFM_ISA": "avx2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    },
}
# Every value of each axis comes at least once; all their combinations would take weeks.
SHAPES = [
    ("12x10:1", "float32", ""),
    ("26x24-uniform:17", "float32", ""),
    ("7x40:500", "float32", ""),
    ("200x4:600", "float32", ""),
    ("2x128-uniform:3000", "float32", ""),
    ("50x1:2000", "float32", ""),
    ("3x4-uniform:262144", "float32", ""),
    ("1000x24-ragged:500", "float32", ""),
    ("3x10-uniform-ragged:20000", "float32", ""),
    ("20x10:1000", "float64", ""),
    ("20x24:1000", "bfloat16", ""),
    ("20x4-uniform:1000", "float16", ""),
    ("15x128:500", "float32", "one thread"),
    ("30x10-uniform:1000", "float32", "avx2"),
]
# Stock PyTorch would take seconds a call, and gigabytes, on more numbers than this.
MAX_NUMBERS = 12_000_000


def stock_numbers(case: Case) -> int:
    """Roughly how many numbers stock PyTorch builds in a forward."""
    fields, dim = len(case.shape.field_sizes), case.shape.dim
    per_sample = fields * dim + 256 * (case.subject == "nfm" or case.subject in FIELD_MODELS)
    if case.subject in ("pair_attention", "afm"):
        per_sample += math.comb(fields, 2) * (dim + 16)
    if case.subject in ("field_attention", "fifm", "deepfifm", "difm", "pnn"):
        per_sample += 2 * fields * (fields + 4 * dim)
    if case.subject in FIELD_AWARE:
        return max(case.batch * fields * per_sample, case.table_size // 8)
    return case.batch * per_sample


def cases_of(shape: str, dtype: str, subjects: list[str]) -> list[Case]:
    return [
        case
        for case in select_cases([shape], [*PASSES], dtype, quick=False)
        if case.subject in subjects
        and stock_numbers(case) <= MAX_NUMBERS
        and (case.mode in (FORWARD, ADAGRAD) or case.subject not in (*MODELS, OPTIMIZER))
    ]


def time_cases(cases: list[Case], path: str) -> None:
    with open(path, "w", newline="") as file:
        run_suite(cases, choose_device(None), seconds=0.1, compile_stock=False, csv_file=file)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default=",".join(PASSES), help="default: every op and model")
    parser.add_argument("--csv", metavar="FILE", default="sweep.csv")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    subjects = options.only.split(",")
    if options.worker:
        return time_cases(cases_of(*options.worker, subjects), options.csv)
    if unknown := set(subjects) - set(PASSES):
        parser.error(f"cannot time {min(unknown)!r}; choose from {', '.join(PASSES)}")
    shapes = [shape for shape in SHAPES if cases_of(*shape[:2], subjects)]

    rows = []
    for shape, dtype, setting in shapes:
        with TemporaryDirectory() as folder:
            part = Path(folder, "part.csv")
            arguments = ["--worker", shape, dtype, "--only", options.only, "--csv", part]
            environment = os.environ | SETTINGS[setting]
            subprocess.run([sys.executable, __file__, *arguments], env=environment, check=True)
            rows += [row | {"setting": setting} for row in csv.DictReader(part.open())]
        with open(options.csv, "w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
