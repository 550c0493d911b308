"""Tells when PyTorch is watching a call, and so must see ops rather than raw kernel launches."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.compiler import is_compiling
from torch.jit._trace import is_tracing

PLAIN = (Tensor, torch.nn.Parameter)


def is_exported() -> bool:
    """Whether the call is being written into a graph that must run without fastfm."""
    # Not is_exporting(), which torch 2.10 takes to be true under torch.compile as well.
    return torch.compiler._is_exporting_flag or is_tracing()


def is_watched(tensor: Tensor) -> bool:
    """Whether a compiler, a dispatch mode or a tensor subclass expects to see each op."""
    return is_compiling() or type(tensor) not in PLAIN or torch._C._len_torch_dispatch_stack() > 0


def is_recorded(tensor: Tensor) -> bool:
    """Whether a graph is being built, so that Python may not branch on a tensor's contents."""
    return is_compiling() or is_exported() or isinstance(tensor, FakeTensor)
