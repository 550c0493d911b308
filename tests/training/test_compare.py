"""`fastfm compare`, and the papers' scripts that are built on it."""

import csv
import json
import random
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from data_cases import clicks, write

from fastfm.data.samples import Samples
from fastfm.training import compare, job, start
from fastfm.training.standings import GROUPS, Entry, Run, summarise
from fastfm.training.tasks import Regression

ROWS = Path("rows.csv")
PAPERS = Path(__file__).parents[2] / "benchmarks" / "papers"
QUICK = "--device", "cpu", "--epochs", 3


def compared(cli, *options, status=0):
    return json.loads(cli.run("compare", "--json", *QUICK, *options, status=status))


def csv_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def sparse_rows(path, lengths):
    rng = random.Random(0)
    rows = (rng.sample(range(1, 9), rng.choice(lengths)) for _ in range(200))
    return write(path, "".join(f"{r[0] % 2} {' '.join(f'{i}:1' for i in r)}\n" for r in rows))


def test_a_row_is_what_train_gives_with_that_seed(cli):
    options = write(ROWS, clicks()), "--seed", 5, "--weight", "site", "--ignore", "price"
    rows = compared(cli, *options, "--models", "LR, fm,ffm,fm", "--dims", "2,3", "--seeds", 1)
    names = [("lr", None), ("fm", 2), ("fm", 3), ("ffm", 2), ("ffm", 3)]
    assert [(row["model"], row["dim"]) for row in rows] == names
    for row in rows:
        alone = cli.train(
            *options, "--epochs", 3, "--model", row["model"], "--dim", row["dim"] or 1
        )
        assert {name: row[name] for name in ("auc", "logloss")} == alone["test"]
        assert (row["valid_auc"], row["auc_spread"]) == (alone["valid"]["auc"], None)
    table_rows = rows[0]["parameters"] - 1
    assert [row["parameters"] for row in rows[1:3]] == [1 + 3 * table_rows, 1 + 4 * table_rows]


def test_every_model_and_seed_gets_the_same_rows_read_once(cli, monkeypatch):
    calls, real = [], compare.start

    def recorded(dataset, recipe, earlier, seed, device):
        calls.append((recipe.model, seed, dataset))
        return real(dataset, recipe, earlier, seed, device)

    monkeypatch.setattr(compare, "start", recorded)
    compared(cli, write(ROWS, clicks()), "--models", "fm,dcn", "--seeds", 2, "--seed", 7)
    assert [call[:2] for call in calls] == [("fm", 7), ("fm", 8), ("dcn", 7), ("dcn", 8)]
    assert all(call[2] is calls[0][2] for call in calls)


def test_text_csv_and_plot(cli):
    options = "--models", "lr,fm", "--epochs", 10, "--csv", "out.csv", "--plot", "out.svg"
    header, lr, fm, _, note = cli.run("compare", write(ROWS, clicks(1000)), *options).splitlines()
    rows = csv_rows("out.csv")
    assert header.split() == ["model", "dim", "AUC", "log", "loss", "parameters", "seconds"]
    assert lr.split()[:4] == ["lr", "-", f"{float(rows[0]['auc']):.4f}", "+-"]
    assert (
        [lr.split()[-1], fm.split()[-1]] == [row["standing"] for row in rows] == ["behind", "best"]
    )
    assert "200 test rows" in note
    assert "3 seeds" in note
    assert float(rows[0]["auc_spread"]) > 0
    assert "fm at dim 16" in Path("out.svg").read_text()


def test_regression_on_a_validation_file(cli):
    table = [row | {"click": 100 * row["click"] + row["site"]} for row in clicks(1000)]
    options = write(ROWS, table), "--valid", ROWS, "--task", "regression", "--plot", "out.png"
    lr, fm = compared(cli, *options, "--models", "lr,fm", "--epochs", 8, "--seeds", 2)
    assert fm["rmse"] == fm["valid_rmse"] < lr["rmse"] / 2
    assert (fm["scored_on"], fm["standing"], lr["standing"]) == ("validation", "best", "behind")


@pytest.mark.parametrize("count", [1, 30])
def test_scored_rows_of_one_label_are_ranked_by_log_loss(cli, count):
    test = write(Path("test.csv"), [row for row in clicks() if row["click"]][:count])
    options = write(ROWS, clicks()), "--test", test, "--models", "lr,fm", "--plot", "out.png"
    rows = compared(cli, *options)
    assert [row["auc"] for row in rows] == [None, None]
    assert min(rows, key=lambda row: row["logloss"])["standing"] == "best"
    assert count > 1 or "cannot tell its log loss" in cli.run("compare", *options, *QUICK)


def test_one_positive_row_ranks_nothing(cli):
    table = sorted(clicks(60), key=lambda row: row["click"])
    test = write(Path("test.csv"), [*table[:25], table[-1]])
    rows = compared(cli, write(ROWS, clicks()), "--test", test, "--models", "lr,fm", "--seeds", 2)
    assert sorted(row["standing"] for row in rows) == ["best", "tied"]


def test_a_groups_rows_are_left_out_together():
    groups = torch.arange(GROUPS).repeat(5) * 7
    samples = Samples(torch.empty(0), None, None, groups.eq(7).float(), groups=groups)
    found = compare._without_each_group(Regression(0, 1), torch.zeros(len(groups)), samples)
    assert sum(metrics["rmse"] == 0 for metrics in found) == 1


