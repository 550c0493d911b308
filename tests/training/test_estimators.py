import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from data_cases import clicks, write
from scipy import sparse
from sklearn.datasets import load_svmlight_file
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import check_estimator

import fastfm
from fastfm import FMClassifier, FMRegressor
from fastfm.models import MODELS

# Stochastic training cannot give these, and scikit-learn's SGD models skip them too.
SKIPPED = {f"check_sample_weight_equivalence_on_{x}_data": "SGD" for x in ("dense", "sparse")}
QUICK = {"epochs": 3, "random_state": 0, "device": "cpu"}


def frame(*arguments, **options):
    table = pd.DataFrame(clicks(*arguments, **options))
    return table.drop(columns="click"), table["click"]


@pytest.mark.parametrize("kind", [FMClassifier, FMRegressor])
@pytest.mark.parametrize("model", MODELS)
def test_scikit_learns_checks(kind, model):
    estimator = kind(model, epochs=8, batch_size=30, device="cpu")
    results = check_estimator(estimator, expected_failed_checks=SKIPPED, on_skip=None)
    assert len(results) > 50


def test_it_trains_as_the_command_line_does(cli, tmp_path):
    (x, y), (x_val, y_val) = frame(), frame(100, 1)
    rows, valid = write(tmp_path / "a", clicks()), write(tmp_path / "b", clicks(100, 1))
    cli.train(rows, "--valid", valid, "--epochs", 3, "--out", "m")
    estimator = FMClassifier(**QUICK).fit(x, y, X_val=x_val, y_val=y_val)
    estimator.save("saved")
    expected = estimator.predict_proba(x)
    assert cli.predict("m", rows) == cli.predict("saved", rows) == pytest.approx(expected[:, 1])
    assert (fastfm.load("m").predict_proba(x) == expected).all()
    assert cli.evaluate("saved", valid) == pytest.approx(estimator.validation_scores_[-1])


def test_every_form_of_x_gives_the_same():
    x, y = frame()
    estimator = FMClassifier("fm", **QUICK).fit(x, y)
    expected = estimator.decision_function(x)
    for other in (
        pa.Table.from_pandas(x),
        x.astype(dict.fromkeys(["id", "user", "country", "genres"], "category")),
        x.convert_dtypes(),
        x.convert_dtypes(dtype_backend="pyarrow"),
        x.astype(object),
        x[x.columns[::-1]],
        x.assign(genres=x["genres"].str.split("|")),
    ):
        assert (estimator.decision_function(other) == expected).all()
        assert (FMClassifier("fm", **QUICK).fit(other, y).decision_function(x) == expected).all()
    for unnamed in x.to_numpy(), x.to_numpy().tolist():
        assert (estimator.decision_function(unnamed) == expected).all()


def test_columns_are_chosen_by_name_or_position():
    x, y = frame()
    by_name = FMClassifier("fm", ignore="user", numeric=["site"], **QUICK).fit(x, y)
    by_position = FMClassifier("fm", ignore=[1], numeric=2, **QUICK).fit(x, y)
    assert (by_name.predict_proba(x.drop(columns="user")) == by_position.predict_proba(x)).all()
    assert by_name.score(x, y) < 0.75


@pytest.mark.parametrize("model", ["fm", "fifm"])
def test_in_a_pipeline_and_a_search(model):
    x, y = frame()
    pipeline = make_pipeline(OneHotEncoder(), FMClassifier(model, batch_size=16, **QUICK))
    search = GridSearchCV(pipeline, {"fmclassifier__lr": [1e-9, 0.05]}, scoring="roc_auc", cv=2)
    assert search.fit(x[["user", "site"]], y).best_params_ == {"fmclassifier__lr": 0.05}
    assert search.best_score_ > 0.95
    assert search.best_estimator_[-1].model_.linear.layout.num_fields == (
        (model == "fifm" and 2) or None
    )


def test_a_matrix_is_libsvm(cli, tmp_path):
    x = sparse.csr_array(np.random.default_rng(0).poisson(0.5, (60, 5)))
    estimator = FMRegressor("fm", **QUICK).fit(x, x @ np.arange(5))
    estimator.save("m")
    lines = (" ".join(["0", *(f"{i}:{v}" for i, v in enumerate(row))]) for row in x.toarray())
    expected = pytest.approx(estimator.predict(x), abs=1e-5)
    assert cli.predict("m", write(tmp_path / "rows", "\n".join(lines))) == expected
    assert fastfm.load("m").predict(x.toarray()) == expected


@pytest.mark.parametrize("classes", [("no_click", "click"), (False, True), (-1.0, 1.0), (3, 9)])
def test_classes_keep_their_type_and_order(tmp_path, classes):
    x, y = frame(1000)
    labels = np.array(classes)[y]
    FMClassifier("fm", **QUICK).fit(x, labels).save(tmp_path / "m")
    estimator = fastfm.load(tmp_path / "m")
    assert estimator.classes_.tolist() == sorted(classes)
    assert estimator.predict(x).dtype == labels.dtype
    assert estimator.score(x, labels) > 0.95


