"""Converts torchfm's models. They take the same ids as ours."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from fastfm.compat.copying import (
    CannotConvert,
    bias_of,
    build,
    copy_linear,
    copy_mlp,
    copy_norm,
    expect,
)
from fastfm.compat.torchfm import LAYERS, MODELS, layout_of
from fastfm.models import AFM, DCN, FFM, FM, NFM, PNN, DeepFM, Model, WideDeep


def _with_tables(kind: type[Model], peer: Any, sparse: bool, **options: Any) -> Any:
    if kind is FFM:
        layer = expect(peer.ffm, f"{LAYERS}.FieldAwareFactorizationMachine")
        tables = [expect(table, nn.Embedding) for table in layer.embeddings]
    else:
        layer = expect(peer.embedding, f"{LAYERS}.FeaturesEmbedding")
        tables = [expect(layer.embedding, nn.Embedding)]
    weight, layout = tables[0].weight, layout_of(layer, tables[0])
    if layout is None:
        raise CannotConvert("field_dims", "no field may be empty")
    model = build(kind, weight, layout.features, weight.shape[1], sparse=sparse, **options)
    for ours, theirs in zip(model.embedding.weight.split(model.dim, 1), tables, strict=True):
        ours.copy_(theirs.weight)
    if kind not in (DCN, PNN):  # torchfm's have no linear term, so DCN's stays 0.
        linear = expect(expect(peer.linear, f"{LAYERS}.FeaturesLinear").fc, nn.Embedding)
        if layout is not layout_of(peer.linear, linear):
            raise CannotConvert("field_dims", "both tables must have the same fields")
        model.linear.weight.copy_(linear.weight)
        model.bias.copy_(peer.linear.bias)
    return model


def _copy_head(model: Any, head: nn.Linear) -> None:
    copy_linear(model.head, head)
    model.bias.add_(bias_of(head))


def _with_mlp(kind: type[Model], peer: Any, sparse: bool, **options: Any) -> Any:
    *stages, head = expect(peer.mlp, f"{LAYERS}.MultiLayerPerceptron").mlp
    model = _with_stages(kind, peer, stages, sparse, **options)
    _copy_head(model, head)
    return model


def _with_stages(
    kind: type[Model], peer: Any, stages: list[Any], sparse: bool, **options: Any
) -> Any:
    if len(stages) % 4:
        raise CannotConvert("mlp", "each layer must be linear, batch norm, activation and dropout")
    linears, norms, activations, dropouts = (stages[place::4] for place in range(4))
    rates = {expect(dropout, nn.Dropout).p for dropout in dropouts}
    if len(rates) > 1:
        raise CannotConvert("mlp", "its layers have different dropout rates")
    hidden = [expect(linear, nn.Linear).out_features for linear in linears]
    options |= {"hidden": hidden, "dropout": max(rates, default=0), "batch_norm": True}
    model = _with_tables(kind, peer, sparse, **options)
    copy_mlp(model.mlp, linears, norms, activations)
    return model


def _fm(peer: Any, sparse: bool) -> Any:
    expect(peer.fm, f"{LAYERS}.FactorizationMachine")
    return _with_tables(FM, peer, sparse)


def _nfm(peer: Any, sparse: bool) -> Any:
    if len(peer.fm) != 3:
        raise CannotConvert("fm", "it must be the pair sums, batch norm and dropout")
    fm, norm, dropout = peer.fm
    expect(fm, f"{LAYERS}.FactorizationMachine")
    model = _with_mlp(NFM, peer, sparse, pool_dropout=expect(dropout, nn.Dropout).p)
    copy_norm(model.pool.norm, norm)
    return model


def _deepfm(peer: Any, sparse: bool) -> Any:
    expect(peer.fm, f"{LAYERS}.FactorizationMachine")
    return _with_mlp(DeepFM, peer, sparse)


def _afm(peer: Any, sparse: bool) -> Any:
    layer = expect(peer.afm, f"{LAYERS}.AttentionalFactorizationMachine")
    hidden, score = (expect(m, nn.Linear) for m in (layer.attention, layer.projection))
    options = {"attention_dim": hidden.out_features, "dropout": layer.dropouts[1]}
    model = _with_tables(AFM, peer, sparse, **options)
    model.attention.w.copy_(hidden.weight.T)
    model.attention.b.copy_(bias_of(hidden))
    model.attention.h.copy_(score.weight[0])  # Softmax ignores the scores' bias.
    _copy_head(model, layer.fc)
    return model


def _pnn(peer: Any, sparse: bool) -> Any:
    expect(peer.pn, f"{LAYERS}.InnerProductNetwork")
    return _with_mlp(PNN, peer, sparse)


def _dcn(peer: Any, sparse: bool) -> Any:
    cross, head = expect(peer.cn, f"{LAYERS}.CrossNetwork"), expect(peer.linear, nn.Linear)
    if not cross.num_layers:
        raise CannotConvert("cn", "it has no cross layer")
    stages = [*expect(peer.mlp, f"{LAYERS}.MultiLayerPerceptron").mlp]
    model = _with_stages(DCN, peer, stages, sparse, cross_layers=cross.num_layers)
    for depth in range(cross.num_layers):
        if expect(cross.w[depth], nn.Linear).bias is not None:
            raise CannotConvert("cn", "a cross layer's dot product has no bias")
        model.cross.w[depth], model.cross.b[depth] = cross.w[depth].weight[0], cross.b[depth]
    width = model.cross_head.in_features
    model.cross_head.weight.copy_(head.weight[:, :width])
    model.head.weight.copy_(head.weight[:, width:])
    model.bias.copy_(bias_of(head))
    return model


CONVERTERS: dict[str, Callable[[Any, bool], Model]] = {
    f"{MODELS}.fm.FactorizationMachineModel": _fm,
    f"{MODELS}.nfm.NeuralFactorizationMachineModel": _nfm,
    f"{MODELS}.dfm.DeepFactorizationMachineModel": _deepfm,
    f"{MODELS}.afm.AttentionalFactorizationMachineModel": _afm,
    f"{MODELS}.wd.WideAndDeepModel": partial(_with_mlp, WideDeep),
    f"{MODELS}.dcn.DeepCrossNetworkModel": _dcn,
    f"{MODELS}.ffm.FieldAwareFactorizationMachineModel": partial(_with_tables, FFM),
    f"{MODELS}.pnn.ProductNeuralNetworkModel": _pnn,
}
