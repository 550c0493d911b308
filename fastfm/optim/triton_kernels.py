"""The optimisers' Triton kernels.

The merge needs no sort and no count of distinct rows, so it never waits for the GPU. One of each
row's entries claims the row, the others add their values to that entry's, and only it updates.
"""

import triton
import triton.language as tl

from fastfm.ops.gpu import add_to_rows


@triton.jit
def _entry_rows(
    entry_rows: tl.tensor, tile: tl.tensor, entries: int, table_rows: int, ENTRIES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's entries, their rows, and which of them are sound, each [ENTRIES, 1]."""
    entry = tile.to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)[:, None]
    row = tl.load(entry_rows + entry, entry < entries, -1)
    return entry, row, (row >= 0) & (row < table_rows)


@triton.jit(do_not_specialize=["entries", "table_rows"], debug=True)
def claim_rows_kernel(
    entry_rows: tl.tensor,  # [N]
    owners: tl.tensor,  # int32 [V], holding anything
    entries: int,
    table_rows: int,
    ENTRIES: tl.constexpr,
) -> None:
    """Leaves one of each row's entries in `owners`. It does not matter which wins the race."""
    entry, row, valid = _entry_rows(entry_rows, tl.program_id(0), entries, table_rows, ENTRIES)
    # Most entries of a hot row find it claimed, and so do not queue to write.
    owner = tl.load(owners + row, valid, -1)
    claimed = tl.load(entry_rows + owner, (owner >= 0) & (owner < entries), -1) == row
    tl.store(owners + row, entry.to(tl.int32), valid & ~claimed)
    tl.device_assert(valid | (entry >= entries), "fastfm: a sparse gradient's row is out of range")


@triton.jit(do_not_specialize=["entries", "table_rows"])
def read_claims_kernel(
    entry_rows: tl.tensor,
    owners: tl.tensor,
    places: tl.tensor,  # [N]: each entry's owner, or -1 if it is unsound
    rows: tl.tensor,  # [N]: each owner's row, and -1 for the other entries
    entries: int,
    table_rows: int,
    ENTRIES: tl.constexpr,
) -> None:
    entry, row, valid = _entry_rows(entry_rows, tl.program_id(0), entries, table_rows, ENTRIES)
    owner = tl.load(owners + row, valid, -1)
    tl.store(places + entry, owner, entry < entries)
    tl.store(rows + entry, tl.where(owner == entry, row, -1), entry < entries)


@triton.jit(do_not_specialize=["entries"])
def sum_rows_kernel(
    places: tl.tensor,
    values: tl.tensor,  # [N, DIM]
    sums: tl.tensor,  # [N, DIM], zeros
    entries: int,
    DIM: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPREAD: tl.constexpr,
) -> None:
    # Neighbouring programs take tiles far apart, so that they do not queue on one hot row.
    program = tl.program_id(0)
    tile = program % SPREAD * (tl.num_programs(0) // SPREAD) + program // SPREAD
    entry, place, present = _entry_rows(places, tile, entries, entries, ENTRIES)
    for start in range(0, DIM, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        value = tl.load(values + entry * DIM + column, present & (column < DIM), 0.0)
        add_to_rows(sums, place.to(tl.int64), present, column, value, DIM)


@triton.jit
def _bias_correction(beta: tl.tensor, step: tl.tensor) -> tl.tensor:
    """1 - beta ** step, in float64, since that cancels."""
    return 1 - tl.exp(step * tl.log(tl.maximum(beta, tl.full((), 1e-300, tl.float64))))


@triton.jit
def _gradient(
    grad: tl.tensor, mask: tl.tensor, weight: tl.tensor, scale: tl.tensor, decay: tl.tensor
) -> tl.tensor:
    scaled = tl.load(grad, mask, 0.0).to(weight.dtype) * scale
    return tl.where(decay != 0, scaled + decay * weight, scaled)


@triton.jit(do_not_specialize=["count"])
def update_kernel(
    weights: tl.tensor,  # [V, DIM]
    grad: tl.tensor,  # [count, DIM]
    rows: tl.tensor,  # [count], or None for all rows
    first: tl.tensor,  # the rule's state
    second: tl.tensor,
    step: tl.tensor,
    settings: tl.tensor,  # the numbers of a Settings
    grad_scale: tl.tensor,
    count: int,
    RULE: tl.constexpr,
    DIM: tl.constexpr,
    SUM: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    lr, eps = tl.load(settings), tl.load(settings + 2)
    decay, shrink = tl.load(settings + 3).to(SUM), (1 - lr * tl.load(settings + 4)).to(SUM)
    beta1, beta2, scale = tl.load(settings + 5), tl.load(settings + 6), tl.load(settings + 7)
    if grad_scale is not None:
        scale *= tl.load(grad_scale)
    if RULE == "adam":
        root = tl.sqrt(_bias_correction(beta2, tl.load(step).to(tl.float64)))
        lr *= root / _bias_correction(beta1, tl.load(step).to(tl.float64))
        eps *= root
    elif RULE != "sgd":
        lr /= 1 + (tl.load(step) - 1) * tl.load(settings + 1)
    rate, eps, scale = lr.to(SUM), eps.to(SUM), scale.to(SUM)

    entry = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)[:, None]
    row, present = entry, entry < count
    if rows is not None:
        row = tl.load(rows + entry, present, -1)
        present = row >= 0

    if RULE == "rowwise":
        total = tl.load(first + row, present, 1.0)
        for start in range(0, DIM, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            mask = present & (column < DIM)
            weight = tl.load(weights + row * DIM + column, mask, 0.0).to(SUM)
            g = _gradient(grad + entry * DIM + column, mask, weight, scale, decay)
            total += tl.sum(g * g, 1, keep_dims=True) / DIM
        rate = rate / (tl.sqrt(total) + eps)
        # Every warp that shares a row must have read it before one writes.
        tl.debug_barrier()
        tl.store(first + row, total, present)

    for start in range(0, DIM, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        at, mask = row * DIM + column, present & (column < DIM)
        weight = tl.load(weights + at, mask, 0.0).to(SUM)
        direction = _gradient(grad + entry * DIM + column, mask, weight, scale, decay)
        if RULE == "adagrad":
            square = tl.load(first + at, mask, 1.0) + direction * direction
            tl.store(first + at, square, mask)
            direction /= tl.sqrt(square) + eps
        if RULE == "adam":
            mean, square = tl.load(first + at, mask, 0.0), tl.load(second + at, mask, 1.0)
            mean += (direction - mean) * (1 - beta1).to(SUM)
            square = square * beta2.to(SUM) + direction * direction * (1 - beta2).to(SUM)
            tl.store(first + at, mean, mask)
            tl.store(second + at, square, mask)
            direction = mean / (tl.sqrt(square) + eps)
        tl.store(weights + at, weight * shrink - direction * rate, mask)
