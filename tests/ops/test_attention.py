"""What is particular to field_attention and pair_attention."""

import math
from types import SimpleNamespace

import pytest
import torch
from op_cases import CASES, DTYPES, assert_matches_reference, cases, leaves
from peer_cases import peer

import fastfm
from fastfm import ops, reference
from fastfm.bench.timing import peak_bytes

FIELD, PAIR = (cases(op, "wide residual")[0] for op in ("field_attention", "pair_attention"))
each_op = pytest.mark.parametrize("case", [FIELD, PAIR], ids=lambda case: case.op)
each_attention_case = pytest.mark.parametrize(
    "case", [case for case in CASES if case.op.endswith("attention")], ids=str
)


def gradients(case, arguments, module=ops):
    (result,) = case(arguments, module)
    upstream = torch.linspace(-1, 2, result.numel()).view(result.shape).to(result)
    return result, *torch.autograd.grad(result, leaves(arguments), upstream)


def test_field_attention_by_hand(target):
    """The first field scores the two as 0 and ln 3; the second scores them alike."""
    with torch.device(target.device):
        x, wq = torch.eye(2)[None], torch.tensor([[math.log(3)], [0]])
        wk, wv, wr = torch.tensor([[[0.0], [1]], [[4], [8]], [[1], [-7]]])
    result = ops.field_attention(x, wq, wk, wv, wr, heads=1)
    assert result.flatten().tolist() == pytest.approx([1 + 6 + 1, 0])


def test_pair_attention_by_hand(target):
    """The products 2, 3 and 6 score 0, 0 and ln 2."""
    with torch.device(target.device):
        x, w = torch.tensor([[[1.0], [2], [3]]]), torch.ones(1, 1)
        b, h = torch.tensor([[-5], [math.log(2)]])
    assert ops.pair_attention(x, w, b, h).item() == pytest.approx((2 + 3 + 2 * 6) / 4)


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("scale", [None, 1])
def test_field_attention_against_torchs(target, residual, scale):
    x, weights = torch.randn(3, 5, 4).double(), torch.randn(3 + residual, 4, 6).double()
    heads = [
        torch.nn.functional.scaled_dot_product_attention(*(x @ w for w in head), scale=scale)
        for head in weights[:3].chunk(2, dim=2)
    ]
    want = torch.relu(torch.cat(heads, 2) + (x @ weights[3] if residual else 0))
    got = ops.field_attention(x.to(target.device), *weights.to(target.device), heads=2, scale=scale)
    torch.testing.assert_close(got.cpu(), want)


@pytest.fixture
def deepctr():
    return peer("deepctr_torch.layers")


def assert_same_as_peer(ours, theirs, x, layer):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    inputs, upstream = [x, *layer.parameters()], torch.randn_like(ours)
    got, want = (torch.autograd.grad(result, inputs, upstream) for result in (ours, theirs))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("use_res", [False, True])
@pytest.mark.parametrize("scaling", [False, True])
def test_same_as_deepctrs_interacting_layer(kernel, deepctr, use_res, scaling):
    layer = deepctr.InteractingLayer(12, 3, use_res, scaling, device=kernel.device)
    x = (6 * torch.randn(5, 9, 12, device=kernel.device)).requires_grad_()
    weights = layer.W_Query, layer.W_key, layer.W_Value, layer.W_Res if use_res else None
    ours = ops.field_attention(x, *weights, heads=3, scale=None if scaling else 1)
    assert_same_as_peer(ours, layer(x), x, layer)


def test_same_as_deepctrs_afm_layer(kernel, deepctr):
    layer = deepctr.AFMLayer(10, attention_factor=4, device=kernel.device)
    torch.nn.init.normal_(layer.attention_b)
    x = torch.randn(5, 9, 10, device=kernel.device, requires_grad=True)
    pooled = ops.pair_attention(x, layer.attention_W, layer.attention_b, layer.projection_h[:, 0])
    assert_same_as_peer(pooled @ layer.projection_p, layer(x.split(1, dim=1)), x, layer)


@each_op
@pytest.mark.parametrize("shape", [(2, 128, 64), (2, 57, 10), (3, 22, 40), (5, 10, 64)], ids=str)
def test_real_and_largest_shapes(kernel, case, shape):
    assert_matches_reference(case, case.arguments(shape, device=kernel.device))


def test_eight_heads_of_64(kernel):
    arguments = FIELD.arguments((2, 3, 64), device=kernel.device) | {"heads": 8}
    for name in "wq", "wk", "wv", "wr":
        arguments[name] = arguments[name].detach().repeat(1, 3)[:, :512].requires_grad_()
    assert_matches_reference(FIELD, arguments)


@each_attention_case
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_every_number_of_fields(cpp, case, dtype):
    for fields in [*range(1, 20), 31, 32, 33, 48, 49, 64, 65, 81, 129]:
        assert_matches_reference(case, case.arguments((70 if fields < 10 else 2, fields, 3), dtype))


@each_op
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [1e4, -1e4])
def test_large_scores(target, case, dtype, size):
    arguments = case.arguments((3, 6, 4), dtype, target.device)
    arguments["wq" if case is FIELD else "h"].detach().mul_(size)
    got = gradients(case, arguments)
    assert all(tensor.isfinite().all() for tensor in got)
    torch.testing.assert_close(got[0], case(arguments, reference)[0], rtol=1e-2, atol=1e-2)
    if dtype is torch.float64:  # In fewer bits, the scores' own rounding sways the gradients.
        torch.testing.assert_close(got, gradients(case, arguments, reference))


