"""The lookups' Triton kernels. An input that is None compiles its stage out."""

import triton
import triton.language as tl

from fastfm.ops.gpu import add_to_rows, join_pairs, join_totals, without

SIZES = ["entries", "bags", "table_rows", "padding_row"]


@triton.jit
def find_rows(
    ids: tl.tensor,
    field_starts: tl.tensor,
    entry: tl.tensor,
    field: tl.tensor,
    inside: tl.tensor,
    table_rows: int,
) -> tuple[tl.tensor, tl.tensor]:
    """Each entry's row, and whether its id is in range. No other code reads an id."""
    row = tl.load(ids + entry, inside, 0).to(tl.int64)
    valid = inside & (row >= 0)
    if field_starts is not None:
        field = tl.broadcast_to(field, entry.shape)
        row += tl.load(field_starts + field, inside, 0)
        valid &= (row >= 0) & (row < tl.load(field_starts + field + 1, inside, 0))
    return row, valid & (row < table_rows)


# `debug` is what keeps device_assert in the compiled kernel.
@triton.jit(do_not_specialize=SIZES, debug=True)
def lookup_forward_kernel(
    ids: tl.tensor,
    weight: tl.tensor,
    values: tl.tensor,
    offsets: tl.tensor,
    linear: tl.tensor,
    field_starts: tl.tensor,
    saved: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    entries: int,
    bags: int,
    table_rows: int,
    padding_row: int,
    POOLING: tl.constexpr,
    FIELDS: tl.constexpr,
    DIM: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    LINEAR_STRIDE: tl.constexpr,
    SUM: tl.constexpr,
    BAGS: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """A program pools BAGS bags, over COLUMNS columns."""
    bag = tl.program_id(0).to(tl.int64) * BAGS + tl.arange(0, BAGS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_bag = bag < bags
    bad = tl.zeros((BAGS, LANES), tl.int1)
    if offsets is None:
        longest = 1 if POOLING == "none" else FIELDS
        begin = bag * longest
        length = tl.where(is_bag, longest, 0)
    else:
        begin = tl.load(offsets + bag, is_bag, 0).to(tl.int64)
        end = tl.load(offsets + bag + 1, is_bag, 0).to(tl.int64)
        sound = (begin >= 0) & (begin <= end) & (end <= entries)
        sound &= ((bag != 0) | (begin == 0)) & ((bag != bags - 1) | (end == entries))
        bad |= ~sound[:, None]
        length = tl.where(sound, end - begin, 0)
        longest = tl.max(length)

    high = tl.zeros((BAGS, LANES, COLUMNS), SUM)
    low = tl.zeros_like(high)
    pairs = tl.zeros_like(high)
    linear_sum = tl.zeros((BAGS, LANES), SUM)
    count = tl.zeros((BAGS, LANES), tl.int32)
    for start in range(0, longest, LANES * UNROLL):
        for step in tl.static_range(UNROLL):
            position = start + step * LANES + tl.arange(0, LANES)[None, :]
            entry = begin[:, None] + position
            inside = position < length[:, None]
            field = position if offsets is None and POOLING != "none" else bag[:, None] % FIELDS
            row, valid = find_rows(ids, field_starts, entry, field, inside, table_rows)
            bad |= inside & ~valid
            present = valid & (row != padding_row)
            count += present.to(tl.int32)

            cells = weight + row[:, :, None] * ROW_STRIDE + column[None, None, :]
            term = tl.load(cells, present[:, :, None] & (column < DIM)[None, None, :], 0.0).to(SUM)
            if values is not None:
                value = tl.load(values + entry, present, 0.0).to(SUM)
                term *= value[:, :, None]
            if linear is not None:
                linear_term = tl.load(linear + row * LINEAR_STRIDE, present, 0.0).to(SUM)
                linear_sum += linear_term if values is None else linear_term * value
            if POOLING == "pairs":
                pairs += high * term
            if POOLING == "pairs" and saved is not None:
                high, low = join_totals(high, low, term, 0.0)
            else:
                high += term

    is_cell = is_bag[:, None] & (column < DIM)[None, :]
    once_a_bag = is_bag & (tl.program_id(1) == 0)
    if POOLING == "pairs":
        pooled = tl.reduce((high, pairs), 1, join_pairs)[1]
        if saved is not None:
            total, rest = tl.reduce((high, low), 1, join_totals)
            totals = saved + bag[:, None] * (2 * DIM) + column[None, :]
            tl.store(totals, total, is_cell)
            tl.store(totals + DIM, rest, is_cell)
    else:
        pooled = tl.sum(high, 1)
    if POOLING == "mean":
        scale = 1.0 / tl.maximum(tl.sum(count, 1), 1).to(SUM)
        pooled *= scale[:, None]
        if saved is not None:
            tl.store(saved + bag, scale, once_a_bag)
    tl.store(out + bag[:, None] * DIM + column[None, :], pooled, is_cell)
    if linear is not None:
        tl.store(first + bag, tl.sum(linear_sum, 1), once_a_bag)
    # One assert at the end costs far less than one for each load.
    tl.device_assert(~bad, "fastfm: an id is out of range, or offsets do not rise from 0 to N")


@triton.jit
def find_bags(offsets: tl.tensor, entry: tl.tensor, bags: int) -> tl.tensor:
    """The last bag that starts at or before each entry, by bisection."""
    bag = tl.zeros_like(entry)
    span = bags
    while span > 1:
        half = span // 2
        bag = tl.where(tl.load(offsets + bag + half) <= entry, bag + half, bag)
        span -= half
    return bag


@triton.jit
def write_rows(
    target: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    place: tl.tensor,
    inside: tl.tensor,
    column: tl.tensor,
    grad: tl.tensor,
    DIM: tl.constexpr,
    LISTED: tl.constexpr,
) -> None:
    """Lists grad [ENTRIES, columns] at `place`, or adds it to `row` of a table."""
    if LISTED:
        mask = inside & (column < DIM)
        tl.store(target + place * DIM + column, tl.where(present, grad, 0.0), mask)
    else:
        add_to_rows(target, row, present, column, grad, DIM)


@triton.jit(do_not_specialize=[*SIZES, "width"])
def lookup_backward_kernel(
    ids: tl.tensor,
    weight: tl.tensor,
    values: tl.tensor,
    offsets: tl.tensor,
    linear: tl.tensor,
    field_starts: tl.tensor,
    saved: tl.tensor,
    grad_out: tl.tensor,
    grad_first: tl.tensor,
    rows: tl.tensor,  # [N] to list one gradient an entry, or None to add them into tables
    grad_weight: tl.tensor,
    grad_values: tl.tensor,  # [N, column tiles], for the caller to sum
    grad_linear: tl.tensor,
    entries: int,
    bags: int,
    table_rows: int,
    padding_row: int,
    width: int,
    POOLING: tl.constexpr,
    FIELDS: tl.constexpr,
    DIM: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    LINEAR_STRIDE: tl.constexpr,
    SUM: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sees the ids as lines of `width`. A program takes one position of ENTRIES lines, over
    COLUMNS columns. So it holds one field, whose repeated ids can merge, and entries are listed
    field by field.
    """
    position = (tl.program_id(0) % width).to(tl.int64)
    # Each entry's numbers are [ENTRIES, 1]. Triton 3.7's layout pass fails on some 1-D forms.
    line = (tl.program_id(0) // width).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)[:, None]
    entry = line * width + position
    inside = entry < entries
    place = position * (entries // width) + tl.minimum(position, entries % width) + line
    if offsets is None:
        bag = entry if POOLING == "none" else line
        field = position + tl.zeros_like(entry)
    else:
        bag = find_bags(offsets, entry, bags)
        field = bag % FIELDS

    row, valid = find_rows(ids, field_starts, entry, field, inside, table_rows)
    leads = tl.program_id(1) == 0
    if rows is not None:
        tl.store(rows + place, tl.where(valid, row, 0), inside & leads)
    present = valid & (row != padding_row)
    value = 1.0 if values is None else tl.load(values + entry, present, 0.0).to(SUM)

    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_cell = present & (column < DIM)
    grad = tl.load(grad_out + bag * DIM + column, is_cell, 0.0).to(SUM)
    if POOLING == "pairs" or grad_values is not None:
        weights = tl.load(weight + row * ROW_STRIDE + column, is_cell, 0.0).to(SUM)
    if POOLING == "pairs":
        totals = saved + bag * (2 * DIM) + column
        total, rest = tl.load(totals, is_cell, 0.0), tl.load(totals + DIM, is_cell, 0.0)
        grad *= without(total, rest, weights * value)
    if POOLING == "mean":
        grad *= tl.load(saved + bag, present, 0.0)
    listed: tl.constexpr = rows is not None
    if grad_weight is not None:
        write_rows(grad_weight, row, present, place, inside, column, grad * value, DIM, listed)

    if grad_first is not None:
        upstream = tl.load(grad_first + bag, present & leads, 0.0).to(SUM)
    if grad_linear is not None:
        # Past the first columns' program, this column is outside the table.
        only = tl.program_id(1) + tl.zeros((1, 1), tl.int32)
        write_rows(grad_linear, row, present, place, inside, only, upstream * value, 1, listed)
    if grad_values is not None:
        part = tl.sum(grad * weights, 1, keep_dims=True)
        if grad_first is not None:
            part += upstream * tl.load(linear + row * LINEAR_STRIDE, present & leads, 0.0).to(SUM)
        parts = grad_values + entry * tl.num_programs(1) + tl.program_id(1)
        tl.store(parts, tl.where(present, part, 0.0), inside)