@pytest.mark.parametrize(
    ("error", "shown"), [(MemoryError(), "out of memory"), (KeyError("=a\nb"), r"'=a\nb'")]
)
def test_one_failure_loses_no_other_result(cli, monkeypatch, error, shown):
    real = compare.start

    def failing(dataset, recipe, earlier, seed, device):
        if (recipe.model, seed) == ("fm", 1):
            raise error
        return real(dataset, recipe, earlier, seed, device)

    monkeypatch.setattr(compare, "start", failing)
    options = write(ROWS, clicks()), "--models", "fm,lr,nfm", "--csv", "out.csv", "--plot", "p.png"
    text = cli.run("compare", *options, *QUICK, status=1)
    assert f"fm at dim 16 failed: {shown}" in text
    assert "no result for fm at dim 16" in cli.log
    cells = [(bool(row["auc"]), row["failure"]) for row in csv_rows("out.csv")]
    assert cells == [(False, f"failed: {shown}"), (True, ""), (True, "")]


def test_an_interruption_keeps_the_finished_models(cli, monkeypatch):
    real = compare.start

    def interrupted(dataset, recipe, *others):
        if recipe.model == "fm":
            assert len(csv_rows("out.csv")) == 1  # already, in case of a kill
            raise KeyboardInterrupt
        return real(dataset, recipe, *others)

    monkeypatch.setattr(compare, "start", interrupted)
    rows = compared(cli, write(ROWS, clicks()), "--models", "lr,fm", "--csv", "out.csv", status=130)
    assert [row["model"] for row in rows] == ["lr"]


def test_rows_without_fields_fail_only_the_models_that_need_them(cli):
    rows = compared(cli, sparse_rows(ROWS, [2, 3]), "--models", "ffm,fm", "--seeds", 1, status=1)
    assert "needs fields" in rows[0]["failure"]
    assert rows[1]["auc"] == cli.train(ROWS, "--model", "fm", "--epochs", 3)["test"]["auc"]


def test_tables_larger_than_memory_are_refused_before_they_are_built(cli, monkeypatch):
    monkeypatch.setattr(start.os, "sysconf", lambda name: 1000)
    options = write(ROWS, clicks()), "--hash", 1000
    lr, ffm = compared(cli, *options, "--models", "lr,ffm", "--seeds", 1, status=1)
    assert lr["failure"] is None
    assert "ffm at dim 16 needs" in ffm["failure"]
    assert "lower the dim" in cli.refusal("train", *options, "--model", "ffm", "--device", "cpu")


def test_bad_input_ends_the_run_before_any_training(cli, capsys, monkeypatch):
    assert "No such file" in cli.refusal("compare", "missing.csv")
    monkeypatch.setattr(job, "prepare", None)
    assert "in use by this run" in cli.refusal("compare", write(ROWS, clicks()), "--csv", ROWS)
    assert "must end in" in cli.refusal("compare", ROWS, "--plot", "out.txt")
    for option, cause in ("--models=fm,svm", "'svm' is none of"), ("--dims=8,0", "from 1 to"):
        with pytest.raises(SystemExit):
            cli.run("compare", ROWS, option)
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize(("seed_noise", "row_noise"), [(0.05, 0), (0, 1), (0.05, 1)])
def test_equal_models_are_seldom_told_apart_and_unequal_ones_are(seed_noise, row_noise):
    rng = np.random.default_rng(0)

    def run(losses):
        rests = (losses.sum() - losses.reshape(GROUPS, -1).sum(1)) / (400 - 400 // GROUPS)
        return Run(
            "test", 400, {"logloss": losses.mean()}, [{"logloss": x} for x in rests], {}, 1, 1, 1
        )

    def standings(gaps):
        shared = 10 * rng.normal(size=400)
        models = (shared + gap + row_noise * rng.normal(size=400) for gap in gaps)
        runs = ([run(losses + seed_noise * rng.normal()) for _ in range(3)] for losses in models)
        return [row["standing"] for row in summarise([Entry("m", 1, each) for each in runs])]

    assert sum("behind" in standings([0] * 4) for _ in range(40)) <= 5
    assert standings([0, 1, 1, 1]) == ["best", "behind", "behind", "behind"]


@pytest.mark.parametrize(
    ("script", "files", "options", "expected"),
    [
        ("nfm_frappe", 3, [], "seed 0: epoch 1, validation RMSE"),
        ("nfm_porto_seguro", 1, [], "nfm, sum head      test Gini"),
        ("frappe_auc", 3, ["--models", "lr", "dcn"], "| 0.9839 |"),
        ("fifm", 1, ["--dim", "8"], "fifm, vector-wise only"),
        ("fifm", 1, ["--dim", "8", "--recipe", "default"], "deepfifm"),
    ],
)
def test_the_papers_scripts(cli, capsys, monkeypatch, script, files, options, expected):
    paths = [str(write(Path(f"{i}.csv").resolve(), clicks(60, i))) for i in range(files)]
    monkeypatch.syspath_prepend(PAPERS)
    monkeypatch.setattr(sys, "argv", [script, *paths, "--epochs", "1", "--seeds", "1", *options])
    runpy.run_path(PAPERS / f"{script}.py", run_name="__main__")
    out = capsys.readouterr().out
    assert expected in out
    assert "failed" not in out
