"""Sharded checkpoints."""

import copy
import os
import signal
from pathlib import Path

import pytest
import torch
from model_cases import build, field_ids
from rank_cases import on_ranks
from torch import distributed as dist
from torch.nn.functional import binary_cross_entropy_with_logits as bce

import fastfm
from fastfm.distributed import (
    RankLostError,
    load_checkpoint,
    save_checkpoint,
    shard,
    whole_state_dict,
)

STORED = Path(__file__).parent / "stored"
OPTIMIZERS = {
    "adam": lambda parameters: fastfm.optim.Adam(parameters, 0.05, eps=1e-4),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9),
    "rowwise": lambda parameters: fastfm.optim.Adagrad(parameters, 0.05, rowwise=True, eps=1e-3),
}


def train(rule, load, steps, save):
    torch.manual_seed(0 if load is None else 1)
    model = shard(build("nfm", sparse=True, batch_norm=True).double())
    optimizer, done = OPTIMIZERS[rule](model.parameters()), 0
    if load is not None:
        done = load_checkpoint(load, model, optimizer)[1]
    step, device = fastfm.TrainStep(model, optimizer, bce), model.bias.device
    for number in range(done, steps):
        torch.manual_seed(number)
        ids, labels = (
            model.ranks.share(x).to(device) for x in (field_ids(9), torch.rand(9).double())
        )
        step(ids, target=labels)
        optimizer.param_groups[0]["lr"] *= 0.9
    if save is not None:
        save_checkpoint(save, model, optimizer, {1: steps})
    return whole_state_dict(model)


@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_a_run_goes_on_with_other_numbers_of_ranks(tmp_path, rule):
    on_ranks(2, train, rule, None, 2, tmp_path)
    on_ranks(3, train, rule, tmp_path, 4, tmp_path)
    (resumed,) = on_ranks(1, train, rule, tmp_path, 6, None)
    torch.testing.assert_close(resumed, on_ranks(1, train, rule, None, 6, None)[0])
    assert len(list(tmp_path.iterdir())) == 2  # the index and the last save


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_between_the_cpu_and_the_gpu(tmp_path):
    on_ranks(2, train, "adam", None, 2, tmp_path)
    on_ranks(1, train, "adam", tmp_path, 4, tmp_path, backend="nccl")
    resumed, unbroken = (on_ranks(1, train, "adam", x, 6, None)[0] for x in (tmp_path, None))
    torch.testing.assert_close(resumed, unbroken)


def stored_weights(path):
    model = shard(fastfm.FM([7, 5], 1, sparse=True))
    optimizer = fastfm.optim.Adagrad(model.parameters())
    load_checkpoint(path, model, optimizer)
    return whole_state_dict(model), optimizer.state[model.embedding.shard]["step"]


@pytest.mark.parametrize("path", sorted(STORED.glob("v*")), ids=lambda path: path.name)
def test_checkpoints_of_each_version_load(path):
    """Never write these again. Each holds row numbers as weights, and an optimiser after a step."""
    weights, steps = on_ranks(3, stored_weights, path)[0]
    assert (weights["embedding.weight"].flatten().tolist(), steps) == (list(range(12)), 1)


def dying_in_a_save(path):
    from torch.distributed.checkpoint import FileSystemWriter

    train("adam", None, 2, path)
    if dist.get_rank() == 1:
        FileSystemWriter.write_data = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RankLostError):
        train("adam", path, 4, path)
    return "raised"


def test_a_rank_killed_in_a_save_leaves_the_last_one(tmp_path):
    assert on_ranks(2, dying_in_a_save, tmp_path) == ["raised", "killed"]
    kept, expected = (on_ranks(1, train, "adam", x, 2, None)[0] for x in (tmp_path, None))
    torch.testing.assert_close(kept, expected)


def refusals(path):
    model = shard(build("fm"))
    optimizer = fastfm.optim.Adam(model.parameters())
    with pytest.raises(FileNotFoundError):
        load_checkpoint(path, model)
    (path / "notes.txt").touch()
    save_checkpoint(path, model, optimizer)
    with pytest.raises(TypeError, match="extra may hold only"):
        save_checkpoint(path, model, extra=path)
    model(field_ids(2)).sum().backward()
    (factored := torch.optim.Adafactor(model.parameters(), lr=0)).step()
    with pytest.raises(ValueError, match="not by row"):
        save_checkpoint(path, model, factored)
    for other in build("fm", [4, 1, 3]), build("nfm"), fastfm.FM([3, 1, 4], 5):
        with pytest.raises(ValueError, match="other fields or layers"):
            load_checkpoint(path, shard(other))
    with pytest.raises(ValueError, match="kind of optimiser"):
        load_checkpoint(path, model, fastfm.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="that the model lacks"):
        save_checkpoint(path, model, fastfm.optim.SGD(build("fm").parameters()))

    before, index = copy.deepcopy(model.state_dict()), torch.load(path / "index.pt")
    for file, damage, error, cause in [
        (path / index["folder"] / "__1_0.distcp", None, OSError, "cannot load"),
        (path / index["folder"] / ".metadata", None, ValueError, "damaged"),
        (path / "index.pt", index | {"format_version": 2}, ValueError, "newer"),
        (path / "index.pt", None, ValueError, "damaged"),
    ]:
        dist.barrier()
        if dist.get_rank() == 0:
            torch.save(damage, file) if damage else file.write_bytes(b"")
        dist.barrier()
        with pytest.raises(error, match=cause):
            load_checkpoint(path, model)
    torch.testing.assert_close(model.state_dict(), before)
    return (path / "notes.txt").exists()


def test_what_does_not_fit_is_refused_on_every_rank(tmp_path):
    assert all(on_ranks(2, refusals, tmp_path))
