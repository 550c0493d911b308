"""Fetches a batch's rows from the ranks that hold them, and sends their gradients back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastfm import reference
from fastfm.distributed.placement import Placement
from fastfm.distributed.ranks import Ranks
from fastfm.layers.features import FieldLayout
from fastfm.ops import cpu
from fastfm.ops.lookup.inputs import check_lookup
from fastfm.ops.registry import refuse_second_derivative

Inputs = tuple[Tensor, Tensor | None, Tensor | None]  # ids, values and offsets


@dataclass(frozen=True)
class Route:
    """One batch's traffic. Each distinct row is asked for once."""

    ranks: Ranks
    ids: Tensor  # the batch's ids, as numbers of its distinct rows
    order: Tensor  # those rows, sorted by the rank that holds them
    asked: list[int]  # how many of each rank
    served: list[int]  # how many each rank wants of ours
    wanted: Tensor  # which, [N, 1]
    share: float  # this rank's part of all ranks' samples


def plan_route(
    ranks: Ranks,
    placement: Placement,
    layout: FieldLayout,
    inputs: Inputs,
    check_rest: Callable[[int], None],
) -> Route:
    """If any rank's input is bad, every rank raises, and none is left waiting.

    `check_rest` checks the model's other inputs, for that many samples.
    """
    failure, samples = None, 0
    rows = torch.zeros(0, dtype=torch.int64, device=ranks.device)
    try:
        rows, samples = _checked_rows(layout, ranks.device, *inputs)
        check_rest(samples)
    except (IndexError, TypeError, ValueError) as error:
        failure = error
    distinct, numbers = _distinct(rows, layout.rows)
    places = placement.places(distinct)
    owners, order = (places // placement.stretch).int().sort(stable=True)
    asked = torch.bincount(owners, minlength=ranks.size).tolist()

    ones = [1] * ranks.size
    news = rows.new_tensor([[count, samples, failure is not None] for count in asked])
    served, all_samples, failures = ranks.exchange(news, ones, ones).T.tolist()
    if any(failures):
        ranks.raise_any(failure)
    local = places.index_select(0, order) % placement.stretch
    wanted = ranks.exchange(local.int() if placement.stretch < 1 << 31 else local, asked, served)
    share = samples / max(sum(all_samples), 1)
    return Route(ranks, numbers.view(rows.shape), order, asked, served, wanted[:, None], share)


def _checked_rows(
    layout: FieldLayout, device: torch.device, ids: Tensor, values: Any, offsets: Any
) -> tuple[Tensor, int]:
    """Each id's row in the whole table, and the number of samples."""
    layout.check(ids, offsets)
    table = torch.empty(1, 1, device=device).expand(layout.rows, 1)
    starts = layout.field_starts(table)
    check_lookup(ids, table, values, offsets, None, starts, None, False)
    rows = reference.table_rows(ids, table, offsets, starts)
    if not rows.is_cpu and (rows == layout.rows).any():  # Only the CPU can name the cause.
        on_cpu: list[Any] = [x if x is None else x.cpu() for x in (ids, values, offsets)]
        _checked_rows(layout, torch.device("cpu"), *on_cpu)
    return rows, len(ids) if offsets is None else (len(offsets) - 1) // (layout.num_fields or 1)


def _distinct(rows: Tensor, table_rows: int) -> tuple[Tensor, Tensor]:
    if not rows.is_cpu:
        distinct, numbers = rows.unique(return_inverse=True)
        return distinct, numbers
    # Unlike torch's unique, this needs no sort.
    merged = cpu.kernels.merge_rows(rows.contiguous(), table_rows)
    distinct, numbers = rows.new_empty(merged.row_count), rows.new_empty(rows.numel())
    merged.list_rows(distinct)
    merged.number_entries(numbers)
    return distinct, numbers


class Fetch(torch.autograd.Function):
    """From the rows that this rank serves to those that it asked for. Dense weights pass through.

    One node does all the backward's traffic, so it comes in the same order on every rank.
    """

    @staticmethod
    def forward(ctx: Any, route: Route, rows: Tensor, *dense: Tensor) -> tuple[Tensor, ...]:
        ctx.route = route
        arrived = route.ranks.exchange(rows, route.served, route.asked)
        fetched = torch.empty_like(arrived).index_copy_(0, route.order, arrived)
        return fetched, *(weight.view_as(weight) for weight in dense)

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        route: Route = ctx.route
        grad_served = None
        if ctx.needs_input_grad[1]:
            ordered = grad_rows.index_select(0, route.order)
            grad_served = route.ranks.exchange(ordered, route.asked, route.served)
        if grads:
            total = route.ranks.sum(torch.cat([grad.flatten() for grad in grads]))
            parts = zip(total.split([grad.numel() for grad in grads]), grads, strict=True)
            grads = tuple(part.view_as(grad).to(grad.dtype) for part, grad in parts)
        return None, grad_served, *grads
