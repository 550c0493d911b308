"""The optimisers in the loops that people write, and those that they do not own."""

import copy
import io
import pickle

import pytest
import torch
from model_cases import build, field_ids
from optim_cases import RULES, assert_same, each_rule, give, ours, sparse_gradient, twins
from torch import nn
from torch.nn.functional import embedding

import fastfm
from fastfm import optim
from fastfm.bench.timing import peak_bytes


def sparse_and_dense(device="cpu"):
    """One model twice, in float64. Adagrad and SGD leave a row whose gradient is 0 alone."""
    model, twin = build("nfm", sparse=True).double(), build("nfm").double()
    twin.load_state_dict(model.state_dict())
    return model.to(device), twin


def loss_of(model, ids):
    return model(ids.to(model.bias.device)).square().mean()


def dense_backward(twin, ids):
    with fastfm.use_backend("reference"):
        loss_of(twin, ids).backward()


def assert_same_models(model, twin):
    for got, want in zip(model.parameters(), twin.parameters(), strict=True):
        assert_same(got, want.cpu())


@each_rule
def test_two_backward_passes_and_a_table_used_twice(fused, rule):
    weight, exact = twins(6, 3, device=fused.device)
    a, b = torch.tensor([[0, 1], [1, 4]]), torch.tensor([[1, 1], [5, 0]])
    for table, kind in zip((weight, exact), RULES[rule], strict=True):
        lookup = fastfm.ops.embedding if table is weight else embedding
        first, second = a.to(table.device), b.to(table.device)
        (lookup(first, table, sparse=True) * lookup(second, table, sparse=True)).sum().backward()
        lookup(first, table, sparse=True).square().sum().backward()
        kind([table], lr=0.05).step()
    assert_same(weight, exact)


@each_rule
def test_a_step_between_a_forward_and_its_backward_raises(fused, rule):
    model, ids = build("fm", sparse=True).to(fused.device), field_ids(4)
    loss_of(model, ids).backward()
    loss = loss_of(model, ids)
    ours(rule, model.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_dense_penalty_on_a_table_with_a_sparse_gradient(fused):
    weight, exact = twins(6, 3, device=fused.device)
    for table, kind in (weight, optim.Adam), (exact, torch.optim.Adam):
        optimizer, ids = kind([table], lr=0.05), torch.tensor([1, 1, 4], device=table.device)
        for _ in range(3):
            optimizer.zero_grad()
            (embedding(ids, table, sparse=table is weight).sum() + table.square().sum()).backward()
            optimizer.step()
    assert_same(weight, exact)


@pytest.mark.parametrize("norm_type", [1, 2, "inf"])
@pytest.mark.parametrize("max_norm", [0.1, 1e6])
def test_clip_grad_norm(target, norm_type, max_norm):
    (model, twin), ids = sparse_and_dense(target.device), field_ids(20)
    loss_of(model, ids).backward()
    dense_backward(twin, ids)
    norm = optim.clip_grad_norm_(model.parameters(), max_norm, norm_type)
    assert_same(norm, nn.utils.clip_grad_norm_(twin.parameters(), max_norm, norm_type))
    for got, want in zip(model.parameters(), twin.parameters(), strict=True):
        assert_same(got.grad.to_dense(), want.grad)
    assert model.embedding.weight.grad.is_sparse


def test_clipping_gradients_that_share_their_values():
    a, b = (nn.Embedding(3, 2, sparse=True) for _ in range(2))
    ids, dense = torch.tensor([0, 2]), nn.Parameter(torch.zeros(4))
    ((dense.view(2, 2) + a(ids) + b(ids)) * torch.ones(2, 2)).sum().backward()
    for norm in 12**0.5, 1:
        assert optim.clip_grad_norm_([dense, a.weight, b.weight], 1).item() == pytest.approx(norm)


def test_clipping_edges():
    weight = nn.Parameter(torch.ones(2))
    assert optim.clip_grad_norm_(weight, 1) == 0
    weight.grad = torch.tensor([1, torch.inf])
    with pytest.raises(RuntimeError, match="norm is inf"):
        optim.clip_grad_norm_(weight, 1, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="max_norm"):
        optim.clip_grad_norm_(weight, -1)
    assert weight.grad[0] == 1


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_groups_a_scheduler_a_closure_and_max_grad_norm(target, name):
    def groups(model):
        return [{"params": model.tables(), "lr": 0.2}, {"params": model.mlp.parameters()}]

    model, twin = sparse_and_dense(target.device)
    optimizer = getattr(optim, name)(groups(model), lr=0.05, max_grad_norm=0.5)
    theirs = getattr(torch.optim, name)(groups(twin), lr=0.05)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in (optimizer, theirs)]
    for ids in field_ids(24).split(6):

        def closure(ids=ids):
            optimizer.zero_grad()
            loss = loss_of(model, ids)
            loss.backward()
            return loss

        assert optimizer.step(closure) > 0
        theirs.zero_grad()
        dense_backward(twin, ids)
        nn.utils.clip_grad_norm_([*twin.tables(), *twin.mlp.parameters()], 0.5)
        theirs.step()
        for scheduler in schedulers:
            scheduler.step()
    assert_same_models(model, twin)


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1, dtype=torch.float64)], ids=type)
def test_a_scheduler_that_cycles_betas(fused, lr):
    weight, exact = twins(5, 3, device=fused.device)
    optimizers = optim.Adam([weight], copy.copy(lr)), torch.optim.Adam([exact])
    cycles = [torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=9) for o in optimizers]
    for _ in range(8):
        give(torch.randn(5, 3), weight, exact)
        for stepper in (*optimizers, *cycles):
            stepper.step()
    assert_same(weight, exact)


