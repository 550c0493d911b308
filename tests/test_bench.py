"""That the benchmark runs and checks. No test depends on a timing."""

import csv
import os
import subprocess
import sys

import pytest
import torch

from fastfm import ops
from fastfm.bench.cases import FORWARD, PASSES, TAKE_BAGS, Case
from fastfm.bench.measure import Result, measure
from fastfm.bench.report import table_line
from fastfm.bench.suite import select_cases
from fastfm.bench.timing import Rates
from fastfm.bench.workloads import workload_named
from fastfm.cli import main
from fastfm.environment import choose_device

RATES = Rates(1e10, 1e10, 1e10)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_case_passes_its_check(dtype):
    cases = select_cases(["frappe:32"], [], dtype, quick=False)
    left_out = set(PASSES) - {case.subject for case in cases}
    assert left_out == (set() if dtype == "float32" else {"optim"})
    for case in cases:
        result, *_ = measure(case, choose_device(None), RATES, 0, compile_stock=False)
        assert min(result.ours, result.eager, result.floor, result.our_bytes) > 0


@pytest.mark.parametrize("shape", ["5x3-uniform:7", "40x3-ragged:50"])
def test_workloads_given_by_shape_pass_their_checks(shape):
    cases = select_cases([shape], [], "float32", quick=True)
    assert "ragged" not in shape or {case.subject for case in cases} == set(TAKE_BAGS)
    for case in cases:
        result, *_ = measure(case, choose_device(None), RATES, 0, compile_stock=False)
        assert result.ours > 0


def test_ragged_bags_run_from_empty_to_the_longest():
    ids, _, offsets = workload_named("6x4-ragged").inputs(500, 0, torch.device("cpu"))
    assert offsets.diff().unique().tolist() == [*range(7)]
    assert (offsets[0], offsets[-1], len(offsets)) == (0, len(ids), 501)


def test_the_largest_tables_get_no_dense_gradient():
    cases = select_cases(["criteo-full:8"], ["fm"], "float32", quick=False)
    assert [case.mode for case in cases] == [
        "forward",
        "sparse backward",
        "Adagrad step",
        "Adam step",
    ]


def test_a_choice_with_nothing_to_time():
    with pytest.raises(ValueError, match="optim has only sparse passes"):
        select_cases(["frappe:8"], ["optim"], "float16", quick=False)


def test_a_wrong_result_is_never_timed(monkeypatch):
    monkeypatch.setattr(ops.cpu.kernels, "bi_interaction_forward", lambda x, out: out.zero_())
    case = Case("bi_interaction", FORWARD, "frappe", 8)
    with pytest.raises(RuntimeError, match="ours differs from the reference"):
        next(measure(case, torch.device("cpu"), RATES, 0, compile_stock=False))


def test_command_writes_a_table_and_csv(tmp_path):
    # In a process of its own, since the benchmark changes malloc's settings.
    options = ["--quick", "--only", "embedding_bag", "--workloads", "frappe:8", "--csv", "out.csv"]
    command = [sys.executable, "-m", "fastfm", "bench", *options]
    table = subprocess.check_output(command, cwd=tmp_path, text=True)
    row, *_ = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert "embedding_bag" in table
    assert (row["subject"], row["workload"], row["batch"]) == ("embedding_bag", "frappe", "8")
    assert min(float(row[name]) for name in ("ours_us", "eager_us", "compiled_us")) > 0


@pytest.mark.parametrize(
    "option",
    [
        "--only=x",
        *(f"--workloads={x}" for x in ("criteo", "x:1", "criteo:0", "0x4:1", "5000x4:1")),
    ],
)
def test_bad_options_are_named(capsys, option):
    assert main(["bench", option]) == 1
    assert repr(option.split("=")[1]) in capsys.readouterr().err


def test_a_missing_compiler_is_named(tmp_path):
    environment = {**os.environ, "CXX": "/nonexistent", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "fastfm", "bench", "--device", "cpu"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "add --no-compile" in result.stderr.splitlines()[-1]


def test_info(capsys):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert torch.__version__ in out
    assert ops.cpu.ISA in out


def test_long_figures_stay_apart():
    result = Result(Case("fm", FORWARD, "criteo", 1), "eager", 1e6, 2e7, 3e7, 5e5, 0, 10**13, 0)
    figures = "1,000,000.0 20,000,000.0 30,000,000.0 20.0x 50% 10000000.0 0.0"
    assert table_line(result).split()[3:] == figures.split()
