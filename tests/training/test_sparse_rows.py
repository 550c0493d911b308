"""Training on libSVM and libFFM rows."""

import random

import pytest
from data_cases import write

from fastfm.models import FIELD_MODELS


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


def test_label_spellings_give_one_model(cli, tmp_path):
    first, *others = (
        cli.train(write_rows(tmp_path / "rows", labels.__getitem__), "--epochs", 3)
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
def test_the_order_of_a_rows_features_does_not_matter(cli, tmp_path, model):
    options = "--model", model, "--epochs", 6
    clean = cli.train(write_fields(tmp_path / "a"), *options)
    shuffled = cli.train(
        write_fields(tmp_path / "b", edit=lambda x, rng: rng.sample(x, 3)), *options
    )
    assert clean["test"]["auc"] > 0.99
    assert shuffled["test"] == clean["test"]


def test_test_rows_may_lack_a_field_or_have_new_features(cli, tmp_path):
    def logloss(edit):
        test = write_fields(tmp_path / "test", 50, edit)
        options = "--model", "fifm", "--epochs", 2
        return cli.train(write_fields(tmp_path / "rows"), "--test", test, *options)["test"][
            "logloss"
        ]

    lacking = logloss(lambda x, rng: x[:2])
    assert logloss(lambda x, rng: [*x[:2], 99]) == lacking != logloss(lambda x, rng: x)
    assert logloss(lambda x, rng: [*[98, 99][: rng.randrange(3)], x[1], x[0]]) == lacking


def test_a_missing_field_may_be_left_out_or_padded(cli, tmp_path):
    def some_missing(x, rng):
        return [77 if rng.random() < 0.1 else feature for feature in x]

    results = []
    for spelling in "", "0:0":
        path = write_fields(tmp_path / "rows", edit=some_missing)
        path.write_text(path.read_text().replace("77:1", spelling))
        results.append(cli.train(path, "--model", "fifm", "--epochs", 4)["test"])
    assert results[0] == results[1]
    assert results[0]["auc"] > 0.9


def test_field_models_say_what_they_need(cli, tmp_path):
    def refused(edit):
        return cli.refusal("train", write_fields(tmp_path / "rows", edit=edit), "--model", "fifm")

    assert ") is in none of the longest" in refused(lambda x, rng: rng.choice([x, [x[0], 99]]))
    assert "stands at place" in refused(lambda x, rng: rng.sample([0, 1, 10, 11, 20], 3))
    assert "the limit is 1,024" in refused(lambda x, rng: range(1025))


def test_regression_reports_rmse_in_the_labels_units(cli, tmp_path):
    noise = random.Random(1)
    rows = write_rows(tmp_path / "rows", lambda same: 1e6 + 1000 * same + noise.gauss(0, 50))
    assert cli.train(rows, "--model", "fm")["test"] == {"rmse": pytest.approx(50, rel=0.25)}


def test_task_can_be_forced(cli, tmp_path):
    result = cli.train(write_rows(tmp_path / "rows", int), "--task", "regression", "--epochs", 1)
    assert set(result["test"]) == {"rmse"}


def as_libffm(path):
    """The fields are named, so a row may be in any order, and one field may hold several ids."""
    rng, lines = random.Random(2), []
    for line in write_fields(path).read_text().splitlines():
        label, *entries = line.split()
        entries = [f"{field * 5}:{int(x[:-2]) % 10}:1" for field, x in enumerate(entries)]
        entries += ["10:7:0.5"] * rng.randrange(2)
        lines.append(" ".join([label, *rng.sample(entries, len(entries))]))
    return write(path, "\n".join(lines))


@pytest.mark.parametrize("model", ["fm", "fifm"])
def test_libffm(cli, tmp_path, model):
    rows = as_libffm(tmp_path / "rows")
    assert cli.train(rows, "--model", model, "--epochs", 5, "--out", "m")["test"]["auc"] > 0.99
    assert "8 features" in cli.log
    first, swapped, unknown = cli.predict("m", write(rows, "0 0:1:1 5:0:1\n0 5:0:1 0:1:1\n0 3:1:1"))
    assert first == swapped != unknown
    assert "the model is for libFFM" in cli.refusal("predict", "m", write_fields(rows))


@pytest.mark.parametrize("model", ["fm", "fifm"])
def test_unseen_features_count_as_absent_and_later_get_rows(cli, tmp_path, model):
    cli.train(write_fields(tmp_path / "old"), "--model", model, "--epochs", 2, "--out", "m")
    probe = write(tmp_path / "probe", "10:1 20:1\n2:1 10:1 20:1\n3:1 10:1 20:1\n")
    assert len(set(cli.predict("m", probe))) == 1
    assert "25.00% of the ids are new" in cli.log
    new = write_fields(tmp_path / "new", edit=lambda x, rng: [x[0] + 2, *x[1:]])
    cli.train(new, "--init", "m", "--epochs", 5, "--out", "m")
    _, matching, other = cli.predict("m", probe)
    assert matching > 0.5 > other


def test_bad_rows_get_one_line(cli, tmp_path):
    rows = write_rows(tmp_path / "rows", int)
    other = write(tmp_path / "other", "0 77:1\n1 78:1\n")
    assert "test rows share no feature" in cli.refusal("train", rows, "--test", other)
    assert "need a table" in cli.refusal("train", rows, "--hash", 8)
    assert "has no column 'w'" in cli.refusal("train", rows, "--weight", "w")
    assert "line 2, column 'label': a blank" in cli.refusal(
        "train", write(other, "1 1:1\n2:1\n0 1:1")
    )
