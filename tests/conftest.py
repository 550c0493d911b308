import os
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

import fastfm
from fastfm.ops import cpu

HAS_CUDA = torch.cuda.is_available()
if not HAS_CUDA:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.
# Idle threads that spin would starve the other test processes.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile("fuzz")  # for random_cases.py

if "libasan" in os.environ.get("LD_PRELOAD", ""):
    assert "sanitize" in cpu.kernels.__file__, "these tests must import the sanitized build"

CPP = [f"cpp-{isa}" for isa in cpu.SUPPORTED_ISAS]
TRITON = ["triton-cuda" if HAS_CUDA else "triton-interpreter"] if find_spec("triton") else []


class Target:
    """A back end under test. `launches` records the kernels that really ran."""

    def __init__(self, name):
        self.name, self.launches = name, []

    @property
    def backend(self):
        return self.name.split("-")[0]

    @property
    def device(self):
        return "cuda" if self.name == "triton-cuda" else "cpu"

    @property
    def interpreted(self):
        return self.name == "triton-interpreter"


class Recorded:
    def __init__(self, module, launches):
        self.module, self.launches = module, launches

    def __getattr__(self, name):
        if name.endswith(("forward", "backward", "updates", "merge_rows")):
            self.launches.append(name)
        return getattr(self.module, name)


def use_target(name, monkeypatch):
    target = Target(name)
    if target.backend == "cpp":
        monkeypatch.setattr(cpu, "kernels", Recorded(cpu.load(name[4:]), target.launches))
    elif target.backend == "triton":
        from fastfm.ops import gpu

        launch = gpu.launch

        def recorded_launch(kernel, *arguments, **keywords):
            target.launches.append(kernel.fn.__name__)
            launch(kernel, *arguments, **keywords)

        monkeypatch.setattr(gpu, "launch", recorded_launch)
    with fastfm.use_backend(target.backend):
        yield target


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Fresh results hold garbage, so that an element that a kernel skips shows."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*arguments, **keywords):
        tensor = new_empty(*arguments, **keywords)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else -7)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture(params=CPP + TRITON)
def kernel(request, monkeypatch, poisoned_memory):
    """Each instruction set and Triton. The test fails unless a kernel ran."""
    for target in use_target(request.param, monkeypatch):
        yield target
        assert target.launches


@pytest.fixture(params=CPP)
def cpp(request, monkeypatch, poisoned_memory):
    for target in use_target(request.param, monkeypatch):
        yield target
        assert target.launches


@pytest.fixture(params=CPP[:1] + TRITON)
def fused(request, monkeypatch):
    """Each back end once, for what happens above the kernels."""
    for target in use_target(request.param, monkeypatch):
        yield target
        assert target.launches


@pytest.fixture(params=CPP[:1] + TRITON * HAS_CUDA)
def cpp_or_gpu(request, monkeypatch):
    """The same, for what would take minutes in the interpreter and show nothing new."""
    for target in use_target(request.param, monkeypatch):
        yield target
        assert target.launches


@pytest.fixture(params=[*CPP, *TRITON, "reference"])
def target(request, monkeypatch, poisoned_memory):
    """Every back end, the reference too."""
    yield from use_target(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """torch.set_num_threads, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
