"""DistributedDataParallel and fastfm.distributed.shard, against one process on the same samples."""

import copy
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from model_cases import SIZES, STARTS, build, field_bags, field_ids, on
from rank_cases import on_ranks
from torch import distributed as dist
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce

import fastfm
from fastfm.bench.workloads import WORKLOADS
from fastfm.data.samples import Samples
from fastfm.distributed import RankLostError, shard, whole_state_dict
from fastfm.distributed.placement import MAX_ROWS, Placement
from fastfm.distributed.sharding import common_name
from fastfm.models import MODELS

BATCH = 12


def global_batch(step, ragged=False):
    inputs = field_bags(BATCH) if ragged else (field_ids(BATCH), torch.randn(BATCH, 3))
    ids, values, *offsets = on("cpu", *inputs)
    return Samples(ids, values, offsets[0] if offsets else None, torch.rand(BATCH).double())


def own_part(samples, step):
    """Parts differ in size, and each rank's is empty in some steps."""
    size = dist.get_world_size()
    cuts = ([0, 5], [BATCH, BATCH], [1, 1], [7, 11], [0, 0])[step % 5][: size - 1]
    return samples.take(torch.arange(BATCH).tensor_split(cuts)[dist.get_rank()])


def assert_trains_like_one_process(
    name, steps=20, ragged=False, reduction="mean", optimizer=None, **options
):
    twin = build(name, **options).double()
    model = shard(copy.deepcopy(twin), reduction=reduction)
    device = model.bias.device
    # The gradient of a bias before batch norm is rounding alone, which a tiny eps would blow up.
    optimizer = optimizer or (lambda parameters: fastfm.optim.Adam(parameters, 0.02, eps=1e-4))
    loss = nn.BCEWithLogitsLoss(reduction=reduction)
    alone, together = (fastfm.TrainStep(m, optimizer(m.parameters()), loss) for m in (twin, model))
    for step in range(steps):
        samples = global_batch(step, ragged)
        own = own_part(samples, step).map(lambda x: x.to(device))
        alone(*samples.inputs, target=samples.labels)
        together(*own.inputs, target=own.labels)
    if whole := whole_state_dict(model):
        torch.testing.assert_close(whole, dict(twin.state_dict()), rtol=1e-8, atol=1e-9)
    assert bool(whole) == (dist.get_rank() == 0)
    # The other ranks' dense weights show here.
    inputs = samples.map(lambda x: x.to(device)).inputs
    torch.testing.assert_close(model.eval()(*inputs).cpu(), twin.eval()(*samples.inputs))
    ids = field_ids(BATCH)[: 2 + dist.get_rank()]  # Ranks must draw alike, to stay in step.
    with torch.no_grad():
        scores = model.score(ids[0, :1].to(device), ids[:, 1:].to(device))
    torch.testing.assert_close(scores.cpu(), twin.score(ids[0, :1], ids[:, 1:]))


def every_model_and_input():
    for name in MODELS:
        assert_trains_like_one_process(name, 20 if name in ("nfm", "fifm") else 5, sparse=True)
        assert_trains_like_one_process(name, 3, ragged=True)
    assert_trains_like_one_process("nfm", batch_norm=True, sparse=True)
    assert_trains_like_one_process("nfm", 5, reduction="sum", optimizer=fastfm.optim.SGD)
    for sparse in False, True:
        assert_trains_like_one_process(
            "nfm", 5, sparse=sparse, optimizer=lambda p: fastfm.optim.SGD(p, 1, max_grad_norm=0.01)
        )
    return True


@pytest.mark.parametrize("size", [1, 2, 3])
def test_ranks_train_like_one_process(size):
    assert all(on_ranks(size, every_model_and_input))


def on_the_gpu():
    assert_trains_like_one_process("nfm", batch_norm=True, sparse=True)
    assert_trains_like_one_process("ffm", 3, ragged=True)
    model = shard(build("fm"))
    with pytest.raises(IndexError, match="id 1 in field 1"):
        model(torch.tensor([[0, 1, 0]], device="cuda"))
    return model.bias.is_cuda


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nccl():
    assert all(on_ranks(1, on_the_gpu, backend="nccl"))


