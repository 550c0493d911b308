"""Converts torchfm's models. They take the same ids as ours."""

from collections.abc import Callable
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
from fastfm.models import AFM, FM, NFM, DeepFM, Model


def _with_tables(kind: type[Model], peer: Any, sparse: bool, **options: Any) -> Any:
    table = expect(expect(peer.embedding, f"{LAYERS}.FeaturesEmbedding").embedding, nn.Embedding)
    linear = expect(expect(peer.linear, f"{LAYERS}.FeaturesLinear").fc, nn.Embedding)
    layout = layout_of(peer.embedding, table)
    if layout is None or layout is not layout_of(peer.linear, linear):
        raise CannotConvert(
            "field_dims", "both tables must have the same fields, and none be empty"
        )
    model = build(
        kind, table.weight, layout.features, table.weight.shape[1], sparse=sparse, **options
    )
    model.embedding.weight.copy_(table.weight)
    model.linear.weight.copy_(linear.weight)
    model.bias.copy_(peer.linear.bias)
    return model


def _copy_head(model: Any, head: nn.Linear) -> None:
    copy_linear(model.head, head)
    model.bias.add_(bias_of(head))


def _with_mlp(kind: type[Model], peer: Any, sparse: bool, **options: Any) -> Any:
    *stages, head = expect(peer.mlp, f"{LAYERS}.MultiLayerPerceptron").mlp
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
    _copy_head(model, head)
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


CONVERTERS: dict[str, Callable[[Any, bool], Model]] = {
    f"{MODELS}.fm.FactorizationMachineModel": _fm,
    f"{MODELS}.nfm.NeuralFactorizationMachineModel": _nfm,
    f"{MODELS}.dfm.DeepFactorizationMachineModel": _deepfm,
    f"{MODELS}.afm.AttentionalFactorizationMachineModel": _afm,
}
