"""Every op in plain PyTorch, under the same name and signature as in `fastfm.ops`.

These state the maths. They are the tests' oracle, what an exported model contains, and what runs
on a device that has no kernels. Shapes and dtypes are checked in `fastfm.ops`, not here.
"""

from typing import Any

import torch
from torch import Tensor
from torch.jit._trace import is_tracing
from torch.nn import functional

from fastfm.tracing import is_recorded


def bi_interaction(x: Tensor) -> Tensor:
    """[B, F, K] -> [B, K]: the sum over i < j of x_i * x_j."""
    wide = _widen(x)
    # Each field times the sum of those before it. Unlike (sum^2 - sum of squares), nothing cancels.
    return (wide[:, 1:] * wide.cumsum(1)[:, :-1]).sum(1).to(x.dtype)


def embedding(
    ids: Tensor,
    weight: Tensor,
    values: Tensor | None = None,
    *,
    padding_idx: int | None = None,
    field_starts: Tensor | None = None,
    sparse: bool = False,
) -> Tensor:
    """[B, F] -> [B, F, K]: values_i * weight[ids_i]."""
    rows = table_rows(ids, weight, None, field_starts)
    return _terms(rows, weight, values, padding_idx, sparse).to(weight.dtype)


def embedding_bag(
    ids: Tensor,
    weight: Tensor,
    values: Tensor | None = None,
    offsets: Tensor | None = None,
    *,
    mode: str = "sum",
    padding_idx: int | None = None,
    field_starts: Tensor | None = None,
    sparse: bool = False,
) -> Tensor:
    """[B, F], or [N] with offsets [B + 1] -> [B, K]: each bag's sum or mean of terms."""
    rows = table_rows(ids, weight, offsets, field_starts)
    pooled = _sum_bags(_terms(rows, weight, values, padding_idx, sparse), offsets)
    if mode == "mean":
        present = _present(rows, weight, padding_idx).long()
        pooled = pooled / _sum_bags(present, offsets).clamp(min=1)
    return pooled.to(weight.dtype)


