"""The lookups' edges: empty bags, padding, repeats, and sizes past 32 bits."""

import mmap

import pytest
import torch
from op_cases import CASES, assert_matches_reference, leaves

from fastfm import ops

LOOKUPS = [case for case in CASES if case.looks_up]


def having(word):
    return pytest.mark.parametrize("case", [c for c in LOOKUPS if word in c.label], ids=str)


@having("ragged")
@pytest.mark.parametrize("offsets", [[0, 0, 2, 2, 2, 3, 3], [0, 0, 0], [0]], ids=str)
def test_empty_bags_give_zeros(target, case, offsets):
    arguments = case.arguments(device=target.device)
    with torch.device(target.device):
        arguments["offsets"] = torch.tensor(offsets)
        arguments["ids"] = torch.zeros(offsets[-1], dtype=torch.int64)
        if "values" in arguments:
            arguments["values"] = torch.randn(offsets[-1], requires_grad=True)
    assert_matches_reference(case, arguments)
    empty = arguments["offsets"].diff() == 0
    assert not any(result[empty].any() for result in case(arguments))


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("dim", [1, 10])
def test_short_bags_keep_to_themselves(target, mode, dim):
    """The CPU sums them as one stream, 64 ids at a time. Here bags end at and across its steps."""
    sizes = torch.tensor([0, 2, 62, 0, 0, 1, 130, 61, 0] + [1, 0, 2] * 20 + [0])
    offsets = torch.cat([sizes[:1], sizes.cumsum(0)])
    ids = torch.arange(int(sizes.sum()))
    weight = torch.randn(len(ids), dim)
    weight[[1, 64, 256]] = torch.tensor([[torch.inf], [torch.nan], [-torch.inf]])
    expected = torch.nn.functional.embedding_bag(ids, weight, offsets[:-1], mode=mode)
    ids, weight, offsets = (tensor.to(target.device) for tensor in (ids, weight, offsets))
    pooled = ops.embedding_bag(ids, weight, offsets=offsets, mode=mode)
    torch.testing.assert_close(pooled.cpu(), expected, equal_nan=True)


@pytest.mark.parametrize("op", [ops.embedding_bag, ops.lookup_bi_interaction])
def test_samples_without_fields_give_zeros(target, op):
    weight = torch.randn(3, 2, device=target.device, requires_grad=True)
    result = op(torch.zeros(4, 0, dtype=torch.int64, device=target.device), weight)
    pooled = result[0] if isinstance(result, tuple) else result
    pooled.sum().backward()
    assert pooled.tolist() == [[0, 0]] * 4
    assert not weight.grad.any()


@pytest.mark.parametrize("sparse", [False, True])
def test_each_occurrence_of_an_id_counts(target, sparse):
    weight = torch.tensor([[2.0], [3.0]], device=target.device, requires_grad=True)
    ids = torch.tensor([[0, 0, 1]] * 40, device=target.device)
    pairs, _ = ops.lookup_bi_interaction(ids, weight, sparse=sparse)
    pairs.sum().backward()
    assert pairs.tolist() == [[2 * 2 + 2 * 3 + 2 * 3]] * 40
    assert weight.grad.to_dense().tolist() == [[40 * 2 * 5], [40 * 4]]

    torch.optim.Adagrad([weight], lr=0.5).step()
    assert weight.tolist() == [[1.5], [2.5]]


@having("padding")
def test_padding_that_holds_nan_has_no_effect(target, case):
    arguments = case.arguments((9, 4, 6), device=target.device)

    def run():
        results = case(arguments)
        gradients = torch.autograd.grad(results, leaves(arguments), results)
        return [*results, *(gradient.to_dense() for gradient in gradients)]

    clean = run()
    for name in {"weight", "linear"} & set(arguments):
        arguments[name].detach()[arguments["padding_idx"]] = torch.nan
    torch.testing.assert_close(run(), clean)


def test_padding_ignores_its_value_and_may_count_from_the_end(target):
    with torch.device(target.device):
        weight = torch.tensor([[2.0], [4.0], [9.0]], requires_grad=True)
        ids, values = (
            torch.tensor([[0, 2, 1]]),
            torch.tensor([[1, torch.nan, 1]], requires_grad=True),
        )
    mean = ops.embedding_bag(ids, weight, values, mode="mean", padding_idx=-1)
    mean.sum().backward()
    assert mean.item() == 3
    assert weight.grad.tolist() == [[0.5], [0.5], [0]]
    assert values.grad.tolist() == [[1, 0, 2]]


