"""The inputs of `Model.score`: one context, and the candidates that each make a sample with it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastfm import reference
from fastfm.ops.checks import FLOATS, INTEGERS, check_tensor, wrong_shape
from fastfm.tracing import is_recorded

# Ids; or ids, values and offsets, as a model takes them.
Given = Tensor | Sequence[Tensor | None]


class Part(NamedTuple):
    """Some of each sample's ids. The context is a batch of one."""

    ids: Tensor
    values: Tensor | None
    offsets: Tensor | None
    bags: int  # for each sample, if there are offsets

    @property
    def samples(self) -> int:
        if self.offsets is None:
            return self.ids.shape[0]
        return (self.offsets.shape[0] - 1) // self.bags


def read_parts(
    context: Given, candidates: Given, fields: int | None, device: torch.device
) -> tuple[Part, Part]:
    """Checks shapes and dtypes. Of `fields`, the context has the first few."""
    ids, values, offsets = _tensors("context", context, device)
    if offsets is None:
        if ids.ndim != 1 and (ids.ndim != 2 or ids.shape[0] != 1):
            raise wrong_shape("context", ids, "[C], the ids of one user's C fields")
        ids, values = ids.reshape(1, -1), None if values is None else values.reshape(1, -1)
    known = ids.shape[1] if offsets is None else offsets.shape[0] - 1
    if fields is None:
        if offsets is not None and known != 1:
            raise wrong_shape("context's offsets", offsets, "[2], since the model has no fields")
    elif not 0 < known < fields:
        raise ValueError(
            f"context has {known} of the model's {fields} fields, "
            "but it and the candidates need at least one each"
        )
    user = Part(ids, values, offsets, 1 if fields is None else known)

    ids, values, offsets = _tensors("candidates", candidates, device)
    rest = 1 if fields is None else fields - known
    if offsets is None:
        if ids.ndim != 2 or (fields is not None and ids.shape[1] != rest):
            width = "F" if fields is None else rest
            raise wrong_shape("candidates", ids, f"[N, {width}], the fields after the context's")
    elif (offsets.shape[0] - 1) % rest:
        raise wrong_shape("candidates' offsets", offsets, f"[N * {rest} + 1], one bag to a field")
    return user, Part(ids, values, offsets, rest)


def _tensors(
    name: str, given: Given, device: torch.device
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if not isinstance(given, (tuple, list)):
        given = (given,)  # type: ignore[assignment]
    if not 1 <= len(given) <= 3 or not isinstance(given[0], Tensor):
        raise TypeError(f"{name} must be a tensor of ids, or a tuple (ids, values, offsets)")
    ids: Tensor = given[0]
    values, offsets = (*given[1:], None, None)[:2]
    check_tensor(name, ids, INTEGERS, device)
    if values is not None:
        check_tensor(f"the values of {name}", values, FLOATS, device)
        if values.shape != ids.shape:
            raise wrong_shape(f"the values of {name}", values, f"{list(ids.shape)}, like its ids")
    if offsets is not None:
        check_tensor(f"the offsets of {name}", offsets, INTEGERS, device)
        if offsets.ndim != 1 or offsets.shape[0] == 0:
            raise wrong_shape(f"the offsets of {name}", offsets, "[bags + 1]")
        if ids.ndim != 1:
            raise wrong_shape(name, ids, "[N] when there are offsets")
    return ids, values, offsets


def for_each_candidate(dense: Tensor | None, count: int) -> Tensor | None:
    """One row of `dense` stands for all."""
    if isinstance(dense, Tensor) and dense.ndim and dense.shape[:-1] in ((), (1,)):
        return dense.expand(count, dense.shape[-1])
    return dense


def whole_samples(
    user: Part, items: Part, has_fields: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A model's inputs: the context joined to each candidate."""
    count = items.samples
    pairs = [(user.ids, items.ids)]
    given = items.values if user.values is None else user.values
    if given is not None:
        pairs.append((_values_or_ones(user, given), _values_or_ones(items, given)))

    if user.offsets is None and items.offsets is None:
        offsets = None
        joined = [torch.cat([shared.expand(count, -1), own], 1) for shared, own in pairs]
    else:
        total = count * user.ids.numel() + items.ids.numel()
        order, offsets = _interleave(*bag_lengths(user, items), total)
        offsets = offsets if has_fields else offsets[::2]
        joined = [torch.cat([shared.flatten(), own.flatten()])[order] for shared, own in pairs]
    return joined[0], joined[1] if len(joined) > 1 else None, offsets


def _values_or_ones(part: Part, like: Tensor) -> Tensor:
    return like.new_ones(part.ids.shape) if part.values is None else part.values


def bag_lengths(user: Part, items: Part) -> tuple[Tensor, Tensor]:
    """For each, [samples, bags]: how many ids each bag holds. Raises if its offsets are bad."""
    return _lengths(user, "context"), _lengths(items, "candidates")


def _lengths(part: Part, name: str) -> Tensor:
    ids, offsets, shape = part.ids, part.offsets, (part.samples, part.bags)
    if offsets is None:
        return ids.new_full(shape, ids.shape[1] // part.bags, dtype=torch.int64)
    sound = reference.offsets_are_sound(offsets, ids.shape[0])
    rule = f"the offsets of {name} must rise from 0 to the number of its ids"
    if is_recorded(offsets):
        torch._assert_async(sound, rule)
    elif not sound:
        raise ValueError(f"{rule}, {ids.shape[0]}")
    return offsets.long().diff().view(shape)


def _interleave(shared: Tensor, own: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Where each id of the whole samples is, among the context's and then the candidates'.

    Takes the bags' lengths and how many ids that makes, and gives the whole samples' offsets too.
    """
    count, every = own.shape[0], torch.cat([shared.flatten(), own.flatten()])
    starts = (every.cumsum(0) - every).split([shared.numel(), own.numel()])
    lengths, sources = (
        torch.cat([first.expand(count, -1), rest.view_as(own)], 1).flatten()
        for first, rest in ((shared, own), starts)
    )
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    shifts = (sources - offsets[:-1]).repeat_interleave(lengths, output_size=total)
    return shifts + torch.arange(total, device=own.device), offsets