def data_parallel(sparse):
    for name in MODELS:
        twin = build(name, sparse=sparse).double()
        model = nn.parallel.DistributedDataParallel(copy.deepcopy(twin))
        optimizers = [fastfm.optim.Adagrad(m.parameters(), 0.1, eps=1e-3) for m in (twin, model)]
        for step in range(4):
            samples = global_batch(step, ragged=step == 2)
            own = own_part(samples, step)
            bce(twin(*samples.inputs), samples.labels).backward()
            (bce(model(*own.inputs), own.labels, reduction="sum") * 2 / BATCH).backward()
            assert all(table.grad.is_sparse == sparse for table in model.module.tables())
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(model.module.state_dict(), twin.state_dict())
    return True


@pytest.mark.parametrize("sparse", [False, True])
def test_every_model_under_distributed_data_parallel(sparse):
    assert all(on_ranks(2, data_parallel, sparse))


def other_calls():
    # One of three ranks holds no row of this table.
    twin = fastfm.DeepFIFM(2, 4, num_fields=3, dense_dim=2, linear_dense_dim=2, dropout=0.0)
    twin.bias.requires_grad_(False)
    model, ids, dense = shard(copy.deepcopy(twin)), torch.randint(2, (4, 3)), torch.randn(4, 2)
    model.load_state_dict(model.state_dict(), assign=True)
    torch.testing.assert_close(model.field_importance(ids), twin.field_importance(ids))
    for each in model, twin:
        for _ in range(2):
            each(ids.int(), dense=dense).mean().backward()
    torch.testing.assert_close(model.dense_weight.grad, twin.dense_weight.grad)
    norms = [fastfm.optim.clip_grad_norm_(each.parameters(), 1.0) for each in (model, twin)]
    torch.testing.assert_close(*norms)
    assert model.bias.grad is None

    twin = fastfm.FM(9)
    early = fastfm.optim.SGD((copied := copy.deepcopy(twin)).parameters())
    assert early.param_groups[0]["params"][-1] is shard(copied).embedding.shard
    ragged = torch.arange(5), None, torch.tensor([0, 4, 5])
    torch.testing.assert_close(shard(copy.deepcopy(twin))(*ragged), twin(*ragged))
    return len(model.embedding.shard)


def test_dense_inputs_accumulation_clipping_and_rows_without_fields():
    assert on_ranks(3, other_calls) == [1, 1, 0]


def from_meta():
    with torch.device("meta"):
        model = fastfm.DeepFIFM([500, 500], hidden=[8], batch_norm=True)
        parameters = [*model.parameters()]
        shard(model)
    assert [*map(id, parameters)] == [*map(id, model.parameters())]
    assert model(torch.tensor([[0, 1], [7, 499]])).abs().max() < 5
    return {common_name(name): x for name, x in model.state_dict().items()}


def test_a_meta_model_gets_the_same_layers_and_other_rows_on_each_rank():
    first, second = on_ranks(2, from_meta)
    rows = [state.pop("embedding.shard") for state in (first, second)]
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert [x.shape for x in rows] == [(500, 16)] * 2
    assert [x.std() for x in rows] == pytest.approx([0.1, 0.1], rel=0.05)
    assert not (rows[0] == rows[1]).any()


def peak_and_share():
    def kilobytes(name):
        return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0])

    def train(rows):
        with torch.device("meta"):
            model = fastfm.NFM(rows, sparse=True)
        step = fastfm.TrainStep(shard(model), fastfm.optim.Adam(model.parameters()), bce)
        for _ in range(3):
            step(torch.randint(rows, (1024, 20)), target=torch.rand(1024))

    train(1000)  # so that the code is in memory
    before, rows = kilobytes("VmRSS"), 3_000_000
    train(rows)
    return 1024 * (kilobytes("VmHWM") - before), 3 * rows * 17 * 4 / dist.get_world_size()


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_a_rank_never_holds_much_more_than_its_share():
    for peak, share in on_ranks(3, peak_and_share):
        assert 0.9 * share < peak < 1.15 * share


def bytes_sent():
    model = shard(fastfm.FM(100, 8))
    model(torch.arange(100).expand(50, 100)).sum().backward()
    return model.ranks.sent_bytes


def test_a_repeated_id_is_sent_once():
    counts, ids, rows = 3 * 8, 50 * 4, 50 * 9 * 4
    assert on_ranks(2, bytes_sent) == [counts + ids + 2 * rows] * 2


