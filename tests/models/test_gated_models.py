"""What FIFM, DeepFIFM, IFM and DIFM have beyond the other models."""

import pytest
import torch
from model_cases import (
    SIZES,
    WITH_MLP,
    assert_same_function,
    build,
    field_bags,
    field_ids,
    on,
    plain_gate,
    plain_logits,
)
from torch.nn import functional

import fastfm
from fastfm.models import MODELS

each_model = pytest.mark.parametrize("name", ["fifm", "deepfifm", "ifm", "difm"])


@pytest.mark.parametrize("name", ["fifm", "deepfifm"])
@pytest.mark.parametrize(
    "options",
    [{"channels": "bit"}, {"channels": ["vector"]}, {"heads": 3, "head_dim": 5, "reduction": 1}],
    ids=str,
)
def test_fifm_options(fused, name, options):
    model = build(name, **options).to(fused.device, torch.float64)
    ids = field_ids(4).to(fused.device)
    assert_same_function(model, model(ids), plain_logits(model, ids))
    assert (model.bit is None) == (options.get("channels") == ["vector"])
    assert (model.vector is None) == (options.get("channels") == "bit")


@each_model
@pytest.mark.parametrize("ragged", [False, True])
def test_field_importance_is_the_gate(fused, name, ragged):
    options = {"dense_dim": 2} if name in WITH_MLP else {}
    model = build(name, **options).to(fused.device, torch.float64)
    inputs = field_bags(4) if ragged else (field_ids(4), torch.randn(4, 3))
    dense, *inputs = on(fused.device, torch.randn(4, 2), *inputs)
    want = [plain_gate(model, e, [d]) for e, d in zip(model.embedding(*inputs), dense, strict=True)]
    got = model.field_importance(*inputs, dense=dense if options else None)
    torch.testing.assert_close(got, torch.stack(want))


@each_model
def test_each_table_is_read_once_and_the_fm_is_one_kernel(cpp, name):
    build(name)(field_ids(4)).sum().backward()
    attends = name != "ifm"
    assert sorted(name for name in cpp.launches if "perceptron" not in name) == [
        *("field_attention_backward", "field_attention_forward") * attends,
        *("gate_backward", "gate_forward"),
        *["lookup_dense_backward"] * 2,
        *["lookup_forward"] * 2,
    ]


@each_model
def test_nan_stays_in_its_sample(fused, name):
    model, ids, values = build(name).to(fused.device), field_ids(4), torch.ones(4, 3)
    values[2, 1] = torch.nan
    logits = model(ids.to(fused.device), values.to(fused.device))
    assert logits.isnan().tolist() == [False, False, True, False]


def train(model, ids, labels, steps, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01, fused=True)
    for batch in torch.randint(len(ids), (steps, 256)):
        optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits(model(ids[batch]), labels[batch]).backward()
        optimizer.step()


def planted_pair(a, b):
    """Eight fields of 20 values, of which two matter. Guessing has a loss of 0.69."""
    ids, (left, right) = torch.randint(20, (20_000, 8)), torch.randn(2, 20, 3)
    return ids, torch.bernoulli((1.5 * left[ids[:, a]] * right[ids[:, b]]).sum(1).sigmoid())


@each_model
def test_plain_sgd_gets_started(name):
    ids, labels = planted_pair(2, 5)
    model = MODELS[name]([20] * 8, 8, **({"hidden": (16,)} if name in WITH_MLP else {}))
    train(model, ids, labels, 1200, torch.optim.SGD(model.parameters(), 0.5))
    assert functional.binary_cross_entropy_with_logits(model.eval()(ids), labels) < 0.65


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["fifm", "ifm"])
def test_the_two_fields_that_matter_get_the_largest_gates(name, seed):
    torch.manual_seed(seed)
    a, b = torch.randperm(8)[:2].tolist()
    ids, labels = planted_pair(a, b)
    model = MODELS[name]([20] * 8, 8)
    train(model, ids, labels, steps=300)
    sizes = model.field_importance(ids[:2000]).abs().mean(0)
    assert set(sizes.topk(2).indices.tolist()) == {a, b}


@pytest.mark.parametrize("fields", [2, 3, 4])
def test_the_excitation_alone_learns_from_every_seed(fields):
    for seed in range(12):
        torch.manual_seed(seed)
        ids = torch.randint(4, (1000, fields))
        labels = (ids[:, 0] % 2 == ids[:, 1] % 2).float()  # Guessing has a loss of 0.69.
        model = fastfm.FIFM([4] * fields, 8, channels="bit")
        train(model, ids, labels, steps=150)
        assert functional.binary_cross_entropy_with_logits(model(ids), labels) < 0.5, seed


@each_model
def test_a_table_without_fields_is_refused(name):
    with pytest.raises(ValueError, match="needs num_fields"):
        MODELS[name](100)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("channels", ()),
        ("channels", ["bit", "field"]),
        ("channels", None),
        ("heads", 0),
        ("head_dim", 1.5),
        ("reduction", 0),
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        fastfm.FIFM(SIZES, **{name: value})


def test_fifm_takes_no_dense_input():
    with pytest.raises(ValueError, match="dense"):
        build("fifm").field_importance(field_ids(2), dense=torch.ones(2, 1))
