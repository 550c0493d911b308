"""TrainStep against the loop that it stands for.

Without a GPU its graphs are simulated: a capture changes nothing, and a replay sees only the
tensors that the capture saw. That checks the bookkeeping. On a GPU, the graphs are real.
"""

import copy
from functools import partial

import pytest
import torch
from model_cases import build, field_bags, field_ids, on
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce

import fastfm
from fastfm.models import MODELS
from fastfm.training import graphs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class SimulatedRecorder:
    waits = False

    def __init__(self, device):
        pass

    @staticmethod
    def suits(tensor):
        return True

    def rehearse(self, function):
        return function(), self.waits

    def capture(self, function):
        output = torch.zeros((), dtype=torch.float64)
        return lambda: output.copy_(function()), output


@pytest.fixture(params=["plain", "graphs"])
def max_graphs(request, monkeypatch):
    if request.param == "graphs" and DEVICE == "cpu":
        monkeypatch.setattr(graphs, "Recorder", SimulatedRecorder)
    return 2 if request.param == "graphs" else 0


class Pair:
    """A TrainStep, and a copy of its model in a hand-written loop."""

    def __init__(self, max_graphs, name="nfm", loss_fn=bce, dtype=torch.float64, **options):
        self.model = build(name, sparse=True, **options).to(DEVICE, dtype)
        self.twin = copy.deepcopy(self.model)
        self.optimizers = [fastfm.optim.Adam(m.parameters(), 0.05) for m in (self.model, self.twin)]
        self.step = fastfm.TrainStep(self.model, self.optimizers[0], loss_fn, max_graphs=max_graphs)
        self.losses = []

    def __call__(self, *inputs, batch=None, weight=None, reduction="mean", **keywords):
        inputs = on(DEVICE, *inputs)
        target = torch.rand(batch or len(inputs[0]), device=DEVICE).to(self.model.bias.dtype)
        got = self.step(*inputs, target=target, weight=weight, **keywords)
        self.optimizers[1].zero_grad()
        want = bce(self.twin(*inputs, **keywords), target, weight, reduction=reduction)
        want.backward()
        self.optimizers[1].step()
        self.losses.append((got, want.detach()))

    def check(self, graph_count):
        # Only now, so that a later step would have overwritten an earlier loss.
        torch.testing.assert_close(*zip(*self.losses, strict=True))
        torch.testing.assert_close(self.model.state_dict(), self.twin.state_dict())
        assert len(self.step.graphs) == (graph_count if self.step.graphs.limit else 0)
        assert all(parameter.grad is None for parameter in self.model.parameters())


@pytest.mark.parametrize("name", MODELS)
def test_each_call_is_one_update(max_graphs, name):
    pair = Pair(max_graphs, name)
    for _ in range(6):
        pair(field_ids(5), torch.randn(5, 3))
    pair.check(graph_count=1)
    assert pair.optimizers[0].state[pair.model.bias]["step"] == 6


def test_short_batches_batch_norm_and_the_limit_on_graphs(max_graphs):
    pair = Pair(max_graphs, batch_norm=True, dense_dim=2, activation="tanh")
    for optimizer in pair.optimizers:
        # The gradient of a bias before batch norm is rounding alone.
        optimizer.param_groups[0]["eps"] = 1e-3
    for batch in [8, 8, 1, 5] * 5:
        pair(field_ids(batch), dense=torch.randn(batch, 2, device=DEVICE))
    pair.check(graph_count=2)


def test_ragged_batches(max_graphs):
    pair = Pair(max_graphs)
    ids, values, offsets = field_bags(4)
    for _ in range(5):
        pair(*field_bags(4), batch=4)
        # As many ids each time, in other bags.
        cuts = torch.randint(len(ids), (11,)).sort().values
        pair(ids * 0, values, torch.cat([offsets[:1], cuts, offsets[-1:]]), batch=4)
    pair.check(graph_count=1)


def test_a_changing_learning_rate_keeps_the_graph(max_graphs):
    pair = Pair(max_graphs)
    cycles = [torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=9) for o in pair.optimizers]
    for _ in range(8):
        pair(field_ids(5))
        for cycle in cycles:
            cycle.step()
    pair.check(graph_count=1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, optimizer: model.eval(),
        lambda model, optimizer: model.head.weight.requires_grad_(False),
        lambda model, optimizer: model.float().double(),
        lambda model, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
        lambda model, optimizer: optimizer.param_groups[0].update(max_grad_norm=0.01),
    ],
    ids=["eval", "frozen", "cast", "loaded", "clipped"],
)
def test_graphs_do_not_outlive_what_they_captured(max_graphs, change):
    pair = Pair(max_graphs)
    for _ in range(5):
        pair(field_ids(5))
    kept = [parameter.detach() for parameter in pair.model.parameters()]  # at their addresses
    for model, optimizer in zip((pair.model, pair.twin), pair.optimizers, strict=True):
        change(model, optimizer)
    pair(field_ids(5))
    pair.check(graph_count=0)
    for _ in kept:
        pair(field_ids(5))
    pair.check(graph_count=1)


