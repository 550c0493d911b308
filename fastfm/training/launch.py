"""Joins the other ranks, if torchrun started this process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import torch
from torch import distributed as dist

from fastfm.distributed.ranks import Ranks
from fastfm.environment import choose_device
from fastfm.training.progress import quietly

# Ranks wait this long for the slowest one to read its files.
TIMEOUT = timedelta(minutes=30)


@contextmanager
def joined(device_name: str | None) -> Iterator[Ranks]:
    """Only the first rank shows its progress."""
    device = choose_device(device_name)
    if not dist.is_torchelastic_launched():
        yield Ranks(device=device)
        return
    if device.type == "cuda":
        if device.index is not None:
            raise ValueError("under torchrun each rank takes a GPU of its own; give --device cuda")
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=TIMEOUT)
    ranks = Ranks(dist.group.WORLD, device)
    with quietly() if ranks.rank else nullcontext():
        yield ranks
    # Not after an error, when it would wait for ranks that never come.
    dist.barrier()
    dist.destroy_process_group()


def is_one_of_several() -> bool:
    return dist.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1


def machines() -> float:
    """How many share the tables."""
    if not dist.is_initialized():
        return 1
    return dist.get_world_size() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
