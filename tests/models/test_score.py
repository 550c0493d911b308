"""model.score against the model's forward on whole samples, and calls without a backward."""

import itertools

import pytest
import torch
from model_cases import SIZES, WITH_MLP, build, field_bags, field_ids
from torch import nn

import fastfm
from fastfm.models import MODELS

each_model = pytest.mark.parametrize("name", MODELS)
pooled_models = pytest.mark.parametrize("name", ["fm", "nfm"])


def draw(sizes, samples, ragged, weighted):
    """For each sample, each field's (id, value) pairs."""
    return [
        [
            [
                (int(torch.randint(size, ())), float(torch.randn(())) if weighted else 1.0)
                for _ in range(int(torch.randint(4, ())) if ragged else 1)
            ]
            for size in sizes
        ]
        for _ in range(samples)
    ]


def as_inputs(samples, width, ragged=True, weighted=True, has_fields=True):
    bags = [bag for s in samples for bag in (s if has_fields else [[*itertools.chain(*s)]])]
    ids = torch.tensor([id for bag in bags for id, _ in bag], dtype=torch.int64)
    values = torch.tensor([value for bag in bags for _, value in bag], dtype=torch.float64)
    if ragged:
        offsets = torch.tensor([0, *itertools.accumulate(map(len, bags))])
        return ids, values if weighted else None, offsets
    return (ids.view(-1, width), values.view(-1, width))[: 1 + weighted]


def assert_scores_like_forward(model, known, count, ragged, weighted, device="cpu", **dense):
    has_fields = model.layout.num_fields is not None
    sizes = SIZES[:known], SIZES[known:]
    (user,), items = parts = [*map(draw, sizes, (1, count), ragged, weighted)]
    context, candidates, whole = (
        [x if x is None else x.to(device) for x in as_inputs(*details, has_fields)]
        for details in (
            *zip(parts, map(len, sizes), ragged, weighted, strict=True),
            ([user + item for item in items], 3, True, True),
        )
    )
    want = model(*whole, **{k: v.expand(count, -1) for k, v in dense.items()})
    got = model.score(context, candidates, **dense)
    torch.testing.assert_close(got, want)
    with torch.no_grad():
        torch.testing.assert_close(model.score(context, candidates, **dense), want)
    upstream = torch.randn_like(want)
    gradients = (torch.autograd.grad(x, [*model.parameters()], upstream) for x in (got, want))
    torch.testing.assert_close(*([g.to_dense() for g in each] for each in gradients))


PAIRS = [*itertools.product([False, True], repeat=2)]


@each_model
@pytest.mark.parametrize("ragged", PAIRS, ids=str)
def test_equals_forward_on_whole_samples(cpp_or_gpu, name, ragged):
    device = cpp_or_gpu.device
    for (known, count), weighted in zip([(1, 7), (2, 1), (2, 0), (1, 60)], PAIRS, strict=True):
        for features, pooling in (SIZES, "mean"), (sum(SIZES), "sum"):
            model = build(name, features, pooling=pooling, sparse=known == 1).double().to(device)
            assert_scores_like_forward(model, known, count, ragged, weighted, device)


@pooled_models
def test_on_every_back_end(kernel, name):
    model = build(name).double().to(kernel.device)
    assert_scores_like_forward(model, 2, 5, (False, False), (True, False), kernel.device)
    assert_scores_like_forward(model, 1, 5, (True, True), (False, True), kernel.device)


@pooled_models
def test_work_does_not_grow_with_context_times_candidates(name):
    """Joined to each candidate, these ids would take 800 GB."""
    model, context = build(name, 8).double(), torch.randint(8, (1_000_000,))
    candidates = torch.randint(8, (100_000, 1))
    want = model(torch.cat([context, candidates[-1]])[None])[0]
    for tracked in True, False:
        with torch.set_grad_enabled(tracked):
            torch.testing.assert_close(model.score(context, candidates)[-1], want)
            with pytest.raises(IndexError, match="id 8 in field 1000000 "):
                model.score(context, candidates + 1)


@each_model
@pytest.mark.parametrize("rows", [(2,), (1, 2), (6, 2)], ids=str)
def test_dense_of_the_user_or_of_each_candidate(name, rows):
    model = build(name, linear_dense_dim=2, **({"dense_dim": 2} if name in WITH_MLP else {}))
    no = False, False
    assert_scores_like_forward(model.double(), 2, 6, no, no, dense=torch.randn(rows).double())


@pytest.mark.parametrize("shape", [(), (3,), (2, 2), (1, 6, 2)], ids=str)
def test_dense_of_another_shape_is_named(shape):
    ids = field_ids(6)
    with pytest.raises(ValueError, match="dense must have shape"):
        build("nfm", dense_dim=2).score(ids[0, :1], ids[:, 1:], dense=torch.ones(shape))


NFM_OPTIONS = [
    {"batch_norm": True},
    {"pool_dropout": 0.5, "dropout": 0.5},
    {"head": "sum"},
    {"activation": "tanh"},
    {"hidden": ()},
    {"hidden": (300, 300)},
]


@pytest.mark.parametrize("options", NFM_OPTIONS, ids=str)
def test_nfms_options(options):
    model = build("nfm", **options).double().eval()
    assert_scores_like_forward(model, 1, 9, (False, False), (True, True))


