"""The Triton kernels of the gated ops. An argument that is None switches its stage off.

A program takes SAMPLES samples with all their fields, in tiles [HEIGHT, SAMPLES, COLUMNS] of x.
Fields come first so that sums over them stay mostly within a thread. Numbers that belong to fields,
such as the gate, are [HEIGHT, SAMPLES], which makes each layer of the excitation one tl.dot.
"""

import triton
import triton.language as tl

from fastfm.ops.gpu import join_pairs, join_totals, without

# The smallest side of a tl.dot. Weights pass in strips this wide, since whole ones would spill.
STRIP = tl.constexpr(16)


@triton.jit
def _per_field(
    sample: tl.tensor, batch: int, FIELDS: tl.constexpr, HEIGHT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and mask of these samples in a tensor [B, F]."""
    field = tl.arange(0, HEIGHT)[:, None]
    return sample[None, :] * FIELDS + field, (field < FIELDS) & (sample < batch)[None, :]


@triton.jit
def _columns(
    block: tl.tensor,
    batch: int,
    start: int,
    FIELDS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and mask in [B, F, K] of a block's columns from `start`.

    Samples and columns share one axis here, or Triton 3.6 would spread the fields over a warp.
    """
    field, place = tl.arange(0, TILE[0])[:, None], tl.arange(0, TILE[1] * TILE[2])[None, :]
    sample, column = block * TILE[1] + place // TILE[2], start + place % TILE[2]
    inside = (field < FIELDS) & ((sample < batch) & (column < DIM))
    return (sample * (FIELDS * DIM) + column) + field * DIM, inside


@triton.jit
def _load_tile(
    tensor: tl.tensor, element: tl.tensor, mask: tl.tensor, TILE: tl.constexpr, SUM: tl.constexpr
) -> tl.tensor:
    return tl.reshape(tl.load(tensor + element, mask, 0.0).to(SUM), TILE)


@triton.jit
def _load_or_zeros(
    tensor: tl.tensor, at: tl.tensor, inside: tl.tensor, SUM: tl.constexpr
) -> tl.tensor:
    numbers = tl.zeros(at.shape, SUM)
    if tensor is not None:
        numbers = tl.load(tensor + at, inside, 0.0).to(SUM)
    return numbers


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, input_precision="ieee", out_dtype=right.dtype)


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # As in torch, NaN passes.