def lookup_bi_interaction(
    ids: Tensor,
    weight: Tensor,
    values: Tensor | None = None,
    offsets: Tensor | None = None,
    *,
    linear: Tensor | None = None,
    padding_idx: int | None = None,
    field_starts: Tensor | None = None,
    sparse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """[B, F], or [N] with offsets [B + 1] -> pairs [B, K] and the linear term [B]."""
    rows = table_rows(ids, weight, offsets, field_starts)
    terms = _terms(rows, weight, values, padding_idx, sparse)
    pairs = bi_interaction(terms if offsets is None else _pad_bags(terms, offsets))
    if linear is None:
        return pairs.to(weight.dtype), None
    first = _sum_bags(_terms(rows, linear, values, padding_idx, sparse), offsets)
    return pairs.to(weight.dtype), first[:, 0].to(weight.dtype)


def field_aware_products(
    ids: Tensor,
    weight: Tensor,
    values: Tensor | None = None,
    *,
    padding_idx: int | None = None,
    field_starts: Tensor | None = None,
    sparse: bool = False,
) -> Tensor:
    """[B, F] -> [B, F (F - 1) / 2]: values_i values_j <W[ids_i, j], W[ids_j, i]> for each i < j.

    `weight` [V, F * K] is read as W [V, F, K].
    """
    rows = table_rows(ids, weight, None, field_starts)
    return _field_products(_terms(rows, weight, values, padding_idx, sparse)).to(weight.dtype)


def field_aware_fm(
    ids: Tensor,
    weight: Tensor,
    values: Tensor | None = None,
    *,
    linear: Tensor | None = None,
    padding_idx: int | None = None,
    field_starts: Tensor | None = None,
    sparse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """[B, F] -> the sum of field_aware_products [B], and the linear term [B]."""
    rows = table_rows(ids, weight, None, field_starts)
    pairs = _field_products(_terms(rows, weight, values, padding_idx, sparse)).sum(1)
    if linear is None:
        return pairs.to(weight.dtype), None
    first = _terms(rows, linear, values, padding_idx, sparse).sum((1, 2))
    return pairs.to(weight.dtype), first.to(weight.dtype)


def gated_fm(x: Tensor, gate: Tensor, first: Tensor | None = None) -> Tensor:
    """[B, F, K] -> [B]: the sum of gate_i first_i, and over i < j of <gate_i x_i, gate_j x_j>."""
    wide = _widen(x)
    gate = gate.to(wide.dtype)
    result = bi_interaction(wide * gate.unsqueeze(2)).sum(1)
    if first is not None:
        result = result + (gate * first.to(wide.dtype)).sum(1)
    return result.to(x.dtype)


def se_reweight(x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    """[B, F, K] -> [B, F, K]: x_i * s_i, where s = relu(relu(mean_k(x) @ w1.T) @ w2.T)."""
    wide = _widen(x)
    return (wide * _excite(wide, w1, w2).unsqueeze(2)).to(x.dtype)


def se_fm(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    *,
    project: Tensor | None = None,
    gate_bias: Tensor | None = None,
    first: Tensor | None = None,
    return_gate: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """[B, F, K] -> [B]: gated_fm with the gate s @ project.T + gate_bias."""
    wide = _widen(x)
    gate = _excite(wide, w1, w2)
    if project is not None:
        gate = _matmul(gate, project.T)
    if gate_bias is not None:
        gate = gate + gate_bias.to(wide.dtype)
    result = gated_fm(wide, gate, first).to(x.dtype)
    return (result, gate.to(x.dtype)) if return_gate else result


def field_attention(
    x: Tensor,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    wr: Tensor | None = None,
    *,
    heads: int,
    scale: float | None = None,
) -> Tensor:
    """[B, F, K] -> [B, F, H * D]: relu(concat over heads of softmax(scale Q K^T) V + x @ wr).

    The weights are [K, H * D], with head h in columns h * D to (h + 1) * D. `scale` defaults to
    D ** -0.5.
    """
    wide = _widen(x)
    head_dim = wq.shape[1] // heads
    queries, keys, values = (
        _matmul(wide, weight).unflatten(2, (heads, head_dim)).transpose(1, 2)
        for weight in (wq, wk, wv)
    )
    scores = _matmul(queries * (head_dim**-0.5 if scale is None else scale), keys.mT)
    mixed = _matmul(scores.softmax(3), values).transpose(1, 2).flatten(2)
    return (mixed if wr is None else mixed + _matmul(wide, wr)).relu().to(x.dtype)


def pair_attention(x: Tensor, w: Tensor, b: Tensor, h: Tensor) -> Tensor:
    """[B, F, K] -> [B, K]: the sum over i < j of a_ij (x_i * x_j).

    a is the softmax over all pairs of relu((x_i * x_j) @ w + b) @ h; w is [K, A], b and h are [A].
    """
    wide = _widen(x)
    i, j = torch.triu_indices(x.shape[1], x.shape[1], 1, device=x.device)
    products = wide[:, i] * wide[:, j]
    scores = _matmul((_matmul(products, w) + b.to(wide.dtype)).relu(), h.unsqueeze(1))
    return (scores.softmax(1) * products).sum(1).to(x.dtype)


def table_rows(
    ids: Tensor, weight: Tensor, offsets: Tensor | None, field_starts: Tensor | None
) -> Tensor:
    """The row that each id names, in the shape of `ids`.

    Bad input raises here on the CPU. Elsewhere, and in a recorded graph, it becomes the row past
    the table's end, which fails in the lookup. (ONNX would wrap a negative row around.)
    """
    can_raise = ids.is_cpu and not is_recorded(weight)
    count = weight.shape[0]
    ids = ids.long()
    sound = torch.ones((), dtype=torch.bool, device=ids.device)
    if offsets is not None:
        sound = offsets_are_sound(offsets, ids.shape[0])
        if can_raise and not sound:
            raise ValueError(f"offsets must rise from 0 to the number of ids, {ids.shape[0]}")

    rows, ends = ids, torch.full_like(ids, count)
    if field_starts is not None:
        inside = (field_starts[0] >= 0) & (field_starts[-1] <= count) & _never_falls(field_starts)
        if can_raise and not inside:
            raise ValueError(f"field_starts must rise, within the table's {count} rows")
        sound = sound & inside
        field = _groups(ids, offsets) % (field_starts.shape[0] - 1)
        rows, ends = ids + field_starts[field], field_starts[field + 1].expand_as(ids)

    valid = (ids >= 0) & (ids < count) & (rows < ends)
    if can_raise and not valid.all():
        bad = tuple(valid.logical_not().nonzero()[0])
        group = int(_groups(ids, offsets).expand_as(ids)[bad])
        size = int(ends[bad] - (rows[bad] - ids[bad]))
        if field_starts is None:
            place, owner = f"{'field' if offsets is None else 'bag'} {group}", "table"
        else:
            place, owner = f"field {group % (len(field_starts) - 1)}", "field"
        raise IndexError(f"id {ids[bad]} in {place} is out of range: the {owner} has {size} rows")
    return torch.where(valid & sound, rows, count)


def offsets_are_sound(offsets: Tensor, count: int) -> Tensor:
    return (offsets[0] == 0) & (offsets[-1] == count) & _never_falls(offsets)


def upper_triangle(square: Tensor) -> Tensor:
    """[B, F, F] -> [B, F (F - 1) / 2]: the elements with i < j."""
    fields = square.shape[1]
    i, j = torch.triu_indices(fields, fields, 1, device=square.device)
    return square.flatten(1).gather(1, (i * fields + j).expand(square.shape[0], -1))


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _matmul(x: Tensor, other: Tensor) -> Tensor:
    """x @ other in the dtype of x, which autocast would cut to 16 bits."""
    other, device = other.to(x.dtype), x.device.type
    if not x.is_meta and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return x @ other
    return x @ other


def _excite(x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    """[B, F, K] -> [B, F]: the gate of squeeze and excitation."""
    return _matmul(_matmul(x.mean(2), w1.T).relu(), w2.T).relu()


def _field_products(terms: Tensor) -> Tensor:
    """[B, F, F * K] -> [B, pairs]."""
    fields = terms.shape[1]
    vectors = terms.unflatten(2, (fields, terms.shape[2] // fields))
    i, j = torch.triu_indices(fields, fields, 1, device=terms.device)
    return torch.sum(vectors[:, i, j] * vectors[:, j, i], 2)


def _never_falls(x: Tensor) -> Tensor:
    return (x[1:] >= x[:-1]).all()


def _groups(ids: Tensor, offsets: Tensor | None) -> Tensor:
    """The column of fixed ids, [F], or the bag of each ragged id, [N]."""
    if offsets is None:
        return torch.arange(ids.shape[1], device=ids.device)
    count = ids.shape[0]
    ends = offsets[1:].long().clamp(0, count)
    return ends.new_zeros(count + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:count]


def _present(rows: Tensor, table: Tensor, padding_idx: int | None) -> Tensor:
    """[..., 1]: False at padding."""
    return (rows != (-1 if padding_idx is None else padding_idx % table.shape[0])).unsqueeze(-1)


def _terms(
    rows: Tensor, table: Tensor, values: Tensor | None, padding_idx: int | None, sparse: bool
) -> Tensor:
    """[..., K], in float32 or wider: values * table[rows], and zeros at padding."""
    # A 16-bit table would sum its gradient in 16 bits.
    tracked = table.requires_grad and (torch.is_grad_enabled() or is_tracing())
    source = _widen(table) if tracked else table
    terms = _widen(functional.embedding(rows, source, padding_idx, sparse=sparse))
    scale = None if values is None else values.to(terms.dtype).unsqueeze(-1)
    if padding_idx is not None:
        # Not a product with 0, since padding may hold NaN.
        present = _present(rows, table, padding_idx)
        terms = torch.where(present, terms, 0)
        scale = None if scale is None else torch.where(present, scale, 0)
    return terms if scale is None else terms * scale


def _sum_bags(terms: Tensor, offsets: Tensor | None) -> Tensor:
    """[B, F, K], or [N, K] with offsets -> [B, K]."""
    if offsets is None:
        return terms.sum(1)
    bags = _groups(terms, offsets).unsqueeze(1).expand_as(terms)
    return terms.new_zeros(offsets.shape[0] - 1, terms.shape[1]).scatter_add(0, bags, terms)


def _pad_bags(terms: Tensor, offsets: Tensor) -> Tensor:
    """[N, K] -> [B, longest bag + 2, K], filled with zeros."""
    longest: Any = functional.pad(offsets[1:] - offsets[:-1], (0, 1)).max()
    if not is_tracing():  # which would take a number for a constant
        longest = 0 if longest.is_meta else longest.item()
        # Export must know that the length, which it cannot see, is neither 0 nor 1.
        torch._check(longest >= 0)
    entries = offsets[:-1, None] + torch.arange(longest + 2, device=terms.device)
    entries = torch.where(entries < offsets[1:, None], entries, terms.shape[0])
    return functional.pad(terms, (0, 0, 0, 1))[entries]
