"""What the trainer reaches with default options, and its metrics."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import fastfm
from fastfm.data.samples import Samples
from fastfm.training.loop import Trainer
from fastfm.training.metrics import auc
from fastfm.training.recipes import Settings
from fastfm.training.scoring import field_importance, fitting
from fastfm.training.tasks import Regression


@pytest.fixture
def data():
    if "FASTFM_DATA" not in os.environ:
        pytest.skip("FASTFM_DATA names no data folder")
    return Path(os.environ["FASTFM_DATA"])


@pytest.fixture
def frappe_auc(cli, data):
    names = "train-rebuilt", "validation", "test"
    rows, valid, test = (data / "frappe" / f"{name}.libfm.xz" for name in names)
    return lambda *more: cli.train(rows, "--valid", valid, "--test", test, *more)["test"]["auc"]


def test_only_interactions_explain_the_synthetic_log(cli):
    found = {m: cli.train("--model", m, "--epochs", 5)["test"]["auc"] for m in ("lr", "fm", "nfm")}
    assert min(found["fm"], found["nfm"]) > found["lr"] + 0.15 > 0.75


@pytest.mark.parametrize(
    ("model", "least"),
    [("lr", 0.935), ("fm", 0.974), ("nfm", 0.982), ("ifm", 0.975), ("ffm", 0.979)]
    + [(model, 0.977) for model in ("fifm", "deepfifm")],
)
def test_frappe(frappe_auc, model, least):
    assert frappe_auc("--model", model) >= least


@pytest.mark.parametrize("model", ["fm", "nfm"])
def test_sparse_gradients_are_as_accurate_as_dense_ones(frappe_auc, model):
    # An L2 too small to act still makes the gradients dense.
    sparse, dense = (frappe_auc("--model", model, "--l2", l2) for l2 in (0, 1e-30))
    assert sparse >= dense - 0.002


@pytest.mark.parametrize(
    ("l2", "width", "sparse"),
    [(None, 16, False), (None, 2048, True), (0, 16, True), (0.1, 2048, False)],
)
def test_gradients_are_sparse_unless_whole_tables_decay(l2, width, sparse):
    model = fastfm.FM(4096, width)
    samples = Samples(torch.randint(4096, (8, 2)), None, None, torch.rand(8))
    Trainer(model, Regression(0, 1), Settings(l2=l2), 0).partial_fit(samples)
    assert model.embedding.sparse == model.linear.sparse == sparse


@pytest.mark.parametrize(
    ("file", "least"),
    [
        ("criteo/sample.tsv.xz", 0.75),
        ("avazu/sample.csv.xz", 0.69),
        ("porto_seguro/sample.csv.xz", 0.6),
    ],
)
def test_small_noisy_samples_as_they_are(cli, data, file, least):
    assert np.mean([cli.train(data / file, "--seed", i)["test"]["auc"] for i in range(3)]) >= least


@pytest.mark.parametrize("seed", range(5))
def test_auc_is_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    scores, labels, groups = rng.integers(0, [[20], [2], [40]], (3, 200))
    weights = rng.integers(1, 5, 200) / 3
    assert auc(scores, labels, None, None) == pytest.approx(roc_auc_score(labels, scores))
    masks = [m for m in groups == np.arange(40)[:, None] if len(set(labels[m])) == 2]
    each = [roc_auc_score(labels[m], scores[m], sample_weight=weights[m]) for m in masks]
    expected = np.average(each, weights=[weights[m].sum() for m in masks])
    assert auc(scores, labels, weights, groups) == pytest.approx(expected)


@pytest.mark.parametrize("as_bags", [False, True])
def test_field_importance_is_the_rise_in_loss(as_bags):
    model = fastfm.LR(6, num_fields=3)
    model.linear.weight.data[:, 0] = torch.tensor([0, 0, -1, 1, -2, 2])
    ids = torch.randint(2, (20_000, 3)) + torch.tensor([0, 2, 4])
    inputs = (ids.flatten(), None, torch.arange(60_001)) if as_bags else (ids, None, None)
    samples = Samples(*inputs, model(ids).detach())
    rises = field_importance(model, Regression(0, 1), samples)
    assert rises.tolist() == pytest.approx([0, 2, 8], rel=0.05)


@pytest.mark.parametrize(
    ("model", "fields", "dim", "batch"),
    [
        (fastfm.DeepFM, 200, 16, 4096),
        (fastfm.FIFM, 200, 4, 838),
        (fastfm.AFM, 39, 128, 2757),
        (fastfm.FFM, 200, 4, 838),
    ],
)
def test_only_numbers_for_each_pair_limit_the_batch(model, fields, dim, batch):
    assert fitting(model([2] * fields, dim), 4096) == batch
