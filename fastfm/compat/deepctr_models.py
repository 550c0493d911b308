"""Converts DeepCTR-Torch's models. Their tables, one for each feature, become one."""

from collections.abc import Callable
from typing import Any

from torch import nn

from fastfm.compat.copying import CannotConvert, bias_of, build, copy_linear, copy_mlp, expect
from fastfm.compat.deepctr import LAYERS
from fastfm.compat.deepctr_inputs import DeepCTRInputs, fields_of
from fastfm.models import AFM, DIFM, FM, IFM, NFM, DeepFM, Model
from fastfm.models.gated import GatedModel


def _with_tables(kind: type[Model], peer: Any, sparse: bool, **options: Any) -> Any:
    inputs = DeepCTRInputs(peer)
    tables = {
        name: expect(peer.embedding_dict[name], nn.Embedding).weight for name in inputs.starts
    }
    first = next(iter(tables.values()))
    for name, table in tables.items():
        if table.shape[1] != first.shape[1]:
            raise CannotConvert(f"feature {name!r}", "all must have the same embedding_dim")
    _check_linear_fields(peer, inputs, gated=issubclass(kind, GatedModel))

    sizes = list(inputs.table_sizes.values())
    options |= {
        "linear_dense_dim": len(inputs.dense_columns(inputs.dense)) if inputs.linear_dense else 0,
        "num_fields": len(inputs.fields),
        "pooling": inputs.pooling,
    }
    features = sum(sizes) if inputs.shares_tables else sizes
    model = build(kind, first, features, first.shape[1], sparse=sparse, **options)
    linear = peer.linear_model
    for name, start in inputs.starts.items():
        rows = slice(start, start + inputs.table_sizes[name])
        model.embedding.weight[rows] = tables[name]
        if name in linear.embedding_dict:
            model.linear.weight[rows] = expect(linear.embedding_dict[name], nn.Embedding).weight
    if inputs.linear_dense:
        model.dense_weight[inputs.dense_columns(inputs.linear_dense)] = linear.weight[:, 0]
    if expect(peer.out, "deepctr_torch.layers.core.PredictionLayer").use_bias:
        model.bias.copy_(peer.out.bias)
    return model


def _check_linear_fields(peer: Any, inputs: DeepCTRInputs, gated: bool) -> None:
    """Our two tables have the same fields. Those that the peer's linear term lacks weigh 0."""
    linear = peer.linear_model
    fields = fields_of(linear.sparse_feature_columns + linear.varlen_sparse_feature_columns)
    for field in fields:
        rows = linear.embedding_dict[field.table].weight.shape[0]
        if (
            fields.count(field) != inputs.fields.count(field)
            or rows != inputs.table_sizes[field.table]
        ):
            raise CannotConvert(
                f"feature {field.name!r}",
                "dnn_feature_columns must have it as linear_feature_columns does",
            )
    for field in inputs.fields:
        if field not in fields and field.table in linear.embedding_dict:
            raise CannotConvert(
                f"feature {field.name!r}", "it shares a table, but not the linear term"
            )
    if gated and fields and fields != inputs.fields:
        raise CannotConvert(
            "linear_feature_columns", "the gate needs them in the order of dnn_feature_columns"
        )


def _with_mlp(
    kind: type[Model], peer: Any, dnn: Any, head: Any, sparse: bool, **options: Any
) -> Any:
    expect(dnn, "deepctr_torch.layers.core.DNN")
    if expect(head, nn.Linear).bias is not None:
        raise CannotConvert(repr(head), "the layer after the MLP must have no bias")
    inputs = DeepCTRInputs(peer)
    # The MLP's dense features come first in `dense`, and any others get weights of 0.
    options |= {
        "hidden": [expect(linear, nn.Linear).out_features for linear in dnn.linears],
        "dropout": expect(dnn.dropout, nn.Dropout).p,
        "dense_dim": len(inputs.dense_columns(inputs.dense)) if inputs.mlp_dense else 0,
        "batch_norm": dnn.use_bn,
    }
    model = _with_tables(kind, peer, sparse, **options)
    norms, columns = dnn.bn if dnn.use_bn else (), slice(dnn.linears[0].in_features)
    copy_mlp(model.mlp, dnn.linears, norms, dnn.activation_layers, columns)
    copy_linear(model.head, head)
    return model


def _fm(peer: Any, sparse: bool) -> Any:
    expect(peer.fm, f"{LAYERS}.FM")
    return _with_tables(FM, peer, sparse)


def _nfm(peer: Any, sparse: bool) -> Any:
    expect(peer.bi_pooling, f"{LAYERS}.BiInteractionPooling")
    if peer.dnn.use_bn:
        raise CannotConvert("dnn", "our NFM's batch norm acts on the pair sums as well")
    rate = expect(peer.dropout, nn.Dropout).p if peer.bi_dropout else 0
    return _with_mlp(NFM, peer, peer.dnn, peer.dnn_linear, sparse, pool_dropout=rate)


def _deepfm(peer: Any, sparse: bool) -> Any:
    if not peer.use_fm:
        raise CannotConvert("use_fm=False", "our DeepFM always has its FM")
    if not peer.use_dnn:
        return _fm(peer, sparse)
    expect(peer.fm, f"{LAYERS}.FM")
    return _with_mlp(DeepFM, peer, peer.dnn, peer.dnn_linear, sparse)


def _afm(peer: Any, sparse: bool) -> Any:
    if not peer.use_attention:
        return _fm(peer, sparse)
    layer = expect(peer.fm, f"{LAYERS}.AFMLayer")
    options = {
        "attention_dim": layer.attention_factor,
        "dropout": expect(layer.dropout, nn.Dropout).p,
    }
    model = _with_tables(AFM, peer, sparse, **options)
    model.attention.w.copy_(layer.attention_W)
    model.attention.b.copy_(layer.attention_b)
    model.attention.h.copy_(layer.projection_h[:, 0])
    model.head.weight.copy_(layer.projection_p.T)
    return model


def _ifm(peer: Any, sparse: bool) -> Any:
    expect(peer.fm, f"{LAYERS}.FM")
    return _with_mlp(IFM, peer, peer.factor_estimating_net, peer.transform_weight_matrix_P, sparse)


def _difm(peer: Any, sparse: bool) -> Any:
    expect(peer.fm, f"{LAYERS}.FM")
    layer = expect(peer.vector_wise_net, f"{LAYERS}.InteractingLayer")
    if bias_of(expect(peer.transform_matrix_P_vec, nn.Linear)).any():
        raise CannotConvert("transform_matrix_P_vec", "it must have no bias")
    options = {"heads": layer.head_num, "head_dim": layer.att_embedding_size}
    model = _with_mlp(DIFM, peer, peer.bit_wise_net, peer.transform_matrix_P_bit, sparse, **options)
    attention = model.vector.attention
    attention.wq.copy_(layer.W_Query * (1 if layer.scaling else attention.head_dim**0.5))
    attention.wk.copy_(layer.W_key)
    attention.wv.copy_(layer.W_Value)
    attention.wr.copy_(layer.W_Res if layer.use_res else 0)
    copy_linear(model.vector.head, peer.transform_matrix_P_vec)
    return model


CONVERTERS: dict[str, Callable[[Any, bool], Model]] = {
    "deepctr_torch.models.nfm.NFM": _nfm,
    "deepctr_torch.models.deepfm.DeepFM": _deepfm,
    "deepctr_torch.models.afm.AFM": _afm,
    "deepctr_torch.models.ifm.IFM": _ifm,
    "deepctr_torch.models.difm.DIFM": _difm,
}
