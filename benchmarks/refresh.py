"""Reruns the published benchmarks on this machine, and rewrites their CSV and the docs' tables.

python benchmarks/refresh.py            time this machine's best device
python benchmarks/refresh.py --tables   only rewrite the tables, from the CSV files
"""

import argparse
import csv
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from fastfm.environment import choose_device
from fastfm.ops import cpu

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"
MARK = "<!-- benchmarks/refresh.py writes everything below. -->"
HEADLINE = "criteo:4096"
SHAPES = [HEADLINE, "criteo-full:16384", "criteo:65536", "criteo:1", "avazu:4096", "frappe:4096"]

# By shape, then by subject and pass: a row of the CSV.
Columns = dict[str, dict[tuple[str, str], dict[str, str]]]


def bench(name: str, shapes: list[str], dtype: str = "float32", **environment: str) -> None:
    options = ["--workloads", ",".join(shapes), "--dtype", dtype, "--csv", f"{RESULTS / name}.csv"]
    command = [sys.executable, "-m", "fastfm", "bench", *options]
    subprocess.run(command, env={**os.environ, **environment}, check=True)


def markdown(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---", "---", *["--:"] * (len(header) - 2)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *rows])


def time(text: str) -> str:
    return f"{float(text):,.0f}" if text else "-"


def ratio(row: dict[str, str] | None) -> str:
    if row is None or not row["speedup"]:
        return "-"
    speedup = float(row["speedup"])
    return f"**{speedup:.2f}**" if speedup < 1 else f"{speedup:.1f}"


def tables(device: str) -> str:
    machines: dict[str, Columns] = {}
    for path in sorted(RESULTS.glob(f"{device}*.csv"), key=lambda path: len(path.name)):
        variant = path.stem.partition("-")[2]
        for row in csv.DictReader(path.read_text().splitlines()):
            title = f"{row['workload']}:{row['batch']} {variant}".strip()
            mode = row["mode"] + (", graph" if row["launch"] == "graph" else "")
            columns = machines.setdefault(row["hardware"].partition(",")[0], {})
            columns.setdefault(title, {})[f"`{row['subject']}`", mode] = row
    if not machines:
        return ""
    peers = peer_table("peers", device, ["peer", "job", "ratio", "ours", "peer's"])
    sections = "".join(map(machine_tables, machines.values()))
    return f"\n## {device.upper()} results\n\nLosses are in bold.\n{sections}\n### Peers\n{peers}"


def machine_tables(columns: Columns) -> str:
    """The headline shape in full, then the ratio alone on every other."""
    headline = columns.pop(HEADLINE)
    times = ["ours_us", "eager_us", "compiled_us", "floor_us"]
    peaks = ["ours_peak_bytes", "stock_peak_bytes"]
    full = markdown(
        ["", "pass", "ratio", "ours", "eager", "compiled", "floor", "our MB", "stock MB"],
        [
            [
                *key,
                ratio(row),
                *(time(row[name]) for name in times),
                *(f"{int(row[name]) / 1e6:.1f}" for name in peaks),
            ]
            for key, row in headline.items()
        ],
    )
    ratios = markdown(
        ["", "pass", *columns],
        [[*key, *(ratio(column.get(key)) for column in columns.values())] for key in headline],
    )
    hardware = next(iter(headline.values()))["hardware"]
    return (
        f"\n### {hardware}\n\n{HEADLINE} in float32, times in microseconds:\n\n{full}\n"
        + f"\nRatios on the other workloads:\n\n{ratios}\n" * bool(columns)
    )


def peer_table(name: str, device: str, header: list[str]) -> str:
    path = RESULTS / f"{name}-{device}.csv"
    if not path.exists():
        return ""
    machines: dict[str, list[list[str]]] = {}
    for row in csv.DictReader(path.read_text().splitlines()):
        job = row["job"] + (f": {row['note']}" if row["note"] else "")
        figures = ratio(row), time(row["ours_us"]), time(row["peer_us"])
        cells = [f"{row['peer']} {row['version']}", job, *figures]
        machines.setdefault(row["hardware"], []).append(cells)
    return "".join(
        f"\nOn {HEADLINE} ({hardware}), times in microseconds:\n\n{markdown(header, rows)}\n"
        for hardware, rows in machines.items()
    )


def rewrite(page: str, generated: str) -> None:
    written = (DOCS / page).read_text().partition(MARK)[0]
    (DOCS / page).write_text(f"{written}{MARK}\n{generated}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", action="store_true")
    if not parser.parse_args().tables:
        device = choose_device(None).type
        bench(device, SHAPES)
        bench(f"{device}-bfloat16", [HEADLINE], "bfloat16")
        for name, flags in ("peers", []), ("migration", ["--migration", "--seconds", "8"]):
            options = [*flags, "--workload", HEADLINE, "--csv", f"{RESULTS}/{name}-{device}.csv"]
            subprocess.run([sys.executable, RESULTS.parent / "peers.py", *options], check=True)
        if device == "cpu" and cpu.ISA == "avx512":
            # Holds both sides to AVX2. torch.compile would reuse its AVX-512 code, wrongly.
            limits = {"ATEN_CPU_CAPABILITY": "avx2", "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2"}
            with TemporaryDirectory() as cache:
                limits["TORCHINDUCTOR_CACHE_DIR"] = cache
                bench("cpu-avx2", [HEADLINE], FASTFM_ISA="avx2", **limits)
    rewrite("benchmarks.md", tables("cuda") + tables("cpu"))
    header = ["library", "case", "ratio", "after", "before"]
    rewrite("migration.md", "".join(peer_table("migration", d, header) for d in ("cuda", "cpu")))


if __name__ == "__main__":
    main()
