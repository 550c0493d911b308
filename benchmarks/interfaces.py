"""Times what stands above the ops, on shapes that nothing was tuned to.

python benchmarks/interfaces.py [--csv FILE]        needs pandas and the patched peers

Layers face stock PyTorch, and patched peers their own code. The estimator and the command line
have no such twin, so they face our own model on ids that are already encoded.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
from peer_steps import migration
from peer_steps.common import CPU, Task, each_batch
from rows import SECONDS, Row, result_row, timed_row, write_rows
from torch import Tensor, nn

import fastfm
from fastfm import cli, layers
from fastfm.bench import stock
from fastfm.bench.workloads import parse_shape, workload_named

SHAPES = "12x10:1", "7x40:500", "60x4-uniform:2000"
PATCHED = {
    "torchfm": (migration.TORCHFM, ["FM prediction", "NFM prediction", "NFM step, sparse"]),
    "DeepCTR-Torch": (migration.DEEPCTR, ["FM", "SENETLayer", "NFM step, converted"]),
}
FILES = "3x16:200", "60x16:2000", "10x16:300000"
BATCH = 1024


def layer_rows(shape: str) -> Iterator[Row]:
    task = Task(*parse_shape(shape), CPU, SECONDS)
    fields, dim, rows = len(task.workload.field_sizes), task.workload.dim, task.workload.rows
    ids = [batch[:2] for batch in task.batches]
    xs = [(torch.randn(task.batch, fields, dim, requires_grad=True),) for _ in ids]
    flat = [(x.detach().flatten(1).requires_grad_(),) for (x,) in xs]
    bags = layers.EmbeddingBag(rows, dim, mode="sum", sparse=True)

    def lookup(m: Any, ids: Tensor, values: Tensor) -> Tensor:
        return stock.embedding(ids, m.weight, values, sparse=True)

    def attend(m: Any, x: Tensor) -> Tensor:
        return stock.field_attention(x, m.wq, m.wk, m.wv, m.wr, heads=m.heads)

    twins: list[tuple[nn.Module, Callable[..., Tensor], list[Any]]] = [
        (layers.BiInteraction(), lambda m, x: stock.bi_interaction(x), xs),
        (layers.FieldEmbedding(rows, dim, sparse=True), lookup, ids),
        (bags, nn.EmbeddingBag.forward, [batch[:1] for batch in ids]),
        (layers.SqueezeExcitation(fields), lambda m, x: stock.se_reweight(x, m.w1, m.w2), xs),
        (layers.SEFM(fields), lambda m, x: stock.se_fm(x, m.w1, m.w2), xs),
        (layers.FieldAttention(dim), attend, xs),
        (layers.PairAttention(dim, 4), lambda m, x: stock.pair_attention(x, m.w, m.b, m.h), xs),
        (layers.CrossNetwork(fields * dim), stock.cross, flat),
    ]
    for layer, twin, batches in twins:

        def with_backward(function: Any, *batch: Tensor, layer: nn.Module = layer) -> None:
            out, leaves = function(*batch), [*batch, *layer.parameters()]
            torch.autograd.grad(out, [x for x in leaves if x.requires_grad], out.detach())

        for job, run in ("forward", torch.no_grad()(_call)), ("backward", with_backward):
            sides = (each_batch(partial(run, f), batches) for f in (layer, partial(twin, layer)))
            yield timed_row(CPU, f"`{type(layer).__name__}`", shape, job, "eager", *sides)


def _call(function: Any, *batch: Tensor) -> None:
    function(*batch)


def patched_rows(shape: str) -> Iterator[Row]:
    for peer, (jobs, names) in PATCHED.items():
        for name in names:
            if shape.endswith(":1") and name == "NFM step, sparse":
                continue  # torchfm's batch norm cannot train on one sample.
            result = jobs[name](Task(*parse_shape(shape), CPU, SECONDS))
            yield result_row(CPU, peer, shape, name, "unpatched", result.ours_us, result.peer_us)


def shell_rows(shape: str) -> Iterator[Row]:
    name, count = parse_shape(shape)
    workload = workload_named(name)
    ids, _, labels = workload.batch(count, 0)
    frame = pd.DataFrame(ids.numpy()).astype(str).add_prefix("c").radd("v")
    model = fastfm.FM(workload.rows, workload.dim, sparse=True)
    step = fastfm.TrainStep(model, fastfm.optim.Adam(model.parameters()), nn.BCEWithLogitsLoss())
    batches = zip(ids.split(BATCH), labels.split(BATCH), strict=True)
    epoch, score = each_batch(lambda x, y: step(x, target=y), batches), torch.no_grad()(model)
    options = {"epochs": 1, "batch_size": BATCH, "l2": 0.0, "early_stopping": False}
    estimator = fastfm.FMClassifier("fm", **options)

    def row(subject: str, job: str, ours: Any, alone: Any) -> Row:
        return timed_row(CPU, subject, shape, job, "the model alone", ours, alone, calls=1)

    row_of = partial(row, "`FMClassifier`")
    yield row_of("fit, one epoch", partial(estimator.fit, frame, labels.numpy()), epoch)
    yield row_of("predict", partial(estimator.predict_proba, frame), partial(score, ids))
    if count == 2000:
        one = partial(estimator.predict_proba, frame[:1])
        yield row_of("predict one row", one, partial(score, ids[:1]))
    with TemporaryDirectory() as folder:
        file, saved = Path(folder, "clicks.csv"), Path(folder, "model.safetensors")
        frame.assign(click=labels.int().numpy()).to_csv(file, index=False)
        settings = ["--model=fm", "--epochs=1", f"--batch-size={BATCH}", "--l2=0"]
        train = partial(_command, "train", file, *settings, "--test-share=0", "--out", saved)
        yield row("`fastfm train`", "one epoch, without start-up", train, epoch)
        predict = partial(_command, "predict", saved, file)
        yield row("`fastfm predict`", "without start-up", predict, partial(score, ids))


def _command(*arguments: object) -> None:
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as errors:
        if cli.main([*map(str, arguments)]):
            raise RuntimeError(errors.getvalue())


def start_up_row() -> Iterator[Row]:
    ours, torch_alone = (
        partial(subprocess.run, [sys.executable, "-c", f"import {module}"], check=True)
        for module in ("fastfm.cli", "torch")
    )
    yield timed_row(CPU, "`fastfm`", "", "start-up", "`import torch`", ours, torch_alone, calls=1)


if __name__ == "__main__":
    parts = [*map(layer_rows, SHAPES), *map(patched_rows, SHAPES), *map(shell_rows, FILES)]
    write_rows(__doc__, chain(*parts, start_up_row()))
