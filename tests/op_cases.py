"""The table of op cases that drives the shared tests. A new op adds rows to CASES."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch

from fastfm import ops, reference
from fastfm.ops.attention.inputs import TRITON_MAX_FIELDS, TRITON_MAX_WIDTH
from fastfm.ops.gate.inputs import TRITON_MAX_EXCITED

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
FIELD_AWARE = ["field_aware_products", "field_aware_fm"]
LOOKUPS = ["embedding", "embedding_bag", "lookup_bi_interaction", *FIELD_AWARE]


@dataclass(frozen=True)
class OpCase:
    op: str
    label: str
    build: Callable  # (batch, fields, dim) -> keyword arguments, in float64 on the CPU

    def __str__(self):
        return f"{self.op}-{self.label}"

    @property
    def sparse(self):
        return "sparse" in self.label

    @property
    def looks_up(self):
        return self.op in LOOKUPS

    def within_triton_limits(self, shape):
        batch, fields, dim = shape
        if self.op.endswith("attention"):
            return batch, min(fields, TRITON_MAX_FIELDS), min(dim, TRITON_MAX_WIDTH)
        return batch, min(fields, TRITON_MAX_EXCITED) if self.op.startswith("se_") else fields, dim

    def arguments(self, shape=(5, 4, 6), dtype=torch.float32, device="cpu"):
        def place(tensor):
            if not tensor.is_floating_point():
                return tensor.to(device)
            return tensor.to(device, dtype).requires_grad_()

        return map_tensors(place, self.build(*shape))

    def __call__(self, arguments, module=ops):
        results = getattr(module, self.op)(**arguments)
        return [r for r in results if r is not None] if isinstance(results, tuple) else [results]


def dense_fields(batch, fields, dim):
    return {"x": torch.randn(batch, fields, dim, dtype=torch.float64)}


def gated(batch, fields, dim, *, has):
    """`has` names the optional arguments to give. Without "gate" there is an excitation."""
    arguments = dense_fields(batch, fields, dim)
    if "gate" not in has:
        arguments = with_excitation(arguments["x"], hidden=fields // 3 + 2)
    for name in "gate", "gate_bias", "first", "project":
        if name in has:
            rows, scale = (fields, fields**-0.5) if name == "project" else (batch, 1)
            arguments[name] = scale * torch.randn(rows, fields, dtype=torch.float64)
    return arguments | ({"return_gate": True} if "return_gate" in has else {})


def with_excitation(x, hidden):
    """Most gates are open, and no ReLU is so near its kink that rounding could tip it over."""
    _, fields, dim = x.shape
    w1 = torch.randn(hidden, fields) * (dim / fields) ** 0.5
    w2 = (torch.randn(fields, hidden) + 0.5) / hidden
    x, w1, w2 = map(in_every_dtype, (x, w1, w2))
    inner = x.mean(2) @ w1.T
    sums = torch.cat([inner, inner.relu() @ w2.T], 1).abs()
    at_kink = ((sums > 0) & (sums < 1e-5)).any(1) | (inner == 0).any(1)
    return {"x": x * ~at_kink[:, None, None], "w1": w1, "w2": w2}


def away_from_kinks(shape, before_relu):
    """An x whose ReLUs are so far from their kinks that rounding cannot tip one over."""
    x, redraw = torch.empty(shape, dtype=torch.float64), torch.ones(shape[0], dtype=torch.bool)
    for _ in range(20):  # With tiny weights, no draw may be far enough.
        x[redraw] = in_every_dtype(torch.randn_like(x[redraw]))
        sums = before_relu(x[redraw]).flatten(1).abs()
        redraw[redraw.clone()] = (sums < min(1e-4, 0.2 / max(1, sums.shape[1]))).any(1)
        if not redraw.any():
            break
    return x


def in_every_dtype(tensor):
    return tensor.bfloat16().half().double()


def field_attention(batch, fields, dim, *, has):
    heads, head_dim = (3, min(dim, 64)) if "wide" in has else (2, dim % 7 + 1)
    names = ["wq", "wk", "wv"] + ["wr"] * ("residual" in has)
    weights = {n: in_every_dtype(torch.randn(dim, heads * head_dim) / dim**0.5) for n in names}
    options = {"heads": heads} | ({"scale": -0.3 / head_dim**0.5} if "scale" in has else {})
    negated = {n: -w if n in ("wv", "wr") else w for n, w in weights.items()}

    def sizes(x):
        return sum(reference.field_attention(x, **w, **options) for w in (weights, negated))

    return {"x": away_from_kinks((batch, fields, dim), sizes), **weights, **options}


def pair_attention(batch, fields, dim, *, has):
    units = min(dim, 64) if "wide" in has else dim % 7 + 1
    w, b, h = torch.randn(dim, units) / dim**0.5, torch.randn(units), torch.randn(units) / units
    w, b, h = map(in_every_dtype, (w, b, h))
    i, j = torch.triu_indices(fields, fields, 1)
    x = away_from_kinks((batch, fields, dim), lambda x: (x[:, i] * x[:, j]) @ w + b)
    return {"x": x, "w": w, "b": b, "h": h}


def lookup(batch, fields, dim, *, has, **keywords):
    """Fields of 1 to 3 rows, so that ids repeat. `has` names the optional arguments to give."""
    sizes = torch.arange(fields) % 3 + 1
    starts = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    rows = int(starts[-1])
    index_dtype = torch.int32 if "int32" in has else torch.int64
    width = fields * dim if "field_aware" in has else dim
    arguments = {"weight": torch.randn(rows, width, dtype=torch.float64), **keywords}

    field = torch.arange(fields).expand(batch, fields)
    if "ragged" in has:
        lengths = torch.randint(2 * fields + 1, (batch,))
        lengths[1::4] = 0
        field = (torch.arange(batch) % fields).repeat_interleave(lengths)
        arguments["offsets"] = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).to(index_dtype)
    if "fields" in has:
        arguments["field_starts"] = starts
        ids = torch.randint(6, field.shape) % sizes[field]
    else:
        ids = torch.randint(rows, field.shape)
    arguments["ids"] = ids.to(index_dtype)

    if "values" in has:
        arguments["values"] = torch.randn(ids.shape, dtype=torch.float64)
    if "linear" in has:
        arguments["linear"] = torch.randn(rows, 1, dtype=torch.float64)
    if "padding" in has:
        arguments["padding_idx"] = rows // 2
    if "mean" in has:
        arguments["mode"] = "mean"
    if "sparse" in has:
        arguments["sparse"] = True
    return arguments


def cases(op, *variants):
    own = {"field_attention": field_attention, "pair_attention": pair_attention}
    build = lookup if op in LOOKUPS else own.get(op, gated)
    always = ["gate"] if op == "gated_fm" else ["field_aware"] * (op in FIELD_AWARE)
    return [
        OpCase(op, v.replace(" ", "-"), partial(build, has=always + v.split())) for v in variants
    ]


CASES = [
    OpCase("bi_interaction", "plain", dense_fields),
    *cases("embedding", "plain", "values fields padding int32", "values padding sparse"),
    *cases(
        "embedding_bag",
        "plain",
        "mean values fields padding",
        "ragged values int32",
        "ragged mean fields padding sparse",
    ),
    *cases(
        "lookup_bi_interaction",
        "plain",
        "linear values fields padding",
        "linear values sparse int32",
        "ragged linear values fields padding",
        "ragged linear padding sparse",
    ),
    *cases("field_aware_products", "values fields padding", "sparse int32"),
    *cases("field_aware_fm", "linear fields", "linear values padding sparse"),
    *cases("gated_fm", "plain", "first"),
    *cases("se_reweight", "plain"),
    *cases("se_fm", "plain", "gate_bias", "project gate_bias first return_gate"),
    *cases("field_attention", "scale", "wide residual"),
    *cases("pair_attention", "plain", "wide"),
]


def random_case(rng):
    """An op, with any of its options."""
    case = rng.choice(CASES)
    words = sorted({word for c in CASES if c.op == case.op for word in c.label.split("-")})
    if words == ["plain"]:
        return case
    return cases(case.op, " ".join(word for word in words if rng.random() < 0.5))[0]


each_case = pytest.mark.parametrize("case", CASES, ids=str)
each_dense_case = pytest.mark.parametrize("case", [c for c in CASES if not c.sparse], ids=str)


def map_tensors(function, arguments):
    return {k: function(v) if torch.is_tensor(v) else v for k, v in arguments.items()}


def leaves(arguments):
    return [v for v in arguments.values() if torch.is_tensor(v) and v.requires_grad]


def oracle_arguments(arguments):
    def widen(tensor):
        tensor, tracked = tensor.detach().cpu(), tensor.requires_grad
        return tensor.double().requires_grad_(tracked) if tensor.is_floating_point() else tensor

    return map_tensors(widen, arguments)


def assert_close(got, want, dtype, slack=1):
    """Right to one rounding in `dtype`, plus what sums in float32 (or float64) lose."""
    assert got.dtype == dtype
    assert got.layout == want.layout
    if got.is_sparse:
        torch.sparse_coo_tensor(got._indices(), got._values(), got.shape, check_invariants=True)
    got, want = (tensor.detach().cpu().double().to_dense() for tensor in (got, want))
    summing = 1e-13 if dtype == torch.float64 else 1e-5
    scale = float(want.abs().max()) if want.numel() else 0
    info = torch.finfo(dtype)
    atol = slack * summing * max(scale, 1) + info.tiny * info.eps
    got, want = (x.clamp(info.min, info.max) for x in (got, want))  # A right float16 may overflow.
    torch.testing.assert_close(got, want, rtol=info.eps, atol=atol)


def assert_matches_reference(case, arguments, run=None, slack=1):
    """Checks results and all gradients against the reference in float64."""
    exact = oracle_arguments(arguments)
    results, expected = (run or case)(arguments), case(exact, reference)
    dtype = arguments["x" if "x" in arguments else "weight"].dtype
    for got, want in zip(results, expected, strict=True):
        assert_close(got, want, dtype, slack)

    upstream = [torch.randn_like(result) for result in results]
    gradients = torch.autograd.grad(results, leaves(arguments), upstream)
    wanted = torch.autograd.grad(expected, leaves(exact), [u.cpu().double() for u in upstream])
    for leaf, got, want in zip(leaves(arguments), gradients, wanted, strict=True):
        assert_close(got, want, leaf.dtype, slack)
