"""Loads the build of the C++ kernels that suits this processor."""

import ctypes
import os
from importlib import import_module
from types import ModuleType

import torch

from fastfm.tracing import is_watched

SUPPORTED_ISAS: list[str] = import_module("fastfm._cpu_baseline").supported_isas()


def load(isa: str) -> ModuleType:
    """The kernels for one instruction set, running on torch's thread pool."""
    if isa not in SUPPORTED_ISAS:
        raise ValueError(f"FASTFM_ISA is {isa!r}, but this processor runs only {SUPPORTED_ISAS}")
    module = import_module(f"fastfm._cpu_{isa}")
    library = ctypes.CDLL(torch._C.__file__)
    pool = library.torch_parallel_for, library.torch_get_num_threads
    module.use_torch_threads(*(ctypes.cast(function, ctypes.c_void_p).value for function in pool))
    return module


ISA = os.environ.get("FASTFM_ISA", "").lower() or SUPPORTED_ISAS[0]
kernels = load(ISA)


def prefer_huge_pages(table: torch.Tensor) -> None:
    """Call before first writing to a table. Lookups in a large one wait mostly on page walks."""
    if table.is_cpu and not is_watched(table) and table.is_contiguous():
        kernels.prefer_huge_pages(table, table.nbytes)
