"""Reruns the published benchmarks on this machine, and rewrites their CSV, tables and chart.

python benchmarks/refresh.py              everything, on this machine's best device
python benchmarks/refresh.py PART ...     only these files of results/, such as sweep-cpu
python benchmarks/refresh.py --tables     only rewrite the docs, from the CSV files
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import chart
import tables
from sweep import SETTINGS
from tables import HEADLINE, RESULTS

from fastfm.environment import choose_device
from fastfm.ops import cpu

SHAPES = [HEADLINE, "criteo-full:16384", "criteo:65536", "criteo:1", "avazu:4096", "frappe:4096"]


def script(name: str) -> str:
    return str(Path(__file__).with_name(name))


def commands(device: str) -> dict[str, list[str]]:
    """By the name of the file that each writes."""
    bench = ["-m", "fastfm", "bench", "--workloads"]
    peers = [script("peers.py"), "--workload", HEADLINE]
    found = {
        device: [*bench, ",".join(SHAPES)],
        f"{device}-bfloat16": [*bench, HEADLINE, "--dtype", "bfloat16"],
        f"peers-{device}": peers,
        f"migration-{device}": [*peers, "--migration", "--seconds", "8"],
        f"sweep-{device}": [script("sweep.py")],
    }
    if device == "cpu":
        found |= {f"{name}-cpu": [script(f"{name}.py")] for name in ("serving", "interfaces")}
        if cpu.ISA == "avx512":
            found["cpu-avx2"] = [*bench, HEADLINE]
    return found


def run(part: str, command: list[str]) -> None:
    environment = dict(os.environ)
    with TemporaryDirectory() as cache:
        if part == "cpu-avx2":
            # torch.compile would reuse its AVX-512 code, wrongly.
            environment |= SETTINGS["avx2"] | {"TORCHINDUCTOR_CACHE_DIR": cache}
        arguments = [sys.executable, *command, "--csv", str(RESULTS / f"{part}.csv")]
        subprocess.run(arguments, env=environment, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    known = commands(choose_device(None).type)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(known)}")
    parser.add_argument("--tables", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(known):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(known)}")
    for part in [] if options.tables else options.parts or known:
        run(part, known[part])
    for page, text in tables.pages().items():
        page.write_text(text)
    chart.draw(tables.DOCS / "speedups.svg")


if __name__ == "__main__":
    main()
