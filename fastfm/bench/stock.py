"""The baselines: each op and model as PyTorch users usually write it."""

import torch
from torch import Tensor
from torch.nn import functional

from fastfm.models import AFM, DIFM, FIFM, IFM, NFM, DeepFIFM, DeepFM, Model
from fastfm.models.base import PairModel
from fastfm.models.gated import AttentionScores, GatedModel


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
    return functional.embedding(ids, weight, sparse=sparse) * values.unsqueeze(2)


def embedding_bag(ids: Tensor, weight: Tensor, values: Tensor, *, sparse: bool) -> Tensor:
    return functional.embedding_bag(
        ids, weight, per_sample_weights=values, mode="sum", sparse=sparse
    )


def linear_term(ids: Tensor, linear: Tensor, values: Tensor, *, sparse: bool) -> Tensor:
    return (functional.embedding(ids, linear, sparse=sparse).squeeze(2) * values).sum(1)


def lookup_bi_interaction(
    ids: Tensor, weight: Tensor, values: Tensor, *, linear: Tensor, sparse: bool
) -> tuple[Tensor, Tensor]:
    pairs = bi_interaction(embedding(ids, weight, values, sparse=sparse))
    return pairs, linear_term(ids, linear, values, sparse=sparse)


def logits(model: Model, ids: Tensor, values: Tensor, *, sparse: bool) -> Tensor:
    """What the model computes, from the same parameters."""
    if isinstance(model, GatedModel):
        tables = model.embedding.weight, model.linear.weight
        e, first = (embedding(ids, table, values, sparse=sparse) for table in tables)
        return _gated_logits(model, e, first.squeeze(2)) + model.bias
    first = linear_term(ids, model.linear.weight, values, sparse=sparse) + model.bias
    if not isinstance(model, PairModel):
        return first
    e = embedding(ids, model.embedding.weight, values, sparse=sparse)
    if isinstance(model, AFM):
        layer = model.attention
        return torch.add(first, model.head(pair_attention(e, layer.w, layer.b, layer.h)).squeeze(1))
    pairs = bi_interaction(e)
    if isinstance(model, NFM) and model.head is not None:
        pairs = model.head(model.mlp(pairs))
    if isinstance(model, DeepFM):
        first = first + model.head(model.mlp(e.flatten(1))).squeeze(1)
    return first + pairs.sum(1)


def _gated_logits(model: GatedModel, e: Tensor, first: Tensor) -> Tensor:
    gate = _gate(model, e)
    result = gated_fm(e, gate, first)
    if isinstance(model, DeepFIFM):
        result = result + model.head(model.mlp((e * gate.unsqueeze(2)).flatten(1))).squeeze(1)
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
