"""The field-aware lookups' Triton kernels. A row holds one vector of DIM for each field."""

import triton
import triton.language as tl

from fastfm.ops.lookup.triton_kernels import find_rows


@triton.jit
def find_terms(
    lookup: tl.tuple,
    sample: tl.tensor,
    field: tl.tensor,
    inside: tl.tensor,
    FIELDS: tl.constexpr,
    SUM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """These fields' rows and values, which of them count, and which have an id in range."""
    ids, values, field_starts, table_rows, padding_row = lookup
    entry = sample * FIELDS + field
    row, valid = find_rows(ids, field_starts, entry, field, inside, table_rows)
    present = valid & (row != padding_row)
    value = present.to(SUM) if values is None else tl.load(values + entry, present, 0.0).to(SUM)
    return row, value, present, valid


@triton.jit
def pair_number(i: tl.tensor, j: tl.tensor, FIELDS: tl.constexpr) -> tl.tensor:
    """The place of i < j in the order of torch.triu_indices."""
    return i * (2 * FIELDS - i - 3) // 2 + j - 1


@triton.jit(do_not_specialize=["table_rows", "padding_row"], debug=True)
def field_aware_forward_kernel(
    ids: tl.tensor,
    weight: tl.tensor,
    values: tl.tensor,
    linear: tl.tensor,
    field_starts: tl.tensor,
    out: tl.tensor,  # [B] if SUMMED, else [B, pairs]
    first: tl.tensor,
    table_rows: int,
    padding_row: int,
    SUMMED: tl.constexpr,
    FIELDS: tl.constexpr,
    DIM: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    LINEAR_STRIDE: tl.constexpr,
    SUM: tl.constexpr,
    VECTORS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes a sample, and VECTORS of its pairs at a time."""
    PAIRS: tl.constexpr = FIELDS * (FIELDS - 1) // 2
    lookup = ids, values, field_starts, table_rows, padding_row
    sample, lane = tl.program_id(0).to(tl.int64), tl.arange(0, VECTORS)[:, None]
    total = tl.zeros((VECTORS, 1), SUM)
    for start in range(0, PAIRS, VECTORS):
        # The triangle folds into lines of F: field n's pairs, then those of field F - 2 - n.
        line, place, is_pair = (
            (start + lane) // FIELDS,
            (start + lane) % FIELDS,
            start + lane < PAIRS,
        )
        folded = line + place >= FIELDS - 1
        i, j = tl.where(folded, FIELDS - 2 - line, line), tl.where(folded, place, line + place + 1)
        row_i, value_i, has_i, _ = find_terms(lookup, sample, i, is_pair, FIELDS, SUM)
        row_j, value_j, has_j, _ = find_terms(lookup, sample, j, is_pair, FIELDS, SUM)
        products = tl.zeros((VECTORS, COLUMNS), SUM)
        for offset in range(0, DIM, COLUMNS):
            k = offset + tl.arange(0, COLUMNS)[None, :]
            left = tl.load(weight + row_i * ROW_STRIDE + j * DIM + k, has_i & (k < DIM), 0.0)
            right = tl.load(weight + row_j * ROW_STRIDE + i * DIM + k, has_j & (k < DIM), 0.0)
            products += left.to(SUM) * right.to(SUM)
        dots = tl.sum(products, 1, keep_dims=True) * (value_i * value_j)
        if SUMMED:
            total += dots
        else:
            tl.store(out + sample * PAIRS + pair_number(i, j, FIELDS), dots, is_pair)
    if SUMMED:
        tl.store(out + sample, tl.sum(total))

    linear_sum = tl.zeros((VECTORS, 1), SUM)
    bad = tl.zeros((VECTORS, 1), tl.int1)
    for start in range(0, FIELDS, VECTORS):
        inside = start + lane < FIELDS
        row, value, present, valid = find_terms(lookup, sample, start + lane, inside, FIELDS, SUM)
        bad |= inside & ~valid
        if linear is not None:
            linear_sum += tl.load(linear + row * LINEAR_STRIDE, present, 0.0).to(SUM) * value
    if linear is not None:
        tl.store(first + sample, tl.sum(linear_sum))
    tl.device_assert(~bad, "fastfm: an id is out of range")


@triton.jit(do_not_specialize=["bags", "table_rows", "padding_row"])
def field_aware_backward_kernel(
    ids: tl.tensor,
    weight: tl.tensor,
    values: tl.tensor,
    linear: tl.tensor,
    field_starts: tl.tensor,
    grad_out: tl.tensor,
    grad_first: tl.tensor,
    rows: tl.tensor,  # [N] to list one gradient an entry, or None to add them into tables
    grad_weight: tl.tensor,
    grad_values: tl.tensor,
    grad_linear: tl.tensor,
    bags: int,
    table_rows: int,
    padding_row: int,
    SUMMED: tl.constexpr,
    FIELDS: tl.constexpr,
    DIM: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    LINEAR_STRIDE: tl.constexpr,
    SUM: tl.constexpr,
    VECTORS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes one field of one sample, and VECTORS of its partners at a time.

    Entries are listed field by field, so that a hot row's lie together.
    """
    lookup = ids, values, field_starts, table_rows, padding_row
    sample, one = (tl.program_id(0) // FIELDS).to(tl.int64), tl.zeros((1, 1), tl.int32)
    i = tl.program_id(0) % FIELDS + one
    row, value, present, valid = find_terms(lookup, sample, i, one == 0, FIELDS, SUM)
    target = row
    if rows is not None:
        target = i.to(tl.int64) * bags + sample
        tl.store(rows + target, tl.where(valid, row, 0))

    grad_value = tl.zeros((VECTORS, COLUMNS), SUM)
    for start in range(0, FIELDS, VECTORS):
        j = start + tl.arange(0, VECTORS)[:, None]
        is_pair = (j < FIELDS) & (j != i) & present
        row_j, value_j, has_j, _ = find_terms(lookup, sample, j, is_pair, FIELDS, SUM)
        if SUMMED:
            at = sample + tl.zeros_like(j)
        else:
            pair = pair_number(tl.minimum(i, j), tl.maximum(i, j), FIELDS)
            at = sample * (FIELDS * (FIELDS - 1) // 2) + pair
        scale = tl.load(grad_out + at, has_j, 0.0).to(SUM) * value_j
        for offset in range(0, DIM, COLUMNS):
            k = offset + tl.arange(0, COLUMNS)[None, :]
            partner = tl.load(weight + row_j * ROW_STRIDE + i * DIM + k, has_j & (k < DIM), 0.0)
            grad = partner.to(SUM) * scale
            if grad_values is not None:
                own = tl.load(weight + row * ROW_STRIDE + j * DIM + k, has_j & (k < DIM), 0.0)
                grad_value += grad * own.to(SUM)
            if grad_weight is not None:
                cells = grad_weight + target * (FIELDS * DIM) + j * DIM + k
                if rows is None:
                    tl.atomic_add(cells, grad * value, has_j & (k < DIM), "relaxed")
                else:
                    tl.store(cells, grad * value, (j < FIELDS) & (k < DIM))

    if grad_first is not None:
        upstream = tl.load(grad_first + sample + one, present, 0.0).to(SUM)
    if grad_linear is not None:
        if rows is None:
            tl.atomic_add(grad_linear + row, upstream * value, present, "relaxed")
        else:
            tl.store(grad_linear + target, upstream * value)
    if grad_values is not None:
        total = tl.sum(tl.sum(grad_value, 1, keep_dims=True), 0, keep_dims=True)
        if grad_first is not None:
            total += upstream * tl.load(linear + row * LINEAR_STRIDE, present, 0.0).to(SUM)
        tl.store(grad_values + sample * FIELDS + i, total)
