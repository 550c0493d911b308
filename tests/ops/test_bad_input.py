"""Bad input gets one error that names the cause."""

import subprocess
import sys

import pytest
import torch
from op_cases import LOOKUPS

import fastfm
from fastfm import ops

each_lookup = pytest.mark.parametrize("op", [getattr(ops, name) for name in LOOKUPS])
each_ragged = pytest.mark.parametrize("op", [ops.embedding_bag, ops.lookup_bi_interaction])


@pytest.fixture
def host(target):
    if target.device == "cuda":
        pytest.skip("a device-side assert ends the process; see test_cuda.py")


@each_lookup
@pytest.mark.parametrize("bad", [-1, 7, 2**40, -(2**63), 2**63 - 1])
def test_id_outside_the_table(host, op, bad):
    with pytest.raises(IndexError, match=f"id {bad} in field 1 .* table has 7 rows"):
        op(torch.tensor([[0, 1], [6, bad]]), torch.ones(7, 2))


@each_lookup
@pytest.mark.parametrize("bad", [-1, 3, 2**63 - 1])
def test_id_outside_its_field(host, op, bad):
    with pytest.raises(IndexError, match=f"id {bad} in field 1 .* field has 3 rows"):
        op(torch.tensor([[1, bad, 0]]), torch.ones(7, 3), field_starts=torch.tensor([0, 2, 5, 7]))


@each_ragged
def test_ragged_id_out_of_range(host, op):
    ids, offsets, weight = torch.tensor([0, 1, 0, 2]), torch.tensor([0, 1, 3, 4]), torch.ones(7, 2)
    with pytest.raises(IndexError, match=r"id 2 in field 0 .* field has 2 rows"):
        op(ids, weight, None, offsets, field_starts=torch.tensor([0, 2, 7]))
    with pytest.raises(IndexError, match=r"id 2 in bag 2 .* table has 2 rows"):
        op(ids, weight[:2], None, offsets)


def test_the_first_bad_id_is_named_whichever_thread_meets_it(cpp, threads):
    threads(4)
    ids = torch.zeros(20_000, 5, dtype=torch.int32)
    ids[9_000, 3], ids[19_999, 0] = 11, 12
    with pytest.raises(IndexError, match="id 11 in field 3"):
        ops.embedding_bag(ids, torch.ones(7, 2))


@pytest.mark.parametrize("sparse", [False, True])
def test_the_backward_checks_ids_again(cpp, sparse):
    ids = torch.zeros(2, 2, dtype=torch.int64)
    pooled = ops.embedding_bag(ids, torch.ones(7, 2, requires_grad=True), sparse=sparse)
    ids.numpy()[1, 1] = 10**9  # behind autograd's back
    with pytest.raises(IndexError, match="id 1000000000"):
        pooled.sum().backward()


@each_ragged
@pytest.mark.parametrize(
    "offsets", [[0, 3, 2, 4], [1, 2, 4], [0, 2, 3], [0, 2, 5], [0, -1, 4], [0, 2**62, 4], [0], []]
)
def test_unsound_offsets(host, op, offsets):
    with pytest.raises(ValueError, match="offsets"):
        op(torch.zeros(4).long(), torch.ones(7, 2), None, torch.tensor(offsets).long())


@each_lookup
@pytest.mark.parametrize("starts", [[0, 5, 3], [-1, 2, 4], [0, 2, 8], [0, 7], [0, 1, 2, 3]])
def test_unsound_field_starts(host, op, starts):
    with pytest.raises(ValueError, match="field_starts"):
        op(torch.zeros(1, 2).long(), torch.ones(7, 2), field_starts=torch.tensor(starts))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("ids", torch.zeros(2, 3), TypeError),
        ("ids", torch.zeros(2, 3, dtype=torch.int16), TypeError),
        ("ids", [[0, 0, 0]], TypeError),
        ("ids", torch.zeros(6).long(), ValueError),
        ("ids", torch.zeros(2, 3, device="meta").long(), ValueError),
        ("weight", torch.ones(7), ValueError),
        ("weight", torch.ones(7, 0), ValueError),
        ("weight", torch.ones(7, 2).long(), TypeError),
        ("weight", torch.ones(7, 2).to_sparse(), TypeError),
        ("values", torch.ones(2, 1), ValueError),
        ("values", torch.ones(2, 3).long(), TypeError),
        ("offsets", torch.tensor([0.0, 6.0]), TypeError),
        ("offsets", torch.tensor([0, 6]), ValueError),
        ("linear", torch.ones(7), ValueError),
        ("linear", torch.ones(6, 1), ValueError),
        ("linear", torch.ones(7, 1).double(), TypeError),
        ("padding_idx", 7, ValueError),
        ("padding_idx", 1.0, TypeError),
        ("field_starts", [0, 1, 2, 7], TypeError),
    ],
)
def test_lookup_names_the_wrong_argument(name, value, error):
    arguments = {"ids": torch.zeros(2, 3).long(), "weight": torch.ones(7, 2), name: value}
    with pytest.raises(error, match=name):
        ops.lookup_bi_interaction(**arguments)


@pytest.mark.parametrize(
    ("x", "error"),
    [(torch.ones(2, 3), ValueError), (torch.ones(2, 3, 4).long(), TypeError), (None, TypeError)],
)
def test_bi_interaction_names_x(x, error):
    with pytest.raises(error, match="x must"):
        ops.bi_interaction(x)


def test_unknown_mode():
    with pytest.raises(ValueError, match="mode"):
        ops.embedding_bag(torch.zeros(1, 1).long(), torch.ones(1, 1), mode="max")


@each_lookup
def test_sparse_16_bit_tables_are_refused(op):
    with pytest.raises(TypeError, match="sparse=True needs a float32 or float64 weight"):
        op(torch.zeros(1, 1).long(), torch.ones(1, 1, dtype=torch.bfloat16), sparse=True)


def test_a_forced_back_end_raises_where_it_cannot_run(monkeypatch):
    with pytest.raises(ValueError, match="'cuda'"):
        fastfm.use_backend("cuda")
    with fastfm.use_backend("cpp"), pytest.raises(RuntimeError, match="needs CPU tensors"):
        ops.bi_interaction(torch.ones(1, 2, 3, device="meta"))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with fastfm.use_backend("triton"), pytest.raises(RuntimeError, match="triton back end needs"):
        ops.bi_interaction(torch.ones(1, 2, 3))


def test_instruction_set_from_the_environment(monkeypatch):
    command = [sys.executable, "-c", "import fastfm; print(fastfm.ops.cpu.kernels.__name__)"]
    monkeypatch.setenv("FASTFM_ISA", "baseline")
    assert subprocess.check_output(command, text=True).strip() == "fastfm._cpu_baseline"
    with pytest.raises(ValueError, match="FASTFM_ISA is 'sse9'"):
        ops.cpu.load("sse9")
