"""Checkpoints of a sharded model, on torch.distributed.checkpoint.

A checkpoint is a folder. Each save writes a new folder inside it, and only then points the index
at that one, so a rank that dies midway leaves the last save whole.
"""

import io
import os
import shutil
from collections.abc import Mapping, Sequence
from functools import cache
from os import PathLike
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastfm.distributed.sharding import (
    SHARD,
    ShardedModel,
    checked_sharded,
    common_name,
    sharded_tables,
)
from fastfm.ops.cpu import prefer_huge_pages

FORMAT_VERSION = 1
INDEX, SAVE_PREFIX = "index.pt", "save-"


def save_checkpoint(
    path: str | PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    extra: Any = None,
) -> None:
    """Every rank calls it, with a folder that all can see. The first rank's `extra` is kept too."""
    write(Path(path), checked_sharded(model), {"model": model.state_dict()}, optimizer, extra)


def load_checkpoint(
    path: str | PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> Any:
    """Fills the model and the optimiser, on any number of ranks. Returns the saved `extra`."""
    return read(Path(path), checked_sharded(model), {"model": model.state_dict()}, optimizer)


StateDicts = Mapping[str, Mapping[str, Tensor]]


def write(
    path: Path, model: ShardedModel, weights: StateDicts, optimizer: Optimizer | None, extra: Any
) -> None:
    from torch.distributed.checkpoint.state_dict_saver import save

    ranks, states = model.ranks, _by_common_names(weights)
    folder = ranks.each(f"{SAVE_PREFIX}{uuid4().hex}")[0]
    index = {"format_version": FORMAT_VERSION, "folder": folder, "features": _features(model)}
    with ranks.together():
        index |= {"extra": extra, "optimizer": optimizer and _describe(model, optimizer)}
        contents = _loadable(index)
        states |= _optimizer_states(model, optimizer) if optimizer else {}
        path.mkdir(parents=True, exist_ok=True)
    _run(save, path / folder, model, states)
    with ranks.together():
        if ranks.rank == 0:
            with (partial := path / f"{INDEX}.partial").open("wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path / INDEX)
            _remove_saves(path, keep=folder)


def _by_common_names(weights: StateDicts) -> dict[str, dict[str, Tensor]]:
    return {part: {common_name(n): x for n, x in state.items()} for part, state in weights.items()}


def _parameters(model: ShardedModel) -> dict[str, Tensor]:
    return {common_name(name): parameter for name, parameter in model.named_parameters()}


def _optimizer_states(model: ShardedModel, optimizer: Optimizer) -> dict[str, dict[str, Tensor]]:
    states: dict[str, dict[str, Tensor]] = {}
    for name, parameter in _parameters(model).items():
        for slot, value in optimizer.state.get(parameter, {}).items():
            tensor = torch.as_tensor(value).to_dense()
            if _has_rows(name, tensor.shape) and len(tensor) != len(parameter):
                raise ValueError(f"cannot save the optimiser's {slot!r}, which is not by row")
            states.setdefault(f"optimizer.{slot}", {})[name] = tensor
    return states


def _loadable(index: dict[str, Any]) -> bytes:
    torch.save(index, file := io.BytesIO())
    try:
        torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    except UnpicklingError as error:
        raise TypeError("extra may hold only tensors, and Python's own plain types") from error
    return file.getvalue()


def remove(path: Path) -> None:
    """Only what a save wrote."""
    (path / INDEX).unlink(missing_ok=True)
    _remove_saves(path, keep=None)
    if path.is_dir() and not any(path.iterdir()):
        path.rmdir()


def _remove_saves(path: Path, keep: object) -> None:
    for folder in path.glob(SAVE_PREFIX + "[0-9a-f]" * 32):
        if folder.name != keep:
            shutil.rmtree(folder)


def read_index(path: Path) -> dict[str, Any]:
    try:
        index: dict[str, Any] = torch.load(path / INDEX, "cpu", weights_only=True)
        version = int(index["format_version"])
    except (EOFError, LookupError, RuntimeError, TypeError, UnpicklingError) as error:
        raise ValueError(f"{path} is damaged, or is no fastfm checkpoint") from error
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, which needs a newer fastfm")
    return index


def read(path: Path, model: ShardedModel, weights: StateDicts, optimizer: Optimizer | None) -> Any:
    """Fills the tensors of `weights` in place."""
    from torch.distributed.checkpoint.state_dict_loader import load

    states, parameters = _by_common_names(weights), _parameters(model)
    with model.ranks.together():
        index = read_index(path)
        entries = _entries(path, index["folder"])
        stored = {key: list(x.size) for key, x in entries.items() if key.startswith("model/")}
        own = {f"model/{name}": _whole_shape(model, name, x) for name, x in states["model"].items()}
        if index["features"] != _features(model) or stored != own:
            raise ValueError(f"{path} is of a model with other fields or layers")
        if optimizer is not None:
            _check_optimizer(path, index["optimizer"], _describe(model, optimizer))
            for key, entry in entries.items():
                part, _, name = key.partition("/")
                if part.startswith("optimizer."):
                    states.setdefault(part, {})[name] = _room_for(entry, name, parameters[name])
    _run(load, path / index["folder"], model, states)
    if optimizer is not None:
        optimizer.state.clear()
        for part in states.keys() - weights.keys():
            for name, tensor in states[part].items():
                optimizer.state[parameters[name]][part.partition(".")[2]] = tensor
        for group, saved in zip(optimizer.param_groups, index["optimizer"]["groups"], strict=True):
            group.update({name: value for name, value in saved.items() if name != "params"})
    return index["extra"]


def _entries(path: Path, folder: str) -> dict[str, Any]:
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    try:
        return dict(FileSystemReader(path / folder).read_metadata().state_dict_metadata)
    except (EOFError, UnpicklingError) as error:
        raise ValueError(f"{path} is damaged") from error


def _has_rows(name: str, shape: Sequence[int]) -> bool:
    """Whether it is a shard, or an optimiser's state for a shard's rows."""
    return name.endswith(SHARD) and len(shape) > 0


def _whole_shape(model: ShardedModel, name: str, part: Tensor) -> list[int]:
    shape = list(part.shape)
    return [model.placement.rows, *shape[1:]] if _has_rows(name, shape) else shape


def _features(model: ShardedModel) -> Any:
    features = next(iter(sharded_tables(model).values())).layout.features
    return features if isinstance(features, int) else list(features)


def _describe(model: ShardedModel, optimizer: Optimizer) -> dict[str, Any]:
    names = {parameter: name for name, parameter in _parameters(model).items()}
    if any(p not in names for group in optimizer.param_groups for p in group["params"]):
        raise ValueError("the optimiser has parameters that the model lacks")
    groups = [g | {"params": [names[p] for p in g["params"]]} for g in optimizer.param_groups]
    return {"kind": type(optimizer).__name__, "groups": groups}


def _check_optimizer(path: Path, saved: dict[str, Any] | None, given: dict[str, Any]) -> None:
    def outline(optimizer: dict[str, Any]) -> object:
        return optimizer["kind"], [group["params"] for group in optimizer["groups"]]

    if saved is None or outline(saved) != outline(given):
        raise ValueError(f"{path} was saved without this kind of optimiser, or with other groups")


def _room_for(entry: Any, name: str, parameter: Tensor) -> Tensor:
    shape = list(entry.size)
    if _has_rows(name, shape):
        shape[0] = len(parameter)
    room = parameter.new_empty(shape, dtype=entry.properties.dtype)
    prefer_huge_pages(room)
    return room


def _run(action: Any, folder: Path, model: ShardedModel, states: StateDicts) -> None:
    """Saves or loads. A shard, and any state that has its rows, is one part of a DTensor."""
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    @cache
    def mesh(device: str) -> Any:
        return DeviceMesh.from_group(model.ranks.group, device)

    def spread(name: str, part: Tensor) -> Tensor:
        whole = torch.empty(_whole_shape(model, name, part), device="meta")
        layout = {"shape": whole.shape, "stride": whole.stride()}
        return DTensor.from_local(part, mesh(part.device.type), [Shard(0)], **layout)  # type: ignore[arg-type]

    tensors = {
        f"{part}/{name}": spread(name, tensor) if _has_rows(name, tensor.shape) else tensor
        for part, state in states.items()
        for name, tensor in state.items()
    }
    try:
        with model.ranks.talking():
            action(tensors, checkpoint_id=folder, process_group=model.ranks.group)
    except CheckpointException as error:  # It is no Exception, and its text is all tracebacks.
        cause, _ = next(iter(error.failures.values()))
        raise OSError(f"cannot {action.__name__} {folder.parent}: {cause}") from cause
