"""Launches the optimisers' Triton kernels."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fastfm.ops import gpu
from fastfm.optim import reference
from fastfm.optim.inputs import Update
from fastfm.optim.triton_kernels import (
    claim_rows_kernel,
    read_claims_kernel,
    sum_rows_kernel,
    update_kernel,
)

CLAIM_ENTRIES = 512
UPDATE_ELEMENTS = 1024
SUM_COLUMNS = 16
SPREAD = 32

# Four bytes a row, for as long as the parameter lives. They hold nothing between merges.
_owners = WeakIdKeyDictionary()


def _owners_of(parameter: Tensor, table_rows: int) -> Tensor:
    # None is ever replaced, since a captured graph may hold its address.
    kept, key = _owners.setdefault(parameter, {}), (parameter.device, table_rows)
    if key not in kept:
        kept[key] = parameter.new_empty(table_rows, dtype=torch.int32)
    owners: Tensor = kept[key]
    return owners


def merge(entry_rows: Tensor, table_rows: int, parameter: Tensor) -> reference.Merge:
    """There are as many rows as entries; those that were merged away are -1, and sum to 0."""
    entries, device = len(entry_rows), entry_rows.device
    if entries >= 1 << 31:
        raise ValueError("on the GPU, a gradient must have under 2^31 entries")
    if entry_rows.is_cpu:  # Triton's interpreter skips device_assert.
        reference.merge(entry_rows, table_rows, parameter)
    # Races and atomics end differently each time; torch's own ops can avoid both.
    ordered = torch.are_deterministic_algorithms_enabled()
    owners = _owners_of(parameter, table_rows)
    places, rows = owners.new_empty(entries), entry_rows.new_empty(entries)
    grid = (gpu.cdiv(entries, CLAIM_ENTRIES),)
    claims = {"entry_rows": entry_rows, "owners": owners, "entries": entries}
    claims |= {"table_rows": table_rows, "ENTRIES": CLAIM_ENTRIES}
    if ordered:
        numbers = torch.arange(entries, dtype=torch.int32, device=device)
        owners.scatter_reduce_(0, entry_rows, numbers, "amin", include_self=False)
    else:
        gpu.launch(claim_rows_kernel, grid, device, **claims)
    gpu.launch(read_claims_kernel, grid, device, **claims, places=places, rows=rows)

    def sum_rows(values: Tensor) -> Tensor:
        sums, dim = torch.zeros_like(values), values.shape[1]
        if ordered:
            return sums.index_put_((places,), values, accumulate=True)
        columns = min(gpu.next_power_of_2(dim), SUM_COLUMNS)
        tile = gpu.WARP * max(1, 4 // columns)
        gpu.launch(
            sum_rows_kernel,
            (gpu.cdiv(entries, tile * SPREAD) * SPREAD,),
            device,
            places=places,
            values=values,
            sums=sums,
            entries=entries,
            DIM=dim,
            ENTRIES=tile,
            COLUMNS=columns,
            SPREAD=SPREAD,
            num_warps=1,
        )
        return sums

    return rows, sum_rows


def apply(updates: list[Update]) -> None:
    for update in reference.count_steps(updates):
        _apply_one(update)


def _apply_one(update: Update) -> None:
    columns = min(gpu.next_power_of_2(update.dim), gpu.MAX_COLUMNS)
    count, tile = update.grad.numel() // update.dim, UPDATE_ELEMENTS // columns
    first, second, *_ = *update.state, None, None
    gpu.launch(
        update_kernel,
        (gpu.cdiv(count, tile),),
        update.weight.device,
        weights=update.weight,
        grad=update.grad,
        rows=update.rows,
        first=first,
        second=second,
        step=update.step,
        settings=update.settings,
        grad_scale=update.grad_scale,
        count=count,
        RULE=update.rule,
        DIM=update.dim,
        SUM=gpu.sum_type(update.weight.dtype),
        ENTRIES=tile,
        COLUMNS=columns,
    )
