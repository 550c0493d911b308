"""The ops under torch.compile, torch.export and other tracers."""

import pytest
import torch
from op_cases import CASES, assert_matches_reference, each_case, each_dense_case, map_tensors
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import fastfm


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@each_dense_case
def test_fullgraph(fused, case):
    compiled = torch.compile(case, fullgraph=True, backend="aot_eager")
    assert_matches_reference(case, case.arguments(device=fused.device), compiled)


@pytest.mark.parametrize("case", [c for c in CASES if not c.sparse][::4], ids=str)
def test_inductor(fused, case):
    compiled = torch.compile(case, fullgraph=True, dynamic=True)
    for batch in (5, 9):
        assert_matches_reference(case, case.arguments((batch, 4, 6), device=fused.device), compiled)


@each_dense_case
def test_a_new_batch_size_compiles_nothing(fused, case):
    counter = CompileCounter()
    compiled = torch.compile(case, fullgraph=True, dynamic=True, backend=counter)
    for batch in (11, 2, 17):
        assert_matches_reference(case, case.arguments((batch, 4, 6), device=fused.device), compiled)
    assert counter.frame_count == 1


@pytest.mark.parametrize("case", [c for c in CASES if c.sparse], ids=str)
def test_sparse_gradients_break_the_graph_cleanly(fused, case):
    compiled = torch.compile(case, backend="aot_eager")
    assert_matches_reference(case, case.arguments(device=fused.device), compiled)


def test_a_compiled_function_follows_the_forced_back_end():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(fastfm.ops.bi_interaction, fullgraph=True, backend=backend)
    compiled(torch.ones(2, 3, 4))
    with fastfm.use_backend("reference"):
        compiled(torch.ones(2, 3, 4))
    assert ["fastfm" in code for code in graphs] == [True, False]


class RecordOurOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastfm":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@each_dense_case
def test_opcheck(fused, case):
    with RecordOurOps() as recorder:
        sum(result.sum() for result in case(case.arguments(device=fused.device))).backward()
    (forward, inputs), (backward, backward_inputs) = recorder.calls
    torch.library.opcheck(forward, inputs)
    torch.library.opcheck(
        backward, [x.detach() if torch.is_tensor(x) else x for x in backward_inputs]
    )


@each_case
def test_fake_tensors(case):
    arguments = case.arguments()
    expected = [result.shape for result in case(arguments)]
    with FakeTensorMode() as mode:
        assert [r.shape for r in case(map_tensors(mode.from_tensor, arguments))] == expected


class Call(torch.nn.Module):
    """The case as a module of its tensors."""

    def __init__(self, case, arguments):
        super().__init__()
        self.case = case
        self.options = {k: v for k, v in arguments.items() if not torch.is_tensor(v)}
        self.names = [name for name in arguments if name not in self.options]

    def tensors(self, arguments):
        return tuple(arguments[name].detach() for name in self.names)

    def forward(self, *tensors):
        return tuple(self.case(self.options | dict(zip(self.names, tensors, strict=True))))


@each_case
@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_standard_ops_and_still_checks_ids(case, strict):
    arguments = case.arguments()
    module = Call(case, arguments)
    program = torch.export.export(module, module.tensors(arguments), strict=strict)
    assert "torch.ops.fastfm" not in program.graph_module.code
    exported = program.module()
    torch.testing.assert_close(exported(*module.tensors(arguments)), tuple(case(arguments)))

    for name in {"ids", "offsets"} & set(arguments):
        bad = arguments[name].clone()
        bad[0] = -1
        with pytest.raises(IndexError):
            exported(*module.tensors(arguments | {name: bad}))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@each_case
def test_jit_trace_records_the_computation(case):
    arguments = case.arguments()
    module = Call(case, arguments)
    traced = torch.jit.trace(module, module.tensors(arguments))
    other = map_tensors(lambda x: torch.randn_like(x) if x.is_floating_point() else x, arguments)
    if "offsets" in other:
        other["offsets"] = torch.zeros_like(other["offsets"])
        other["offsets"][-1] = len(other["ids"])
        other["ids"] = torch.zeros_like(other["ids"])
    torch.testing.assert_close(traced(*module.tensors(other)), tuple(case(other)))