@pytest.mark.parametrize("case", LOOKUPS, ids=str)
def test_ids_edited_before_the_backward_raise(fused, case):
    arguments = case.arguments(device=fused.device)
    results = case(arguments)
    arguments["ids"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        results[0].sum().backward()


@having("sparse")
def test_ids_edited_after_the_backward_leave_the_gradient(target, case):
    arguments = case.arguments(device=target.device)
    case(arguments)[0].sum().backward()
    before = arguments["weight"].grad.to_dense()
    arguments["ids"].zero_()
    torch.testing.assert_close(arguments["weight"].grad.to_dense(), before)


@having("sparse")
def test_sparse_gradients_accumulate(fused, case):
    arguments = case.arguments(device=fused.device)

    def backward():
        sum(result.sum() for result in case(arguments)).backward()
        return [leaf.grad.to_dense().clone() for leaf in leaves(arguments)]

    once = backward()
    torch.testing.assert_close(backward(), [2 * gradient for gradient in once])
    assert arguments["weight"].grad.is_sparse


def test_only_the_linear_term_used(target):
    with torch.device(target.device):
        weight, linear = (torch.ones(3, k, requires_grad=True) for k in (4, 1))
        ids = torch.tensor([[0, 2], [2, 2]])
    ops.lookup_bi_interaction(ids, weight, linear=linear)[1].sum().backward()
    assert weight.grad is None
    assert linear.grad.tolist() == [[1], [0], [3]]


@pytest.mark.parametrize("values_dtype", [torch.float16, torch.bfloat16, torch.float64])
@having("values")
def test_values_of_another_dtype(fused, case, values_dtype):
    arguments = case.arguments(device=fused.device)
    arguments["values"] = arguments["values"].detach().to(values_dtype).requires_grad_()
    results = case(arguments)
    (got,) = torch.autograd.grad(results, arguments["values"], results)

    arguments["values"] = arguments["values"].detach().float().requires_grad_()
    expected = case(arguments)
    (want,) = torch.autograd.grad(expected, arguments["values"], expected)
    torch.testing.assert_close(results, expected)
    torch.testing.assert_close(got, want.to(values_dtype))


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_table_past_2_to_the_31_elements(fused, index_dtype):
    rows, dim = 2**25 + 3, 64
    if fused.device == "cuda":
        weight = torch.empty(rows, dim, device="cuda")
    else:
        # Pages that nothing touches take no memory.
        weight = torch.frombuffer(mmap.mmap(-1, 4 * rows * dim), dtype=torch.float32).view(-1, dim)
    weight[1], weight[-1] = 2, 3
    ids = torch.tensor([[1, rows - 1]], dtype=index_dtype, device=fused.device)
    pairs, _ = ops.lookup_bi_interaction(ids, weight.requires_grad_(), sparse=True)
    gradient = torch.autograd.grad(pairs.sum(), weight)[0].coalesce()
    assert pairs.tolist() == [[6] * dim]
    assert gradient.indices().tolist() == [[1, rows - 1]]
    assert gradient.values().tolist() == [[3] * dim, [2] * dim]


def test_rows_past_2_to_the_32_stay_apart(fused):
    weight = torch.ones(1, 2, device=fused.device).expand(2**33, 2).requires_grad_()
    ids = torch.tensor([[5, 2**32 + 5, 5]], device=fused.device)
    (gradient,) = torch.autograd.grad(ops.embedding_bag(ids, weight, sparse=True).sum(), weight)
    assert gradient.coalesce().indices().tolist() == [[5, 2**32 + 5]]
    assert gradient.coalesce().values().tolist() == [[2, 2], [1, 1]]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_batch_past_65535(fused, case):
    # The interpreter would take minutes; test_triton.py checks its grid instead.
    batch = 70 if fused.interpreted else 70_000
    assert_matches_reference(case, case.arguments((batch, 2, 3), torch.float64, fused.device))
