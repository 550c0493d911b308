"""Pair attention's Triton kernels.

A program takes SAMPLES samples at a time, with a row for each field and no gap between samples.
Each step pairs every field with the one at some distance after it, around a circle, so F / 2 steps
meet every pair. Each row keeps a running softmax of its own, and a sample's rows join at the end.

With RELOAD, each step of the backward loads w again, rather than keep it in shared memory.
"""

import triton
import triton.language as tl

from fastfm.ops.attention.triton_tiles import add_in_order, dot, dot_each, in_tensor, load, relu


@triton.jit
def load_scorer(
    w: tl.tensor,
    b: tl.tensor,
    h: tl.tensor,
    DIM: tl.constexpr,
    UNITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNIT_COLUMNS: tl.constexpr,
    SUM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    k, unit = tl.arange(0, COLUMNS)[:, None], tl.arange(0, UNIT_COLUMNS)[None, :]
    in_w, in_vector = in_tensor(k, k < DIM, UNITS, UNITS, UNIT_COLUMNS), (unit, unit < UNITS)
    return load(w, in_w, SUM), load(b, in_vector, SUM), load(h, in_vector, SUM)


@triton.jit
def block_rows(
    first: tl.tensor,
    batch: tl.tensor,
    FIELDS: tl.constexpr,
    SAMPLES: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The rows in [B * F] of the samples from `first`, and which exist."""
    place = tl.arange(0, ROWS)[:, None]
    return first * FIELDS + place, place < tl.minimum(batch - first, SAMPLES) * FIELDS


@triton.jit
def over_sample(
    values: tl.tensor, LARGEST: tl.constexpr, FIELDS: tl.constexpr, SAMPLES: tl.constexpr
) -> tl.tensor:
    """For each row, the sum or the largest of the values [ROWS, 1] of its sample."""
    owner = tl.arange(0, values.shape[0])[:, None] // FIELDS
    result = values
    for sample in range(SAMPLES):
        if LARGEST:
            joined = tl.max(tl.where(owner == sample, values, float("-inf")), 0, keep_dims=True)
        else:
            joined = tl.sum(tl.where(owner == sample, values, 0.0), 0, keep_dims=True)
        result = tl.where(owner == sample, joined, result)
    return result


@triton.jit
def partners(
    in_own: tl.tuple, distance: tl.tensor, FIELDS: tl.constexpr, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    at, mask = in_own
    field = tl.arange(0, at.shape[0])[:, None] % FIELDS
    return at + tl.where(field + distance < FIELDS, distance, distance - FIELDS) * DIM, mask


@triton.jit
def score(
    x: tl.tensor,
    own: tl.tensor,
    in_own: tl.tuple,
    scorer: tl.tuple,
    distance: tl.tensor,
    FIELDS: tl.constexpr,
    DIM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each row's partner, their product, its hidden layer, and its score: -inf if it is no pair."""
    field = tl.arange(0, own.shape[0])[:, None] % FIELDS
    # Half way round an even circle, the second half of the fields would meet the first again.
    is_pair = field < tl.where(2 * distance == FIELDS, distance, FIELDS)
    partner = load(x, partners(in_own, distance, FIELDS, DIM), own.dtype)
    product = own * partner
    hidden = relu(dot(product, scorer[0], PRECISION) + scorer[1])
    scores = tl.sum(hidden * scorer[2], 1, keep_dims=True)
    return partner, product, hidden, tl.where(is_pair, scores, float("-inf"))


@triton.jit
def below(scores: tl.tensor, top: tl.tensor) -> tl.tensor:
    """exp(scores - top), and 0 where there has been no pair."""
    return tl.exp(scores - tl.where(top == float("-inf"), 0.0, top))


@triton.jit
def weigh(
    x: tl.tensor,
    own: tl.tensor,
    in_own: tl.tuple,
    scorer: tl.tuple,
    upstream: tl.tensor | None,
    FIELDS: tl.constexpr,
    DIM: tl.constexpr,
    SAMPLES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's weighted sum of its products, or of their dots with `upstream`.

    Also `top` and `share`, by which a pair's weight is below(score, top) * share.
    """
    ROWS: tl.constexpr = own.shape[0]
    highest = tl.full((ROWS, 1), float("-inf"), own.dtype)
    total = tl.zeros((ROWS, 1), own.dtype)
    sums = tl.zeros((ROWS, own.shape[1] if upstream is None else 1), own.dtype)
    for distance in range(1, FIELDS // 2 + 1):
        _, terms, _, scores = score(x, own, in_own, scorer, distance, FIELDS, DIM, PRECISION)
        if upstream is not None:
            terms = tl.sum(terms * upstream, 1, keep_dims=True)
        higher = tl.maximum(highest, scores)
        kept, weight = below(highest, higher), below(scores, higher)
        highest, total, sums = higher, total * kept + weight, sums * kept + terms * weight

    top = over_sample(highest, True, FIELDS, SAMPLES)
    kept = below(highest, top)
    total = over_sample(total * kept, False, FIELDS, SAMPLES)
    share = 1 / tl.where(total == 0, 1.0, total)  # A single field has no pair.
    return sums * (kept * share), top, share


@triton.jit(do_not_specialize=["batch"])
def pair_attention_forward_kernel(
    x: tl.tensor,
    w: tl.tensor,
    b: tl.tensor,
    h: tl.tensor,
    out: tl.tensor,
    batch: tl.tensor,
    FIELDS: tl.constexpr,
    DIM: tl.constexpr,
    UNITS: tl.constexpr,
    SAMPLES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNIT_COLUMNS: tl.constexpr,
    SUM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    scorer = load_scorer(w, b, h, DIM, UNITS, COLUMNS, UNIT_COLUMNS, SUM)
    first = tl.program_id(0).to(tl.int64) * SAMPLES
    row, present = block_rows(first, batch, FIELDS, SAMPLES, ROWS)
    in_own = in_tensor(row, present, DIM, DIM, COLUMNS)
    own = load(x, in_own, SUM)
    sums = weigh(x, own, in_own, scorer, None, FIELDS, DIM, SAMPLES, PRECISION)[0]
    owner, column = tl.arange(0, ROWS)[:, None] // FIELDS, tl.arange(0, COLUMNS)
    for sample in range(SAMPLES):
        pooled = tl.sum(tl.where(owner == sample, sums, 0.0), 0)
        exists = first + sample < batch
        tl.store(out + (first + sample) * DIM + column, pooled, exists & (column < DIM))


@triton.jit(do_not_specialize=["batch"])
def pair_attention_backward_kernel(
    x: tl.tensor,
    w: tl.tensor,
    b: tl.tensor,
    h: tl.tensor,
    grad_out: tl.tensor,
    grad_x: tl.tensor,
    shares: tl.tensor,
    batch: tl.tensor,
    FIELDS: tl.constexpr,
    DIM: tl.constexpr,
    UNITS: tl.constexpr,
    SAMPLES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNIT_COLUMNS: tl.constexpr,
    SUM: tl.constexpr,
    PRECISION: tl.constexpr,
    GROUPS: tl.constexpr,
    RELOAD: tl.constexpr,
) -> None:
    """grad_x starts as zeros. shares is [programs, K + 2, A]: the rows of w, then b and h."""
    scorer = load_scorer(w, b, h, DIM, UNITS, COLUMNS, UNIT_COLUMNS, SUM)
    grad_w = tl.zeros((GROUPS * COLUMNS, UNIT_COLUMNS), SUM)
    grad_b = tl.zeros((ROWS, UNIT_COLUMNS), SUM)
    grad_h = tl.zeros((ROWS, UNIT_COLUMNS), SUM)
    place = tl.arange(0, ROWS)[:, None]

    for block in range(tl.program_id(0), tl.cdiv(batch, SAMPLES), tl.num_programs(0)):
        first = tl.cast(block, tl.int64) * SAMPLES
        row, present = block_rows(first, batch, FIELDS, SAMPLES, ROWS)
        in_own = in_tensor(row, present, DIM, DIM, COLUMNS)
        own = load(x, in_own, SUM)
        upstream = load(
            grad_out, in_tensor(first + place // FIELDS, present, DIM, DIM, COLUMNS), SUM
        )
        sums, top, share = weigh(x, own, in_own, scorer, upstream, FIELDS, DIM, SAMPLES, PRECISION)
        # From the same dots as below, so that a weight of 1 gives a gradient of exactly 0.
        mean = over_sample(sums, False, FIELDS, SAMPLES)
        grad_own = tl.zeros_like(own)
        for distance in range(1, FIELDS // 2 + 1):
            if RELOAD:
                scorer = load_scorer(w, b, h, DIM, UNITS, COLUMNS, UNIT_COLUMNS, SUM)
            partner, product, hidden, scores = score(
                x, own, in_own, scorer, distance, FIELDS, DIM, PRECISION
            )
            weight = below(scores, top) * share
            grad_scores = weight * (tl.sum(product * upstream, 1, keep_dims=True) - mean)
            grad_hidden = tl.where(hidden <= 0, 0.0, grad_scores * scorer[2])
            grad_w += dot_each(product, grad_hidden, "a^T b", GROUPS, PRECISION)
            grad_b += grad_hidden
            grad_h += grad_scores * hidden
            grad_product = weight * upstream + dot(grad_hidden, scorer[0].T, PRECISION)
            grad_own += grad_product * partner
            add_in_order(grad_x, partners(in_own, distance, FIELDS, DIM), grad_product * own)
        add_in_order(grad_x, in_own, grad_own)

    target = shares + tl.program_id(0).to(tl.int64) * (DIM + 2) * UNITS
    k, unit = tl.arange(0, COLUMNS)[:, None], tl.arange(0, UNIT_COLUMNS)
    at, mask = in_tensor(k, k < DIM, UNITS, UNITS, UNIT_COLUMNS)
    tl.store(target + at, tl.sum(grad_w.reshape(GROUPS, COLUMNS, UNIT_COLUMNS), 0), mask)
    tl.store(target + DIM * UNITS + unit, tl.sum(grad_b, 0), unit < UNITS)
    tl.store(target + (DIM + 1) * UNITS + unit, tl.sum(grad_h, 0), unit < UNITS)
