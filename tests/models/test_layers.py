import copy

import pytest
import torch
from model_cases import plain_cross
from torch import nn

from fastfm import layers, reference


def test_bi_interaction(fused):
    x = torch.randn(3, 4, 5, device=fused.device)
    torch.testing.assert_close(layers.BiInteraction()(x), reference.bi_interaction(x))


@pytest.mark.parametrize("depth", [1, 4])
def test_cross_network_is_its_recurrence(depth):
    layer, head = layers.CrossNetwork(6, depth).double(), torch.randn(2, 6).double()
    nn.init.normal_(layer.b)
    x = torch.randn(5, 6).double()
    want = torch.stack([plain_cross(layer, sample) for sample in x])
    torch.testing.assert_close(layer(x), want)
    torch.testing.assert_close(layer.project(x, head), want @ head.T)
    with pytest.raises(ValueError, match=r"x must have shape \[B, 6\]"):
        layer(x[:, :5])


def test_cross_networks_biases_keep_their_precision_under_autocast():
    layer, head, x = layers.CrossNetwork(600), torch.randn(1, 600), torch.zeros(2, 600)
    nn.init.normal_(layer.b)
    want = layer.project(x, head)
    with torch.autocast("cpu"):
        torch.testing.assert_close(layer.project(x, head), want)


def test_field_embedding_counts_ids_inside_each_field(fused):
    layer = layers.FieldEmbedding([2, 3], 4).to(fused.device)
    with torch.device(fused.device):
        ids, rows = torch.tensor([[1, 0], [0, 2]]), torch.tensor([[1, 2], [0, 4]])
    assert torch.equal(layer(ids), layer.weight[rows])


@pytest.mark.parametrize(("pooling", "divisor"), [("mean", 2), ("sum", 1)])
def test_field_embedding_pools_each_fields_bag(fused, pooling, divisor):
    layer = layers.FieldEmbedding([2, 3], 4, pooling=pooling).to(fused.device)
    with torch.device(fused.device):
        got = layer(torch.tensor([1, 0, 2, 0]), None, torch.tensor([0, 1, 3, 4, 4]))
    w = layer.weight
    want = torch.stack([w[1], (w[2] + w[4]) / divisor, w[0], 0 * w[0]]).view(2, 2, 4)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "sum", "sparse": True},
        {"mode": "sum", "include_last_offset": True},
        {"mode": "mean", "padding_idx": -1},
        {"mode": "max"},
        {"max_norm": 0.5},
    ],
    ids=str,
)
@pytest.mark.parametrize("ragged", [False, True])
def test_embedding_bag_matches_torchs(options, ragged):
    theirs, ours = nn.EmbeddingBag(6, 5, **options), layers.EmbeddingBag(6, 5, **options)
    ours.load_state_dict(theirs.state_dict())
    ids, offsets = torch.randint(6, (4, 3)), None
    if ragged:
        ids = ids.flatten()
        offsets = torch.tensor([0, 5, 5, 12] if theirs.include_last_offset else [0, 5, 5])
    weights = torch.randn(ids.shape) if theirs.mode == "sum" else None

    got, want = (layer(ids, offsets, weights) for layer in (ours, theirs))
    got.square().sum().backward()
    want.square().sum().backward()
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(ours.weight.grad.to_dense(), theirs.weight.grad.to_dense())
    assert ours.weight.grad.is_sparse == theirs.sparse
    is_fused = theirs.mode != "max" and theirs.max_norm is None
    assert (got.grad_fn.name() == "LookupBackward") == is_fused


def test_field_embedding_from_pretrained_and_with_padding():
    rows = torch.tensor([[1.0], [3.0], [5.0]])
    layer = layers.FieldEmbedding.from_pretrained(rows, features=[1, 2])
    layer.padding_idx = 0
    assert layer(torch.tensor([[0, 1]])).tolist() == [[[0], [5]]]
    assert not layer.weight.requires_grad


