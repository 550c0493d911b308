"""What only a real GPU can show. The other op tests run on it too, where there is one."""

import subprocess
import sys

import pytest
import torch
from op_cases import assert_matches_reference, each_case, each_dense_case, leaves
from optim_cases import each_rule, give, ours, sparse_gradient

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def forward_and_backward(case, arguments):
    results = case(arguments)
    gradients = torch.autograd.grad(results, leaves(arguments), [r.detach() for r in results])
    return [*(result.detach() for result in results), *gradients]


@each_case
def test_cuda_graph_replays_on_new_data(case):
    arguments = case.arguments((300, 7, 16), torch.float64, "cuda")
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forward_and_backward(case, arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        captured = forward_and_backward(case, arguments)

    for leaf in leaves(arguments):
        leaf.detach().normal_()
    graph.replay()
    for got, want in zip(captured, forward_and_backward(case, arguments), strict=True):
        torch.testing.assert_close(got.to_dense(), want.to_dense())


@each_case
def test_side_stream(case):
    arguments = case.arguments(device="cuda")
    forward_and_backward(case, arguments)  # Compiling would outlast the sleep below.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on another stream would run before its inputs change.
        torch.cuda._sleep(200_000_000)
        for leaf in leaves(arguments):
            leaf.detach().mul_(2)
        on_side = forward_and_backward(case, arguments)
    torch.cuda.synchronize()
    for got, want in zip(on_side, forward_and_backward(case, arguments), strict=True):
        torch.testing.assert_close(got.to_dense(), want.to_dense(), rtol=1e-4, atol=1e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_case
def test_tensors_on_another_gpu_than_the_current_one(case):
    assert_matches_reference(case, case.arguments(device="cuda:1"))


@each_case
@pytest.mark.parametrize("shape", [(4099, 7, 16), (301, 39, 10)], ids=str)
def test_repeats_agree(case, shape):
    """A race shows as a run that differs by more than the order of its atomic sums explains."""
    arguments = case.arguments(shape, torch.float64, "cuda")
    first = [x.to_dense() for x in forward_and_backward(case, arguments)]
    for _ in range(200):
        for got, want in zip(forward_and_backward(case, arguments), first, strict=True):
            assert (got.to_dense() - want).abs().max() <= 1e-10 * want.abs().max()


@each_rule
def test_repeated_updates_agree(rule):
    start = torch.randn(500, 16, dtype=torch.float64)
    gradient, results = sparse_gradient(start, 100_000), []
    for _ in range(200):
        weight = torch.nn.Parameter(start.cuda())
        give(gradient, weight)
        ours(rule, [weight]).step()
        results.append(weight.detach())
        torch.testing.assert_close(results[-1], results[0], rtol=1e-9, atol=1e-9)


@each_dense_case
def test_deterministic_mode_repeats_bit_for_bit(case):
    arguments = case.arguments((5000, 7, 16), device="cuda")
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (forward_and_backward(case, arguments) for _ in range(5))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize(
    "call",
    [
        "embedding_bag(t([[0, 7]]), weight)",
        "embedding_bag(t([0, 1]), weight, None, t([0, 3]))",
        "field_aware_products(t([[0, 7]]), weight)",
    ],
)
def test_bad_input_trips_a_device_side_assert(call):
    code = (
        "import torch, fastfm; t = lambda x: torch.tensor(x, device='cuda');"
        f"weight = t([[1.0, 1.0]] * 7); fastfm.ops.{call}.cpu()"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode != 0
    assert "fastfm: an id is out of range" in result.stdout + result.stderr
