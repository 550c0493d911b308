"""fastfm.patch(sparse=True), against the real packages."""

import copy

import pytest
import torch
from peer_cases import (
    assert_same,
    deepctr_model,
    field_ids,
    fit_deepctr,
    fuxictr_model,
    torchfm_model,
)
from torch import nn
from torch.nn.utils import parametrizations

import fastfm


@pytest.mark.parametrize("name", ["fm", "nfm", "deepfm", "afm"])
@pytest.mark.parametrize("patched_before", [False, True])
def test_sparse_torchfm(fused, name, patched_before):
    original, ids = torchfm_model(name).to(fused.device), field_ids().to(fused.device)
    patched = copy.deepcopy(original)
    if patched_before:
        fastfm.patch(patched)
    assert {"embedding.embedding", "linear.fc"} <= set(fastfm.patch(patched, sparse=True))
    assert fastfm.patch(patched, sparse=True) == []
    for model, kind in (original, torch.optim.SGD), (patched, fastfm.optim.SGD):
        model(ids).sum().backward()
        kind(model.parameters(), lr=0.1).step()
    assert patched.embedding.embedding.weight.grad.is_sparse
    assert patched.linear.fc.weight.grad.is_sparse
    assert_same(patched.state_dict(), original.state_dict())


NO_L2 = {"l2_reg_embedding": 0, "l2_reg_linear": 0}


@pytest.mark.parametrize("optimizer", [fastfm.optim.Adam, torch.optim.Adagrad])
def test_sparse_deepctr_trains_in_its_fit(optimizer):
    model = deepctr_model("NFM", ("dense", "mean"), l2_reg_dnn=1e-4, **NO_L2)
    model.compile(optimizer(model.parameters(), lr=0.01), "binary_crossentropy")
    fastfm.patch(model, sparse=True)
    losses = fit_deepctr(model, model.optim)
    assert losses[-1] < losses[0]
    assert all(table.weight.grad.is_sparse for table in model.embedding_dict.values())


def compiled_with(kind, **options):
    model = deepctr_model("NFM", **NO_L2)
    model.compile(kind(model.parameters(), **options), "binary_crossentropy")
    return model


def regularised_fuxictr(folder):
    model = fuxictr_model(folder, embedding_regularizer=0.01)
    type(model).train_step = lambda self, batch: None
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda _: deepctr_model("NFM"), "l2_reg_embedding=0"),
        (lambda _: deepctr_model("NFM", l2_reg_embedding=0), "l2_reg_linear=0"),
        (lambda _: compiled_with(torch.optim.Adam), "torch's Adam"),
        (lambda _: compiled_with(torch.optim.SGD, weight_decay=0.1), "torch's SGD"),
        (lambda _: deepctr_model("DCN", **NO_L2), "linear_model.*regularization_weight"),
        (lambda _: parametrizations.weight_norm(nn.Embedding(3, 2)), "computed"),
        (fuxictr_model, "clip_grad_norm_"),
        (regularised_fuxictr, "embedding_regularizer"),
        (lambda _: torchfm_model("fm").bfloat16(), "embedding.embedding .* torch.bfloat16"),
        (
            lambda _: nn.Sequential(nn.EmbeddingBag(3, 2), nn.EmbeddingBag(3, 2, mode="max")),
            "1 .* mode",
        ),
    ],
)
def test_sparse_is_refused_by_its_cause_and_changes_nothing(tmp_path, make, cause):
    model = make(tmp_path)
    before = [(type(m), getattr(m, "sparse", None)) for m in model.modules()]
    with pytest.raises(ValueError, match=cause):
        fastfm.patch(model, sparse=True)
    assert [(type(m), getattr(m, "sparse", None)) for m in model.modules()] == before