@pytest.mark.parametrize(("case", "fields"), [(FIELD, 1), (PAIR, 2)], ids=["field", "pair"])
@pytest.mark.parametrize("batch", [3, 70])
def test_a_single_score_has_a_gradient_of_exactly_0(kernel, case, fields, batch):
    """Adam would blow any rounding error up into a full step."""
    _, _, *weights = gradients(case, case.arguments((batch, fields, 5), device=kernel.device))
    assert not any(gradient.any() for gradient in (weights[:2] if case is FIELD else weights))


@pytest.mark.parametrize("fields", [0, 1])
@pytest.mark.parametrize("batch", [3, 70])
def test_no_pair_gives_zeros(target, fields, batch):
    arguments = PAIR.arguments((batch, fields, 5), device=target.device)
    result, *others = gradients(PAIR, arguments)
    assert result.shape == (batch, 5)
    assert not any(tensor.any() for tensor in (result, *others))


def test_no_field_gives_an_empty_result(target):
    result, *others = gradients(FIELD, FIELD.arguments((3, 0, 5), device=target.device))
    assert result.shape == (3, 0, 15)
    assert not any(tensor.any() for tensor in others)


@each_op
@pytest.mark.parametrize("fields", [3, 20])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_number_spoils_no_other_samples_gradient(kernel, case, fields, bad):
    arguments = case.arguments((9 if kernel.interpreted else 150, fields, 5), device=kernel.device)
    clean = gradients(case, arguments)
    arguments["x"].detach()[1, -1, -1] = bad
    for got, want in zip(gradients(case, arguments)[:2], clean, strict=False):
        assert not got[1].isfinite().all()
        assert torch.equal(got[0], want[0])
        assert torch.equal(got[2:], want[2:])


def test_a_field_is_never_multiplied_by_itself(target):
    """Its square would overflow."""
    arguments = PAIR.arguments((1, 3, 1), device=target.device)
    arguments["x"] = torch.tensor([[[1e30], [1e-30], [0]]], device=target.device)
    assert PAIR(arguments)[0].isfinite().all()


@each_op
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_weights_of_another_dtype(kernel, case, dtype):
    arguments = case.arguments(dtype=torch.bfloat16, device=kernel.device)
    arguments["x"] = arguments["x"].detach().to(dtype).requires_grad_()
    assert_matches_reference(case, arguments)


@each_op
def test_scores_are_never_stored(fused, case):
    batch, fields = 16 if fused.interpreted else 2048, 64
    arguments = case.arguments((1, fields, 2), device=fused.device)
    arguments["x"] = torch.randn(batch, fields, 2, device=fused.device, requires_grad=True)
    peak = peak_bytes(lambda: gradients(case, arguments), arguments["x"].device)
    assert 0 < peak < batch * fields * fields * 4 / 2


@each_op
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 129, 2), torch.float32), ((2, 3, 65), torch.float32), ((2, 3, 33), torch.float64)],
    ids=str,
)
def test_past_the_triton_limit(case, shape, dtype):
    pytest.importorskip("triton")
    arguments = case.arguments(shape, dtype, "cuda" if torch.cuda.is_available() else "cpu")
    assert_matches_reference(case, arguments)
    with fastfm.use_backend("triton"), pytest.raises(RuntimeError, match="at most 128 fields"):
        case(arguments)


@pytest.mark.parametrize(
    ("dtype", "setting", "width", "precision"),
    [
        (torch.float32, "ieee", 16, "bf16x6"),
        (torch.float32, "tf32", 32, "tf32"),
        (torch.float32, "tf32", 33, "bf16x6"),
        (torch.float16, "tf32", 16, "bf16x3"),
        (torch.float64, "tf32", 16, "ieee"),
    ],
)
def test_the_precision_of_products_on_a_gpu(monkeypatch, dtype, setting, width, precision):
    triton = pytest.importorskip("triton")
    from fastfm.ops.attention.triton import _precision

    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision=setting))
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = False
        assert _precision(dtype, width) == precision


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        (FIELD, "x", torch.ones(4, 6)),
        (FIELD, "wq", torch.ones(5, 18)),
        (FIELD, "wq", torch.ones(6, 17)),
        (FIELD, "wq", torch.ones(6, 0)),
        (FIELD, "wk", torch.ones(18, 6)),
        (FIELD, "wk", None),
        (FIELD, "wv", torch.ones(6, 18, dtype=torch.int64)),
        (FIELD, "wr", torch.ones(6, 18, device="meta")),
        (FIELD, "heads", 0),
        (FIELD, "heads", 1.5),
        (FIELD, "scale", torch.tensor(1.0)),
        (PAIR, "w", torch.ones(5, 6)),
        (PAIR, "w", torch.ones(6, 0)),
        (PAIR, "b", torch.ones(5)),
        (PAIR, "b", None),
        (PAIR, "b", torch.ones(6, dtype=torch.complex64).conj().imag),
        (PAIR, "h", torch.ones(6, 1)),
    ],
)
def test_bad_arguments_are_named(case, name, value):
    with pytest.raises((ValueError, TypeError), match=f"^{name} "):
        case(case.arguments() | {name: value})
