"""Measures time, peak memory and what the hardware can do."""

import ctypes
import gc
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch

from fastfm.ops.checks import sum_dtype

Run = Callable[[], object]

MIN_ROUNDS = 5


def reset_memory() -> None:
    """Gives back what the last case freed, then has malloc keep what the next one frees.

    Page faults would otherwise slow stock PyTorch by chance.
    """
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)


def _seconds(run: Run, device: torch.device) -> float:
    synchronize = torch.get_device_module(device.type).synchronize
    synchronize()
    start = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - start


def median_seconds(
    runs: Mapping[str, Run], device: torch.device, budget: float
) -> dict[str, float]:
    """Alternates the runs for about `budget` seconds, so that a noisy spell hits them all."""
    for run in runs.values():
        run()
    times: dict[str, list[float]] = {name: [] for name in runs}
    deadline, rounds = time.perf_counter() + budget, 0
    while rounds < MIN_ROUNDS or time.perf_counter() < deadline:
        for name, run in runs.items():
            times[name].append(_seconds(run, device))
        rounds += 1
    return {name: statistics.median(samples) for name, samples in times.items()}


def as_cuda_graph(run: Run) -> Run | None:
    """A replay of `run`, or None if it waits for the GPU and so cannot be captured."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            run()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return None
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        run()
    return graph.replay


def peak_bytes(run: Run, device: torch.device) -> int:
    """The most that torch has allocated during `run`, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    assert profile is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return max(accumulate(changes, initial=0))


@dataclass(frozen=True)
class Rates:
    """Per second. A copy counts the bytes read and the bytes written."""

    copied_bytes: float
    zeroed_bytes: float
    flops: float


def rate_meter(device: torch.device, dtype: torch.dtype) -> Callable[[], Rates]:
    """Returns a function that measures the rates, on buffers larger than any cache."""
    on_gpu = device.type == "cuda"
    source = torch.ones(1 << (28 if on_gpu else 26), device=device)
    target = torch.empty_like(source)
    side = 4096 if on_gpu else 512
    # On the CPU our kernels multiply 16-bit numbers as float32, and torch's may be far slower.
    matrix = torch.ones(side, side, device=device, dtype=dtype if on_gpu else sum_dtype(dtype))
    runs = {
        "copy": lambda: target.copy_(source),
        "zero": target.zero_,
        "mm": lambda: matrix @ matrix,
    }

    def measure_rates() -> Rates:
        seconds = median_seconds(runs, device, budget=0.1)
        return Rates(
            2 * source.nbytes / seconds["copy"],
            source.nbytes / seconds["zero"],
            2 * side**3 / seconds["mm"],
        )

    return measure_rates
