"""fastfm.convert, against the real packages."""

import copy
import pickle

import pytest
import torch
from peer_cases import DIM, as_matrix, deepctr_batch, deepctr_model, field_ids, peer, torchfm_model
from torch import nn

import fastfm
from fastfm.compat import DeepCTRInputs

DEEPCTR_MODELS = ["NFM", "DeepFM", "AFM", "IFM", "DIFM"]


def assert_same_predictions(model, kind):
    ours, columns = fastfm.convert(model), deepctr_batch(model, 20)
    assert type(ours).__name__ == kind
    assert len(ours.tables()) == 2
    expected, inputs = model(as_matrix(columns))[:, 0], DeepCTRInputs(model)
    assert expected.std() > 0.01
    doubles = [column.astype("float64") for column in columns.values()]
    for batch in columns, doubles, as_matrix(columns), as_matrix(columns).numpy():
        assert {x.dtype for x in inputs(batch).values()} <= {torch.int64, torch.float32}
        logits = ours(**inputs(batch))
        got = logits.sigmoid() if model.out.task == "binary" else logits
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)

    tables = [model.embedding_dict[name].weight for name in inputs.starts]
    want = torch.cat(torch.autograd.grad(expected.sum(), tables))
    (gradient,) = torch.autograd.grad(got.sum(), ours.embedding.weight)
    torch.testing.assert_close(gradient, want, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["fm", "nfm", "deepfm", "afm", "widedeep", "dcn", "ffm", "pnn"])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("patched", [False, True])
def test_torchfm(fused, name, training, patched):
    model, ids = torchfm_model(name).train(training).to(fused.device), field_ids().to(fused.device)
    if patched:
        fastfm.patch(model)
    ours = fastfm.convert(model)
    assert type(ours).__name__.lower() == name
    assert ours.training == training
    torch.testing.assert_close(ours(ids).sigmoid(), model(ids))


@pytest.mark.parametrize("name", DEEPCTR_MODELS)
@pytest.mark.parametrize("has", ["", "dense", "mean", "sum", "history", "dense mean sum history"])
def test_deepctr(name, has):
    assert_same_predictions(deepctr_model(name, has.split()).eval(), name)


def without(*names):
    return lambda columns: [column for column in columns if column.name not in names]


@pytest.mark.parametrize(
    ("name", "options", "kind"),
    [
        ("DeepFM", {"dnn_hidden_units": ()}, "FM"),
        ("AFM", {"use_attention": False}, "FM"),
        ("AFM", {"afm_dropout": 0.5, "task": "regression"}, "AFM"),
        ("DeepFM", {"dnn_use_bn": True, "dnn_dropout": 0.5, "dnn_activation": "prelu"}, "DeepFM"),
        ("NFM", {"bi_dropout": 0.5, "dnn_activation": "linear"}, "NFM"),
        ("IFM", {"dnn_activation": nn.GELU, "dnn_use_bn": True}, "IFM"),
        ("DIFM", {"att_res": False, "att_head_num": 2}, "DIFM"),
        ("IFM", {"linear": lambda columns: []}, "IFM"),
        ("NFM", {"linear": lambda columns: columns[::-1]}, "NFM"),
        ("NFM", {"linear": without("c2", "price", "age")}, "NFM"),
        ("DeepFM", {"linear": without("age"), "deep": without("price")}, "DeepFM"),
        ("DeepFM", {"deep": without("price", "age")}, "DeepFM"),
    ],
)
def test_deepctrs_options(name, options, kind):
    assert_same_predictions(deepctr_model(name, ("dense", "mean"), **options).eval(), kind)


def test_plain_features_need_no_helper():
    model = deepctr_model("DeepFM", ("dense",))
    x = as_matrix(deepctr_batch(model))
    logits = fastfm.convert(model)(x[:, 2:6].long(), dense=x[:, [0, 1, 6]])
    torch.testing.assert_close(logits.sigmoid(), model(x)[:, 0])


