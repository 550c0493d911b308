"""Picks the back end that runs a call."""

import os
import threading
from importlib.util import find_spec

import torch
from torch import Tensor

from fastfm.ops.checks import FLOATS
from fastfm.tracing import is_exported, is_watched

BACKENDS = ("cpp", "triton", "reference")
HAS_TRITON = find_spec("triton") is not None


class _Forced(threading.local):
    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()


_forced = _Forced()


class use_backend:
    """Within `with use_backend(name):`, this thread's ops run on that back end or raise.

    `name` is "cpp", "triton" or "reference". A backward runs on the back end of its forward.
    """

    def __init__(self, name: str) -> None:
        if name not in BACKENDS:
            raise ValueError(f"the back end must be one of {BACKENDS}, not {name!r}")
        self.name = name

    def __enter__(self) -> None:
        _forced.names = (*_forced.names, self.name)

    def __exit__(self, *exception: object) -> None:
        _forced.names = _forced.names[:-1]


def forced_backends() -> tuple[str, ...]:
    return _forced.names


def choose_backend(tensor: Tensor, past_triton_limit: str | None = None) -> str:
    """The back end for an op whose inputs are on this tensor's device.

    `past_triton_limit` states the limit, if this call is too large for the op's Triton kernels.
    """
    if is_exported():
        return "reference"
    forced = _forced.names
    if not forced:
        if tensor.is_cpu:
            return "cpp"
        return "triton" if tensor.is_cuda and HAS_TRITON and not past_triton_limit else "reference"

    name = forced[-1]
    if name == "cpp" and not tensor.is_cpu:
        raise RuntimeError(f"the cpp back end needs CPU tensors, but these are on {tensor.device}")
    if name == "triton":
        if not HAS_TRITON:
            raise RuntimeError("the triton back end needs Triton, which is not installed")
        if past_triton_limit:
            raise RuntimeError(f"the triton back end takes at most {past_triton_limit}")
        if not (tensor.is_cuda or (tensor.is_cpu and os.environ.get("TRITON_INTERPRET") == "1")):
            raise RuntimeError(
                "the triton back end needs CUDA tensors, or CPU tensors and TRITON_INTERPRET=1, "
                f"but these are on {tensor.device}"
            )
    return name


def is_eager_cpp(x: Tensor) -> bool:
    """Whether a kernel that has only an eager C++ form may take x."""
    if is_watched(x) or not x.is_cpu or x.dtype not in FLOATS:
        return False
    return choose_backend(x) == "cpp" and not torch.is_autocast_enabled("cpu")