@each_rule
def test_grad_scaler_skips_an_overflow(fused, rule):
    model = build("nfm", sparse=True).to(fused.device)
    twin, ids = copy.deepcopy(model), field_ids(8)
    optimizer, plain = (ours(rule, m.parameters(), max_grad_norm=1) for m in (model, twin))
    scaler = torch.amp.GradScaler(fused.device, init_scale=1024)
    for overflow in False, True, False:
        before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
        optimizer.zero_grad()
        scaler.scale(loss_of(model, ids)).backward()
        if overflow:
            model.embedding.weight.grad._values()[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        if overflow:
            after = [model.state_dict(), optimizer.state_dict()["state"]]
            torch.testing.assert_close(after, before, rtol=0, atol=0)
        else:
            plain.zero_grad()
            loss_of(twin, ids).backward()
            plain.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def saved_and_loaded(optimizer, rule):
    file, weight = io.BytesIO(), copy.deepcopy(optimizer.param_groups[0]["params"][0])
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    fresh = ours(rule, [weight], lr=1.0)
    fresh.load_state_dict(torch.load(file, map_location="cpu"))
    return fresh


@each_rule
@pytest.mark.parametrize(
    "restore",
    [saved_and_loaded, lambda o, _: copy.deepcopy(o), lambda o, _: pickle.loads(pickle.dumps(o))],
    ids=["state_dict", "deepcopy", "pickle"],
)
def test_save_load_and_go_on(fused, rule, restore):
    weight, exact = twins(9, 4, device=fused.device)
    optimizer, theirs = ours(rule, [weight]), RULES[rule][1]([exact], lr=0.05)
    for _ in range(3):
        give(sparse_gradient(weight, 12), weight, exact)
        optimizer.step()
        theirs.step()
        weight.grad = None
        optimizer = restore(optimizer, rule)
        (weight,) = optimizer.param_groups[0]["params"]
    assert_same(weight, exact)


@pytest.mark.parametrize("name", ["Adagrad", "Adam"])
def test_state_dicts_pass_to_and_from_torchs(fused, name):
    weight, exact = twins(5, 3, device=fused.device)
    theirs, state = getattr(torch.optim, name)([exact]), None
    for module in torch.optim, optim, torch.optim, optim:
        optimizer = getattr(module, name)([weight])
        if state:
            optimizer.load_state_dict(state)
        give(torch.randn(5, 3), weight, exact)
        optimizer.step()
        theirs.step()
        state = optimizer.state_dict()
    assert_same(weight, exact)


def test_a_load_hook_has_the_last_word():
    weight = nn.Parameter(torch.ones(2))
    optimizer = optim.Adagrad([weight])
    state = {0: {"step": torch.tensor(3.0), "sum": torch.full((2,), 7.0)}}
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved | {"state": state})
    optimizer.load_state_dict(torch.optim.Adagrad([weight]).state_dict())
    assert optimizer.state[weight]["sum"].tolist() == [7, 7]


def test_sparse_adams_state_loads(fused):
    weight, exact = twins(5, 3, device=fused.device)
    theirs, optimizer = RULES["adam"][1]([exact]), optim.Adam([weight])
    give(sparse_gradient(exact, 7), exact)
    theirs.step()
    weight.detach().copy_(exact)
    optimizer.load_state_dict(theirs.state_dict())
    give(sparse_gradient(exact, 7), weight, exact)
    optimizer.step()
    theirs.step()
    assert_same(weight, exact)


def test_the_model_may_be_cast_between_steps(fused):
    model, ids = build("fm", sparse=True).to(fused.device), field_ids(4)
    optimizer = optim.Adam(model.parameters())
    for dtype in torch.float32, torch.float64:
        optimizer.zero_grad()
        loss_of(model.to(dtype), ids).backward()
        optimizer.step()
        assert optimizer.state[model.embedding.weight]["exp_avg"].dtype == dtype


@each_rule
def test_a_step_allocates_nothing_of_the_tables_size(fused, rule):
    model = fastfm.FM([200_000, 10], 4, sparse=True).to(fused.device)
    optimizer = ours(rule, model.parameters(), max_grad_norm=1)
    step = fastfm.TrainStep(model, optimizer, nn.MSELoss(), max_graphs=0)
    with torch.device(fused.device):
        ids, labels = torch.randint(10, (32, 2)), torch.ones(32)
    step(ids, target=labels)
    assert 0 < peak_bytes(lambda: step(ids, target=labels), ids.device) < 200_000
    names = {name for state in optimizer.state.values() for name in state}
    assert names <= {"step", "sum", "exp_avg", "exp_avg_sq"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam"])
def test_under_lightning(name, tmp_path):
    lightning = pytest.importorskip("pytorch_lightning")
    batches = [*field_ids(32).split(8)]

    def configure(model):
        optimizer = getattr(optim, name)(model.parameters(), lr=0.05, max_grad_norm=1.0)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, ids, index):
            return loss_of(self.model, ids)

        def configure_optimizers(self):
            return tuple([part] for part in configure(self.model))

    def fit(model, epochs, checkpoint=None):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", accumulate_grad_batches=2, **quiet
        )
        trainer.fit(Module(model), torch.utils.data.DataLoader(batches, None), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last")

    twin, resumed = (build("nfm", sparse=True).double() for _ in range(2))
    fit(copy.deepcopy(twin), epochs=1)
    fit(resumed, epochs=3, checkpoint=tmp_path / "last")

    optimizer, scheduler = configure(twin)
    for _ in range(3):
        for pair in batches[:2], batches[2:]:
            optimizer.zero_grad()
            loss_of(twin, torch.cat(pair)).backward()
            optimizer.step()
        scheduler.step()
    assert_same_models(resumed, twin)
