import copy
import io
import itertools
import pickle

import numpy as np
import pytest
import torch
from model_cases import (
    SIZES,
    STARTS,
    WITH_MLP,
    assert_same_function,
    build,
    field_bags,
    field_ids,
    on,
    plain_logit,
    plain_logits,
)
from torch import nn

import fastfm
from fastfm.bench import stock
from fastfm.bench.timing import peak_bytes
from fastfm.bench.workloads import WORKLOADS
from fastfm.models import FIELD_MODELS, MODELS

each_model = pytest.mark.parametrize("name", MODELS)


def entries(rows, values):
    return list(zip(rows.tolist(), values.tolist(), strict=True))


@each_model
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("global_ids", [False, True])
def test_one_id_to_a_field(fused, name, sparse, global_ids):
    model = build(name, sum(SIZES) if global_ids else SIZES, sparse=sparse)
    model.to(fused.device, torch.float64)
    ids, values = field_ids(5), torch.randn(5, 3)
    got = model(*on(fused.device, ids + STARTS * global_ids, values))
    samples = map(entries, ids + STARTS, values)
    assert_same_function(model, got, [plain_logit(model, [[e] for e in s]) for s in samples])


@each_model
@pytest.mark.parametrize("pooling", ["mean", "sum"])
@pytest.mark.parametrize("global_ids", [False, True])
def test_several_ids_to_a_field(fused, name, pooling, global_ids):
    model = build(name, sum(SIZES) if global_ids else SIZES, num_fields=3, pooling=pooling)
    model.to(fused.device, torch.float64)
    ids, values, offsets = field_bags(4)
    rows = ids + STARTS.repeat(4).repeat_interleave(offsets.diff())
    got = model(*on(fused.device, rows if global_ids else ids, values, offsets))
    bags = [entries(rows[a:b], values[a:b]) for a, b in itertools.pairwise(offsets)]
    want = [plain_logit(model, bags[b : b + 3], pooling == "mean") for b in range(0, 12, 3)]
    assert_same_function(model, got, want)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in FIELD_MODELS])
def test_no_fields(fused, name):
    model = build(name, 8).to(fused.device, torch.float64)
    ids, values, offsets = torch.randint(8, (7,)), torch.randn(7), torch.tensor([0, 4, 4, 5, 7])
    got = model(*on(fused.device, ids, values, offsets))
    samples = [entries(ids[a:b], values[a:b]) for a, b in itertools.pairwise(offsets)]
    assert_same_function(model, got, [plain_logit(model, [[e] for e in s]) for s in samples])


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in WITH_MLP), ("nfm", {"head": "sum"})], ids=str
)
def test_dense_inputs(fused, name, options):
    model = build(name, dense_dim=2, **options).to(fused.device, torch.float64)
    ids, dense = on(fused.device, field_ids(4), torch.randn(4, 2))
    assert_same_function(model, model(ids, dense=dense), plain_logits(model, ids, dense))


@each_model
def test_dense_inputs_in_the_linear_term(name):
    mlp = {"dense_dim": 2} if name in WITH_MLP else {}
    model = build(name, linear_dense_dim=2, **mlp).double()
    ids, dense = field_ids(4), torch.randn(4, 2).double()
    want = (
        torch.stack(plain_logits(model, ids, dense if mlp else None)) + dense @ model.dense_weight
    )
    assert_same_function(model, model(ids, dense=dense), list(want))
    with pytest.raises(ValueError, match=r"dense is missing.* linear_dense_dim=2"):
        build(name, linear_dense_dim=2)(ids)
    with pytest.raises(ValueError, match=r"dense must have shape \[B, linear_dense_dim\]"):
        build(name, linear_dense_dim=2)(ids, dense=dense[:, :1])