def test_the_copy_trains_apart_and_needs_no_peer():
    model = deepctr_model("NFM", ("dense", "history"), dnn_dropout=0.25, bi_dropout=0.5).double()
    before, batch = copy.deepcopy(model.state_dict()), deepctr_batch(model, 64)
    ours, inputs = fastfm.convert(model, sparse=True), DeepCTRInputs(model)
    assert b"deepctr_torch" not in pickle.dumps((ours, inputs))
    assert [m.p for m in ours.modules() if isinstance(m, nn.Dropout)] == [0.5, 0.25, 0.25]
    assert all(table.dtype == torch.float64 for table in ours.tables())
    assert ours.embedding.sparse
    assert ours.linear.sparse

    optimizer = fastfm.optim.Adam(ours.eval().parameters(), lr=0.05)
    step = fastfm.TrainStep(ours, optimizer, nn.BCEWithLogitsLoss())
    labels = torch.from_numpy(batch["c1"] % 2).double()
    losses = [step(**inputs(batch), target=labels) for _ in range(30)]
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_ids_by_name_stay_exact_past_float32():
    model = deepctr_model("NFM")
    batch = deepctr_batch(model)
    batch["c0"][0] = 2**24 + 1
    assert DeepCTRInputs(model)(batch)["ids"][0, 0] == 2**24 + 1


@pytest.mark.parametrize(("has", "message"), [((), "in field 1"), (("history",), "feature 'c1'")])
@pytest.mark.parametrize("bad", [-1, 5])
def test_an_id_past_its_table_is_an_error(has, message, bad):
    model = deepctr_model("NFM", has)
    batch = deepctr_batch(model)
    batch["c1"][2] = bad
    with pytest.raises(IndexError, match=f"id {bad} .*{message}"):
        fastfm.convert(model)(**DeepCTRInputs(model)(batch))


def test_a_bad_batch_is_named():
    model = deepctr_model("NFM", ("dense",))
    inputs, batch = DeepCTRInputs(model), deepctr_batch(model)
    with pytest.raises(ValueError, match=r"shape \[B, 7\]"):
        inputs(as_matrix(batch)[:, 1:])
    with pytest.raises(ValueError, match=r"'price' must have shape \[B, 2\]"):
        inputs(batch | {"price": batch["age"]})
    del batch["c2"]
    with pytest.raises(ValueError, match="no column 'c2'"):
        inputs(batch)


def changed(model, change):
    change(model)
    return model


def subclassed():
    model = torchfm_model("fm")
    model.__class__ = type("Mine", (type(model),), {"forward": lambda self, x: x})
    return model


def with_wider(columns):
    return [*columns, peer("deepctr_torch").inputs.SparseFeat("wide", 3, 2 * DIM)]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (
            lambda: peer("torchfm.model.fnn").FactorizationSupportedNeuralNetworkModel(
                [2], 2, [2], 0
            ),
            "FactorizationSupported",
        ),
        (
            lambda: peer("torchfm.model.pnn").ProductNeuralNetworkModel([2, 2], 2, [2], 0, "outer"),
            "OuterProduct",
        ),
        (lambda: deepctr_model("FiBiNET"), "FiBiNET"),
        (subclassed, "Mine"),
        (lambda: changed(torchfm_model("nfm"), lambda m: m.fm[1].eval()), "fm.1: its mode"),
        (
            lambda: changed(torchfm_model("fm"), lambda m: setattr(m.linear.fc, "padding_idx", 0)),
            "padding_idx",
        ),
        (lambda: deepctr_model("NFM", ("max",)), "feature 'max'"),
        (lambda: deepctr_model("DeepFM", use_fm=False), "use_fm=False"),
        (lambda: deepctr_model("DeepFM", dnn_activation="dice"), "Dice"),
        (lambda: deepctr_model("DeepFM", deep=with_wider), "feature 'wide'"),
        (lambda: deepctr_model("NFM", deep=without("c2")), "feature 'c2'"),
        (
            lambda: deepctr_model("NFM", ("history",), linear=without("history")),
            "feature 'history'",
        ),
        (lambda: deepctr_model("IFM", linear=lambda columns: columns[::-1]), "order"),
        (
            lambda: changed(torchfm_model("fm"), lambda m: m.fm.register_forward_hook(print)),
            "fm: .* hooks",
        ),
        (
            lambda: changed(torchfm_model("fm"), lambda m: setattr(m, "fm", nn.Identity())),
            "Identity",
        ),
        (lambda: changed(torchfm_model("nfm"), lambda m: m.mlp.mlp.append(nn.Tanh())), "mlp"),
        (
            lambda: changed(torchfm_model("fm"), lambda m: setattr(m.linear.fc, "max_norm", 1)),
            "max_norm",
        ),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(make, cause):
    with pytest.raises(ValueError, match=f"cannot convert .*{cause}"):
        fastfm.convert(make())
