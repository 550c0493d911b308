"""Field attention's Triton kernels.

Q K^T is (x @ wq @ wk^T) x^T, and P V is (P x) @ wv. So x itself serves as every head's keys and
values, and a program holds little else. It takes SAMPLES samples at a time, and of their queries
STRIP at a time. Each tensor here is 2-D, with one sample's rows after another's.

With RELOAD, each strip loads its operands again. The compiler would otherwise keep them all in
shared memory, where large ones do not fit.
"""

import triton
import triton.language as tl

from fastfm.ops.attention.triton_tiles import add_in_order, dot, dot_each, in_tensor, load, relu


@triton.jit
def field_rows(
    block: tl.tensor,
    start: tl.tensor,
    batch: tl.tensor,
    ROWS: tl.constexpr,
    FIELDS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The rows in [B * F] of ROWS fields of each of a block's samples, and which exist."""
    place = tl.arange(0, SAMPLES * ROWS)[:, None]
    sample, field = tl.cast(block, tl.int64) * SAMPLES + place // ROWS, start + place % ROWS
    return sample * FIELDS + field, (sample < batch) & (field < FIELDS)


@triton.jit
def attend(
    own: tl.tensor,
    keys: tl.tensor,
    to_query: tl.tensor,
    to_value: tl.tensor,
    to_residual: tl.tensor | None,
    FIELDS: tl.constexpr,
    SAMPLES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A strip's queries, its attention weights, the x that they mix, and its result before ReLU."""
    queries = dot(own, to_query, PRECISION)
    scores = dot_each(queries, keys, "a b^T", SAMPLES, PRECISION)
    scores = tl.where(tl.arange(0, scores.shape[1])[None, :] < FIELDS, scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    weights *= 1 / tl.sum(weights, 1, keep_dims=True)
    mixed = dot_each(weights, keys, "a b", SAMPLES, PRECISION)
    result = dot(mixed, to_value, PRECISION)
    if to_residual is not None:
        result += dot(own, to_residual, PRECISION)
    return queries, weights, mixed, result


@triton.jit(do_not_specialize=["batch"])
def field_attention_forward_kernel(
    x: tl.tensor,
    wq: tl.tensor,
    wk: tl.tensor,
    wv: tl.tensor,
    wr: tl.tensor | None,
    out: tl.tensor,
    batch: tl.tensor,
    scale: tl.float64,
    FIELDS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SAMPLES: tl.constexpr,
    STRIP: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEAD_COLUMNS: tl.constexpr,
    SUM: tl.constexpr,
    PRECISION: tl.constexpr,
    RELOAD: tl.constexpr,
) -> None:
    """The grid's second axis is the head."""
    first = tl.program_id(1) * HEAD_DIM
    k = tl.arange(0, COLUMNS)[:, None]
    in_weight = in_tensor(k, k < DIM, HEADS * HEAD_DIM, HEAD_DIM, HEAD_COLUMNS)
    scaled = load(wq + first, in_weight, SUM) * tl.full((), scale, SUM)
    to_query = dot(scaled, load(wk + first, in_weight, SUM).T, PRECISION)
    to_value = load(wv + first, in_weight, SUM)
    to_residual = None if wr is None else load(wr + first, in_weight, SUM)

    for block in range(tl.program_id(0), tl.cdiv(batch, SAMPLES), tl.num_programs(0)):
        row, present = field_rows(block, 0, batch, HEIGHT, FIELDS, SAMPLES)
        in_keys = in_tensor(row, present, DIM, DIM, COLUMNS)
        keys = load(x, in_keys, SUM)
        for start in range(0, FIELDS, STRIP):
            if RELOAD:
                keys = load(x, in_keys, SUM)
                to_value = load(wv + first, in_weight, SUM)
                if wr is not None:
                    to_residual = load(wr + first, in_weight, SUM)
            own_row, own_present = field_rows(block, start, batch, STRIP, FIELDS, SAMPLES)
            own = load(x, in_tensor(own_row, own_present, DIM, DIM, COLUMNS), SUM)
            _, _, _, result = attend(
                own, keys, to_query, to_value, to_residual, FIELDS, SAMPLES, PRECISION
            )
            at, mask = in_tensor(own_row, own_present, HEADS * HEAD_DIM, HEAD_DIM, HEAD_COLUMNS)
            tl.store(out + first + at, relu(result), mask)


@triton.jit(do_not_specialize=["batch"])
def field_attention_backward_kernel(
    x: tl.tensor,
    wq: tl.tensor,
    wk: tl.tensor,
    wv: tl.tensor,
    wr: tl.tensor | None,
    grad_out: tl.tensor,
    grad_x: tl.tensor,
    shares: tl.tensor,
    batch: tl.tensor,
    scale: tl.float64,
    FIELDS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SAMPLES: tl.constexpr,
    STRIP: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEAD_COLUMNS: tl.constexpr,
    SUM: tl.constexpr,
    PRECISION: tl.constexpr,
    RELOAD: tl.constexpr,
) -> None:
    """grad_x starts as zeros. shares is [programs, weights, K, H * D]."""
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    k = tl.arange(0, COLUMNS)[:, None]
    in_weight = in_tensor(k, k < DIM, WIDTH, HEAD_DIM, HEAD_COLUMNS)
    factor = tl.full((), scale, SUM)
    for first in range(0, WIDTH, HEAD_DIM):
        scaled = load(wq + first, in_weight, SUM) * factor
        to_query = dot(scaled, load(wk + first, in_weight, SUM).T, PRECISION)
        to_value = load(wv + first, in_weight, SUM)
        to_residual = None if wr is None else load(wr + first, in_weight, SUM)
        grad_to_query = tl.zeros((COLUMNS, COLUMNS), SUM)
        grad_wv = tl.zeros((COLUMNS, HEAD_COLUMNS), SUM)
        grad_wr = tl.zeros((COLUMNS, HEAD_COLUMNS), SUM)

        for block in range(tl.program_id(0), tl.cdiv(batch, SAMPLES), tl.num_programs(0)):
            row, present = field_rows(block, 0, batch, HEIGHT, FIELDS, SAMPLES)
            in_keys = in_tensor(row, present, DIM, DIM, COLUMNS)
            keys = load(x, in_keys, SUM)
            grad_keys = tl.zeros_like(keys)
            for start in range(0, FIELDS, STRIP):
                if RELOAD:
                    keys = load(x, in_keys, SUM)
                    to_value = load(wv + first, in_weight, SUM)
                    if wr is not None:
                        to_residual = load(wr + first, in_weight, SUM)
                own_row, own_present = field_rows(block, start, batch, STRIP, FIELDS, SAMPLES)
                in_own = in_tensor(own_row, own_present, DIM, DIM, COLUMNS)
                own = load(x, in_own, SUM)
                queries, weights, mixed, result = attend(
                    own, keys, to_query, to_value, to_residual, FIELDS, SAMPLES, PRECISION
                )
                in_result = in_tensor(own_row, own_present, WIDTH, HEAD_DIM, HEAD_COLUMNS)
                grad = tl.where(result <= 0, 0.0, load(grad_out + first, in_result, SUM))
                grad_mixed = dot(grad, to_value.T, PRECISION)
                grad_weights = dot_each(grad_mixed, keys, "a b^T", SAMPLES, PRECISION)
                mean = tl.sum(weights * grad_weights, 1, keep_dims=True)
                grad_scores = weights * (grad_weights - mean)
                grad_queries = dot_each(grad_scores, keys, "a b", SAMPLES, PRECISION)
                grad_to_query += dot(own.T, grad_queries, PRECISION)
                grad_wv += dot(mixed.T, grad, PRECISION)
                if wr is not None:
                    grad_wr += dot(own.T, grad, PRECISION)
                grad_keys += dot_each(grad_scores, queries, "a^T b", SAMPLES, PRECISION)
                grad_keys += dot_each(weights, grad_mixed, "a^T b", SAMPLES, PRECISION)
                grad_own = dot(grad_queries, to_query.T, PRECISION)
                if to_residual is not None:
                    grad_own += dot(grad, to_residual.T, PRECISION)
                add_in_order(grad_x, in_own, grad_own)
            add_in_order(grad_x, in_keys, grad_keys)

        SIZE: tl.constexpr = DIM * WIDTH
        program = tl.program_id(0).to(tl.int64)
        share = shares + program * (3 if wr is None else 4) * SIZE + first + in_weight[0]
        grad_to_query *= factor
        tl.store(
            share, dot(grad_to_query, load(wk + first, in_weight, SUM), PRECISION), in_weight[1]
        )
        grad_wk = dot(grad_to_query.T, load(wq + first, in_weight, SUM), PRECISION)
        tl.store(share + SIZE, grad_wk, in_weight[1])
        tl.store(share + 2 * SIZE, grad_wv, in_weight[1])
        if wr is not None:
            tl.store(share + 3 * SIZE, grad_wr, in_weight[1])
