"""Replays a function of tensors as CUDA graphs, one for each shape that keeps coming."""

import warnings
from collections.abc import Callable, Hashable
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from fastfm.ops.backend import forced_backends

MAX_KNOWN_SHAPES = 1024
_CONSTANTS = (type(None), bool, int, float, str)


class Stage(Enum):
    """What the next call with a shape does. The first is plain: it compiles, and makes state."""

    REHEARSE = auto()
    CAPTURE = auto()
    STAY_PLAIN = auto()


class Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Any]
    output: Tensor


class Recorder:
    """The part that needs a GPU. Graphs share their memory, since only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    @staticmethod
    def suits(tensor: Tensor) -> bool:
        return tensor.is_cuda and not torch.cuda.is_current_stream_capturing()

    def rehearse(self, function: Callable[[], Tensor]) -> tuple[Tensor, bool]:
        """A real call on the capturing stream. Also says whether it waited for the GPU."""
        current, mode = torch.cuda.current_stream(self.device), torch.cuda.get_sync_debug_mode()
        self.stream.wait_stream(current)
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self.stream):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            caught.clear()  # torch warns that this mode is a prototype.
            try:
                output = function()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                current.wait_stream(self.stream)
        others = [warning for warning in caught if "synchronizing" not in str(warning.message)]
        for warning in others:
            warnings.warn_explicit(
                warning.message, warning.category, warning.filename, warning.lineno
            )
        return output, len(others) < len(caught)

    def capture(self, function: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Runs nothing. Each replay fills the returned tensor."""
        graph = torch.cuda.CUDAGraph()
        # A loader's thread may pin memory meanwhile, which the default mode would forbid.
        recording = torch.cuda.graph(graph, self.pool, self.stream, "thread_local")
        # If a capture fails, `recording` alone would not restore the stream.
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream), recording:
            output = function()
        return graph.replay, output


class GraphCache:
    """Each call of `run` has the effects of exactly one call of the function."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._recorder: Recorder | None
        self._reset(None)

    def __len__(self) -> int:
        return len(self._graphs)

    def suits(self, tensor: Tensor) -> bool:
        return self.limit > 0 and Recorder.suits(tensor)

    def run(
        self, function: Callable[..., Tensor], arguments: tuple[Any, ...], signature: object
    ) -> Tensor:
        """`signature` stands for all else that the function reads, at the same addresses."""
        leaves, layout = tree_flatten(arguments)
        devices = {leaf.device for leaf in leaves if isinstance(leaf, Tensor)}
        if len(devices) != 1 or not all(map(_can_be_replayed, leaves)):
            return function(*arguments)
        device = devices.pop()
        if (signature, device) != self._signature:
            self._reset((signature, device))
        key = str(layout), *map(_describe, leaves), *_modes(device.type)

        if key not in self._graphs:
            if len(self._stages) >= MAX_KNOWN_SHAPES:  # Ragged batches bring ever new ones.
                self._stages.clear()
            stage = self._stages.get(key)
            self._stages[key] = stage or Stage.REHEARSE
            if stage in (None, Stage.STAY_PLAIN) or len(self._graphs) == self.limit:
                return function(*arguments)
            recorder = self._recorder = self._recorder or Recorder(device)
            if stage is Stage.REHEARSE:
                output, waited = recorder.rehearse(partial(function, *arguments))
                self._stages[key] = Stage.STAY_PLAIN if waited else Stage.CAPTURE
                return output
            inputs = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            try:
                replay, output = recorder.capture(
                    partial(function, *tree_unflatten(inputs, layout))
                )
            except RuntimeError as error:
                # A capture runs nothing, so the call is still to be made.
                warnings.warn(f"fastfm: this step runs without a CUDA graph: {error}", stacklevel=3)
                self._stages[key], self._recorder = Stage.STAY_PLAIN, None
                return function(*arguments)
            self._graphs[key] = Graph(replay, inputs, output)

        graph = self._graphs[key]
        for kept, leaf in zip(graph.inputs, leaves, strict=True):
            if isinstance(leaf, Tensor):
                kept.copy_(leaf)
        graph.replay()
        return graph.output.clone()

    def _reset(self, signature: object) -> None:
        self._signature = signature
        self._graphs: dict[Hashable, Graph] = {}
        self._stages: dict[Hashable, Stage] = {}
        self._recorder = None


def _can_be_replayed(leaf: object) -> bool:
    if isinstance(leaf, Tensor):
        return leaf.layout is torch.strided and not (leaf.requires_grad or leaf.is_nested)
    return isinstance(leaf, _CONSTANTS)


def _describe(leaf: object) -> Hashable:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else (type(leaf), leaf)


def _modes(device_type: str) -> tuple[Hashable, ...]:
    return (
        torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.fp32_precision,
        forced_backends(),
    )
