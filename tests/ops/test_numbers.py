"""Inputs on which the sum-square form, or sums in 16 bits, go wrong."""

import itertools

import pytest
import torch

from fastfm import ops, reference


def direct(x):
    return ops.bi_interaction(x[None])


def looked_up(x):
    return ops.lookup_bi_interaction(torch.arange(len(x), device=x.device)[None], x)[0]


def ragged(x):
    ids, offsets = torch.arange(len(x)), torch.tensor([0, len(x)])
    return ops.lookup_bi_interaction(ids.to(x.device), x, None, offsets.to(x.device))[0]


def gated(x):
    return ops.gated_fm(x[None], x.new_ones(1, len(x)))


def excited(x):
    shut, gate = x.new_zeros(len(x), 1), x.new_ones(1, len(x))
    return ops.se_fm(x[None], shut.T, shut, gate_bias=gate)


each_way = pytest.mark.parametrize("pairs_of", [direct, looked_up, ragged, gated, excited])


@each_way
@pytest.mark.parametrize(
    ("fields", "dtype", "right"),
    [
        ([1e4, 1e-4], torch.float32, 1),
        ([8.0] * 39, torch.float16, 47_424),
        ([300, 0.01], torch.float16, 3),
        ([16, 0.03], torch.bfloat16, 0.48),
    ],
)
def test_pairs_do_not_cancel_or_overflow(target, pairs_of, fields, dtype, right):
    x = torch.tensor(fields, dtype=dtype, device=target.device)[:, None]
    assert pairs_of(x).item() == pytest.approx(right, rel=2 * torch.finfo(dtype).eps)


@each_way
@pytest.mark.parametrize("position", [0, 1, 5])
def test_gradients_do_not_cancel(target, pairs_of, position):
    fields = [1e-4, 0, 0, 0, 0]
    fields.insert(position, 1e4)
    x = torch.tensor(fields, device=target.device)[:, None].requires_grad_()
    pairs_of(x).sum().backward()
    right = [1e-4 if i == position else 1e4 for i in range(6)]
    assert x.grad[:, 0].tolist() == pytest.approx(right, rel=1e-6)


@pytest.mark.parametrize("offsets", [None, torch.arange(8)])
def test_a_bag_of_one_has_exactly_no_pairs(target, offsets):
    shape = (7, 1) if offsets is None else (7,)
    with torch.device(target.device):
        weight = torch.randn(3, 19, requires_grad=True)
        values = torch.randn(shape, requires_grad=True)
        ids = torch.randint(3, shape)
    offsets = None if offsets is None else offsets.to(target.device)
    pairs, _ = ops.lookup_bi_interaction(ids, weight, values, offsets)
    pairs.backward(torch.randn_like(pairs))
    assert not any(tensor.any() for tensor in (pairs, weight.grad, values.grad))


def test_one_field_has_exactly_no_pairs(target):
    x = torch.randn(3, 1, 19, device=target.device, requires_grad=True)
    pairs = ops.bi_interaction(x)
    pairs.backward(torch.randn_like(pairs))
    assert not pairs.any()
    assert not x.grad.any()


@pytest.mark.parametrize("op", [ops.embedding, ops.embedding_bag, ops.lookup_bi_interaction])
def test_many_hits_on_a_16_bit_row_round_once(target, op):
    hits = 600 if target.interpreted else 100_000
    with torch.device(target.device):
        weight = torch.full((2, 1), 0.5, dtype=torch.bfloat16, requires_grad=True)
        values = torch.full((hits // 2, 2), 0.3, requires_grad=True)
        ids = torch.zeros(hits // 2, 2, dtype=torch.int64)
    is_pairs = op is ops.lookup_bi_interaction
    result = op(ids, weight, values)
    (result[0] if is_pairs else result).sum().backward()
    upstream = 0.15 if is_pairs else 1
    assert weight.grad[:, 0].tolist() == pytest.approx([hits * 0.3 * upstream, 0], rel=2**-7)
    torch.testing.assert_close(values.grad, torch.full_like(values, 0.5 * upstream))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dim", [1, 2, 4, 8, 16])
def test_16_bit_conversions_match_torch_on_every_value(cpp, dtype, dim):
    table = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, dim)
    ids = torch.arange(len(table))[:, None]
    # These give ties, subnormals and overflow.
    for scale in (1, 1.5, 1 + 2**-8, 1 + 2**-11, 0.3, 2**-9, 1000.1):
        got = ops.embedding(ids, table, torch.full(ids.shape, float(scale)))[:, 0]
        want = (table.float() * scale).to(dtype)
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_the_reference_is_the_definition():
    """The oracle itself, against loops in Python."""
    weight, linear = torch.randn(5, 3).double(), torch.randn(5, 1).double()
    ids, values = torch.tensor([1, 0, 1, 2, 0, 1]), torch.randn(6).double()
    offsets, starts = torch.tensor([0, 3, 3, 3, 6]), torch.tensor([0, 2, 5])
    rows = [1, 0, 1, 4, 2, 3]
    bags = [[0, 1, 2], [], [], [3, 5]]  # Entry 4 is padding.
    keywords = {"padding_idx": 2, "field_starts": starts}

    pairs, first = reference.lookup_bi_interaction(
        ids, weight, values, offsets, linear=linear, **keywords
    )
    means = reference.embedding_bag(ids, weight, values, offsets, mode="mean", **keywords)
    zero = torch.zeros(3).double()
    for n, bag in enumerate(bags):
        terms = [values[j] * weight[rows[j]] for j in bag]
        products = (a * b for a, b in itertools.combinations(terms, 2))
        torch.testing.assert_close(pairs[n], sum(products, zero))
        torch.testing.assert_close(means[n], sum(terms, zero) / max(1, len(bag)))
        torch.testing.assert_close(
            first[n], sum((values[j] * linear[rows[j], 0] for j in bag), zero[0])
        )
