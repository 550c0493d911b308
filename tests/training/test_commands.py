"""train, evaluate and predict on tables."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from data_cases import as_text, clicks, write
from pyarrow import parquet
from sklearn.metrics import log_loss, roc_auc_score

from fastfm.cli import main
from fastfm.data import text
from fastfm.models import MODELS
from fastfm.training import job

ROWS = Path("rows.csv")
QUICK = "--model", "fm", "--epochs", 2


def changed(table, **columns):
    return [row | {name: make(row) for name, make in columns.items()} for row in table]


@pytest.mark.parametrize("model", MODELS)
def test_from_a_file_to_predictions(cli, model):
    tomorrow = write(Path("tomorrow.csv"), table := clicks(200, seed=1))
    options = "--model", model, "--epochs", 4, "--out", "m"
    result = cli.train(write(ROWS, clicks(1200)), "--test", tomorrow, *options)
    assert cli.evaluate("m", tomorrow) == pytest.approx(result["test"])
    labels, predictions = [row["click"] for row in table], cli.predict("m", tomorrow)
    assert result["test"] == {
        "auc": pytest.approx(roc_auc_score(labels, predictions), abs=1e-3),
        "logloss": pytest.approx(log_loss(labels, predictions), abs=1e-5),
    }
    assert (result["test"]["auc"] > 0.9) == (model != "lr")


def test_it_says_how_it_took_each_column(cli):
    options = "--ignore", "COUNTRY", "--categorical", "site", "--multi", "user"
    cli.train(write(ROWS, clicks()), *QUICK, *options)
    assert [" ".join(line.split()) for line in cli.log.splitlines()[1:10]] == [
        "'id' categorical no value is frequent enough, so it has no effect",
        "'user' multi 8 values, and a rare row for the others",
        "'site' categorical 4 values, and a rare row for the others",
        "'price' numeric 6 buckets",
        "'country' ignored",
        "'genres' multi 5 values, and a rare row for the others",
        "288 training rows",
        "32 validation rows",
        "80 test rows",
    ]


def test_forms_of_one_table_give_one_model(cli, monkeypatch):
    table = clicks()
    clean = as_text(table)
    parquet.write_table(pa.Table.from_pylist(table), "rows.parquet")
    expected = cli.train("rows.parquet", *QUICK)["test"]
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 3000)
    for content in (
        clean,
        "\ufeff" + as_text(table, delimiter="\t").replace("\n", "\r\n"),
        as_text(table, delimiter=";").replace(".", ","),
        as_text([{name.upper(): row[name] for name in reversed(row)} for row in table]),
        clean + ",,,,,,\n,,,,,,\n",
    ):
        assert cli.train(write(ROWS, content), *QUICK)["test"] == expected
    assert "rows.csv, line 402: skipped 2 empty rows" in cli.log


def test_label_spellings_give_one_model(cli):
    predictions = []
    for no, yes in [
        (0, 1),
        (-1, "+1"),
        ("0.0", "1.0"),
        ("FALSE", "True"),
        ("no", "Yes"),
        ("no_click", "click"),
        ("impression", "click"),
        ("legit", "fraud"),
        ("ham", "spam"),
    ]:
        table = changed(clicks(), click=lambda row, labels=(no, yes): labels[row["click"]])
        cli.train(write(ROWS, table), *QUICK, "--out", "m")
        predictions.append(cli.predict("m", ROWS))
    assert all(other == predictions[0] for other in predictions)
    cli.train(ROWS, *QUICK, "--out", "m", "--positive", "HAM")
    assert np.corrcoef(cli.predict("m", ROWS), predictions[0])[0, 1] < -0.5


def test_predict_matches_columns_by_name_and_needs_no_label(cli):
    cli.train(write(ROWS, table := clicks()), *QUICK, "--out", "m")
    expected = cli.predict("m", ROWS)
    used = "genres", "country", "price", "site", "user"
    other = [{"extra": "?"} | {f" {name.title()}": row[name] for name in used} for row in table]
    assert cli.predict("m", write(ROWS, other)) == expected
    assert cli.predict("m", write(ROWS, changed(table, click=lambda row: "?"))) == expected
    assert cli.predict("m", write(ROWS, table[7:8])) == pytest.approx(expected[7:8])
    assert len(cli.predict("m", write(ROWS, ",".join(used) + "\n,,,,\n\n,,,,u1\n"))) == 2
    assert cli.predict("m", write(ROWS, ",".join(used))) == []
    assert "has no column 'site'" in cli.refusal("predict", "m", write(ROWS, ",".join(used[:3])))


def test_a_row_with_any_value_is_scored(cli):
    cli.train(
        write(ROWS, [{"a": x["site"], "click": x["click"]} for x in clicks()]), *QUICK, "--out", "m"
    )
    assert len(cli.predict("m", write(ROWS, "a,id,click\n1,1,\n,2,\n,,\n3,3,\n"))) == 3
    assert "line 4: skipped 1 empty row" in cli.log
    parquet.write_table(pa.table({"a": [1, None], "click": [None, None]}), "rows.parquet")
    assert len(cli.predict("m", "rows.parquet")) == 2


def test_the_shares_can_be_set(cli):
    result = cli.train(write(ROWS, clicks()), *QUICK, "--valid-share", 0.05, "--test-share", 0)
    assert result["test"] is None
    assert "380 training rows\n20 validation rows\n" in cli.log


def test_predict_notes_a_column_that_is_spelled_anew(cli):
    cli.train(write(ROWS, clicks()), *QUICK, "--out", "m")
    cli.predict("m", ROWS)
    assert not cli.log
    cli.predict("m", write(ROWS, changed(clicks(), user=lambda row: row["user"].upper())))
    assert "100.0% of the values in 'user' are new or rare, such as 'U6'" in cli.log


@pytest.mark.parametrize("model", ["fm", "nfm", "fifm"])
def test_raw_counts_give_a_finite_loss(cli, model):
    rng = random.Random(0)
    table = changed(clicks(), price=lambda _: rng.choice(["", -5, rng.randrange(10**9), 1e300]))
    assert cli.train(write(ROWS, table), "--model", model, "--epochs", 2)["test"]["logloss"] < 1


def test_regression_predicts_in_the_labels_units(cli):
    table = changed(clicks(), click=lambda row: 1e12 + 10 * row["site"])
    cli.train(write(ROWS, table), "--model", "lr", "--epochs", 8, "--out", "m")
    assert cli.predict("m", ROWS) == pytest.approx([row["click"] for row in table], abs=2)


def test_weights_count_in_training_and_in_metrics(cli):
    rng = random.Random(0)
    table = [{"a": "x", "click": rng.randrange(2)} for _ in range(2000)]
    write(ROWS, changed(table, w=lambda row: 3e6 if row["click"] else 1e6))
    cli.train(ROWS, *QUICK, "--weight", "w", "--out", "m")
    assert cli.predict("m", write(Path("new"), "a\nx\n")) == [pytest.approx(0.75, abs=0.04)]
    assert cli.evaluate("m", ROWS, "--weight", "w")["logloss"] == pytest.approx(0.562, abs=0.02)


def test_group_auc(cli):
    result = cli.train(write(ROWS, table := clicks()), *QUICK, "--group", "user", "--out", "m")
    assert set(result["test"]) == {"auc", "logloss", "group_auc"}
    scores, labels = np.array(cli.predict("m", ROWS)), np.array([row["click"] for row in table])
    groups = [np.array([row["user"] == f"u{i}" for row in table]) for i in range(8)]
    expected = sum(roc_auc_score(labels[g], scores[g]) * g.mean() for g in groups)
    assert cli.evaluate("m", ROWS, "--group", "user")["group_auc"] == pytest.approx(expected)


def test_time_tests_on_the_latest_rows(cli):
    table = changed(clicks(1000), day=lambda row: f"2024-01-{row['id'] % 10 + 1:02}")
    table = changed(table, click=lambda row: row["click"] ^ (row["day"] >= "2024-01-09"))
    result = cli.train(write(ROWS, table), *QUICK, "--time", "day")
    assert result["valid"]["auc"] > 0.95 > 0.05 > result["test"]["auc"]
    assert "'day'      ignored" in cli.log


def test_given_files_are_used_whole(cli):
    rows, other = write(ROWS, clicks(97)), write(Path("b"), clicks(50))
    # 97 rows leave a last batch of one, for batch norm.
    options = rows, "--epochs", 1, "--batch-size", 32
    assert cli.train(*options, "--valid", other)["test"] is None
    assert "97 training rows\n50 validation rows\n" in cli.log
    cli.train(*options, "--test", other)
    assert "87 training rows\n10 validation rows\n50 test rows\n" in cli.log


def test_auc_is_null_on_rows_of_one_label(cli):
    ones = write(Path("ones"), [row for row in clicks() if row["click"]])
    assert cli.train(write(ROWS, clicks()), *QUICK, "--valid", ones)["valid"]["auc"] is None


def test_the_plot_keeps_names_as_text(cli):
    table = changed(clicks(), **{"$x^$ <b>": lambda row: row["site"]})
    cli.train(write(ROWS, table), *QUICK, "--plot", "curve.svg")
    picture = Path("curve.svg").read_text()
    assert all(text in picture for text in ("Learning curve", "Field importance", "$x^$ &lt;b&gt;"))


def with_cell(column, cell):
    table = clicks()
    table[98][column] = cell
    return table


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (with_cell("click", ""), [], "rows.csv, line 100, column 'click': a blank"),
        (with_cell("click", "maybe"), [], "line 100, column 'click': 'maybe' is neither"),
        (with_cell("click", 57), [], "'57' is neither of the labels '0', '1'; for numbers"),
        (with_cell("click", -1), [], "labels are -1, 0 and 1"),
        (with_cell("click", "x"), ["--task", "regression"], "line 100, column 'click': 'x' is no"),
        (with_cell("price", "#REF!"), [], "line 100, column 'price': '#REF!' is not a number"),
        (with_cell("site", -1), ["--weight", "site"], "line 100, column 'site': '-1' is no weight"),
        (with_cell("site", ""), ["--time", "site"], "line 100, column 'site': a blank is no time"),
        (clicks(), ["--numeric", "user"], "column 'user': 'u"),
        (clicks(), ["--ignore", "usr"], "rows.csv has no column 'usr'; it has 'id', 'user'"),
        (clicks(), ["--multi", "user", "--ignore", "user"], "named as multi and as ignore"),
        (clicks(), ["--numeric", "click"], "'click' is the label"),
        (clicks(), ["--positive", "2"], "there is no label '2'"),
        (clicks(), ["--label", "id", "--group", "user"], "needs a binary task"),
        (clicks(), ["--model", "fm", "--lr", 1e30], "diverged"),
        (clicks(), ["--device", "tpu"], "no device 'tpu'"),
        (clicks(), ["--out", "rows.csv"], "in use by this run"),
        (clicks(), ["--out", "no/m"], "folder is missing"),
        (clicks(), ["--out", "."], "is a folder"),
        (clicks(), ["--plot", "a.txt"], "must end in .png"),
        (clicks(), ["--resume"], "needs the --out"),
        (clicks(), ["--valid", "missing"], "No such file"),
        (changed(clicks(), w=lambda row: 0), ["--weight", "w"], "are all zero"),
        (changed(clicks(), click=lambda row: 1), [], "nothing to learn"),
        (changed(clicks(), target=lambda row: 1), [], "--label; it is one of 'click', 'target'"),
        (clicks(2), [], "too few rows"),
        ("a,click\n", [], "rows.csv has no rows"),
        ("click\n" + "0\n1\n" * 9, [], "no column to learn from"),
        ("1,2,0\n3,4,1\n", [], "if the first row is a header"),
    ],
    ids=lambda x: x[-24:] if isinstance(x, str) else "",
)
def test_bad_input_gets_one_line(cli, content, options, message):
    assert message in cli.refusal("train", write(ROWS, content), *options)


@pytest.mark.parametrize("option", ["--dim=0", "--epochs=0", "--lr=nan", "--l2=-1", "--model=x"])
def test_bad_options_are_named(capsys, option):
    with pytest.raises(SystemExit):
        main(["train", option])
    assert f"argument {option.split('=')[0]}" in capsys.readouterr().err


def test_running_out_of_memory_gets_one_line(cli, monkeypatch):
    monkeypatch.setattr(job, "start", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "out of memory" in cli.refusal("train", write(ROWS, clicks()))


def test_predict_imports_nothing_slow(cli):
    cli.train(write(ROWS, clicks()), "--epochs", 1, "--out", "m")
    command = [sys.executable, "-X", "importtime", "-m", "fastfm", "predict", "m", ROWS]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(run.stdout.split()) == 400
    modules = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    assert not modules & {"sklearn", "scipy", "sympy", "torch._dynamo", "triton"}