@pooled_models
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_without_a_backward_it_is_one_kernel(cpp, name, dtype, threads):
    threads(3)
    for dim, batch in zip([1, 3, 16, 70, 2, 5], [5, 0, 1, 700, 40_000, 4], strict=True):
        model, (ids, values, offsets) = MODELS[name](8, dim).to(dtype), field_bags(batch)
        model.embedding.padding_idx = 1
        for table in model.tables():
            nn.init.normal_(table, std=0.3)
        for inputs in (ids.int(), values, offsets), (field_ids(batch).T.contiguous().T,):
            want = model(*inputs)
            cpp.launches.clear()
            with torch.inference_mode():
                torch.testing.assert_close(model(*inputs), want)
            assert cpp.launches == ["pooled_model_forward"]


@pytest.mark.parametrize("child", ["pool", "pool.dropout", "mlp", "mlp.layers.0.linear", "head"])
def test_hooks_act_without_a_backward(child):
    model, ids = build("nfm", pool_dropout=0.5).eval(), field_ids(20)
    model.get_submodule(child).register_forward_hook(lambda module, x, out: 2 * out + 1)
    want = model(ids)
    with torch.no_grad():
        torch.testing.assert_close(model(ids), want)


def test_a_subclass_or_a_hook_sees_whole_samples():
    class Shifted(fastfm.FM):
        def forward(self, ids, values=None, offsets=None, *, dense=None):
            return super().forward(ids) + ids.sum(1)

    hooked, ids = build("fm"), field_ids(1)
    hooked.register_forward_hook(lambda module, x, out: out + x[0].sum(1) + 1)
    for model in Shifted(SIZES), hooked:
        torch.testing.assert_close(model.score(ids[0, :1], ids[:, 1:]), model(ids))


@pooled_models
@pytest.mark.parametrize("method", ["terms", "pair_term", "add_plain_terms"])
@pytest.mark.parametrize("on_class", [False, True])
def test_a_replaced_method_acts_in_every_call(name, method, on_class):
    model, ids = build(name), field_ids(1)
    before, original = model(ids), getattr(model, method)

    def shifted(*arguments):
        return original(*arguments) + 1

    if on_class:
        model.__class__ = type("Mine", (type(model),), {method: staticmethod(shifted)})
    else:
        setattr(model, method, shifted)
    for tracked in True, False:
        with torch.set_grad_enabled(tracked):
            torch.testing.assert_close(model(ids), before + 1)
            torch.testing.assert_close(model.score(ids[0, :1], ids[:, 1:]), before + 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.embedding, "padding_idx", 4),
        lambda model: setattr(model.linear, "pooling", "sum"),
        lambda model: model.embedding.register_forward_hook(lambda module, x, out: 2 * out),
    ],
)
def test_pooled_bags_follow_each_tables_settings_and_hooks(change):
    model = build("fm").double()
    change(model)
    assert_scores_like_forward(model, 1, 30, (True, True), (True, True))


@pytest.mark.parametrize("name", ["nfm", "deepfm"])
def test_compiles(name):
    model, ids = build(name), field_ids(6)
    compiled = torch.compile(model.score, fullgraph=True, backend="aot_eager")
    for context in ids[0, :2], (t(0, 2, 0), None, t(0, 2, 3)):
        torch.testing.assert_close(compiled(context, ids[:, 2:]), model.score(context, ids[:, 2:]))
    with pytest.raises((RuntimeError, ValueError), match="offsets"):
        compiled((t(0, 2, 0), None, t(0, 4, 3)), ids[:, 2:])


def t(*numbers):
    return torch.tensor(numbers)


@pytest.mark.parametrize("name", ["nfm", "deepfm"])
@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize(
    ("context", "candidates", "error", "cause"),
    [
        (t(0), t([0, 4]), IndexError, "id 4 in field 2"),
        (t(0, 1), t([0]), IndexError, "id 1 in field 1"),
        (t(-1), t([0, 0]), IndexError, "id -1 in field 0"),
        (t(0), t([0]), ValueError, r"candidates must have shape \[N, 2\]"),
        (t(0, 0), t(0, 1), ValueError, r"candidates must have shape \[N, 1\]"),
        (t([0], [1]), t([0, 0], [0, 0]), ValueError, "context must have shape"),
        (t(0, 0, 0), t([0]), ValueError, "context has 3 of the model's 3 fields"),
        (t(0.0), t([0, 0]), TypeError, "context must be torch.int64"),
        ([0], t([0, 0]), TypeError, "context must be a tensor of ids, or a tuple"),
        ((t(0), t(1.0, 2.0)), t([0, 0]), ValueError, "values of context"),
        (t(0), (t(0, 0), None, t(0, 2)), ValueError, "candidates' offsets"),
        (t(0), (t(0, 0), None, t(1, 2, 3)), ValueError, "offsets of candidates"),
        (t(0), (t(0, 0), None, t(0, 3, 2)), ValueError, "offsets of candidates"),
        ((t(0, 1), None, t(0, 1)), t([0, 0]), ValueError, "offsets of context"),
    ],
)
def test_bad_input_is_named(name, tracked, context, candidates, error, cause):
    with torch.set_grad_enabled(tracked), pytest.raises(error, match=cause):
        build(name).score(context, candidates)
