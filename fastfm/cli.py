"""The command line. It parses options and prints; the work is done in training/ and bench/."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from fastfm.bench.cases import PASSES
from fastfm.bench.suite import run_suite, select_cases
from fastfm.environment import choose_device, describe_installation
from fastfm.training.job import train_and_test
from fastfm.training.recipes import RECIPES
from fastfm.training.tasks import TASKS, format_metrics

Number = TypeVar("Number", int, float)

MAX_DIM = 4096


def _number(kind: type[Number], low: float, high: float = math.inf) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        number = kind(text)
        if not low <= number <= high or number == math.inf:
            limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return number

    parse.__name__ = kind.__name__  # argparse shows it when the text is no number
    return parse


def _names(text: str) -> list[str]:
    return [name.strip().lower() for name in text.split(",")]


def _train(options: argparse.Namespace) -> None:
    recipe = RECIPES[options.model]
    chosen = {name: getattr(options, name) for name in ("epochs", "batch_size", "lr", "l2")}
    given = {name: value for name, value in chosen.items() if value is not None}
    recipe = replace(
        recipe, dim=options.dim or recipe.dim, settings=replace(recipe.settings, **given)
    )
    outcome = train_and_test(
        options.file,
        options.valid,
        options.test,
        recipe=recipe,
        task_name=options.task,
        seed=options.seed,
        device=choose_device(options.device),
    )
    if options.json:
        print(json.dumps(vars(outcome)))
        return
    for part, metrics in ("valid", outcome.valid), ("test", outcome.test):
        if metrics is not None:
            print(f"{part:<6}{format_metrics(metrics)}")
    print(f"{outcome.samples_per_second:,.0f} training samples a second")


def _bench(options: argparse.Namespace) -> None:
    device = choose_device(options.device)
    cases = select_cases(options.workloads, options.only, options.dtype, options.quick)
    with open(options.csv, "w", newline="") if options.csv else nullcontext() as csv_file:
        run_suite(
            cases,
            device,
            seconds=0.3 if options.quick else 1.5,
            compile_stock=not options.no_compile,
            csv_file=csv_file,
        )


def _info(options: argparse.Namespace) -> None:
    for name, value in describe_installation().items():
        print(f"{name:<17}{value}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastfm", description="Fast factorization machines.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    device_help = "cpu, cuda or cuda:N (default: the GPU if there is one)"

    train = commands.add_parser("train", help="train a model and report its metrics")
    train.set_defaults(run=_train)
    add = train.add_argument
    add("file", nargs="?", type=Path, help="libSVM or libFM rows (default: a synthetic click log)")
    add("--model", choices=RECIPES, type=str.lower, default="nfm", help="(default: nfm)")
    add("--valid", type=Path, metavar="FILE", help="rows that decide when to stop")
    add("--test", type=Path, metavar="FILE", help="rows to score once, at the end")
    add("--task", choices=TASKS, type=str.lower, help="(default: binary if there are two labels)")
    add("--dim", type=_number(int, 1, MAX_DIM), help="embedding size (default: 16)")
    add("--epochs", type=_number(int, 1), help="the most passes over the data")
    add("--batch-size", type=_number(int, 1), help="(default: by the number of rows)")
    add("--lr", type=_number(float, 1e-12), help="Adam's first learning rate")
    add("--l2", type=_number(float, 0), help="weight decay on whole tables, with dense gradients")
    add("--seed", type=_number(int, 0, 2**63 - 1), default=0, help="(default: 0)")
    add("--device", help=device_help)
    add("--json", action="store_true", help="print the result as one JSON object")

    bench = commands.add_parser("bench", help="time our ops and models beside stock PyTorch")
    bench.set_defaults(run=_bench)
    add = bench.add_argument
    add("--quick", action="store_true", help="fewer passes, timed briefly")
    add("--workloads", type=_names, default="criteo:4096", metavar="NAME:BATCH,...")
    add("--only", type=_names, default=[], metavar="NAME,...", help=f"of {', '.join(PASSES)}")
    add("--dtype", choices=("float32", "float64", "bfloat16", "float16"), default="float32")
    add("--device", help=device_help)
    add("--no-compile", action="store_true", help="leave out torch.compile, which needs a compiler")
    add("--csv", type=Path, metavar="FILE", help="also write the results here")

    info = commands.add_parser("info", help="show versions, back ends and the instruction set")
    info.set_defaults(run=_info)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        return 1
    except (OSError, ValueError, FloatingPointError) as error:
        print(f"fastfm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
