"""What the gated ops have beyond the shared tests."""

import itertools
from functools import partial

import pytest
import torch
from op_cases import (
    CASES,
    DTYPES,
    assert_close,
    assert_matches_reference,
    leaves,
    oracle_arguments,
    with_excitation,
)

import fastfm
from fastfm import ops, reference
from fastfm.bench.timing import peak_bytes
from fastfm.ops.backend import choose_backend

GATED = [case for case in CASES if case.op in ("gated_fm", "se_reweight", "se_fm")]
SE_FM, *_, FULL = (case for case in GATED if case.op == "se_fm")
each_gated_case = pytest.mark.parametrize("case", GATED, ids=str)


def test_by_hand(target):
    with torch.device(target.device):
        x = torch.tensor([[[1.0, 3.0], [4.0, 4.0], [0.0, -2.0]]])  # means 2, 4 and -1
        w1 = torch.tensor([[1.0, 0.0, 1.0], [0.0, -1.0, 0.0]])  # hidden 1 and 0
        w2 = torch.tensor([[2.0, 9.0], [3.0, 9.0], [-1.0, 9.0]])  # gate 2, 3 and 0
        ones, swap = torch.ones(1, 3), torch.eye(3).flip(0)
    assert ops.se_reweight(x, w1, w2).tolist() == [[[2, 6], [12, 12], [0, 0]]]
    assert ops.se_fm(x, w1, w2).item() == 2 * 3 * 16
    result, gate = ops.se_fm(x, w1, w2, project=swap, gate_bias=ones, first=ones, return_gate=True)
    assert gate.tolist() == [[1, 4, 3]]
    assert result.item() == ops.gated_fm(x, gate, ones).item() == 8 + 4 * 16 - 3 * 6 - 12 * 8


def test_one_field_has_exactly_no_pairs(target):
    arguments = SE_FM.arguments((5, 1, 19), device=target.device)
    result = ops.se_fm(**arguments)
    gradients = torch.autograd.grad(result, leaves(arguments), torch.randn_like(result))
    assert not any(tensor.any() for tensor in (result, *gradients))


@each_gated_case
def test_every_number_of_fields(cpp, case):
    for fields in [*range(1, 36), 47, 48, 49, 64, 65, 100, 129]:
        assert_matches_reference(case, case.arguments((11, fields, 16 + fields % 3)))


@pytest.mark.parametrize("hidden", [1, 17, 70])
def test_any_hidden_width(kernel, hidden):
    arguments = with_excitation(torch.randn(19, 5, 3), hidden)
    arguments = {name: x.to(kernel.device).requires_grad_() for name, x in arguments.items()}
    assert_matches_reference(SE_FM, arguments)


@pytest.mark.parametrize(("x_dtype", "others"), [*itertools.permutations(DTYPES[:3], 2)], ids=str)
def test_mixed_dtypes(fused, x_dtype, others):
    """As under autocast, where a linear layer's result meets a float32 table's."""
    arguments = FULL.arguments(dtype=others, device=fused.device)
    arguments["x"] = arguments["x"].detach().to(x_dtype).requires_grad_()
    exact = oracle_arguments(arguments)
    results, expected = FULL(arguments), FULL(exact, reference)
    for got, want in zip(results, expected, strict=True):
        assert_close(got, want, x_dtype)
    gradients = torch.autograd.grad(sum(r.sum() for r in results), leaves(arguments))
    wanted = torch.autograd.grad(sum(r.sum() for r in expected), leaves(exact))
    for leaf, got, want in zip(leaves(arguments), gradients, wanted, strict=True):
        assert got.dtype == leaf.dtype
        torch.testing.assert_close(got.cpu(), want.to(got.dtype), rtol=2**-7, atol=1e-4)


@pytest.mark.parametrize("used", [0, 1])
def test_a_backward_through_one_of_two_results(fused, used):
    def one_result(arguments, module=ops):
        return [FULL(arguments, module)[used]]

    arguments = FULL.arguments(device=fused.device)
    arguments["first"].requires_grad_(used == 0)
    assert_matches_reference(one_result, arguments)


@pytest.mark.filterwarnings("ignore:invalid value")  # from the interpreter's numpy
@each_gated_case
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_poison_stays_in_its_sample_both_ways(kernel, case, poison):
    def run(arguments):
        results = case(arguments)
        inputs = [arguments[name] for name in per_sample]
        return *results, *torch.autograd.grad(sum(result.sum() for result in results), inputs)

    arguments = case.arguments((9, 5, 3), device=kernel.device)
    per_sample = sorted({"x", "gate", "gate_bias", "first"} & set(arguments))
    clean, others = run(arguments), [0, 1, 2, 3, 5, 6, 7, 8]
    for name in per_sample:
        poisoned = arguments[name].detach().clone()
        poisoned[4, -1] = poison
        got = run(arguments | {name: poisoned.requires_grad_()})
        assert not got[0][4].isfinite().all()
        assert all(torch.equal(a[others], b[others]) for a, b in zip(got, clean, strict=True))


def test_se_fm_never_builds_the_reweighted_fields(fused):
    shape = (16, 8, 32) if fused.interpreted else (512, 39, 64)
    arguments = FULL.arguments(shape, device=fused.device)
    x = arguments["x"]

    def step():
        torch.autograd.grad(FULL(arguments)[0].sum(), leaves(arguments))

    step()
    assert 0 < peak_bytes(partial(FULL, arguments), x.device) < x.nbytes / 4
    assert x.nbytes < peak_bytes(step, x.device) < 1.5 * x.nbytes


@each_gated_case
def test_the_reference_keeps_float32_under_autocast(case):
    with torch.autocast("cpu", torch.bfloat16):
        arguments = case.arguments()
        results = case(arguments, reference)
    assert all(map(torch.equal, results, case(arguments, reference)))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", torch.ones(5, 4), ValueError),
        ("x", torch.ones(5, 4, 6).long(), TypeError),
        ("w1", torch.ones(4, 3), ValueError),
        ("w1", torch.ones(0, 4), ValueError),
        ("w1", torch.ones(4), ValueError),
        ("w1", None, TypeError),
        ("w2", torch.ones(3, 4), ValueError),
        ("w2", torch.ones(4, 3, device="meta"), ValueError),
        ("project", torch.ones(4, 3), ValueError),
        ("gate", torch.ones(4), ValueError),
        ("gate", torch.ones(5, 4, 1), ValueError),
        ("gate", None, TypeError),
        ("gate_bias", torch.ones(1, 4), ValueError),
        ("first", torch.ones(5), ValueError),
        ("first", torch.ones(5, 4).bool(), TypeError),
    ],
)
def test_the_wrong_argument_is_named(name, value, error):
    takers = [case for case in GATED if name in case.arguments()]
    assert takers
    for case in takers:
        with pytest.raises(error, match=f"^{name} "):
            case(case.arguments() | {name: value})


@pytest.mark.parametrize(("case", "fields"), [(GATED[0], 1025), (FULL, 129)], ids=str)
def test_past_the_triton_limit(case, fields):
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    arguments = case.arguments((2, fields, 2), device=device)
    assert_matches_reference(case, arguments)
    with fastfm.use_backend("triton"), pytest.raises(RuntimeError, match="takes at most"):
        case(arguments)
    on_gpu = type("OnGpu", (), {"is_cpu": False, "is_cuda": True})
    assert (choose_backend(on_gpu), choose_backend(on_gpu, "limit")) == ("triton", "reference")
