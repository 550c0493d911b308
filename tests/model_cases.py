"""Small models and inputs, and each model's equation for one sample in plain PyTorch."""

import itertools

import torch
from torch import nn

import fastfm
from fastfm.models import FIELD_MODELS, MODELS

SIZES = [3, 1, 4]
STARTS = torch.tensor([0, 3, 4])
WITH_MLP = ["nfm", "deepfm", "deepfifm", "ifm", "difm", "widedeep", "dcn", "pnn", "onn"]


def build(name, features=SIZES, **options):
    if name in WITH_MLP:
        options = {"hidden": (5, 3), "dropout": 0.0, **options}
    if name in FIELD_MODELS:
        options = {"num_fields": len(SIZES), **options}
    model = MODELS[name](features, 4, **options)
    for key, parameter in model.named_parameters():
        # The excitation's own start keeps its gates open.
        if not key.startswith("bit."):
            nn.init.normal_(parameter, std=0.4 if name in FIELD_MODELS else 0.7)
    return model


def field_ids(batch):
    return torch.stack([torch.randint(size, (batch,)) for size in SIZES], 1)


def field_bags(batch):
    lengths = torch.randint(4, (batch * len(SIZES),))
    sizes = torch.tensor(SIZES * batch, dtype=torch.int64).repeat_interleave(lengths)
    ids = torch.randint(12, sizes.shape) % sizes
    return ids, torch.randn(len(ids)), torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def on(device, *tensors):
    return [t.to(device, torch.float64 if t.is_floating_point() else None) for t in tensors]


def plain_mlp(model, x, dense):
    x = torch.cat([x.flatten(), *dense])
    for layer in model.mlp.layers:
        x = torch.relu(layer.linear.weight @ x + layer.linear.bias)
    return x if model.head is None else model.head.weight @ x


def plain_attention_scores(scores, e):
    layer, heads = scores.attention, []
    for head in range(layer.heads):
        own = slice(head * layer.head_dim, (head + 1) * layer.head_dim)
        q, k, v, residual = (e @ w[:, own] for w in (layer.wq, layer.wk, layer.wv, layer.wr))
        heads.append(torch.softmax(q @ k.T / layer.head_dim**0.5, 1) @ v + residual)
    return scores.head.weight @ torch.cat(heads, 1).relu().flatten()


def plain_pairs(layer, e):
    products = torch.stack([a * b for a, b in itertools.combinations(e, 2)])
    return torch.softmax(torch.relu(products @ layer.w + layer.b) @ layer.h, 0) @ products


def plain_gate(model, e, dense=()):
    """[F, K] -> [F]."""
    if isinstance(model, fastfm.IFM):
        return len(e) * torch.softmax(plain_mlp(model, e, dense), 0)
    vector = 0 if model.vector is None else plain_attention_scores(model.vector, e)
    if isinstance(model, fastfm.DIFM):
        return vector + plain_mlp(model, e, dense)
    if model.bit is None:
        return vector
    excited = torch.relu(model.bit.w2 @ torch.relu(model.bit.w1 @ e.mean(1)))
    return vector + model.bit_projection @ excited


def plain_field_products(rows):
    vectors = [row.view(len(rows), -1) for row in rows]
    pairs = itertools.combinations(range(len(rows)), 2)
    return torch.stack([vectors[i][j] @ vectors[j][i] for i, j in pairs])


def plain_cross(layer, x0):
    x = x0
    for w, b in zip(layer.w, layer.b, strict=True):
        x = x0 * (x @ w) + b + x
    return x


def plain_logit(model, groups, mean=False, dense=()):
    """Each group of (row, value) pools to one vector."""

    def pooled(table):
        zero = 0 * table.weight[0]
        sums = [sum((value * table.weight[row] for row, value in g), zero) for g in groups]
        return [x / max(1, len(g)) if mean else x for x, g in zip(sums, groups, strict=True)]

    if isinstance(model, fastfm.PNN):
        e = pooled(model.embedding)
        products = torch.stack([a @ b for a, b in itertools.combinations(e, 2)])
        return (model.bias + plain_mlp(model, torch.cat([*e, products]), dense))[0]
    first = pooled(model.linear)
    if isinstance(model, fastfm.LR):
        return (model.bias + sum(first))[0]
    e = pooled(model.embedding)
    if isinstance(model, fastfm.FFM):
        return (model.bias + sum(first))[0] + plain_field_products(e).sum()
    if isinstance(model, fastfm.WideDeep | fastfm.DCN | fastfm.ONN):
        x, logit = torch.cat(e), model.bias + sum(first)
        if isinstance(model, fastfm.DCN):
            logit = logit + model.cross_head.weight @ plain_cross(model.cross, x)
        if isinstance(model, fastfm.ONN):
            x = torch.cat([x, plain_field_products(pooled(model.field_aware))])
        return (logit + plain_mlp(model, x, dense))[0]
    if hasattr(model, "field_importance"):
        gate = plain_gate(model, torch.stack(e), dense)
        first, e = ([m * x for m, x in zip(gate, terms, strict=True)] for terms in (first, e))

    if isinstance(model, fastfm.AFM):
        return (model.bias + sum(first) + model.head.weight @ plain_pairs(model.attention, e))[0]

    pairs = sum((a * b for a, b in itertools.combinations(e, 2)), 0 * model.embedding.weight[0])
    logit = model.bias + sum(first)
    if isinstance(model, fastfm.DeepFIFM | fastfm.DeepFM):
        logit = logit + plain_mlp(model, torch.stack(e), dense)
    if isinstance(model, fastfm.NFM):
        pairs = plain_mlp(model, pairs, dense)
    return logit[0] + pairs.sum()


def plain_logits(model, ids, dense=None):
    samples = [[[(row, 1)] for row in rows] for rows in (ids.cpu() + STARTS).tolist()]
    return [
        plain_logit(model, sample, dense=() if dense is None else [dense[b]])
        for b, sample in enumerate(samples)
    ]


def assert_same_function(model, got, want):
    want = torch.stack(want)
    torch.testing.assert_close(got, want)
    upstream = torch.randn_like(got)
    ours, plain = (torch.autograd.grad(x, [*model.parameters()], upstream) for x in (got, want))
    torch.testing.assert_close([gradient.to_dense() for gradient in ours], plain)
