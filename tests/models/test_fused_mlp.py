"""The kernel that runs a model's MLP and head, against the modules themselves."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fastfm
from fastfm.layers.mlp import MLP, through_head


def network(inputs=5, hidden=(7, 6), outputs=1, **options):
    mlp = MLP(inputs, hidden, **options)
    return nn.ModuleList([mlp, nn.Linear(mlp.out_features, outputs, bias=False)]).double()


def results(function, modules, x):
    out = function(*modules, x)
    leaves = [leaf for leaf in (x, *modules.parameters()) if leaf.requires_grad]
    return out, *torch.autograd.grad(out.square().sum(), leaves)


def plain(mlp, head, x):
    return head(mlp(x))


@pytest.mark.parametrize("batch", [0, 1, 4, 5, 47, 700])
@pytest.mark.parametrize(
    "shape", [(1, (), 1), (3, (1, 2), 2), (16, (128, 128), 1), (41, (70, 17, 97), 39)], ids=str
)
def test_matches_the_modules(cpp, batch, shape, threads):
    threads(3)
    modules, x = network(*shape), torch.randn(shape[0], batch).double().T.requires_grad_()
    want = results(plain, modules, x)
    torch.testing.assert_close(results(through_head, modules, x), want)
    assert cpp.launches == ["perceptron_forward", "perceptron_backward"]
    with torch.no_grad():
        torch.testing.assert_close(through_head(*modules.float(), x.float()), want[0].float())


def test_float32_gradients_at_every_width(cpp):
    for width in [*range(1, 36), 48, 49, 64, 65, 129]:
        modules, x = network(width, (width,), width).float(), torch.randn(13, width)
        x.requires_grad_()
        torch.testing.assert_close(results(through_head, modules, x), results(plain, modules, x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_round_only_the_results(cpp, dtype):
    modules, x = network().to(dtype), torch.randn(20, 5, dtype=dtype, requires_grad=True)
    got = results(through_head, modules, x)
    want = results(plain, copy.deepcopy(modules).float(), x.float())
    torch.testing.assert_close(got, [w.to(dtype) for w in want], rtol=0.02, atol=0.002)


def test_each_gradient_alone(cpp):
    modules, x = network(), torch.randn(20, 5).double()
    for wanted in x, *modules.parameters():
        for leaf in x, *modules.parameters():
            leaf.requires_grad_(leaf is wanted)
        torch.testing.assert_close(results(through_head, modules, x), results(plain, modules, x))


@pytest.mark.parametrize("batch", [3, 20])
def test_nan_stays_in_its_sample(cpp, batch):
    x = torch.randn(batch, 5).double()
    x[1, 2] = torch.nan
    assert through_head(*network(), x).isnan().nonzero().tolist() == [[1, 0]]


def test_idle_dropout_is_fused_and_an_update_or_second_derivative_raises(cpp):
    modules, x = network(dropout=0.5).eval(), torch.randn(4, 5).double()
    out = through_head(*modules, x)
    torch.testing.assert_close(out, plain(*modules, x))
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(out.sum(), modules[1].weight, create_graph=True)
    modules[1].weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp, head: mlp.register_forward_hook(lambda m, x, out: 2 * out),
        lambda mlp, head: mlp.layers[0].register_forward_pre_hook(lambda m, x: 2 * x[0]),
        lambda mlp, head: mlp.layers[1].linear.register_full_backward_hook(
            lambda m, grads, _: (2 * grads[0],)
        ),
        lambda mlp, head: prune.l1_unstructured(head, "weight", 0.5),
        lambda mlp, head: parametrizations.weight_norm(head),
        lambda mlp, head: setattr(mlp.layers[0], "activation", nn.Tanh()),
        lambda mlp, head: setattr(mlp.layers[0].activation, "forward", torch.tanh),
        lambda mlp, head: mlp.layers[0].add_module("dropout", nn.Dropout(1.0)),
        lambda mlp, head: mlp.layers.append(nn.Tanh()),
    ],
)
def test_changed_modules_are_called(change):
    modules, x = network(), torch.randn(4, 5).double()
    change(*modules)
    got = results(through_head, modules, x)
    assert "Perceptron" not in got[0].grad_fn.name()
    assert all(map(torch.equal, got, results(plain, modules, x)))


def test_bad_input_gets_torchs_error():
    for x in torch.randn(4, 6).double(), torch.randn(4, 5):
        with pytest.raises(RuntimeError, match="mat1 and mat2"):
            through_head(*network(), x)


def test_nfm_uses_it(cpp):
    model, ids = fastfm.NFM([5, 6]), torch.tensor([[1, 2], [4, 0]])
    twin = copy.deepcopy(model)
    with fastfm.use_backend("reference"):
        want = twin(ids)
    torch.testing.assert_close(model(ids), want)
    assert cpp.launches == ["lookup_forward", "perceptron_forward"]
