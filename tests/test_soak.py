"""Memory stays flat over many steps: make soak. `make test` runs a short one."""

import gc
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import fastfm
from fastfm.environment import choose_device
from fastfm.models import MODELS

SIZES = [2000, 300, 40, 5]
RULES = fastfm.optim.Adam, fastfm.optim.Adagrad, fastfm.optim.SGD


def usage(device):
    # Python keeps up to 4,096 names of attributes that were looked up, which is no leak.
    sys._clear_type_cache()
    gc.collect()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    on_gpu = torch.cuda.memory_allocated() if device.type == "cuda" else 0
    return peak * (1 if sys.platform == "darwin" else 1024) + on_gpu, sys.getallocatedblocks()


def growth(steps):
    """Of bytes and of Python's objects, after a warm-up. The models take turns."""
    torch.set_num_threads(min(2, torch.get_num_threads()))
    torch.manual_seed(0)
    device, trainers = choose_device(None), []
    for i, kind in enumerate(MODELS.values()):
        model = kind(SIZES, 4, sparse=i % 4 != 3).to(device)
        optimizer = RULES[i % 3](model.parameters(), lr=1e-4)
        trainers.append(fastfm.TrainStep(model, optimizer, binary_cross_entropy_with_logits))

    def run(count):
        for i in range(count):
            step, batch = trainers[i % len(trainers)], 64 - i % 61
            ids = (torch.randint(6000, (batch, len(SIZES))) % torch.tensor(SIZES)).to(device)
            inputs = [ids]
            if i % 5 == 0:
                inputs = [ids.flatten(), None, torch.arange(ids.numel() + 1, device=device)]
            loss = step(*inputs, target=(ids[:, 3] > 2).float())
            if i % 3 == 0:
                with torch.no_grad():
                    step.model.score(ids[0, :2], ids[:, 2:])
            if i % 11 == 0 and device.type == "cpu":
                with pytest.raises(IndexError):
                    step(ids + 2000, target=torch.ones(batch))
        assert loss.isfinite()
        return usage(device)

    before, after = run(max(steps // 10, 500)), run(steps)
    return after[0] - before[0], after[1] - before[1]


@pytest.mark.parametrize("steps", [1500, pytest.param(100_000, marks=pytest.mark.soak)])
def test_memory_stays_flat(steps):
    # In a fresh process, since only the peak of its memory can be read.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        more_bytes, more_objects = pool.submit(growth, steps).result()
    print(f"{more_bytes:,} more bytes and {more_objects:,} more objects")
    assert more_bytes < 8 << 20
    assert more_objects < 200
