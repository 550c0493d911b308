"""What the papers' scripts share: their options, and how they run a comparison."""

import argparse
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

from fastfm.environment import choose_device
from fastfm.training.compare import Candidates, compare
from fastfm.training.dataset import Dataset, Plan
from fastfm.training.job import Paths, load_dataset
from fastfm.training.progress import showing_progress
from fastfm.training.recipes import RECIPES
from fastfm.training.standings import Entry


def parser_for(description: str, *files: str, seeds: int = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in files:
        parser.add_argument(name, type=Path)
    parser.add_argument("--seeds", type=positive, default=seeds, help="(default: %(default)s)")
    parser.add_argument("--epochs", type=positive, default=100, help="at most (default: 100)")
    parser.add_argument("--device", help="(default: the GPU if there is one)")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


@cache
def dataset_of(paths: Paths) -> Dataset:
    """Of two labels, and by field. Without other files, a fifth of the rows are for testing."""
    return load_dataset(paths, Plan(task="binary"), RECIPES["fifm"])


def entries_of(
    paths: Paths, candidates: Candidates, seeds: Iterable[int], options: argparse.Namespace
) -> list[Entry]:
    limited = [(title, r.changed(None, {}, epochs=options.epochs)) for title, r in candidates]
    device = choose_device(options.device)
    return list(compare(lambda recipe: dataset_of(paths), limited, list(seeds), device))


def run(main: Callable[[Sequence[str]], None]) -> None:
    try:
        with showing_progress():
            main(sys.argv[1:])
    except (OSError, ValueError) as error:
        sys.exit(str(error))