@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
@pytest.mark.parametrize("pattern", ["first rows", "every 64th", "criteo"])
def test_skewed_ids_balance(ranks, pattern):
    rows = {"first rows": torch.arange(20_000), "every 64th": 64 * torch.arange(20_000)}.get(
        pattern
    )
    if rows is None:
        rows = WORKLOADS["criteo"].batch(4096, 0)[0].unique()
    placement = Placement(WORKLOADS["criteo"].rows, ranks)
    loads = torch.bincount(placement.places(rows) // placement.stretch, minlength=ranks)
    assert loads.max() < 1.15 * len(rows) / ranks


@pytest.mark.parametrize("rows", [1, 2, 6, 1000, 2**31 + 1, MAX_ROWS])
def test_each_row_has_one_place(rows):
    placement, last = Placement(rows, 3), range(rows)[-1000:]
    assert sum(len(placement.span(rank)) for rank in range(3)) == rows
    assert placement.places(placement.rows_at(last, "cpu")).tolist() == list(last)


def bad_input():
    model, is_last = shard(build("fm")), dist.get_rank() == 2
    for bad, error, cause in [
        (torch.tensor([[0, 1, 0]]), IndexError, "id 1 in field 1 is out of range"),
        (field_ids(2)[:, :2], ValueError, "ids must have shape"),
        (field_ids(2).float(), TypeError, "ids must be"),
    ]:
        with pytest.raises(error, match="^" + "on rank 2: " * (not is_last) + cause):
            model(bad if is_last else field_ids(2))
    with pytest.raises(ValueError, match="candidates must have shape"):
        model.score(field_ids(1)[0, :1], field_ids(2)[:, 1 + is_last :])
    with pytest.raises(ValueError, match="dense must have shape"):
        shard(build("nfm", dense_dim=2))(field_ids(2), dense=torch.ones(2, 2 + is_last))
    return model(field_ids(2)).shape


def test_one_ranks_bad_input_raises_on_all_and_they_can_go_on():
    assert on_ranks(3, bad_input) == [(2,)] * 3


def misuse():
    with pytest.raises(ValueError, match="the same model"):
        shard(fastfm.FM(5 + dist.get_rank()))
    model = shard(build("fm"))
    others_state = model.ranks.each(model.state_dict())[1 - dist.get_rank()]
    summing = fastfm.TrainStep(
        model, fastfm.optim.SGD(model.parameters()), nn.MSELoss(reduction="sum")
    )
    for call, error, cause in [
        (lambda: shard(model), ValueError, "already"),
        (lambda: shard(nn.Linear(1, 1)), TypeError, "one of fastfm's"),
        (lambda: shard(build("fm"), reduction="none"), ValueError, "reduction"),
        (lambda: model.embedding(field_ids(1) + STARTS), RuntimeError, "spread over the ranks"),
        (lambda: copy.deepcopy(model), TypeError, "save a checkpoint"),
        (lambda: build("fm").load_state_dict(model.state_dict()), RuntimeError, "embedding.rows"),
        (lambda: model.load_state_dict(others_state), RuntimeError, "embedding.rows"),
        (lambda: nn.parallel.DistributedDataParallel(model), TypeError, "do not wrap"),
        (lambda: summing(field_ids(1), target=torch.ones(1)), ValueError, "reduction='sum'"),
        (lambda: whole_state_dict(build("fm")), TypeError, "must come from"),
    ]:
        with pytest.raises(error, match=cause):
            call()
    return True


def test_misuse_is_named():
    assert all(on_ranks(2, misuse))
    with pytest.raises(RuntimeError, match="init_process_group"):
        shard(fastfm.FM(SIZES))


def losing_a_rank(is_killed):
    model = shard(build("nfm"))
    logits = model(field_ids(2))
    if dist.get_rank() == 1:
        return os.kill(os.getpid(), signal.SIGKILL) if is_killed else time.sleep(5)
    with pytest.raises(RankLostError, match="lost another rank"):
        logits.sum().backward()
    return "raised"


def test_a_killed_rank_ends_the_others():
    assert on_ranks(3, losing_a_rank, True) == ["raised", "killed", "raised"]


def test_a_stuck_rank_ends_the_others_at_the_timeout():
    assert on_ranks(2, losing_a_rank, False, timeout=4) == ["raised", None]
