"""What gets timed: an op or a model, in one pass, on one workload."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastfm import ops
from fastfm.bench import stock
from fastfm.bench.workloads import Workload, workload_named
from fastfm.layers import FieldAttention, FieldEmbedding, PairAttention
from fastfm.models import FIELD_MODELS, MODELS

# Rotating them keeps the cache from being what is measured.
BATCHES = 8

# Above this many numbers in a table, malloc, told to keep freed memory, would hold on to too many
# copies of a dense gradient.
MAX_DENSE = 1 << 28
# A row of their tables holds a vector for each field. They skip workloads where that passes 4 GB.
FIELD_AWARE, MAX_FIELD_AWARE = ("field_aware_products", "ffm", "onn"), 1 << 30

FORWARD, DENSE, SPARSE = "forward", "backward", "sparse backward"
SGD, ADAGRAD, ADAM = "SGD step", "Adagrad step", "Adam step"
# How often an update moves a row: it reads the gradient, and reads and writes weight and state.
UPDATE_MOVES = {SGD: 3, ADAGRAD: 5, ADAM: 7}
OPTIMIZER = "optim"  # the update alone, on the gradient of an nn.Embedding
# The ops that take embeddings, x [B, F, K], and the shapes of their other arguments.
FIELD_OPS = {
    "bi_interaction": (),
    "gated_fm": ("BF", "BF"),
    "se_reweight": ("RF", "FR"),
    "se_fm": ("RF", "FR"),
    "field_attention": ("KW",) * 4,
    "pair_attention": ("KA", "A", "A"),
}
TAKE_BAGS = "embedding_bag", "lookup_bi_interaction", OPTIMIZER, "lr", "fm", "nfm"
HEADS, ATTENTION_DIM = 2, 16  # the models' defaults
PASSES = {
    **dict.fromkeys(FIELD_OPS, (FORWARD, DENSE)),
    "embedding": (FORWARD, DENSE, SPARSE),
    "embedding_bag": (FORWARD, DENSE, SPARSE, ADAGRAD),
    "lookup_bi_interaction": (FORWARD, DENSE, SPARSE, ADAGRAD),
    "field_aware_products": (FORWARD, SPARSE, ADAGRAD),
    OPTIMIZER: (SGD, ADAGRAD, ADAM),
    "lr": (FORWARD, DENSE, SPARSE, ADAGRAD),
    **dict.fromkeys(["fm", "nfm"], (FORWARD, DENSE, SPARSE, ADAGRAD, ADAM)),
    # Their dense layers outweigh the tables, so more passes would show nothing new.
    **dict.fromkeys(FIELD_MODELS, (FORWARD, ADAGRAD)),
}


@dataclass(frozen=True)
class Case:
    subject: str
    mode: str  # Each pass includes the forward.
    workload: str
    batch: int
    dtype: str = "float32"

    @property
    def sparse(self) -> bool:
        return self.mode == SPARSE or self.mode in UPDATE_MOVES

    @property
    def rule(self) -> str:
        """The optimiser's name, if the pass ends in an update."""
        return self.mode.split()[0] if self.mode in UPDATE_MOVES else ""

    @property
    def shape(self) -> Workload:
        return workload_named(self.workload)

    @property
    def row_width(self) -> int:
        return self.shape.dim * (len(self.shape.field_sizes) if self.subject in FIELD_AWARE else 1)

    @property
    def table_size(self) -> int:
        return self.shape.rows * self.row_width

    @property
    def fits_dense_gradients(self) -> bool:
        return self.subject in FIELD_OPS or self.table_size <= MAX_DENSE


@dataclass(frozen=True)
class Work:
    """What any implementation has to do."""

    moved_bytes: float
    zeroed_bytes: float = 0
    flops: float = 0


@dataclass(frozen=True)
class Setup:
    ours: Callable[..., Any]
    stock: Callable[[bool], Callable[..., Any]]  # from whether the tables' gradients are sparse
    batches: list[tuple[Tensor, ...]]
    parameters: list[Tensor]
    tables: list[Tensor]
    work: Work
    other_stock: Callable[..., Any] | None = None  # a second usual way to write it


def set_up(case: Case, device: torch.device) -> Setup:
    torch.manual_seed(0)
    builders = {OPTIMIZER: _set_up_optimizer, **dict.fromkeys(FIELD_OPS, _set_up_field_op)}
    build = builders.get(case.subject, _set_up_lookup)
    return build(case, device, getattr(torch, case.dtype))


