"""Splitting, storing and batching."""

import io
import itertools

import numpy as np
import pytest
import torch
from data_cases import source_of

from fastfm.data import store
from fastfm.data.samples import Samples
from fastfm.data.splits import read_times, split
from fastfm.data.synthetic import synthetic_clicks
from fastfm.training import loader


def ragged(bags, values=None, rows=None):
    offsets = np.cumsum([0, *map(len, bags)])
    ids = np.array([x for bag in bags for x in bag], np.int32)
    return Samples.of(ids, values, offsets, torch.zeros(rows or len(bags)))


def bags_of(samples, has_fields):
    values = torch.ones(samples.ids.shape) if samples.values is None else samples.values
    pairs = torch.stack([samples.ids.flatten(), values.flatten()], 1)
    if samples.offsets is None:
        return [x.tolist() for x in pairs.split(1 if has_fields else samples.ids.shape[1])]
    return [x.tolist() for x in pairs.split(samples.offsets.diff().tolist())]


def test_take_keeps_ragged_rows_whole():
    taken = ragged([[1, 2], [], [3]], np.float32([4, 5, 6])).take(torch.tensor([2, 1, 0]))
    assert bags_of(taken, False) == [[[3, 6]], [], [[1, 4], [2, 5]]]
    taken = ragged([[1, 2], [], [3], [4]], rows=2).take(torch.tensor([1, 0]))
    assert (taken.ids.tolist(), taken.offsets.tolist()) == ([3, 4, 1, 2], [0, 1, 2, 4, 4])


@pytest.mark.parametrize("has_fields", [False, True])
def test_chunks_of_any_layouts_join(has_fields, monkeypatch):
    monkeypatch.setattr(store, "_FILL", 3)
    square = np.arange(4, dtype=np.int32).reshape(2, 2)
    chunks = [
        Samples.of(square, None, None, torch.zeros(2)),
        Samples.of(square, np.float32(square), None, torch.zeros(2)),
        ragged([[5, 6, 7], []], rows=1 if has_fields else 2),
        ragged([[], []], rows=1 if has_fields else 2),
    ]
    for chosen in itertools.product(chunks, repeat=3):
        writer = store.SampleWriter(lambda name: io.BytesIO(), has_fields)
        for chunk in chosen:
            writer.append(chunk)
        joined = writer.finish()
        assert bags_of(joined, has_fields) == [b for c in chosen for b in bags_of(c, has_fields)]
        assert (joined.offsets is None) == all(chunk.offsets is None for chunk in chosen)
        assert (joined.values is None) == all(chunk.values is None for chunk in chosen)


def test_a_random_split_has_exact_shares():
    assert np.bincount(split(1000, 0.1, 0.2, 0)).tolist() == [720, 80, 200]
    assert (split(1000, 0.1, 0.2, 0) != split(1000, 0.1, 0.2, 1)).any()


def test_a_split_by_time_keeps_each_time_whole():
    days = np.random.default_rng(0).permutation(np.arange(10).repeat(10))
    parts = split(100, 0.1, 0.2, 0, days)
    assert [sorted(set(days[parts == i])) for i in range(3)] == [list(range(7)), [7], [8, 9]]
    assert split(100, 0.1, 0.2, 0, np.array([0] * 98 + [1, 2])).tolist() == [0] * 98 + [1, 2]
    with pytest.raises(ValueError, match="too few distinct times"):
        split(100, 0.1, 0.2, 0, days % 2)


def times(cells):
    return read_times(next(source_of(t=cells).read(["t"])), "t")


def test_times_are_ordered_whatever_their_spelling():
    spelled = [
        "2024-01-31",
        "2024/01/31 09:00",
        "2024-01-31T12:00:00+02:00",
        "2024-01-31 11:00 UTC",
    ]
    assert (np.diff(times(spelled)) / 3.6e12).tolist() == [9, 1, 1]
    assert times(["9", "10"]).tolist() == [9, 10]
    assert np.diff(times(np.array(["2024-01-31", "2024-01-31T01"], "datetime64[ms]"))) == 3.6e12


@pytest.mark.parametrize("cell", ["01/02/2024", "2024-13-01", "", "soon"])
def test_an_unclear_time_is_named(cell):
    with pytest.raises(ValueError, match=r"row 2, column 't': .* is no time"):
        times(["2024-01-31", "2024-02-01", cell, "2024-02-02", "2024-02-03"])


@pytest.mark.parametrize(
    ("count", "size"), [(1, 1), (100, 7), (1000, 64), (1000, 500), (9001, 4096)]
)
def test_an_epoch_has_each_row_once_and_stays_within_a_window(monkeypatch, count, size):
    monkeypatch.setattr(loader, "BLOCK_ROWS", 8)
    monkeypatch.setattr(loader, "WINDOW_BLOCKS", 16)
    batches = list(loader.shuffled(count, size, torch.Generator().manual_seed(0)))
    assert sorted(torch.cat(batches).tolist()) == list(range(count))
    assert all(len(batch) == size for batch in batches[:-1])
    assert len((torch.cat(batches)[:100] // 8).unique()) <= 16


@pytest.mark.parametrize("share", [0, 1])
def test_batches_reach_another_device_in_order(monkeypatch, share):
    device = torch.device("cuda" if torch.cuda.is_available() else "meta")
    monkeypatch.setattr(loader, "GPU_SHARE", share)
    if device.type == "meta":
        monkeypatch.setattr(torch.Tensor, "pin_memory", torch.clone)
    samples = Samples(torch.arange(20).view(10, 2), None, None, torch.arange(10.0))
    batches = list(
        loader.batches(loader.placed(samples, device), torch.arange(10).split(4), device)
    )
    assert [(x.ids.device.type, len(x)) for x in batches] == [(device.type, n) for n in (4, 4, 2)]
    assert device.type == "meta" or torch.cat([x.ids for x in batches]).cpu().equal(samples.ids)


def test_synthetic_log_is_seeded():
    first, again, other = (synthetic_clicks(500, seed) for seed in (1, 1, 2))
    assert first == again != other
