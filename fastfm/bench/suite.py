"""Runs a list of cases, and reports each as it finishes."""

import csv
import time
from collections.abc import Sequence
from typing import TextIO

import torch

from fastfm.bench import report, timing
from fastfm.bench.cases import (
    ADAGRAD,
    DENSE,
    FIELD_AWARE,
    FORWARD,
    MAX_FIELD_AWARE,
    OPTIMIZER,
    PASSES,
    TAKE_BAGS,
    Case,
)
from fastfm.bench.measure import measure
from fastfm.bench.workloads import parse_shape
from fastfm.environment import describe_hardware
from fastfm.models import FIELD_MODELS

# Most of a run is torch.compile's time, so the quick one leaves most of the compiled passes out.
QUICK = {(subject, FORWARD) for subject in PASSES}
QUICK |= {("bi_interaction", DENSE), (OPTIMIZER, ADAGRAD), ("nfm", ADAGRAD)}
MAX_ATTENTION_BATCH = 4096
RATES_LAST = 10  # seconds, since a shared machine's rates drift


def select_cases(
    shapes: Sequence[str], subjects: Sequence[str], dtype: str, quick: bool
) -> list[Case]:
    """Every pass of each subject, on each shape such as "criteo:4096"."""
    for subject in subjects:
        if subject not in PASSES:
            raise ValueError(f"cannot time {subject!r}; choose from {', '.join(PASSES)}")
    cases = [
        Case(subject, mode, workload, batch, dtype)
        for workload, batch in map(parse_shape, shapes)
        for subject in subjects or _default_subjects(batch, quick)
        for mode in PASSES[subject]
        if not quick or (subject, mode) in QUICK
    ]
    cases = [case for case in cases if _can_run(case)]
    if not cases:
        raise ValueError(
            f"nothing to time: {OPTIMIZER} has only sparse passes, which need float32 or float64, "
            f"only {', '.join(TAKE_BAGS)} take ragged ids, "
            f"and a field-aware table may hold {MAX_FIELD_AWARE:,} numbers"
        )
    return cases


def _default_subjects(batch: int, quick: bool) -> list[str]:
    """Stock attention and field-aware ops take gigabytes, and the field models minutes."""
    left_out = [*FIELD_MODELS, *FIELD_AWARE] if quick else []
    if batch > MAX_ATTENTION_BATCH:
        left_out = [*FIELD_MODELS, *FIELD_AWARE, "field_attention", "pair_attention"]
    return [subject for subject in PASSES if subject not in left_out]


def _can_run(case: Case) -> bool:
    if case.subject in FIELD_AWARE and case.table_size > MAX_FIELD_AWARE:
        return False
    if case.shape.longest_bag and case.subject not in TAKE_BAGS:
        return False
    if case.sparse:
        return case.dtype in ("float32", "float64")
    return case.mode != DENSE or case.fits_dense_gradients


def _check_compiler(device: torch.device) -> None:
    try:
        torch.compile(torch.neg)(torch.ones(2, device=device))
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise OSError(f"torch.compile cannot run here, so add --no-compile: {cause}") from error


def run_suite(
    cases: Sequence[Case],
    device: torch.device,
    *,
    seconds: float,
    compile_stock: bool,
    csv_file: TextIO | None,
) -> None:
    """Prints the table. Each case is timed for about `seconds`."""
    if compile_stock:
        _check_compiler(device)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    hardware, dtype = describe_hardware(device), cases[0].dtype
    measure_rates = timing.rate_meter(device, getattr(torch, dtype))
    rates, rated_at = measure_rates(), time.monotonic()
    print(
        f"{hardware}, {dtype}\ncopy {rates.copied_bytes / 1e9:,.0f} GB/s, "
        f"zeroing {rates.zeroed_bytes / 1e9:,.0f} GB/s, matmul {rates.flops / 1e9:,.0f} GFLOP/s\n"
    )
    print(report.HEADER, flush=True)
    writer = None
    for case in cases:
        timing.reset_memory()
        if time.monotonic() > rated_at + RATES_LAST:
            rates, rated_at = measure_rates(), time.monotonic()
        for result in measure(case, device, rates, seconds, compile_stock):
            print(report.table_line(result), flush=True)
            if csv_file is not None:
                row = report.csv_row(result, hardware)
                if writer is None:
                    writer = csv.DictWriter(csv_file, list(row), lineterminator="\n")
                    writer.writeheader()
                writer.writerow(row)
    print(f"\n{report.LEGEND}")
