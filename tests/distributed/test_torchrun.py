"""`fastfm train` under the real torchrun."""

import json
import os
from pathlib import Path

import pytest
import torch
from data_cases import clicks, write
from rank_cases import under_torchrun

from fastfm.cli import main

ROWS = Path("rows.csv")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def torchrun(size, *options, device="cpu", status=0):
    done = under_torchrun(size, "-m", "fastfm", "train", "--json", "--device", device, *options)
    assert done.returncode == status, done.stderr
    return None if status else json.loads(done.stdout), done.stderr


def alone(capsys, *options):
    assert main([*map(str, options), "--json", "--device", "cpu"]) == 0
    return json.loads(capsys.readouterr().out)


def test_train_save_and_resume_on_more_ranks(capsys):
    test = write(Path("test.csv"), clicks(101, 1))
    options = write(ROWS, clicks()), "--test", test, "--weight", "id", "--group", "user"
    options += "--out", "m", "--cache", "cache", "--batch-size", 64, "--l2", 0
    _, log = torchrun(2, *options, "--epochs", 2)
    assert log.count("train loss") == 2
    assert main(["train", *map(str, options), "--resume"]) == 1
    assert "can go on only under torchrun" in capsys.readouterr().err

    result, log = torchrun(3, *options, "--resume", "--plot", "plot.png")
    assert log.count("going on after epoch 2") == 1
    assert result["test"]["auc"] > 0.95
    from_file = alone(capsys, "evaluate", "m", test, "--weight", "id", "--group", "user")
    assert from_file == pytest.approx(result["test"], rel=1e-4)
    assert sorted(os.listdir()) == ["cache", "m", "plot.png", "rows.csv", "test.csv"]


def test_training_on_from_a_model_file_gives_what_one_process_does(capsys):
    alone(capsys, "train", write(ROWS, clicks()), "--model", "fm", "--epochs", 1, "--out", "m")
    # The last batch has one row, so one rank gets none.
    options = write(ROWS, clicks(402, 1, range(10))), "--init", "m", "--batch-size", 17
    together, _ = torchrun(2, *options, "--epochs", 3, "--out", "new")
    for part, metrics in alone(capsys, "train", *options, "--epochs", 3).items():
        assert part == "samples_per_second" or together[part] == pytest.approx(metrics, rel=1e-3)


def test_other_commands_refuse_several_ranks(capsys, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["predict", "m", "rows.csv"]) == 1
    assert "only train runs on several ranks" in capsys.readouterr().err


def test_a_bad_file_ends_the_run_with_its_cause():
    _, log = torchrun(2, write(ROWS, "a,label\n1,0\n2\n"), status=1)
    assert "fastfm: rows.csv" in log


KILLED_IN_EPOCH_3 = """
import os, signal, sys
from fastfm.cli import main
from fastfm.training.loop import Trainer

epoch = Trainer._epoch

def dying(self, train):
    if self.progress.epochs == 2 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    epoch(self, train)

Trainer._epoch = dying
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as on another machine, which torchrun cannot reach
sys.exit(main())
"""


def test_a_killed_rank_ends_the_run_and_it_resumes_as_if_unbroken():
    options = write(ROWS, clicks()), "--epochs", 4, "--batch-size", 64, "--out"
    script = write(Path("dying.py"), KILLED_IN_EPOCH_3)
    done = under_torchrun(2, script, "train", "--device", "cpu", *options, "broken")
    assert done.returncode
    assert "fastfm: rank 0 lost another rank" in done.stderr
    assert "going on after epoch 2" in torchrun(2, *options, "broken", "--resume")[1]
    torchrun(2, *options, "whole")
    assert Path("broken").read_bytes() == Path("whole").read_bytes()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_one_rank_on_the_gpu(capsys):
    options = write(ROWS, clicks()), "--test", ROWS, "--out", "m"
    torchrun(1, *options, "--epochs", 2, device="cuda")
    result, _ = torchrun(1, *options, "--epochs", 6, "--resume", device="cuda")
    assert result["test"]["auc"] > 0.95
    assert alone(capsys, "evaluate", "m", ROWS) == pytest.approx(result["test"], rel=1e-3)


@pytest.mark.skipif("FASTFM_DATA" not in os.environ, reason="FASTFM_DATA names no data folder")
def test_frappe_on_two_ranks():
    """test_accuracy.py asks the same of one process."""
    folder = Path(os.environ["FASTFM_DATA"], "frappe")
    rows, valid, test = (folder / f"{x}.libfm.xz" for x in ("train-rebuilt", "validation", "test"))
    assert (
        torchrun(2, rows, "--valid", valid, "--test", test, "--model", "fm")[0]["test"]["auc"]
        >= 0.974
    )