@pytest.mark.parametrize("name", ["nfm", "afm", "fifm", "deepfifm"])
@pytest.mark.parametrize("ragged", [False, True])
def test_gradcheck_whole(kernel, name, ragged):
    options = {"dense_dim": 2, "batch_norm": True, "activation": "tanh"} if name in WITH_MLP else {}
    model = build(name, **options)
    model.to(kernel.device, torch.float64)
    inputs = field_bags(3) if ragged else (field_ids(3), torch.randn(3, 3))
    dense, ids, values, *offsets = on(kernel.device, torch.randn(3, 2), *inputs)
    names, parameters = zip(*model.named_parameters(), strict=True)

    def logits(values, dense, *parameters):
        state = dict(zip(names, parameters, strict=True))
        keywords = {"dense": dense} if options else {}
        return torch.func.functional_call(model, state, (ids, values, *offsets), keywords)

    if kernel.interpreted:  # Each leaf costs slow passes, and the tables' reach every kernel.
        names, parameters = zip(
            *((n, p) for n, p in model.named_parameters() if n == "embedding.weight"), strict=True
        )
    leaves = values.requires_grad_(), dense.requires_grad_(), *parameters
    assert torch.autograd.gradcheck(logits, leaves, fast_mode=kernel.interpreted, nondet_tol=1e-12)


@each_model
@pytest.mark.parametrize("batch", [0, 1])
def test_tiny_batches(name, batch):
    model = build(name, **({"batch_norm": True} if name in WITH_MLP else {}))
    for inputs in (field_ids(batch),), field_bags(batch):
        logits = model(*inputs)
        logits.sum().backward()
        assert logits.shape == (batch,)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


@each_model
def test_copies_and_casts(name):
    model, ids = build(name), field_ids(5)
    with torch.inference_mode():
        inferred = model(ids)
    expected = model(ids)
    torch.testing.assert_close(inferred, expected)
    expected.sum().backward()  # Nothing from inference mode may have stayed behind.
    assert torch.equal(copy.deepcopy(model)(ids), expected)
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids), expected)
    torch.testing.assert_close(model.double()(ids).float(), expected)
    torch.testing.assert_close(model.half()(ids).float(), expected, atol=0.05, rtol=0.05)


def test_a_pickle_holds_nothing_from_a_device_that_the_model_has_left():
    model = build("fm")
    model(field_ids(2))
    saved = io.BytesIO()
    torch.save(model.to("meta"), saved)
    saved.seek(0)
    devices = []
    torch.load(saved, lambda storage, device: devices.append(device), weights_only=False)
    assert "cpu" not in devices


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@each_model
def test_jit_trace(name):
    model, ids = build(name), field_ids(9)
    torch.testing.assert_close(torch.jit.trace(model, field_ids(2))(ids), model(ids))


@each_model
def test_meta_device_init(name):
    original, ids = build(name), field_ids(5)
    with torch.device("meta"):
        model = build(name)
    assert model(ids.to("meta")).shape == (5,)

    model.to_empty(device="cpu")
    model.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    assert model(ids).abs().max() < 1
    model.load_state_dict(original.state_dict())
    assert torch.equal(model(ids), original(ids))


@each_model
def test_tables_are_embedding_children(name):
    model = build(name, sparse=True)
    model(field_ids(5)).sum().backward()
    children = [child for child in model.children() if isinstance(child, nn.Embedding)]
    sparse = [parameter for parameter in model.parameters() if parameter.grad.is_sparse]
    assert [*map(id, model.tables())] == [id(c.weight) for c in children] == [*map(id, sparse)]
    assert all(child.sparse for child in children)


@each_model
def test_autocast(fused, name):
    model, ids = build(name, sparse=True).to(fused.device), field_ids(5).to(fused.device)
    with torch.autocast(fused.device, torch.bfloat16):
        logits = model(ids)
    logits.sum().backward()
    torch.testing.assert_close(logits, model(ids), atol=0.1, rtol=0.05)
    assert all(table.grad.dtype == torch.float32 for table in model.tables())


@each_model
@pytest.mark.parametrize(
    "make_inputs", [lambda b: (field_ids(b),), field_bags], ids=["one", "bags"]
)
def test_compiles_once_for_any_batch(cpp_or_gpu, name, make_inputs):
    torch.compiler.reset()
    model = build(name).to(cpp_or_gpu.device, torch.float64)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, stance in (7, "default"), (2, "fail_on_recompile"), (30, "fail_on_recompile"):
        inputs = on(cpp_or_gpu.device, *make_inputs(batch))
        with torch.compiler.set_stance(stance):
            got = compiled(*inputs)
        assert_same_function(model, got, list(model(*inputs)))


@each_model
def test_exports_with_a_free_batch_size(name):
    model, ids = build(name).eval(), field_ids(9)
    shapes = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(model, (field_ids(5),), dynamic_shapes=shapes).module()
    torch.testing.assert_close(exported(ids), model(ids))
    with pytest.raises(IndexError):
        exported(torch.tensor([[3, 0, 0]] * 2))


