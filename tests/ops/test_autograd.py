"""The ops under autograd's modes, threads and processes."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from op_cases import CASES, assert_matches_reference, each_case, each_dense_case, leaves
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fastfm
from fastfm.bench.timing import peak_bytes


def dense_gradients(results, arguments, upstream=None, **keywords):
    gradients = torch.autograd.grad(results, leaves(arguments), upstream, **keywords)
    return [gradient.to_dense() for gradient in gradients]


@each_case
def test_stride_0_upstream_gradient(fused, case):
    arguments = case.arguments(device=fused.device)
    results = case(arguments)
    summed = dense_gradients(sum(r.sum() for r in results), arguments, retain_graph=True)
    ones = [torch.ones_like(result) for result in results]
    torch.testing.assert_close(summed, dense_gradients(results, arguments, ones))


@each_case
def test_results_edited_in_place_and_two_backwards(fused, case):
    arguments = case.arguments(device=fused.device)
    upstream = [torch.randn_like(result) for result in case(arguments)]
    kept = [gradient.clone() for gradient in upstream]
    expected = dense_gradients(case(arguments), arguments, upstream)

    results = case(arguments)
    for result in results:
        result += 1
    for _ in range(2):
        got = dense_gradients(results, arguments, upstream, retain_graph=True)
        torch.testing.assert_close(got, expected)
    assert all(map(torch.equal, upstream, kept))


@each_case
def test_update_between_forward_and_backward_raises(fused, case):
    arguments = case.arguments(device=fused.device)
    results = case(arguments)
    with torch.no_grad():
        leaves(arguments)[0].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        results[0].sum().backward()


@each_case
def test_higher_derivatives_raise(fused, case):
    arguments = case.arguments(device=fused.device)
    with pytest.raises(RuntimeError, match="create_graph"):
        dense_gradients(case(arguments)[0].sum(), arguments, create_graph=True, allow_unused=True)

    name = "x" if "x" in arguments else "weight"
    with torch.no_grad(), forward_ad.dual_level():
        primal = arguments[name].detach()
        arguments[name] = forward_ad.make_dual(primal, torch.ones_like(primal))
        with pytest.raises(NotImplementedError, match="jvp"):
            case(arguments)


@each_case
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(fused, case, mode):
    arguments = case.arguments(device=fused.device)
    expected = case(arguments)
    with mode():
        results = case(arguments)
    assert not any(result.requires_grad for result in results)
    assert all(map(torch.equal, results, expected))


@each_case
def test_autocast_changes_nothing(fused, case):
    with torch.autocast(fused.device, torch.bfloat16):
        assert_matches_reference(case, case.arguments(device=fused.device))


@each_case
def test_activation_checkpointing(fused, case):
    def recomputed(arguments):
        return checkpoint(case, arguments, use_reentrant=False)

    assert_matches_reference(case, case.arguments(device=fused.device), recomputed)


@each_case
def test_the_backward_keeps_the_back_end_of_its_forward(fused, case):
    results = case(case.arguments(device=fused.device))
    fused.launches.clear()
    with fastfm.use_backend("reference"):
        results[0].sum().backward()
    assert fused.launches


@each_dense_case
def test_other_devices_get_the_reference(case):
    arguments = case.arguments()
    shapes = [result.shape for result in case(arguments)]
    on_meta = {k: v.to("meta") if torch.is_tensor(v) else v for k, v in arguments.items()}
    assert [result.shape for result in case(on_meta)] == shapes


def test_a_forced_back_end_stays_in_its_thread():
    x = torch.ones(1, 2, 3, requires_grad=True)

    def node():
        pairs = fastfm.ops.bi_interaction(x)
        return pairs.grad_fn.name()

    with fastfm.use_backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(node).result() == "BiInteractionBackward"
        assert node() != "BiInteractionBackward"
    assert node() == "BiInteractionBackward"


def test_python_threads_at_once(cpp, threads):
    threads(2)
    jobs = [(case, case.arguments((900, 9, 16))) for case in CASES]
    with ThreadPoolExecutor(4) as pool:
        done = list(pool.map(lambda job: assert_matches_reference(*job), jobs))
    assert len(done) == len(CASES)


def test_after_a_fork(threads):
    """The child keeps torch's thread count of 2, which would hang it in the parent's pool."""
    threads(2)
    ids, weight = torch.randint(50, (5000, 20)), torch.randn(50, 4, requires_grad=True)

    def run():
        pairs, _ = fastfm.ops.lookup_bi_interaction(ids, weight)
        return pairs.detach().numpy()

    expected = run()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int((run() != expected).any())), daemon=True
    )
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_the_fused_lookup_never_builds_its_embeddings(fused):
    batch, fields, dim = (16, 64, 32) if fused.interpreted else (512, 64, 64)
    ids = torch.randint(4, (batch, fields), device=fused.device)
    weight = torch.randn(4, dim, device=fused.device, requires_grad=True)

    def step():
        fastfm.ops.lookup_bi_interaction(ids, weight)[0].sum().backward()

    step()
    assert 0 < peak_bytes(step, weight.device) < batch * fields * dim * 4 / 2


def test_import_loads_only_torch_and_the_extension():
    code = "import sys, fastfm; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "torch" in loaded
    assert not loaded & {"triton", "sklearn", "pyarrow", "torch._dynamo"}
