"""Each update rule, on every back end."""

import pytest
import torch
from op_cases import DTYPES
from optim_cases import RULES, assert_same, each_rule, give, ours, sparse_gradient, twins
from torch import nn

import fastfm
from fastfm import optim


def run_sparse(rule, weight, exact, entries, steps, used_rows=None):
    optimizers = ours(rule, [weight]), RULES[rule][1]([exact], lr=0.05)
    for _ in range(steps):
        give(sparse_gradient(weight, entries, used_rows), weight, exact)
        for optimizer in optimizers:
            optimizer.step()


@each_rule
def test_fifty_steps_on_ids_with_many_repeats(target, rule):
    weight, exact = twins(40, 5, dtype=torch.float32, device=target.device)
    start = exact.detach().clone()
    run_sparse(
        rule, weight, exact, entries=60, steps=10 if target.interpreted else 50, used_rows=30
    )
    assert_same(weight, exact, 2e-5)
    assert torch.equal(weight[30:].cpu().double(), start[30:])
    assert bool(target.launches) == (target.backend != "reference")


@each_rule
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_width_and_dtype(kernel, rule, dtype):
    few = [1, 3, 16, 40, 130]
    for dim in few if kernel.backend == "triton" else [*range(1, 36), 48, 64, 65, 97, 130, 257]:
        weight, exact = twins(9, dim, dtype=dtype, device=kernel.device)
        run_sparse(rule, weight, exact, entries=12, steps=2)
        assert_same(weight, exact, 16 * torch.finfo(dtype).eps)


@each_rule
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("rows", "dim"), [(50_000, 6), (5000, 70)])
def test_gradients_that_span_threads(cpp, rule, count, threads, rows, dim):
    threads(count)
    weight, exact = twins(rows, dim)
    run_sparse(rule, weight, exact, entries=rows * 7 // 5, steps=2)
    assert_same(weight, exact)


@pytest.mark.parametrize("limit", [None, 1.0])
def test_wide_rows_are_summed_before_clipping_and_their_gradient_is_left_as_it_was(cpp, limit):
    weight, exact = twins(9, 70)
    gradient = sparse_gradient(weight, 30)
    give(gradient, weight)
    optim.SGD([weight], lr=1, max_grad_norm=limit).step()
    dense = gradient.to_dense()
    assert_same(weight, exact - dense / (dense.norm() if limit else 1), 1e-7)
    assert torch.equal(weight.grad._values(), gradient._values())


def test_cpu_updates_have_the_same_bits_for_any_number_of_threads(cpp, threads):
    results = []
    for count in 1, 2, 5:
        threads(count)
        torch.manual_seed(0)
        weight, exact = twins(5000, 4, dtype=torch.float32)
        run_sparse("adam", weight, exact, entries=70_000, steps=1)
        results.append(weight)
    assert all(torch.equal(results[0], other) for other in results)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"weight_decay": 0.1, "maximize": True}),
        ("Adagrad", {}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "eps": 0.1}),
        ("Adagrad", {"weight_decay": 0.1, "maximize": True}),
        ("Adam", {}),
        ("Adam", {"betas": (0.0, 0.5), "eps": 0.1, "weight_decay": 0.1, "maximize": True}),
        ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("sparse", [False, True])
def test_options_and_defaults_are_torchs(target, name, options, sparse):
    """A sparse gradient that has every row is the dense one."""
    shapes = [(3,), (5, 7), (2, 3, 4), (33, 100)] + [(), (0, 2)] * (not sparse)
    weights, exact = zip(*(twins(*s, device=target.device) for s in shapes), strict=True)
    optimizers = (
        getattr(optim, name)(weights, **options),
        getattr(torch.optim, name)(exact, **options),
    )
    for _ in range(4):
        for weight, other in zip(weights, exact, strict=True):
            give(torch.randn_like(other), other)
            give(other.grad.to_sparse(1) if sparse else other.grad, weight)
        for optimizer in optimizers:
            optimizer.step()
    for weight, other in zip(weights, exact, strict=True):
        assert_same(weight, other, 1e-12)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rowwise_on_dense_gradients(target, dtype):
    for shape in (7,), (5, 20), (3, 2, 70):
        weight, exact = twins(*shape, dtype=dtype, device=target.device)
        optimizers = ours("rowwise", [weight]), RULES["rowwise"][1]([exact], lr=0.05)
        for _ in range(2):
            give(torch.randn(shape).to(dtype), weight, exact)
            for optimizer in optimizers:
                optimizer.step()
        assert_same(weight, exact, 16 * torch.finfo(dtype).eps)
        assert optimizers[0].state[weight]["sum"].shape == shape[:1]


@each_rule
def test_a_sparse_gradient_decays_only_its_own_rows_and_each_once(target, rule):
    weight, exact = twins(4, 3, device=target.device)
    rows, zeros = torch.tensor([[2, 0, 2]]), torch.zeros(3, 3)
    give(torch.sparse_coo_tensor(rows, zeros, (4, 3), check_invariants=True), weight)
    give((0.5 * exact.detach() * torch.tensor([[1], [0], [1], [0]])).to_sparse(1), exact)
    ours(rule, [weight], weight_decay=0.5).step()
    RULES[rule][1]([exact], lr=0.05).step()
    assert_same(weight, exact)


@each_rule
def test_an_empty_gradient_counts_as_a_step(target, rule):
    weight, exact = twins(4, 3, device=target.device)
    optimizer = ours(rule, [weight])
    give(sparse_gradient(weight, 0), weight)
    optimizer.step()
    assert_same(weight, exact, 0)
    assert rule == "sgd" or optimizer.state[weight]["step"] == 1


def test_a_gradient_that_is_sparse_in_every_axis(target):
    weight, exact = twins(4, 5, device=target.device)
    index = torch.tensor([[1, 1], [0, 4], [3, 3], [2, 0]])
    for table, kind in (weight, optim.Adagrad), (exact, torch.optim.Adagrad):
        table.gather(1, index.to(table.device), sparse_grad=True).square().sum().backward()
        kind([table]).step()
    assert_same(weight, exact)


@each_rule
def test_strided_parameters_and_gradients(target, rule):
    exact = twins(6, 4)[1]
    weight = nn.Parameter(exact.detach().T.contiguous().T.to(target.device))
    for table, kind in zip((weight, exact), RULES[rule], strict=True):
        ids = torch.tensor([1, 9, 5, 9, 1], device=table.device)[::2]
        nn.functional.embedding(ids, table, sparse=True).sum().backward()
        kind([table], lr=0.05).step()
    assert_same(weight, exact)


def test_16_bit_parameters_keep_their_state_in_float32(target):
    """In float16, the square of this gradient is 0."""
    weight = nn.Parameter(torch.zeros(3, dtype=torch.float16, device=target.device))
    weight.grad = torch.full_like(weight, 1e-4)
    optimizer = optim.Adam([weight], lr=0.125)
    for _ in range(2):
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert weight.tolist() == [-0.25] * 3


def test_a_models_tables_share_one_merge(cpp):
    model = fastfm.FM([5, 7], sparse=True)
    model(torch.tensor([[1, 2], [1, 3]])).sum().backward()
    optim.Adam(model.parameters()).step()
    assert cpp.launches.count("merge_rows") == 1


@each_rule
def test_deterministic_mode(fused, rule):
    weight, exact = twins(20, 5, device=fused.device)
    torch.use_deterministic_algorithms(True)
    try:
        run_sparse(rule, weight, exact, entries=100, steps=2)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(weight, exact)