def test_embedding_bag_from_pretrained():
    layer = layers.EmbeddingBag.from_pretrained(torch.tensor([[1.0], [3.0]]))
    assert layer(torch.tensor([[0, 1]])).item() == 2


def test_embedding_bag_compiles_once_for_any_batch():
    layer = layers.EmbeddingBag(6, 5)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (7, 9):
        inputs = torch.randint(6, (count,)), torch.tensor([0, 2, 3])
        with torch.compiler.set_stance("default" if count == 7 else "fail_on_recompile"):
            torch.testing.assert_close(compiled(*inputs), layer(*inputs))


def test_mlp_keys_do_not_depend_on_dropout():
    plain, dropped = layers.MLP(3, [4, 2]), layers.MLP(3, [4, 2], dropout=0.5)
    dropped.load_state_dict(plain.state_dict())
    x = torch.randn(5, 3)
    assert torch.equal(dropped.eval()(x), plain(x))
    assert plain(x).shape == (5, plain.out_features) == (5, 2)


def test_batch_norm_trains_on_a_batch_of_one():
    mlp = layers.MLP(3, [4], batch_norm=True, activation=nn.Tanh)
    before, x = copy.deepcopy(mlp).eval(), torch.randn(1, 3)
    result = mlp(x)
    result.sum().backward()
    assert torch.equal(result, before(x))
    assert all(parameter.grad.any() for parameter in mlp.parameters())
    torch.testing.assert_close(mlp.state_dict(), before.state_dict())


def test_squeeze_excitation_and_sefm(fused):
    reweight, fm = layers.SqueezeExcitation(9).to(fused.device), layers.SEFM(9).to(fused.device)
    fm.load_state_dict(reweight.state_dict())
    x, first = torch.randn(4, 9, 5, device=fused.device), torch.randn(4, 9, device=fused.device)
    assert (fm.w1.shape, fm.w2.shape) == ((3, 9), (9, 3))
    torch.testing.assert_close(reweight(x), reference.se_reweight(x, fm.w1, fm.w2))
    torch.testing.assert_close(fm(x), reference.bi_interaction(reweight(x)).sum(1))
    result, gate = fm(x, first, return_gate=True)
    torch.testing.assert_close(result, fm(x) + (gate * first).sum(1))
    with pytest.raises(ValueError, match=r"x must .* num_fields = 9"):
        fm(x[:, :8])


@pytest.mark.parametrize("fields", [1, 2, 3, 4, 9, 39])
@pytest.mark.parametrize("offset", [-5, 0, 5])
def test_every_gate_starts_open_for_every_seed_and_input(fields, offset):
    for seed in range(100):
        torch.manual_seed(seed)
        layer, x = layers.SqueezeExcitation(fields), torch.randn(16, fields, 4) + offset
        result = layer(x)
        result.square().sum().backward()
        assert (result / x > 0).all()
        assert layer.w1.grad.any(0).all()
        assert layer.w2.grad.any(1).all()


def test_field_attention(fused):
    layer = layers.FieldAttention(4, heads=3, head_dim=2).to(fused.device)
    x = torch.randn(2, 5, 4, device=fused.device)
    want = reference.field_attention(x, *layer.parameters(), heads=3)
    torch.testing.assert_close(layer(x), want)
    assert want.shape == (2, 5, layer.out_features) == (2, 5, 6)
    with pytest.raises(ValueError, match=r"x must have shape \[B, F, 4\]"):
        layer(x[..., :3])


def test_pair_attention(fused):
    layer = layers.PairAttention(4, attention_dim=3).to(fused.device)
    x = torch.randn(2, 5, 4, device=fused.device)
    assert [p.shape for p in layer.parameters()] == [(4, 3), (3,), (3,)]
    torch.testing.assert_close(layer(x), reference.pair_attention(x, *layer.parameters()))
    with pytest.raises(ValueError, match=r"x must have shape \[B, F, 4\]"):
        layer(x[..., :3])