def _set_up_field_op(case: Case, device: torch.device, dtype: torch.dtype) -> Setup:
    workload = case.shape
    fields = len(workload.field_sizes)
    sizes = {"B": case.batch, "F": fields, "K": workload.dim, "R": max(1, fields // 3)}
    sizes |= {"W": HEADS * workload.dim, "A": ATTENTION_DIM}
    shapes = [[sizes[axis] for axis in axes] for axes in ("BFK", *FIELD_OPS[case.subject])]
    batches = [
        tuple(
            torch.randn(shape, device=device, dtype=dtype).mul_(shape[-1] ** -0.5).requires_grad_()
            for shape in shapes
        )
        for _ in range(BATCHES)
    ]
    ours, theirs = (getattr(source, case.subject) for source in (ops, stock))
    other = None
    multiplies = fields * sizes["R"] * sum("R" in axes for axes in FIELD_OPS[case.subject])
    if case.subject == "field_attention":
        ours, theirs = partial(ours, heads=HEADS), partial(theirs, heads=HEADS)
        other = partial(theirs, sdpa=True)
        multiplies = _multiplies(FieldAttention(workload.dim, HEADS), fields)
    elif case.subject == "pair_attention":
        multiplies = _multiplies(PairAttention(workload.dim, ATTENTION_DIM), fields)
    inputs = sum(tensor.nbytes for tensor in batches[0])
    one_way = inputs + ours(*batches[0]).nbytes
    flops = 2 * case.batch * multiplies
    work = Work(one_way, flops=flops)
    if case.mode != FORWARD:
        work = Work(2 * one_way + inputs, flops=3 * flops)
    return Setup(ours, lambda sparse: theirs, batches, [], [], work, other)


def _set_up_optimizer(case: Case, device: torch.device, dtype: torch.dtype) -> Setup:
    """Each batch is a gradient, and there is nothing to compute before the update."""
    workload = case.shape
    table = nn.Embedding(workload.rows, workload.dim, sparse=True, device=device, dtype=dtype)
    batches = []
    for seed in range(BATCHES):
        ids = workload.inputs(case.batch, seed, device)[0]
        rows = table(ids)
        batches.append(torch.autograd.grad(rows, table.weight, torch.randn_like(rows)))
    row_bytes = ids.unique().numel() * table.weight[0].nbytes
    work = Work(ids.nbytes + rows.nbytes + (UPDATE_MOVES[case.mode] - 1) * row_bytes)
    return Setup(_nothing, lambda sparse: _nothing, batches, [table.weight], [table.weight], work)


def _nothing(gradient: Tensor) -> tuple[()]:
    return ()


def _set_up_lookup(case: Case, device: torch.device, dtype: torch.dtype) -> Setup:
    workload = case.shape
    drawn = (workload.inputs(case.batch, seed, device) for seed in range(BATCHES))
    batches = [(ids, values.to(dtype), *offsets) for ids, values, *offsets in drawn]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    multiplies = 0
    if case.subject in MODELS:
        fields = len(workload.field_sizes)
        options: dict[str, Any] = {"dim": workload.dim}
        options["num_fields"] = None if workload.longest_bag else fields
        model = MODELS[case.subject](workload.rows, sparse=case.sparse, **options)
        model.to(device, dtype).eval()  # without dropout
        tables: list[Tensor] = [*model.tables()]
        parameters: list[Tensor] = [*model.parameters()]
        ours, theirs = model, lambda sparse: partial(stock.logits, model, sparse=sparse)
        multiplies = sum(_multiplies(module, fields) for module in model.modules())
    else:
        widths = (
            [case.row_width, 1] if case.subject == "lookup_bi_interaction" else [case.row_width]
        )
        parameters = tables = [
            FieldEmbedding(workload.rows, width).to(device, dtype).weight for width in widths
        ]
        ours = _over(getattr(ops, case.subject), tables, case.sparse)
        theirs = partial(_over, getattr(stock, case.subject), tables)
    for table in tables:
        nn.init.normal_(table, std=0.05)

    work = _lookup_work(case, ours, batches[0], tables, multiplies)
    return Setup(ours, theirs, batches, parameters, tables, work)


def _multiplies(module: nn.Module, fields: int) -> int:
    """In the module's own matrix products, for one sample."""
    if isinstance(module, FieldAttention):
        return fields * module.out_features * (4 * module.dim + 2 * fields)
    if isinstance(module, PairAttention):
        return math.comb(fields, 2) * module.w.numel()
    if isinstance(module, nn.Embedding):
        return 0
    return sum(weight.numel() for weight in module.parameters(recurse=False) if weight.ndim == 2)


def _over(op: Callable[..., Any], tables: list[Tensor], sparse: bool) -> Callable[..., Any]:
    weight = tables[0]
    keywords = {"linear": tables[1]} if len(tables) > 1 else {}
    return lambda ids, *others: op(ids, weight, *others, sparse=sparse, **keywords)


def _lookup_work(
    case: Case,
    ours: Callable[..., Any],
    batch: tuple[Tensor, ...],
    tables: list[Tensor],
    multiplies: int,
) -> Work:
    """Ids, values and results move once each way, and each distinct row once for each use."""
    with torch.no_grad():
        results = as_tuple(ours(*batch))
    one_way = sum(tensor.nbytes for tensor in (*batch, *results))
    rows = batch[0].unique().numel() * sum(table[0].nbytes for table in tables)
    flops = 2 * case.batch * multiplies
    if case.mode == FORWARD:
        return Work(one_way + rows, flops=flops)
    row_moves = 2 + UPDATE_MOVES.get(case.mode, 0)
    zeroed = 0 if case.sparse else sum(table.nbytes for table in tables)
    return Work(2 * one_way + row_moves * rows, zeroed, 3 * flops)


def as_tuple(results: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)
