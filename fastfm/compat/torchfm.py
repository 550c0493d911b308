"""The rules for torchfm's layers, and for the models whose lookups and pair sums can be fused."""

from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from fastfm import ops, reference
from fastfm.compat.rules import (
    Rule,
    are_fields,
    are_ids,
    author,
    can_look_up,
    has_lookup_options,
    pair_sums,
)
from fastfm.layers.features import FieldLayout
from fastfm.layers.hooks import is_plain, runs_only_forward
from fastfm.layers.mlp import through_head

LAYERS, MODELS = "torchfm.layer", "torchfm.model"


def layout_of(layer: Any, table: nn.Embedding) -> FieldLayout | None:
    """None unless the layer's offsets split the table into fields."""
    return _layout((*np.asarray(layer.offsets).tolist(), table.weight.shape[0]))


@cache
def _layout(starts: tuple[int, ...]) -> FieldLayout | None:
    sizes = [end - start for start, end in pairwise(starts)]
    return FieldLayout(sizes, None) if starts[0] == 0 and min(sizes) > 0 else None


def _has_plain_table(layer: Any, table: nn.Embedding) -> bool:
    return (
        is_plain(table, nn.Embedding)
        and can_look_up(table)
        and not has_lookup_options(table)
        # A compiler cannot branch on the offsets. The lookup refuses any that are out of order.
        and (is_compiling() or layout_of(layer, table) is not None)
    )


def _field_starts(layer: Any, table: nn.Embedding) -> Tensor | None:
    weight = table.weight
    if is_compiling():
        starts = torch.as_tensor(layer.offsets, device=weight.device)
        return functional.pad(starts, (0, 1), value=weight.shape[0])
    layout = layout_of(layer, table)
    return None if layout is None else layout.field_starts(weight)


def _look_up(op: Any, layer: Any, table: nn.Embedding, x: Tensor, **options: Any) -> Any:
    """None if the peer's code must take these ids."""
    if not are_ids(x) or x.shape[1] != len(layer.offsets):
        return None
    weight, options["field_starts"] = table.weight, _field_starts(layer, table)
    # torchfm copies the ids, so its users may refill their buffer before the backward.
    return op(x.clone() if torch.is_grad_enabled() else x, weight, sparse=table.sparse, **options)


def _embedding(layer: Any, x: Tensor) -> Any:
    return _look_up(ops.embedding, layer, layer.embedding, x)


def _linear(layer: Any, x: Tensor) -> Any:
    sums = _look_up(ops.embedding_bag, layer, layer.fc, x)
    return None if sums is None else sums + layer.bias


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


def _can_skip(layer: Any, name: str) -> bool:
    """Whether this child is patched, is torchfm's layer of that name, and has no hooks."""
    return getattr(layer, "fastfm_rule", None) == f"{LAYERS}.{name}" and runs_only_forward(layer)


def _can_fuse(model: Any, fm: Any) -> bool:
    embedding, linear = model.embedding, model.linear
    return (
        _can_skip(embedding, "FeaturesEmbedding")
        and _can_skip(linear, "FeaturesLinear")
        and _can_skip(fm, "FactorizationMachine")
        and _has_plain_table(embedding, embedding.embedding)
        and _has_plain_table(linear, linear.fc)
        and (
            is_compiling()
            or layout_of(embedding, embedding.embedding) is layout_of(linear, linear.fc)
        )
        and embedding.embedding.sparse == linear.fc.sparse
        and embedding.embedding.weight.dtype == linear.fc.weight.dtype
        and linear.fc.weight.shape[1] == 1
    )


def _interact(model: Any, fm: Any, x: Tensor) -> tuple[Tensor, Tensor] | None:
    """fm(embedding(x)) and linear(x), from one kernel."""
    layer, linear = model.embedding, model.linear
    terms = _look_up(ops.lookup_bi_interaction, layer, layer.embedding, x, linear=linear.fc.weight)
    if terms is None:
        return None
    pairs, first = terms
    return pairs.sum(1, keepdim=True) if fm.reduce_sum else pairs, first.unsqueeze(1) + linear.bias


def _through_mlp(mlp: Any, x: Tensor) -> Tensor:
    """mlp(x), with each narrow linear layer as our kernel."""
    is_torchfms = author(mlp) == f"{LAYERS}.MultiLayerPerceptron" and runs_only_forward(mlp)
    stages = mlp.mlp if is_torchfms and is_plain(mlp.mlp, nn.Sequential) else [mlp]
    for stage in stages:
        x = through_head(None, stage, x) if isinstance(stage, nn.Linear) else stage(x)
    return x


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
    return torch.sigmoid((first + _through_mlp(model.mlp, pairs)).squeeze(1))


def _deepfm_model(model: Any, x: Tensor) -> Tensor | None:
    # The MLP needs the embeddings as well, and a second lookup would make a second gradient.
    tracked = torch.is_grad_enabled() and model.embedding.embedding.weight.requires_grad
    terms = None if tracked else _interact(model, model.fm, x)
    if terms is None:
        return None
    deep = model.mlp(model.embedding(x).view(-1, model.embed_output_dim))
    return torch.sigmoid((terms[1] + terms[0] + deep).squeeze(1))


def _has_plain_field_tables(layer: Any) -> bool:
    return (
        author(layer) == f"{LAYERS}.FieldAwareFactorizationMachine"
        and runs_only_forward(layer)
        and 1 < layer.num_fields == len(layer.embeddings) == len(layer.offsets)
        and all(_has_plain_table(layer, table) for table in layer.embeddings)
        and len({(t.weight.shape, t.weight.dtype) for t in layer.embeddings}) == 1
    )


def _ffm_model(model: Any, x: Tensor) -> Tensor | None:
    """torchfm keeps a table for each field, so the batch's rows are first laid side by side."""
    layer = model.ffm
    if not are_ids(x) or x.shape[1] != layer.num_fields:
        return None
    first = layer.embeddings[0]
    rows = reference.table_rows(x, first.weight, None, _field_starts(layer, first))
    if (
        x.is_cpu and not is_compiling()
    ):  # Elsewhere, to count distinct rows would wait or recompile.
        rows, places = rows.unique(return_inverse=True)
    else:
        rows, places = rows.flatten(), torch.arange(x.numel(), device=x.device).view(x.shape)
    pairs, _ = ops.field_aware_fm(places, torch.cat([table(rows) for table in layer.embeddings], 1))
    return torch.sigmoid((model.linear(x) + pairs.unsqueeze(1)).squeeze(1))


RULES = {
    f"{LAYERS}.FeaturesEmbedding": Rule(_embedding, lambda m: _has_plain_table(m, m.embedding)),
    f"{LAYERS}.FeaturesLinear": Rule(_linear, lambda m: _has_plain_table(m, m.fc)),
    f"{LAYERS}.FactorizationMachine": Rule(_fm),
    f"{LAYERS}.AttentionalFactorizationMachine": Rule(_afm, _can_attend),
    f"{MODELS}.fm.FactorizationMachineModel": Rule(_fm_model, lambda m: _can_fuse(m, m.fm)),
    f"{MODELS}.ffm.FieldAwareFactorizationMachineModel": Rule(
        _ffm_model, lambda m: _has_plain_field_tables(m.ffm)
    ),
    f"{MODELS}.nfm.NeuralFactorizationMachineModel": Rule(
        _nfm_model, lambda m: is_plain(m.fm, nn.Sequential) and _can_fuse(m, m.fm[0])
    ),
    f"{MODELS}.dfm.DeepFactorizationMachineModel": Rule(
        _deepfm_model, lambda m: _can_fuse(m, m.fm)
    ),
}
