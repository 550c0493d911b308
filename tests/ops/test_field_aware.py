"""What is particular to the field-aware ops. The shared tests cover the rest."""

import itertools

import pytest
import torch
from op_cases import CASES, FIELD_AWARE, assert_matches_reference, cases, leaves

from fastfm import ops, reference
from fastfm.bench.timing import peak_bytes

each_case = pytest.mark.parametrize("case", [c for c in CASES if c.op in FIELD_AWARE], ids=str)
each_op = pytest.mark.parametrize("op", [ops.field_aware_products, ops.field_aware_fm])


def test_the_reference_is_the_definition():
    weight, linear = torch.randn(6, 4, 3).double(), torch.randn(6, 1).double()
    rows, values = [5, 0, 2, 5], torch.randn(4).double()
    want = [
        values[i] * values[j] * weight[rows[i], j] @ weight[rows[j], i]
        for i, j in itertools.combinations(range(4), 2)
    ]
    inputs = torch.tensor([rows]), weight.flatten(1), values[None]
    torch.testing.assert_close(reference.field_aware_products(*inputs)[0], torch.stack(want))
    pairs, first = reference.field_aware_fm(*inputs, linear=linear)
    torch.testing.assert_close((pairs[0], first[0]), (sum(want), values @ linear[rows, 0]))


@pytest.mark.parametrize("dim", [2, 4, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_short_vectors_that_share_a_register(cpp, dim, dtype):
    (case,) = cases("field_aware_fm", "linear values padding")
    for fields in [*range(1, 19), 39]:
        assert_matches_reference(case, case.arguments((4, fields, dim), dtype))


@each_case
def test_every_count_of_fields(cpp_or_gpu, case):
    for fields in range(1, 7):
        assert_matches_reference(case, case.arguments((3, fields, 5), device=cpp_or_gpu.device))


def test_200_fields_of_256(cpp_or_gpu):
    (case,) = cases("field_aware_products", "values sparse")
    assert_matches_reference(case, case.arguments((1, 200, 256), device=cpp_or_gpu.device))


@each_case
@pytest.mark.parametrize("dim", [3, 4])
def test_a_fields_vector_for_itself_is_never_used(target, case, dim):
    fields = 5
    arguments = case.arguments((1, fields, dim), device=target.device)
    arguments.pop("field_starts", None)
    arguments["ids"] = torch.arange(fields, device=target.device)[None]
    own = torch.eye(len(arguments["weight"]), fields, dtype=torch.bool).repeat_interleave(dim, 1)
    arguments["weight"].detach()[own] = torch.nan
    results = case(arguments)
    gradients = [x.to_dense() for x in torch.autograd.grad(results, leaves(arguments), results)]
    assert all(x.isfinite().all() for x in (*results, gradients[0]))
    assert not gradients[0][own].any()


@each_op
def test_the_table_must_have_a_vector_for_each_field(op):
    with pytest.raises(ValueError, match=r"weight must have shape \[V, F \* K\], for the F = 3"):
        op(torch.zeros(2, 3).long(), torch.ones(7, 4))
    with pytest.raises(ValueError, match=r"ids must have shape \[B, F\] with F >= 1"):
        op(torch.zeros(2, 0).long(), torch.ones(7, 4))


def test_the_sum_never_builds_its_products(cpp_or_gpu):
    batch, fields = 512, 64
    ids = torch.randint(4, (batch, fields), device=cpp_or_gpu.device)
    weight = torch.randn(4, fields * 4, device=cpp_or_gpu.device, requires_grad=True)

    def step():
        ops.field_aware_fm(ids, weight)[0].sum().backward()

    step()
    assert 0 < peak_bytes(step, weight.device) < batch * fields * 4
