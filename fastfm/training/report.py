"""A comparison as text, as CSV and as a plot."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fastfm.training import plots
from fastfm.training.metrics import TITLES
from fastfm.training.standings import Entry, ranking_metric, summarise
from fastfm.training.storage import replacing


def record(
    found: Iterable[Entry], entries: list[Entry], csv_path: Path | None, plot_path: Path | None
) -> None:
    """Adds to `entries` and rewrites the files as each model ends, so that a kill loses little."""
    for entry in found:
        entries.append(entry)
        if csv_path is not None:
            rows = summarise(entries)
            with (
                replacing(csv_path) as partial,
                partial.open("w", newline="", encoding="utf-8") as file,
            ):
                writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
                writer.writeheader()
                writer.writerows(map(_as_plain_cells, rows))
        done = [entry for entry in entries if entry.failure is None]
        if plot_path is not None and done:
            plots.draw_comparison(plot_path, done, ranking_metric(done))


def _as_plain_cells(row: dict[str, Any]) -> dict[str, Any]:
    """A failure may start with a file's name, which a spreadsheet must not take for a formula."""
    return row | {"failure": row["failure"] and f"failed: {row['failure']}"}


def as_text(entries: Sequence[Entry]) -> str:
    done = [entry for entry in entries if entry.failure is None]
    failures = [f"{entry.name} failed: {entry.failure}" for entry in entries if entry.failure]
    if not done:
        return "\n".join(failures)
    run, seeds = done[0].runs[0], len(done[0].runs)
    table = [["model", "dim", *(TITLES[m] for m in run.metrics), "parameters", "seconds", ""]]
    for row in summarise(done):
        scores = [_with_spread(row[metric], row[f"{metric}_spread"]) for metric in run.metrics]
        sizes = f"{row['parameters']:,}", f"{row['seconds']:.1f}"
        table.append([row["model"], str(row["dim"] or "-"), *scores, *sizes, row["standing"]])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), standing]).rstrip()
        for name, *cells, standing in table
    ]
    over = f"mean +- standard deviation over {seeds} seeds" if seeds > 1 else "one seed"
    notes = [f"On {run.rows:,} {run.part} rows; {over}. Seconds are one seed's training."]
    if any(cells[-1] == "tied" for cells in table):
        metric = TITLES[ranking_metric(done)]
        notes.append(f"tied: these rows and seeds cannot tell its {metric} from the best.")
    return "\n".join([*lines, "", *notes, *failures])


def _with_spread(mean: float | None, spread: float | None) -> str:
    if mean is None:
        return "-"
    shown = f"{mean:#.4g}".rstrip(".")
    like_mean = ".1e" if "e" in shown else f".{len(shown.partition('.')[2])}f"
    return shown if spread is None else f"{shown} +- {spread:{like_mean}}"