@pytest.mark.parametrize(
    "features", [np.array(SIZES), torch.tensor(SIZES), np.int64(8), torch.tensor(8), iter(SIZES)]
)
def test_other_spellings_of_features(features):
    assert fastfm.FM(features).embedding.weight.shape == (8, 16)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"features": []}, "features"),
        ({"features": [3, 0]}, "features"),
        ({"features": [3.5]}, "features"),
        ({"dim": 0}, "dim"),
        ({"num_fields": 2}, "num_fields"),
        ({"pooling": "max"}, "pooling"),
        ({"head": "mean"}, "head"),
        ({"hidden": 64}, "hidden"),
        ({"hidden": [0]}, "hidden"),
        ({"activation": "swish"}, "activation"),
        ({"dropout": 2}, "dropout"),
        ({"dense_dim": 1.5}, "dense_dim"),
        ({"dense_dim": 2, "linear_dense_dim": 3}, "linear_dense_dim"),
        ({"pool_dropout": [0.1]}, "pool_dropout"),
        ({"activation": nn.ReLU()}, "activation"),
        ({"activation": torch.relu}, "activation"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        fastfm.NFM(**{"features": SIZES, **options})


@each_model
def test_bad_input_is_named(name):
    model, ids = build(name), field_ids(2)
    with pytest.raises(IndexError, match="id 1 in field 1"):
        model(torch.tensor([[0, 1, 0]]))
    with pytest.raises(ValueError, match=r"ids must have shape \[B, 3\]"):
        model(ids[:, :2])
    with pytest.raises(ValueError, match=r"offsets must have shape \[B \* 3 \+ 1\]"):
        model(ids.flatten(), None, torch.tensor([0, 3, 6]))
    with pytest.raises(ValueError, match="dense"):
        model(ids, dense=torch.ones(2, 1))


@pytest.mark.parametrize("name", WITH_MLP)
def test_missing_dense_input_is_named(name):
    with pytest.raises(ValueError, match="dense is missing"):
        build(name, dense_dim=2)(field_ids(2))


@pytest.mark.parametrize("name", ["widedeep", "dcn", "ffm", "pnn", "onn"])
def test_fields_must_be_known_and_one_is_enough(name):
    with pytest.raises(ValueError, match="needs num_fields"):
        MODELS[name](8)
    model = MODELS[name]([3], 2)
    model(torch.tensor([[0], [2]])).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "lookups"), [("widedeep", 2), ("dcn", 2), ("ffm", 1), ("pnn", 1), ("onn", 3)]
)
def test_each_table_is_looked_up_once(cpp, name, lookups):
    build(name)(field_ids(2))
    assert cpp.launches.count("lookup_forward") == lookups


@pytest.mark.parametrize("child", ["cross", "cross_head"])
def test_a_hook_on_dcns_cross_part_acts(child):
    model, ids, calls = build("dcn"), field_ids(5), []
    expected = model(ids)
    model.get_submodule(child).register_forward_hook(lambda *_: calls.append(child))
    torch.testing.assert_close(model(ids), expected)
    assert calls == [child]


def test_afm_drops_out_only_in_training():
    model, ids = build("afm", dropout=1.0), field_ids(5)
    linear = model.linear(ids).sum((1, 2)) + model.bias
    torch.testing.assert_close(model(ids), linear)
    assert_same_function(model.eval(), model(ids), plain_logits(model, ids))


def test_afm_needs_fields_only_for_ragged_ids():
    model = fastfm.AFM(8)
    assert model(torch.randint(8, (2, 5))).shape == (2,)
    with pytest.raises(ValueError, match="offsets need fields"):
        model(torch.arange(5), None, torch.tensor([0, 2, 5]))


@pytest.mark.parametrize(("name", "share"), [("fifm", 1 / 3), ("afm", 1 / 10)])
def test_attention_models_take_a_fraction_of_stocks_memory(name, share):
    workload = WORKLOADS["criteo"]
    model = MODELS[name](workload.rows, num_fields=len(workload.field_sizes), sparse=True)
    ids, values, _ = workload.batch(512, seed=0)

    def peak(logits):
        model.zero_grad()
        return peak_bytes(lambda: logits().sum().backward(), ids.device)

    ours = peak(lambda: model(ids, values))
    assert 0 < ours <= share * peak(lambda: stock.logits(model, ids, values, sparse=True))
