"""The baselines: each op and model as PyTorch users usually write it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastfm.layers import CrossNetwork
from fastfm.models import AFM, DCN, DIFM, FFM, FIFM, IFM, NFM, ONN, PNN, DeepFIFM, DeepFM, Model
from fastfm.models.base import PairModel
from fastfm.models.deep import DeepModel
from fastfm.models.gated import AttentionScores, GatedModel
from fastfm.reference import upper_triangle


def bi_interaction(x: Tensor) -> Tensor:
    return 0.5 * (x.sum(1).square() - x.square().sum(1))


def gated_fm(x: Tensor, gate: Tensor, first: Tensor) -> Tensor:
    return bi_interaction(x * gate.unsqueeze(2)).sum(1) + (gate * first).sum(1)


def excitation(x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    return ((x.mean(2) @ w1.T).relu() @ w2.T).relu()


def se_reweight(x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    return x * excitation(x, w1, w2).unsqueeze(2)


def se_fm(x: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    return bi_interaction(se_reweight(x, w1, w2)).sum(1)


def field_attention(
    x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wr: Tensor, *, heads: int, sdpa: bool = False
) -> Tensor:
    projected = x @ torch.cat([wq, wk, wv, wr], 1)
    q, k, v, residual = projected.unflatten(2, (4, heads, -1)).permute(2, 0, 3, 1, 4)
    if sdpa:
        mixed = functional.scaled_dot_product_attention(q, k, v)
    else:
        mixed = (q @ k.mT * q.shape[3] ** -0.5).softmax(3) @ v
    return torch.relu(mixed + residual).transpose(1, 2).flatten(2)


def pair_attention(x: Tensor, w: Tensor, b: Tensor, h: Tensor) -> Tensor:
    i, j = torch.triu_indices(x.shape[1], x.shape[1], 1, device=x.device)
    products = x[:, i] * x[:, j]
    return (((products @ w + b).relu() @ h.unsqueeze(1)).softmax(1) * products).sum(1)


def embedding(ids: Tensor, weight: Tensor, values: Tensor, *, sparse: bool) -> Tensor:
    return functional.embedding(ids, weight, sparse=sparse) * values.unsqueeze(-1)


def embedding_bag(
    ids: Tensor, weight: Tensor, values: Tensor, offsets: Tensor | None = None, *, sparse: bool
) -> Tensor:
    options: dict[str, Any] = {"mode": "sum", "include_last_offset": offsets is not None}
    return functional.embedding_bag(
        ids, weight, offsets, per_sample_weights=values, sparse=sparse, **options
    )


def linear_term(
    ids: Tensor, linear: Tensor, values: Tensor, offsets: Tensor | None = None, *, sparse: bool
) -> Tensor:
    if offsets is not None:
        return embedding_bag(ids, linear, values, offsets, sparse=sparse).squeeze(1)
    return (functional.embedding(ids, linear, sparse=sparse).squeeze(2) * values).sum(1)


def _pairs(e: Tensor, offsets: Tensor | None) -> Tensor:
    """Of [B, F, K], or of [N, K] in bags."""
    if offsets is None:
        return bi_interaction(e)
    bags = torch.repeat_interleave(offsets.diff(), output_size=len(e))
    zeros = e.new_zeros(len(offsets) - 1, e.shape[1])
    return 0.5 * (zeros.index_add(0, bags, e).square() - zeros.index_add(0, bags, e.square()))


def lookup_bi_interaction(
    ids: Tensor,
    weight: Tensor,
    values: Tensor,
    offsets: Tensor | None = None,
    *,
    linear: Tensor,
    sparse: bool,
) -> tuple[Tensor, Tensor]:
    pairs = _pairs(embedding(ids, weight, values, sparse=sparse), offsets)
    return pairs, linear_term(ids, linear, values, offsets, sparse=sparse)


def field_aware_products(ids: Tensor, weight: Tensor, values: Tensor, *, sparse: bool) -> Tensor:
    fields = ids.shape[1]
    vectors = functional.embedding(ids, weight, sparse=sparse).unflatten(2, (fields, -1))
    dots = (vectors * vectors.transpose(1, 2)).sum(3)
    return upper_triangle(dots * values.unsqueeze(2) * values.unsqueeze(1))


def cross(layer: CrossNetwork, x: Tensor) -> Tensor:
    crossed = x
    for w, b in zip(layer.w, layer.b, strict=True):
        crossed = x * (crossed @ w).unsqueeze(1) + b + crossed
    return crossed


def logits(
    model: Model, ids: Tensor, values: Tensor, offsets: Tensor | None = None, *, sparse: bool
) -> Tensor:
    """What the model computes, from the same parameters."""
    if isinstance(model, GatedModel):
        tables = model.embedding.weight, model.linear.weight
        e, first = (embedding(ids, table, values, sparse=sparse) for table in tables)
        return _gated_logits(model, e, first.squeeze(2)) + model.bias
    first = model.bias
    if model.has_linear_table:
        first = first + linear_term(ids, model.linear.weight, values, offsets, sparse=sparse)
    if not isinstance(model, PairModel):
        return first
    if isinstance(model, FFM):
        table = model.embedding.weight
        return first + field_aware_products(ids, table, values, sparse=sparse).sum(1)
    e = embedding(ids, model.embedding.weight, values, sparse=sparse)
    if isinstance(model, AFM):
        layer = model.attention
        return torch.add(first, model.head(pair_attention(e, layer.w, layer.b, layer.h)).squeeze(1))
    if isinstance(model, ONN):
        products = field_aware_products(ids, model.field_aware.weight, values, sparse=sparse)
        return first + _mlp_score(model, torch.cat([e.flatten(1), products], 1))
    if isinstance(model, DeepModel):
        return first + _deep_terms(model, e)
    pairs = _pairs(e, offsets)
    if isinstance(model, NFM) and model.head is not None:
        pairs = model.head(model.mlp(pairs))
    return first + pairs.sum(1)


def _mlp_score(model: DeepModel | DeepFIFM, x: Tensor) -> Tensor:
    return torch.squeeze(model.head(model.mlp(x)), 1)


def _deep_terms(model: DeepModel, e: Tensor) -> Tensor:
    x = e.flatten(1)
    if isinstance(model, PNN):
        x = torch.cat([x, upper_triangle(e @ e.mT)], 1)
    result = _mlp_score(model, x)
    if isinstance(model, DCN):
        result = result + model.cross_head(cross(model.cross, x)).squeeze(1)
    return result + bi_interaction(e).sum(1) if isinstance(model, DeepFM) else result


def _gated_logits(model: GatedModel, e: Tensor, first: Tensor) -> Tensor:
    gate = _gate(model, e)
    result = gated_fm(e, gate, first)
    if isinstance(model, DeepFIFM):
        result = result + _mlp_score(model, (e * gate.unsqueeze(2)).flatten(1))
    return result


def _gate(model: GatedModel, e: Tensor) -> Tensor:
    if isinstance(model, IFM):
        return e.shape[1] * torch.softmax(model.head(model.mlp(e.flatten(1))), 1)
    if isinstance(model, DIFM):
        return torch.add(_attention_scores(model.vector, e), model.head(model.mlp(e.flatten(1))))
    assert isinstance(model, FIFM)
    assert model.bit is not None
    assert model.vector is not None
    assert model.bit_projection is not None
    bit = excitation(e, model.bit.w1, model.bit.w2) @ model.bit_projection.T
    return bit + _attention_scores(model.vector, e)


def _attention_scores(scores: AttentionScores, e: Tensor) -> Tensor:
    layer = scores.attention
    attended = field_attention(e, layer.wq, layer.wk, layer.wv, layer.wr, heads=layer.heads)
    result: Tensor = scores.head(attended.flatten(1))
    return result