@triton.jit
def _squeeze(
    x: tl.tensor,
    block: tl.tensor,
    batch: int,
    FIELDS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    SUM: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros((TILE[0], TILE[1]), SUM)
    for start in range(0, DIM, TILE[2]):
        element, mask = _columns(block, batch, start, FIELDS, DIM, TILE)
        sums += tl.sum(_load_tile(x, element, mask, TILE, SUM), 2)
    return sums * tl.full((), 1 / DIM, SUM)


@triton.jit
def _strip(numbers: tl.tensor, start: int) -> tl.tensor:
    """[STRIP, SAMPLES]: the rows from `start`."""
    if numbers.shape[0] > STRIP:
        rows = start + tl.arange(0, STRIP)[:, None]
        numbers = tl.gather(numbers, tl.broadcast_to(rows, (STRIP, numbers.shape[1])), 0)
    return numbers


@triton.jit
def _layer(
    weight: tl.tensor,
    inputs: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PADDED_OUTPUTS: tl.constexpr,
) -> tl.tensor:
    """weight @ inputs, where the weight is [OUTPUTS, INPUTS]."""
    row = tl.arange(0, PADDED_OUTPUTS)[:, None]
    outputs = tl.zeros((PADDED_OUTPUTS, inputs.shape[1]), inputs.dtype)
    for start in range(0, INPUTS, STRIP):
        column = start + tl.arange(0, STRIP)[None, :]
        strip = tl.load(weight + row * INPUTS + column, (row < OUTPUTS) & (column < INPUTS), 0.0)
        outputs += _dot(strip.to(inputs.dtype), _strip(inputs, start))
    return outputs


@triton.jit
def _layer_backward(
    weight: tl.tensor,
    shares: tl.tensor,
    inputs: tl.tensor,
    grad: tl.tensor,
    is_first_block: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """Adds to this program's share of the weight's gradient, and returns that of the inputs."""
    column = tl.arange(0, inputs.shape[0])[None, :]
    grad_inputs = tl.zeros_like(inputs)
    for start in range(0, OUTPUTS, STRIP):
        row = start + tl.arange(0, STRIP)[:, None]
        at, inside = row * INPUTS + column, (row < OUTPUTS) & (column < INPUTS)
        grad_strip = _strip(grad, start)
        grad_inputs += _dot(tl.trans(tl.load(weight + at, inside, 0.0).to(grad.dtype)), grad_strip)
        if shares is not None:
            share = shares + tl.program_id(0) * (OUTPUTS * INPUTS) + at
            so_far = tl.load(share, inside & ~is_first_block, 0.0)
            tl.store(share, so_far + _dot(grad_strip, tl.trans(inputs)), inside)
    return grad_inputs


@triton.jit
def _excite(
    means: tl.tensor,
    w1: tl.tensor,
    w2: tl.tensor,
    project: tl.tensor,
    FIELDS: tl.constexpr,
    HIDDEN: tl.constexpr,
    UNITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The output of each layer."""
    hidden = _relu(_layer(w1, means, HIDDEN, FIELDS, UNITS))
    excited = _relu(_layer(w2, hidden, FIELDS, HIDDEN, means.shape[0]))
    gate = excited
    if project is not None:
        gate = _layer(project, excited, FIELDS, FIELDS, means.shape[0])
    return hidden, excited, gate


@triton.jit
def _others(terms: tl.tensor) -> tl.tensor:
    """For each field, the sum of the other fields' terms."""
    high, low = tl.reduce((terms, tl.zeros_like(terms)), 0, join_totals)
    return without(high[None, :, :], low[None, :, :], terms)


@triton.jit(do_not_specialize=["batch"])
def gate_forward_kernel(
    x: tl.tensor,  # [B, F, K]
    w1: tl.tensor,  # [R, F]
    w2: tl.tensor,  # [F, R]
    project: tl.tensor,  # [F, F]
    bias: tl.tensor,  # [B, F]
    first: tl.tensor,  # [B, F]
    out: tl.tensor,  # [B] if POOLED, else [B, F, K]
    gate_out: tl.tensor,  # [B, F]
    batch: int,
    POOLED: tl.constexpr,
    FIELDS: tl.constexpr,
    HIDDEN: tl.constexpr,
    DIM: tl.constexpr,
    SUM: tl.constexpr,
    HEIGHT: tl.constexpr,  # F, padded
    UNITS: tl.constexpr,  # R, padded
    SAMPLES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    TILE: tl.constexpr = (HEIGHT, SAMPLES, COLUMNS)
    block = tl.program_id(0).to(tl.int64)
    sample = block * SAMPLES + tl.arange(0, SAMPLES)
    at, inside = _per_field(sample, batch, FIELDS, HEIGHT)
    gate = _load_or_zeros(bias, at, inside, SUM)
    if w1 is not None:
        means = _squeeze(x, block, batch, FIELDS, DIM, TILE, SUM)
        gate += _excite(means, w1, w2, project, FIELDS, HIDDEN, UNITS)[2]

    result = tl.zeros((SAMPLES,), SUM)
    for start in range(0, DIM, COLUMNS):
        element, mask = _columns(block, batch, start, FIELDS, DIM, TILE)
        terms = _load_tile(x, element, mask, TILE, SUM) * gate[:, :, None]
        if POOLED:
            result += tl.sum(tl.reduce((terms, tl.zeros_like(terms)), 0, join_pairs)[1], 1)
        else:
            tl.store(out + element, tl.reshape(terms, mask.shape), mask)

    if first is not None:
        result += tl.sum(gate * tl.load(first + at, inside, 0.0).to(SUM), 0)
    if POOLED:
        tl.store(out + sample, result, sample < batch)
    if gate_out is not None:
        tl.store(gate_out + at, gate, inside)


@triton.jit(do_not_specialize=["batch"])
def gate_backward_kernel(
    x: tl.tensor,
    w1: tl.tensor,
    w2: tl.tensor,
    project: tl.tensor,
    bias: tl.tensor,
    first: tl.tensor,
    grad_out: tl.tensor,
    grad_gate_out: tl.tensor,
    grad_x: tl.tensor,
    grad_w1: tl.tensor,  # Each weight's gradient has one share for each program.
    grad_w2: tl.tensor,
    grad_project: tl.tensor,
    grad_bias: tl.tensor,
    grad_first: tl.tensor,
    batch: int,
    POOLED: tl.constexpr,
    FIELDS: tl.constexpr,
    HIDDEN: tl.constexpr,
    DIM: tl.constexpr,
    SUM: tl.constexpr,
    HEIGHT: tl.constexpr,
    UNITS: tl.constexpr,
    SAMPLES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    TILE: tl.constexpr = (HEIGHT, SAMPLES, COLUMNS)
    blocks = tl.cdiv(batch, SAMPLES)
    # Addresses hoisted out of this loop would fill the registers.
    for number in tl.range(tl.program_id(0), blocks, tl.num_programs(0), disable_licm=True):
        block = tl.cast(number, tl.int64)
        sample = block * SAMPLES + tl.arange(0, SAMPLES)
        at, inside = _per_field(sample, batch, FIELDS, HEIGHT)
        gate = _load_or_zeros(bias, at, inside, SUM)
        if w1 is not None:
            means = _squeeze(x, block, batch, FIELDS, DIM, TILE, SUM)
            hidden, excited, projected = _excite(means, w1, w2, project, FIELDS, HIDDEN, UNITS)
            gate += projected
        scale = gate
        if POOLED:
            upstream = tl.load(grad_out + sample[None, :], sample[None, :] < batch, 0.0).to(SUM)
            scale = gate * upstream

        grad_gate = tl.zeros((HEIGHT, SAMPLES), SUM)
        for start in range(0, DIM, COLUMNS):
            element, mask = _columns(block, batch, start, FIELDS, DIM, TILE)
            fields = _load_tile(x, element, mask, TILE, SUM)
            if POOLED:
                grad_terms = _others(fields * gate[:, :, None])
            else:
                grad_terms = _load_tile(grad_out, element, mask, TILE, SUM)
            grad_gate += tl.sum(fields * grad_terms, 2)
        if first is not None:
            grad_gate += tl.load(first + at, inside, 0.0).to(SUM)
        if POOLED:
            grad_gate *= upstream
        if grad_gate_out is not None:
            grad_gate += tl.load(grad_gate_out + at, inside, 0.0).to(SUM)

        if w1 is not None:
            is_first = block == tl.program_id(0)
            grad = grad_gate
            if project is not None:
                grad = _layer_backward(
                    project, grad_project, excited, grad, is_first, FIELDS, FIELDS
                )
            grad = tl.where(excited <= 0, 0.0, grad)
            grad = _layer_backward(w2, grad_w2, hidden, grad, is_first, FIELDS, HIDDEN)
            grad = tl.where(hidden <= 0, 0.0, grad)
            grad = _layer_backward(w1, grad_w1, means, grad, is_first, HIDDEN, FIELDS)
            grad_sums = grad * tl.full((), 1 / DIM, SUM)

        if grad_x is not None:
            for start in range(0, DIM, COLUMNS):
                element, mask = _columns(block, batch, start, FIELDS, DIM, TILE)
                if POOLED:
                    grad_terms = _others(_load_tile(x, element, mask, TILE, SUM) * gate[:, :, None])
                else:
                    grad_terms = _load_tile(grad_out, element, mask, TILE, SUM)
                grad_fields = grad_terms * scale[:, :, None]
                if w1 is not None:
                    grad_fields += grad_sums[:, :, None]
                tl.store(grad_x + element, tl.reshape(grad_fields, mask.shape), mask)
        if grad_bias is not None:
            tl.store(grad_bias + at, grad_gate, inside)
        if grad_first is not None:
            tl.store(grad_first + at, scale, inside)
        # The next block reads the shares, perhaps from other threads than wrote them.
        tl.debug_barrier()