@pytest.mark.parametrize(
    ("loss_fn", "reduction"),
    [
        (bce, "mean"),
        (nn.BCEWithLogitsLoss(), "mean"),
        (nn.BCEWithLogitsLoss(reduction="sum"), "sum"),
        (partial(bce, reduction="sum"), "sum"),
        (lambda logits, target: bce(logits, target, reduction="none"), "mean"),
    ],
)
def test_sample_weights(max_graphs, loss_fn, reduction):
    pair = Pair(max_graphs, loss_fn=loss_fn)
    for _ in range(4):
        pair(field_ids(5), weight=torch.rand(5, device=DEVICE).double(), reduction=reduction)
        pair(field_ids(5), reduction=reduction)
    pair.check(graph_count=2)


def test_dropout_draws_anew_each_step(max_graphs):
    model = build("nfm", hidden=(64,), dropout=0.5).to(DEVICE)
    step = fastfm.TrainStep(
        model, fastfm.optim.SGD(model.parameters(), 0), bce, max_graphs=max_graphs
    )
    ids, target = field_ids(9).to(DEVICE), torch.ones(9, device=DEVICE)
    assert len({step(ids, target=target).item() for _ in range(8)}) == 8


def test_autocast_around_the_whole_loop_sees_each_update(max_graphs):
    model, ids = build("nfm").to(DEVICE), field_ids(9).to(DEVICE)
    target, autocast = torch.rand(9, device=DEVICE), partial(torch.autocast, DEVICE, torch.bfloat16)
    optimizer = fastfm.optim.SGD(model.mlp.parameters(), 0.1)
    step = fastfm.TrainStep(model, optimizer, bce, max_graphs=max_graphs)
    with autocast():
        before = [
            (bce(model(ids), target).item(), step(ids, target=target).item()) for _ in range(6)
        ]
    assert all(evaluated == pytest.approx(stepped) for evaluated, stepped in before)
    assert len(set(before)) == 6
    assert model.bias.grad is None


def test_a_replay_counts_as_an_edit_of_the_weights(max_graphs):
    pair, ids = Pair(max_graphs), field_ids(5)
    for _ in range(5):
        pair(ids)
    logits = pair.model(ids.to(DEVICE))
    pair(ids)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        logits.sum().backward()


def test_a_model_that_waits_for_the_gpu_is_never_captured(max_graphs, monkeypatch):
    monkeypatch.setattr(SimulatedRecorder, "waits", True)
    pair = Pair(max_graphs, loss_fn=lambda x, y: bce(x, y) + 0 * y.sum().item())
    for _ in range(6):
        pair(field_ids(5))
    pair.check(graph_count=0)


def test_a_failed_capture_still_makes_its_one_update(monkeypatch):
    def fail(self, function):
        raise RuntimeError("cannot capture")

    if DEVICE == "cpu":
        monkeypatch.setattr(graphs, "Recorder", SimulatedRecorder)
    monkeypatch.setattr(graphs.Recorder, "capture", fail)
    pair = Pair(max_graphs=2)
    with pytest.warns(UserWarning, match="cannot capture") as caught:
        [pair(field_ids(5)) for _ in range(7)]
    pair.check(graph_count=0)
    assert len(caught) == 1


def test_a_replay_reads_new_options_from_the_device(target, monkeypatch):
    """This replay is the captured launches alone, with none of the optimiser's Python."""
    if target.backend != "triton":
        pytest.skip("only Triton's update is captured")
    from fastfm.optim import triton

    weight = nn.Parameter(torch.zeros(1, device=target.device))
    weight.grad = torch.ones_like(weight)
    optimizer, apply, captured = fastfm.optim.SGD([weight], lr=1.0), triton.apply, []
    monkeypatch.setattr(triton, "apply", captured.extend)
    optimizer.step()
    signature = optimizer.graph_signature()
    for lr in 2.0, 8.0:
        optimizer.param_groups[0]["lr"] = lr
        optimizer.refresh_device_settings()
        apply(captured)
    assert weight.item() == -10
    assert optimizer.graph_signature() == signature


def test_any_optimiser_will_do(max_graphs):
    model, (ids, target) = build("fm").to(DEVICE), on(DEVICE, field_ids(9), torch.ones(9))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    step = fastfm.TrainStep(model, optimizer, bce, max_graphs=max_graphs)
    losses = [step(ids, target=target.float()).item() for _ in range(6)]
    assert losses == sorted(losses, reverse=True)
    assert len(step.graphs) == 0


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"target": [1.0, 0.0]}, "target"),
        ({"weight": torch.ones(2, 1)}, "weight must have shape"),
        ({"weight": torch.ones(2).long()}, "weight must be"),
        ({"weight": torch.ones(2)}, "each sample's loss"),
        ({"target": torch.ones(0)}, "empty"),
    ],
)
def test_bad_input_changes_nothing(keywords, cause):
    model = build("fm")
    before = copy.deepcopy(model.state_dict())
    step = fastfm.TrainStep(model, fastfm.optim.SGD(model.parameters()), lambda x, y: bce(x, y))
    with pytest.raises((TypeError, ValueError), match=cause):
        step(field_ids(2), **{"target": torch.ones(2), **keywords})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_weights_need_a_plain_reduction():
    model = build("fm")
    loss_fn = nn.KLDivLoss(reduction="batchmean")
    step = fastfm.TrainStep(model, fastfm.optim.SGD(model.parameters()), loss_fn)
    with pytest.raises(ValueError, match="batchmean"):
        step(field_ids(2), target=torch.ones(2), weight=torch.ones(2))
