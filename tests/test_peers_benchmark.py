"""benchmarks/peers.py, mostly with every peer hidden, whether or not it is installed."""

import csv
import importlib
import sys

import pytest
from peer_cases import peer

from fastfm.bench import timing

COLUMNS = "peer,version,job,workload,batch,ours_us,peer_us,speedup,note,hardware"
TINY = ["--workload", "frappe:4", "--device", "cpu"]


@pytest.fixture
def peers(monkeypatch):
    for module in ("torchfm", "deepctr_torch", "fbgemm_gpu", "xlearn"):
        monkeypatch.setitem(sys.modules, module, None)
    return importlib.import_module("peers")


def run(peers, folder, *options):
    path = folder / "peers.csv"
    peers.main([*TINY, "--csv", str(path), *options])
    lines = path.read_text().splitlines()
    assert lines[0] == COLUMNS
    return list(csv.DictReader(lines))


def test_a_missing_peer_is_reported(peers, tmp_path, capsys):
    rows = run(peers, tmp_path)
    assert {row["peer"] for row in rows} == {"torchfm", "deepctr", "fbgemm", "xlearn"}
    for row in rows:
        assert (row["workload"], row["batch"], row["note"]) == ("frappe", "4", "not installed")
        assert row["version"] == row["ours_us"] == row["peer_us"] == row["speedup"] == ""
        assert "threads" in row["hardware"]
    assert capsys.readouterr().out.count("not installed") == len(rows)


def test_a_row_holds_the_time_of_one_batch(peers, tmp_path, monkeypatch):
    """Our step really runs, on both sides, but the clock is made up."""
    common = importlib.import_module("peer_steps.common")

    def job(task):
        sides = (common.our_training(task, model) for model in ("FM", "NFM"))
        return common.compare(task, *sides, "a note")

    def median_seconds(runs, device, budget):
        for side in runs.values():
            side()
        return {"ours": 0.008, "peer": 0.02}

    monkeypatch.setitem(peers.PEERS, "twin", peers.Peer("pytest", {"step": job}))
    monkeypatch.setattr(timing, "median_seconds", median_seconds)
    monkeypatch.setattr(timing, "reset_memory", lambda: None)
    (row,) = run(peers, tmp_path, "--only", "twin")
    assert (row["ours_us"], row["peer_us"], row["speedup"]) == ("1000.0", "2500.0", "2.5")
    assert (row["version"], row["note"]) == (pytest.__version__, "a note")


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--only", "libfm", "there is no peer 'libfm'"),
        ("--workload", "criteo", "a workload is NAME:BATCH"),
        ("--device", "tpu", "there is no device 'tpu'"),
        ("--csv", ".", "directory"),
    ],
)
def test_a_bad_option_is_refused(peers, capsys, option, value, message):
    with pytest.raises(SystemExit, match="2"):
        peers.main([*TINY, option, value])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "libraries"),
    [
        (["--migration"], {"torchfm", "deepctr", "fuxictr", "torch"}),
        (["--only", "torchfm,deepctr"], {"torchfm", "deepctr"}),
    ],
)
def test_every_job_runs(tmp_path, monkeypatch, options, libraries):
    for library in "torchfm", "deepctr_torch", "fuxictr":
        peer(library)
    monkeypatch.setattr(timing, "MIN_ROUNDS", 1)
    monkeypatch.setattr(timing, "reset_memory", lambda: None)
    rows = run(importlib.import_module("peers"), tmp_path, *options, "--seconds", "0")
    assert {row["peer"] for row in rows} == libraries
    assert all(float(row["speedup"]) > 0 for row in rows)
