"""Times peer libraries, each beside fastfm doing the same job on the same batches.

pip install --no-deps --target DIR -r benchmarks/requirements-peers.txt
PYTHONPATH=DIR python benchmarks/peers.py
"""

import argparse
import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec

import torch
from peer_steps import deepctr, fbgemm, migration, torchfm, xlearn
from peer_steps.common import Result, Task

from fastfm.bench import timing
from fastfm.bench.suite import select_cases
from fastfm.environment import choose_device, describe_hardware

COLUMNS = [
    *("peer", "version", "job", "workload", "batch"),
    *("ours_us", "peer_us", "speedup", "note", "hardware"),
]
LINE = "{peer:<9}{version:<12}{job:<34}{ours_us:>10}{peer_us:>11}{speedup:>9}  {note}"


@dataclass(frozen=True)
class Peer:
    module: str
    jobs: dict[str, Callable[[Task], Result]]


PEERS = {
    "torchfm": Peer("torchfm", torchfm.JOBS),
    "deepctr": Peer("deepctr_torch", deepctr.JOBS),
    "fbgemm": Peer("fbgemm_gpu", fbgemm.JOBS),
    "xlearn": Peer("xlearn", xlearn.JOBS),
}
MIGRATIONS = {
    "torchfm": Peer("torchfm", migration.TORCHFM),
    "deepctr": Peer("deepctr_torch", migration.DEEPCTR),
    "fuxictr": Peer("fuxictr", migration.FUXICTR),
    "torch": Peer("torch", migration.TORCH),
}


def installed_version(module: str) -> str | None:
    if find_spec(module) is None:
        return None
    distributions = metadata.packages_distributions().get(module)
    return metadata.version(distributions[0]) if distributions else "unknown"


def rows(name: str, peer: Peer, task: Task, starts: tuple[str, ...]) -> Iterator[dict[str, object]]:
    version = installed_version(peer.module)
    for job, compare in peer.jobs.items():
        if not job.startswith(starts):
            continue
        row: dict[str, object] = dict.fromkeys(COLUMNS, "")
        row.update(peer=name, job=job, workload=task.name, batch=task.batch)
        if version is None:
            yield row | {"note": "not installed", "hardware": describe_hardware(task.device)}
            continue
        timing.reset_memory()
        torch.manual_seed(0)
        result = compare(task)
        yield row | {
            "version": version,
            "ours_us": round(result.ours_us, 1),
            "peer_us": round(result.peer_us, 1),
            "speedup": round(result.peer_us / result.ours_us, 2),
            "note": result.note,
            "hardware": describe_hardware(result.device),
        }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workload", default="criteo:4096", metavar="NAME:BATCH")
    parser.add_argument("--only", help="peers, by name; default: all")
    parser.add_argument("--jobs", help="only those that start with one of these; default: all")
    parser.add_argument("--migration", action="store_true", help="time fastfm.patch and convert")
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--seconds", type=float, default=3.0, help="least time for each row")
    parser.add_argument("--csv", metavar="FILE")
    options = parser.parse_args(arguments)
    peers = MIGRATIONS if options.migration else PEERS
    names = options.only.split(",") if options.only else list(peers)
    for name in names:
        if name not in peers:
            parser.error(f"there is no peer {name!r}; choose from {', '.join(peers)}")

    with ExitStack() as stack:
        writer = None
        try:
            case = select_cases([options.workload], ["fm"], "float32", quick=False)[0]
            device = choose_device(options.device)
            if options.csv:
                # A line at a time, so that a peer that aborts loses no earlier row.
                file = stack.enter_context(open(options.csv, "w", buffering=1, newline=""))
                writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
                writer.writeheader()
        except (ValueError, OSError) as error:
            parser.error(str(error))
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)

        task = Task(case.workload, case.batch, device, options.seconds)
        print(f"{options.workload}, {describe_hardware(device)}\n")
        print(LINE.format_map({column: column for column in COLUMNS}), flush=True)
        for name in names:
            for row in rows(name, peers[name], task, tuple((options.jobs or "").split(","))):
                print(LINE.format_map(row), flush=True)
                if writer is not None:
                    writer.writerow(row)


if __name__ == "__main__":
    main()
