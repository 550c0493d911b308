"""The command line. It parses options and prints; the work is done in training/ and bench/."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from fastfm.bench.cases import PASSES
from fastfm.bench.suite import run_suite, select_cases
from fastfm.data.encoder import Choices
from fastfm.data.files import open_file
from fastfm.data.kinds import KINDS
from fastfm.data.text import one_to_a_line
from fastfm.environment import choose_device, describe_installation
from fastfm.training import report
from fastfm.training.coding import Roles, find_label
from fastfm.training.compare import candidates_of, compare
from fastfm.training.dataset import Plan
from fastfm.training.job import Paths, load_dataset, train_and_test
from fastfm.training.launch import is_one_of_several, joined
from fastfm.training.metrics import format_metrics
from fastfm.training.predictor import Predictor
from fastfm.training.progress import showing_progress
from fastfm.training.recipes import LIMITS, RECIPES
from fastfm.training.standings import Entry, summarise
from fastfm.training.start import is_out_of_memory
from fastfm.training.tasks import TASKS

FORMATS = "CSV, TSV, Parquet, libSVM or libFFM"
SETTINGS = "epochs", "batch_size", "lr", "l2"


def _number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        number = kind(text)
        if not low <= number <= high or number == math.inf:
            limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")
        return number

    parse.__name__ = kind.__name__  # argparse shows it when the text is no number
    return parse


def _names(text: str) -> list[str]:
    return [name.strip().lower() for name in text.split(",")]


def _columns(text: str) -> list[str]:
    return [name for name in text.split(",") if name.strip()]


def _models(text: str) -> list[str]:
    names = _names(text)
    for name in names:
        if name not in RECIPES:
            raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(RECIPES)}")
    return names


def _dims(text: str) -> list[int]:
    return [_number(*LIMITS["dim"])(part) for part in text.split(",")]


def _picked(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names}


def _plan(options: argparse.Namespace) -> Plan:
    picked = partial(_picked, options)
    kinds: dict[str, Any] = {kind: tuple(names) for kind, names in picked(*KINDS).items()}
    return Plan(
        Roles(**picked("label", "weight", "group")),
        Choices(**kinds, **picked("min_count", "hash_size")),
        **picked("time", "task", "positive", "seed", "valid_share", "test_share"),
    )


def _train(options: argparse.Namespace) -> None:
    with joined(options.device) as ranks:
        outcome = train_and_test(
            Paths(
                options.file, **_picked(options, "valid", "test", "init", "cache", "out", "plot")
            ),
            _plan(options),
            options.model,
            options.dim,
            _picked(options, *SETTINGS),
            ranks,
            options.resume,
        )
        if ranks.rank:
            return
    if options.json:
        print(json.dumps(vars(outcome)))
        return
    for part, metrics in ("valid", outcome.valid), ("test", outcome.test):
        if metrics is not None:
            print(f"{part:<6}{format_metrics(metrics)}")
    print(f"{outcome.samples_per_second:,.0f} training samples a second")


def _compare(options: argparse.Namespace) -> None:
    paths = Paths(options.file, **_picked(options, "valid", "test", "cache", "plot", "csv"))
    paths.check()
    found = compare(
        partial(load_dataset, paths, _plan(options)),
        candidates_of(options.models, options.dims, _picked(options, *SETTINGS)),
        range(options.seed, options.seed + options.seeds),
        choose_device(options.device),
    )
    entries: list[Entry] = []
    try:
        report.record(found, entries, paths.csv, paths.plot)
    finally:  # An interrupted run still shows the models that it finished.
        if entries:
            print(json.dumps(summarise(entries)) if options.json else report.as_text(entries))
    if failed := [entry.name for entry in entries if entry.failure]:
        raise ValueError(f"no result for {', '.join(failed)}")


def _load(options: argparse.Namespace) -> Predictor:
    predictor = Predictor.load(options.model)
    predictor.model.to(choose_device(options.device))
    return predictor


def _evaluate(options: argparse.Namespace) -> None:
    predictor = _load(options)
    with open_file(options.file) as source:
        label = find_label(source, options.label, predictor.coding.label)
        metrics = predictor.evaluate(source, Roles(label, options.weight, options.group))
    print(json.dumps(metrics) if options.json else format_metrics(metrics))


def _predict(options: argparse.Namespace) -> None:
    predictor = _load(options)
    with open_file(options.file) as source:
        for outputs, _ in predictor.outputs(source, Roles()):
            sys.stdout.write(one_to_a_line(predictor.coding.task.predictions(outputs).numpy()))
    sys.stdout.flush()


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


def _add_training_options(command: argparse.ArgumentParser) -> None:
    """Those of both train and compare."""
    add = command.add_argument_group("files").add_argument
    add("file", nargs="?", type=Path, help=f"{FORMATS} (default: a synthetic click log)")
    add("--valid", type=Path, metavar="FILE", help="rows that decide when to stop")
    add("--test", type=Path, metavar="FILE", help="rows to score once, at the end")
    for part, share in (
        ("valid", _number(*LIMITS["validation_fraction"])),
        ("test", _number(float, 0, 0.9)),
    ):
        meaning = f"of the rows, without --{part} (default: %(default)s)"
        add(
            f"--{part}-share",
            type=share,
            default=getattr(Plan, f"{part}_share"),
            metavar="X",
            help=meaning,
        )
    add("--cache", type=Path, metavar="FOLDER", help="keep the encoded rows for later runs")

    add = command.add_argument_group("columns").add_argument
    add("--task", choices=TASKS, type=str.lower, help="(default: binary if there are two labels)")
    add("--positive", metavar="LABEL", help="the label whose probability is predicted")
    add("--time", metavar="COLUMN", help="validate and test on the latest rows")
    for kind, meaning in (
        ("categorical", "names, even if they look like numbers"),
        ("numeric", "numbers, to put in buckets"),
        ("multi", "lists such as Action|Comedy"),
        ("ignore", "no features"),
    ):
        add(f"--{kind}", type=_columns, action="extend", default=[], metavar="A,B", help=meaning)
    add(
        "--min-count",
        type=_number(*LIMITS["min_count"]),
        metavar="N",
        help="rarer values share a row",
    )
    hashing = "hash each column's categories into N rows"
    add("--hash", type=_number(*LIMITS["hash_size"]), dest="hash_size", metavar="N", help=hashing)

    add = command.add_argument_group("training").add_argument
    add("--epochs", type=_number(*LIMITS["epochs"]), help="the most passes over the data")
    add(
        "--batch-size", type=_number(*LIMITS["batch_size"]), help="(default: by the number of rows)"
    )
    add("--lr", type=_number(*LIMITS["lr"]), help="Adam's first learning rate")
    add(
        "--l2",
        type=_number(*LIMITS["l2"]),
        help="weight decay on whole tables (default: by their size)",
    )
    add("--seed", type=_number(int, 0, 2**63 - 1), default=0, help="(default: 0)")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastfm", description="Fast factorization machines.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    device_help = "cpu, cuda or cuda:N (default: the GPU if there is one)"

    train = commands.add_parser("train", help="train a model and report its metrics")
    train.set_defaults(run=_train)
    add = train.add_argument_group("model").add_argument
    add("--model", choices=RECIPES, type=str.lower, help="(default: nfm)")
    add("--dim", type=_number(*LIMITS["dim"]), help="embedding size (default: 16)")
    add("--out", type=Path, metavar="MODEL", help="save the model here")
    add("--init", type=Path, metavar="MODEL", help="train on from this model")
    add("--resume", action="store_true", help="go on from the checkpoint beside --out")
    add("--plot", type=Path, metavar="FILE", help="draw the learning curve and field importance")

    comparison = commands.add_parser("compare", help="train several models on the same split")
    comparison.set_defaults(run=_compare)
    add = comparison.add_argument_group("models").add_argument
    choices = f"of {', '.join(RECIPES)} (default: %(default)s)"
    add("--models", type=_models, default="lr,fm,nfm,deepfm,fifm", metavar="A,B", help=choices)
    add("--dims", type=_dims, default="16", metavar="N,N", help="embedding sizes (default: 16)")
    add(
        "--seeds",
        type=_number(int, 1, 1000),
        default=3,
        metavar="N",
        help="runs of each model, from --seed up (default: 3)",
    )
    add("--csv", type=Path, metavar="FILE", help="also write the table here")
    add("--plot", type=Path, metavar="FILE", help="also draw it")
    for command in train, comparison:
        _add_training_options(command)
        command.add_argument("--device", help=device_help)

    evaluate = commands.add_parser("evaluate", help="report a saved model's metrics on a file")
    evaluate.set_defaults(run=_evaluate)
    predict = commands.add_parser("predict", help="print a probability or value for each row")
    predict.set_defaults(run=_predict)
    for command in evaluate, predict:
        add = command.add_argument
        add("model", type=Path, help="from train --out")
        add("file", type=Path, help=FORMATS)
        # A GPU takes seconds to start, and reading the file is most of the work.
        add("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    for command in train, comparison, evaluate:
        add = command.add_argument
        add("--label", metavar="COLUMN", help="(default: label, click, target or the like)")
        add("--weight", metavar="COLUMN", help="how much each row counts")
        add("--group", metavar="COLUMN", help="also report AUC within these groups")
        add("--json", action="store_true", help="print the result as JSON")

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
        if options.run is not _train and is_one_of_several():
            raise ValueError("only train runs on several ranks; run this without torchrun")
        with showing_progress():
            options.run(options)
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        return 1
    except (OSError, ValueError, FloatingPointError) as error:
        print(f"fastfm: {error}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        print("fastfm: out of memory; lower --dim, --hash or --batch-size", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
