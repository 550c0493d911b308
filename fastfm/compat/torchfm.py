"""The rules for torchfm's layers, and for the models whose lookups and pair sums can be fused."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastfm import ops
from fastfm.compat.rules import Rule, are_fields, are_ids, can_look_up, pair_sums
from fastfm.layers.features import FieldLayout
from fastfm.layers.hooks import is_plain, runs_only_forward

LAYERS, MODELS = "torchfm.layer", "torchfm.model"


def field_sizes(layer: Any, table: nn.Embedding) -> list[int] | None:
    """None unless the layer's offsets split the table into fields."""
    starts = [*map(int, layer.offsets), table.weight.shape[0]]
    sizes = [end - start for start, end in pairwise(starts)]
    return sizes if starts[0] == 0 and min(sizes) > 0 else None


def _table_rule(child: str, forward: Any) -> Rule:
    """For a layer whose table is this child."""

    def fits(layer: Any) -> bool:
        table = getattr(layer, child)
        return (
            is_plain(table, nn.Embedding)
            and can_look_up(table)
            and table.max_norm is None
            and table.padding_idx is None
            and not table.scale_grad_by_freq
            and (hasattr(layer, "fastfm_layout") or field_sizes(layer, table) is not None)
        )

    def prepare(layer: Any) -> None:
        layer.fastfm_layout = FieldLayout(field_sizes(layer, getattr(layer, child)) or (), None)

    return Rule(forward, fits, prepare)


def _lookup_options(layer: Any, table: nn.Embedding, x: Tensor) -> dict[str, Any] | None:
    """None if the peer's code must take these ids, or the table has changed its size."""
    layout = layer.fastfm_layout
    if not are_ids(x) or x.shape[1] != layout.num_fields or table.weight.shape[0] != layout.rows:
        return None
    return {"field_starts": layout.field_starts(table.weight), "sparse": table.sparse}


def _embedding(layer: Any, x: Tensor) -> Tensor | None:
    options = _lookup_options(layer, layer.embedding, x)
    return None if options is None else ops.embedding(x, layer.embedding.weight, **options)


def _linear(layer: Any, x: Tensor) -> Tensor | None:
    options = _lookup_options(layer, layer.fc, x)
    return (
        None if options is None else ops.embedding_bag(x, layer.fc.weight, **options) + layer.bias
    )


def _fm(layer: Any, x: Tensor) -> Tensor | None:
    return pair_sums(x, layer.reduce_sum)


def _can_attend(layer: Any) -> bool:
    """The first dropout acts on the scores, which we never build."""
    linears = layer.attention, layer.projection
    return layer.dropouts[0] == 0 and all(
        is_plain(m, nn.Linear) and m.bias is not None for m in linears
    )


def _afm(layer: Any, x: Tensor) -> Tensor | None:
    if not are_fields(x):
        return None
    # Softmax ignores the scores' bias, but optimisers and DDP expect it to get a gradient.
    h = layer.projection.weight[0] + 0 * layer.projection.bias
    pooled = ops.pair_attention(x, layer.attention.weight.T, layer.attention.bias, h)
    result: Tensor = layer.fc(functional.dropout(pooled, layer.dropouts[1]))  # in eval mode too
    return result


_EMBEDDING, _LINEAR = _table_rule("embedding", _embedding), _table_rule("fc", _linear)


def _can_skip(layer: Any, name: str) -> bool:
    """Whether this child is patched, is torchfm's layer of that name, and has no hooks."""
    return getattr(layer, "fastfm_rule", None) == f"{LAYERS}.{name}" and runs_only_forward(layer)


def _can_fuse(model: Any, fm: Any) -> bool:
    embedding, linear = model.embedding, model.linear
    return (
        _can_skip(embedding, "FeaturesEmbedding")
        and _can_skip(linear, "FeaturesLinear")
        and _can_skip(fm, "FactorizationMachine")
        and _EMBEDDING.fits(embedding)
        and _LINEAR.fits(linear)
        and embedding.fastfm_layout.features == linear.fastfm_layout.features
        and embedding.embedding.sparse == linear.fc.sparse
        and embedding.embedding.weight.dtype == linear.fc.weight.dtype
        and linear.fc.weight.shape[1] == 1
    )


def _interact(model: Any, fm: Any, x: Tensor) -> tuple[Tensor, Tensor] | None:
    """fm(embedding(x)) and linear(x), from one kernel."""
    table, linear = model.embedding.embedding, model.linear
    options = _lookup_options(model.embedding, table, x)
    if options is None:
        return None
    pairs, first = ops.lookup_bi_interaction(x, table.weight, linear=linear.fc.weight, **options)
    assert first is not None
    return pairs.sum(1, keepdim=True) if fm.reduce_sum else pairs, first.unsqueeze(1) + linear.bias


def _fm_model(model: Any, x: Tensor) -> Tensor | None:
    terms = _interact(model, model.fm, x)
    return None if terms is None else torch.sigmoid((terms[0] + terms[1]).squeeze(1))


def _nfm_model(model: Any, x: Tensor) -> Tensor | None:
    fm, *stages = model.fm
    terms = _interact(model, fm, x)
    if terms is None:
        return None
    pairs, first = terms
    for stage in stages:
        pairs = stage(pairs)
    return torch.sigmoid((first + model.mlp(pairs)).squeeze(1))


def _deepfm_model(model: Any, x: Tensor) -> Tensor | None:
    # The MLP needs the embeddings as well, and a second lookup would make a second gradient.
    tracked = torch.is_grad_enabled() and model.embedding.embedding.weight.requires_grad
    terms = None if tracked else _interact(model, model.fm, x)
    if terms is None:
        return None
    deep = model.mlp(model.embedding(x).view(-1, model.embed_output_dim))
    return torch.sigmoid((terms[1] + terms[0] + deep).squeeze(1))


RULES = {
    f"{LAYERS}.FeaturesEmbedding": _EMBEDDING,
    f"{LAYERS}.FeaturesLinear": _LINEAR,
    f"{LAYERS}.FactorizationMachine": Rule(_fm),
    f"{LAYERS}.AttentionalFactorizationMachine": Rule(_afm, _can_attend),
    f"{MODELS}.fm.FactorizationMachineModel": Rule(_fm_model, lambda m: _can_fuse(m, m.fm)),
    f"{MODELS}.nfm.NeuralFactorizationMachineModel": Rule(
        _nfm_model, lambda m: is_plain(m.fm, nn.Sequential) and _can_fuse(m, m.fm[0])
    ),
    f"{MODELS}.dfm.DeepFactorizationMachineModel": Rule(
        _deepfm_model, lambda m: _can_fuse(m, m.fm)
    ),
}
