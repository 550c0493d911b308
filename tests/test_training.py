"""The trainer, mostly through the command line."""

import json
import os
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fastfm
from fastfm.cli import main
from fastfm.data.synthetic import FIELD_SIZES, synthetic_clicks
from fastfm.models import FIELD_MODELS
from fastfm.training.loop import Settings, _fitting, evaluate, fit
from fastfm.training.recipes import Recipe
from fastfm.training.tasks import Binary


@pytest.fixture
def train(capsys):
    def run(*arguments):
        assert main(["train", "--json", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        assert main(["train", *map(str, arguments)]) == 1
        out, err = capsys.readouterr()
        assert not out
        return err.splitlines()[-1]

    return run


def write_rows(path, label_of, rows=600):
    """Whether two features match decides the label. Rows also hold a raw count, or none."""
    rng = random.Random(0)
    lines = []
    for _ in range(rows):
        a, b = rng.randrange(2), rng.randrange(2)
        count = f" 5:{rng.randrange(10**9)}" * rng.randrange(2)
        lines.append(f"{label_of(a == b)} {10**15 + b}:1 {a}:1{count}\n")
    path.write_text("".join(lines))
    return path


def test_only_interactions_explain_the_synthetic_log(train):
    auc = {m: train("--model", m, "--epochs", 5)["test"]["auc"] for m in ("lr", "fm", "nfm")}
    assert min(auc["fm"], auc["nfm"]) > auc["lr"] + 0.15 > 0.75


def test_label_spellings_give_one_model(train, tmp_path):
    first, *others = (
        train(write_rows(tmp_path / "rows", labels.__getitem__), "--epochs", 3, "--device", "cpu")
        for labels in [(0, 1), (-1, 1), (1, 2)]
    )
    assert set(first) == {"valid", "test", "samples_per_second"}
    assert set(first["valid"]) == {"auc", "logloss"}
    assert first["test"]["auc"] > 0.99
    assert all(other["test"] == first["test"] for other in others)


def write_fields(path, rows=400, edit=lambda features, rng: features):
    """Three fields, with ids 0-1, 10-11 and 20-22. Whether the first two match is the label."""
    rng, editing = random.Random(0), random.Random(1)
    lines = []
    for _ in range(rows):
        a, b, c = rng.randrange(2), rng.randrange(2), rng.randrange(3)
        features = edit([a, 10 + b, 20 + c], editing)
        lines.append(f"{int(a == b)} {' '.join(f'{feature}:1' for feature in features)}\n")
    path.write_text("".join(lines))
    return path


@pytest.mark.parametrize("model", FIELD_MODELS)
def test_the_order_of_a_rows_features_does_not_matter(train, tmp_path, model):
    options = "--model", model, "--epochs", 6, "--device", "cpu"
    clean = train(write_fields(tmp_path / "a"), *options)
    shuffled = train(write_fields(tmp_path / "b", edit=lambda x, rng: rng.sample(x, 3)), *options)
    assert clean["test"]["auc"] > 0.99
    assert shuffled["test"] == clean["test"]


def test_test_rows_may_lack_a_field_or_have_new_features(train, tmp_path):
    def logloss(edit):
        test = write_fields(tmp_path / "test", 50, edit)
        options = "--model", "fifm", "--epochs", 2, "--device", "cpu"
        return train(write_fields(tmp_path / "rows"), "--test", test, *options)["test"]["logloss"]

    lacking = logloss(lambda x, rng: x[:2])
    assert logloss(lambda x, rng: [*x[:2], 99]) == lacking != logloss(lambda x, rng: x)
    assert logloss(lambda x, rng: [*[98, 99][: rng.randrange(3)], x[1], x[0]]) == lacking


def test_a_missing_field_may_be_left_out_or_padded(train, tmp_path):
    def some_missing(x, rng):
        return [77 if rng.random() < 0.1 else feature for feature in x]

    results = []
    for spelling in "", "0:0":
        path = write_fields(tmp_path / "rows", edit=some_missing)
        path.write_text(path.read_text().replace("77:1", spelling))
        results.append(train(path, "--model", "fifm", "--epochs", 4, "--device", "cpu")["test"])
    assert results[0] == results[1]
    assert results[0]["auc"] > 0.9


def test_field_models_say_what_they_need(refusal, tmp_path):
    def refused(edit, part="rows"):
        files = {name: write_fields(tmp_path / name) for name in ("rows", "test")}
        write_fields(files[part], edit=edit)
        return refusal(files["rows"], "--test", files["test"], "--model", "fifm")

    assert "feature 99 is in none of the longest" in refused(
        lambda x, rng: rng.choice([x, [x[0], 99]])
    )
    assert "feature 0 stands at place 1 and at place 3" in refused(
        lambda x, rng: rng.sample([0, 1, 10, 11, 20], 3)
    )
    assert "features 0 and 1, of the same field" in refused(lambda x, rng: [0, 1, 20], "test")
    assert "test rows has feature 10 twice" in refused(lambda x, rng: [0, 10, 10], "test")
    assert "the limit is 1,024" in refused(lambda x, rng: range(1025))


def test_regression_reports_rmse_in_the_labels_units(train, tmp_path):
    noise = random.Random(1)
    rows = write_rows(tmp_path / "rows", lambda same: 1e6 + 1000 * same + noise.gauss(0, 50))
    assert train(rows, "--model", "fm")["test"] == {"rmse": pytest.approx(50, rel=0.25)}


def test_task_can_be_forced(train, tmp_path):
    result = train(write_rows(tmp_path / "rows", int), "--task", "regression", "--epochs", 1)
    assert set(result["test"]) == {"rmse"}


def test_given_files_are_used_whole(capsys, tmp_path):
    rows, other = write_rows(tmp_path / "a", int, 97), write_rows(tmp_path / "b", int, 50)
    # 97 rows leave a last batch of one, for batch norm.
    options = ["train", str(rows), "--epochs", "1", "--batch-size", "32", "--json"]
    assert main([*options, "--valid", str(other)]) == 0
    out, err = capsys.readouterr()
    assert "97 training rows\n50 validation rows\n" in err
    assert json.loads(out)["test"] is None
    assert main([*options, "--test", str(other)]) == 0
    assert "87 training rows\n10 validation rows\n50 test rows\n" in capsys.readouterr().err


def test_stops_early_and_keeps_the_best_epoch():
    generator = torch.Generator().manual_seed(0)
    samples = synthetic_clicks(3000)
    task = Binary(samples.labels)
    rows, valid = replace(samples, labels=samples.labels.float()).split(0.3, generator)
    model = fastfm.FM(sum(FIELD_SIZES))
    result = fit(model, task, rows, valid, Settings(lr=0.05), generator)
    assert result.best_epoch < len(result.history) < 20
    assert result.valid == max(result.history, key=task.merit) == evaluate(model, task, valid)


def test_bad_input_gets_one_line(refusal, tmp_path):
    rows = write_rows(tmp_path / "rows", int)
    ones = write_rows(tmp_path / "ones", lambda _: 1)
    sevens = write_rows(tmp_path / "sevens", lambda same: 7 * same)
    assert "No such file" in refusal(tmp_path / "missing")
    assert "directory" in refusal(tmp_path)
    assert "too few rows" in refusal(write_rows(tmp_path / "one", int, 1))
    assert "nothing to learn" in refusal(ones)
    assert "AUC needs both labels" in refusal(rows, "--valid", ones)
    assert "test rows have the label 7" in refusal(rows, "--test", sevens)
    (tmp_path / "mixed").write_text("-1 1:1\n0 1:1\n1 2:1\n" * 20)
    assert "labels are -1, 0 and 1" in refusal(tmp_path / "mixed")
    (tmp_path / "other").write_text("0 77:1\n1 78:1\n")
    assert "test rows share no feature" in refusal(rows, "--test", tmp_path / "other")
    assert "need a training file" in refusal("--valid", rows)
    assert "no device 'tpu'" in refusal(rows, "--device", "tpu")
    assert "diverged" in refusal(rows, "--model", "fm", "--lr", 1e30)


@pytest.mark.parametrize("option", ["--dim=0", "--epochs=0", "--lr=nan", "--l2=-1", "--model=x"])
def test_bad_options_are_named(capsys, option):
    with pytest.raises(SystemExit):
        main(["train", option])
    assert f"argument {option.split('=')[0]}" in capsys.readouterr().err


@pytest.fixture
def frappe_auc(train):
    if "FASTFM_DATA" not in os.environ:
        pytest.skip("FASTFM_DATA names no data folder")
    folder = Path(os.environ["FASTFM_DATA"], "frappe")
    rows, valid, test = (folder / f"{n}.libfm.xz" for n in ("train-rebuilt", "validation", "test"))
    return lambda *options: train(rows, "--valid", valid, "--test", test, *options)["test"]["auc"]


@pytest.mark.parametrize(
    ("model", "auc"),
    [("lr", 0.93), ("fm", 0.97), ("nfm", 0.978), ("afm", 0.963), ("ifm", 0.972)]
    + [(model, 0.975) for model in ("fifm", "deepfifm", "difm")],
)
def test_frappe(frappe_auc, model, auc):
    assert frappe_auc("--model", model) >= auc


@pytest.mark.parametrize("model", ["fm", "nfm"])
def test_sparse_gradients_are_as_accurate_as_dense_ones(frappe_auc, model):
    # An L2 too small to act still makes the gradients dense.
    assert frappe_auc("--model", model) >= frappe_auc("--model", model, "--l2", 1e-30) - 0.002


@pytest.mark.parametrize(("l2", "sparse"), [(0, True), (1e-4, False)])
def test_gradients_are_sparse_unless_whole_tables_decay(l2, sparse):
    model = Recipe(fastfm.FM, settings=Settings(l2=l2)).build(10, None)
    assert model.embedding.sparse == model.linear.sparse == sparse


@pytest.mark.parametrize(
    ("model", "fields", "dim", "batch"),
    [(fastfm.DeepFM, 200, 16, 4096), (fastfm.FIFM, 200, 4, 838), (fastfm.AFM, 39, 128, 2757)],
)
def test_only_attention_limits_the_batch(model, fields, dim, batch):
    assert _fitting(model([2] * fields, dim), 4096) == batch