def test_early_stopping_restores_the_best_epoch():
    (x, y), (x_val, y_val) = frame(), frame(100, 1)
    estimator = FMClassifier("fm", l2=0, patience=2, random_state=0)
    estimator.fit(x, y, X_val=x_val, y_val=1 - y_val)
    assert (estimator.best_epoch_, estimator.n_iter_) == (1, 3)
    once = FMClassifier("fm", l2=0, epochs=1, random_state=0).fit(x, y, X_val=x_val, y_val=y_val)
    assert estimator.predict_proba(x) == pytest.approx(once.predict_proba(x), abs=1e-4)


def test_the_rate_decays_on_a_plateau():
    (x, y), (x_val, y_val) = frame(), frame(100, 1)
    estimator = FMClassifier("fm", l2=0, lr_decay=1e-9, random_state=0)
    scores = estimator.fit(x, y, X_val=x_val, y_val=1 - y_val).validation_scores_
    assert scores[0] != pytest.approx(scores[1])
    assert scores[1] == pytest.approx(scores[-1])


def test_rows_of_weight_zero_teach_nothing():
    x, y = frame(1000)
    is_true = np.arange(1000) % 3 == 0
    estimator = FMClassifier("fm", **QUICK).fit(x, np.where(is_true, y, 1 - y), is_true)
    assert estimator.score(x, y) > 0.9


@pytest.mark.parametrize("model", ["fm", "nfm"])
def test_partial_fit_learns_ids_that_come_later_and_seldom(tmp_path, model):
    estimator = FMClassifier(model, ignore="id", min_count=20, lr=0.03, **QUICK)
    for call in range(80):
        estimator.partial_fit(*frame(32, call, range(4 if call < 10 else 8)), classes=[0, 1])
        estimator = pickle.loads(pickle.dumps(estimator)) if call == 12 else estimator
    x, y = frame(200, 100, range(4, 8))
    assert estimator.score(x, y) > 0.9
    estimator.save(tmp_path / "m")
    loaded = fastfm.load(tmp_path / "m")
    assert (loaded.predict_proba(x) == estimator.predict_proba(x)).all()
    assert loaded.partial_fit(x, y).score(x, y) > 0.9


def test_partial_fit_goes_on_at_the_pace_of_the_kept_epoch(tmp_path):
    x, y = frame(1000)
    FMClassifier("fm", lr=1e-6, batch_size=400, **QUICK).fit(x, y).save(tmp_path / "m")

    def largest_step(**options):
        estimator = fastfm.load(tmp_path / "m").set_params(**options)
        before = estimator.model_.linear.weight.detach().clone()
        estimator.partial_fit(x[:100], y[:100])
        return float((estimator.model_.linear.weight[: len(before)] - before).abs().max().detach())

    # A quarter of a batch makes one step, at half the rate.
    assert largest_step() == pytest.approx(0.5e-6, rel=0.01)
    assert largest_step(lr=0.1) == pytest.approx(0.05, rel=0.01)


def test_labels_from_a_file_load_with_their_type(cli, tmp_path):
    rows = write(tmp_path / "rows", [row | {"click": bool(row["click"])} for row in clicks(1000)])
    cli.train(rows, "--model", "fm", "--epochs", 3, "--out", "m")
    x, y = frame()
    assert fastfm.load("m").score(x, y.astype(bool)) > 0.95
    with pytest.raises(ValueError, match="two spellings of one"):
        FMClassifier().fit(x, np.array(["A", "a"])[y])


def test_pandas_categories_are_names_and_a_respelled_column_is_noted(caplog):
    x, y = frame()
    x = x.assign(site=x["site"].astype("category"), band=pd.cut(x["price"], [0, 1, 9]))
    estimator = FMClassifier("fm", **QUICK).fit(x, y)
    assert not caplog.text
    low, high = (estimator.decision_function(x.assign(site=site)) for site in (-9, 9))
    assert (low == high).all()
    assert "100.0% of the values in 'site' are new" in caplog.text


def test_a_matrix_with_shifted_ids_is_refused(cli, tmp_path):
    cli.train(write(tmp_path / "rows", "1 1:1 3:1\n0 2:1 3:1\n" * 20), "--epochs", 1, "--out", "m")
    with pytest.raises(ValueError, match="zero_based=True"):
        fastfm.load("m").predict(load_svmlight_file("rows")[0])
    assert len(fastfm.load("m").predict(load_svmlight_file("rows", zero_based=True)[0])) == 40


def test_a_refused_batch_changes_nothing():
    x, y = frame()
    estimator = FMClassifier("fm", **QUICK).partial_fit(x, y)
    new, labels = frame(users=range(50, 60))
    before = estimator.predict_proba(new)
    for bad in {"y": labels + 1}, {"y": labels, "sample_weight": 0}:
        with pytest.raises(ValueError, match=r"neither of the labels|all zero"):
            estimator.partial_fit(new, **bad)
        assert (estimator.predict_proba(new) == before).all()


def test_it_leaves_torchs_state_alone(capsys):
    state = torch.get_rng_state()
    with torch.no_grad():
        FMClassifier(**QUICK).fit(*frame())
    assert torch.equal(torch.get_rng_state(), state)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "svm"}, "model must be one of"),
        ({"dim": 0}, "dim == 0"),
        ({"lr": float("nan")}, "lr"),
        ({"ignore": "usr"}, "X has no column 'usr'"),
        ({"ignore": [9]}, "9 is no name or position"),
        ({"numeric": "user"}, "X, row \\d+, column 'user'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        FMClassifier(**options).fit(*frame())
