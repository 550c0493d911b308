"""Results and gradients of every op, against the reference in float64."""

import itertools
from functools import partial

import pytest
import torch
from op_cases import (
    CASES,
    DTYPES,
    FIELD_AWARE,
    assert_matches_reference,
    each_case,
    leaves,
    map_tensors,
    oracle_arguments,
)
from random_cases import LAYOUTS, relaid

from fastfm import reference


def supports(case, dtype):
    return not case.sparse or dtype.itemsize >= 4


each_case_and_dtype = pytest.mark.parametrize(
    ("case", "dtype"), [p for p in itertools.product(CASES, DTYPES) if supports(*p)], ids=str
)


@each_case_and_dtype
def test_dtypes(kernel, case, dtype):
    assert_matches_reference(case, case.arguments((5, 7, 10), dtype, kernel.device))


SHAPES = [
    (0, 3, 4),
    (1, 1, 1),
    (35, 2, 3),
    (2, 39, 17),
    (2, 3, 40),
    (2, 2, 130),
    (1, 200, 5),
    (1, 2, 256),
]


def takes_turn(case, turn):
    """The variants of one op share out its shapes, so that each shape still meets every op."""
    variants = [other for other in CASES if other.op == case.op]
    turns = min(len(variants), 3)
    return variants.index(case) % turns == turn % turns


@pytest.mark.parametrize(("case", "shape"), [*itertools.product(CASES, SHAPES)], ids=str)
def test_shapes(kernel, case, shape):
    if kernel.interpreted and not takes_turn(case, SHAPES.index(shape)):
        shape = 2, 3, 4  # The interpreter is slow, and another variant has this shape.
    if kernel.interpreted and case.op in FIELD_AWARE:
        shape = min(shape[0], 1 + 20 // shape[1]), min(shape[1], 39), shape[2]
    if kernel.backend == "triton":
        shape = case.within_triton_limits(shape)
    assert_matches_reference(case, case.arguments(shape, device=kernel.device))


@each_case_and_dtype
def test_every_tile_shape(cpp, case, dtype):
    for dim in [*range(1, 36), 47, 48, 49, 63, 64, 65, 97, 128, 129, 193, 209, 300]:
        assert_matches_reference(case, case.arguments((3, 3, dim), dtype))
    assert_matches_reference(
        case, case.arguments((2, 9 if case.op in FIELD_AWARE else 200, 256), dtype)
    )


@each_case
@pytest.mark.parametrize("count", [1, 2, 5])
def test_batches_that_span_threads(cpp, case, count, threads):
    threads(count)
    assert_matches_reference(case, case.arguments((1500, 6 if case.op in FIELD_AWARE else 13, 20)))


@pytest.mark.parametrize("case", [c for c in CASES if c.looks_up], ids=str)
def test_table_larger_than_the_caches(cpp, case, threads):
    """Turns prefetching on, and pushes rows out of the merge's cache."""
    threads(2)
    arguments = case.arguments((3000, 6, 4) if case.op in FIELD_AWARE else (3000, 20, 24))
    arguments.pop("field_starts", None)
    rows = 50_000
    arguments["ids"] = torch.randint_like(arguments["ids"], rows)
    for name in {"weight", "linear"} & set(arguments):
        arguments[name] = torch.randn(rows, arguments[name].shape[1], requires_grad=True)
    assert_matches_reference(case, arguments)


@each_case
def test_gradcheck(kernel, case):
    arguments = case.arguments((3, 3, 2), torch.float64, kernel.device)
    names = [name for name, v in arguments.items() if torch.is_tensor(v) and v.requires_grad]

    def function(*inputs):
        # gradcheck wants dense gradients.
        inputs = map(Densify.apply, inputs)
        return tuple(case(arguments | dict(zip(names, inputs, strict=True))))

    assert torch.autograd.gradcheck(
        function, leaves(arguments), fast_mode=kernel.interpreted, nondet_tol=1e-12
    )


class Densify(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad.to_dense())


def expanded(tensor):
    return tensor[:1].expand_as(tensor) if tensor.is_floating_point() else tensor


@each_case
@pytest.mark.parametrize("layout", [*LAYOUTS, expanded])
def test_strides(fused, poisoned_memory, case, layout):
    arguments = map_tensors(partial(relaid, layout), case.arguments(device=fused.device))
    assert_matches_reference(case, arguments)


@each_case
def test_each_gradient_alone(fused, poisoned_memory, case):
    arguments = case.arguments(device=fused.device)
    inputs = leaves(arguments)
    for wanted in inputs:
        for leaf in inputs:
            leaf.requires_grad_(leaf is wanted)

        # Results that do not depend on the one leaf stay out of the backward.
        def summed(arguments, module=None):
            results = case(arguments, module) if module else case(arguments)
            return [sum(result.reshape(len(result), -1).sum(1) for result in results)]

        assert_matches_reference(summed, arguments)


@each_case
def test_nan_stays_in_its_sample(target, case):
    arguments = case.arguments((4, 3, 5), device=target.device)
    name = "x" if "x" in arguments else "values"
    if name not in arguments:
        arguments[name] = torch.ones(arguments["ids"].shape, device=target.device)
    first = slice(arguments["offsets"][1]) if "offsets" in arguments else 0
    arguments[name].detach()[first] = torch.nan
    for got, want in zip(
        case(arguments), case(oracle_arguments(arguments), reference), strict=True
    ):
        assert got[1:].isfinite().all()
        assert torch.equal(got.isnan().cpu(), want.isnan())


@each_case
def test_cpu_results_repeat_bit_for_bit(cpp, case, threads):
    threads(3)
    arguments = case.arguments((2000, 9, 10))

    def run():
        results = case(arguments)
        gradients = torch.autograd.grad(results, leaves(arguments), results)
        return [*results, *(g._values() if g.is_sparse else g for g in gradients)]

    first = run()
    for _ in range(3):
        assert all(map(torch.equal, first, run()))


@each_case
def test_deterministic_mode(fused, case):
    torch.use_deterministic_algorithms(True)
    try:
        assert_matches_reference(case, case.arguments((40, 3, 5), device=fused.device))
    finally:
        torch.use_deterministic_algorithms(False)
