"""Batches of samples on the model's device, in an order that suits a file larger than memory."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fastfm.data.parallel import in_parallel
from fastfm.data.samples import Samples

# A window is that many blocks from anywhere in the file. Its rows are shuffled, so the disk
# is read in long runs, and only one window at a time has to stay in the page cache.
BLOCK_ROWS, WINDOW_BLOCKS, RUN_ROWS = 1024, 1024, 8
TILE_ROWS = 32
GPU_SHARE = 0.25


def shuffled(count: int, batch_size: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Each batch's positions. Only the last is short."""
    starts = BLOCK_ROWS * torch.randperm(-(-count // BLOCK_ROWS), generator=generator)
    # Neighbours are fetched much faster, and a few of them are lost in a large batch.
    run = RUN_ROWS if batch_size >= 512 * RUN_ROWS else 1
    left = torch.zeros(0, dtype=torch.int64)
    for window in starts.tensor_split(-(-len(starts) // WINDOW_BLOCKS)):
        runs = (window[:, None] + torch.arange(BLOCK_ROWS)).view(-1, run)
        order = runs.index_select(0, torch.randperm(len(runs), generator=generator)).flatten()
        order = torch.cat([left, order[order < count]])
        whole = len(order) // batch_size * batch_size
        yield from order[:whole].view(-1, batch_size) if whole else ()
        left = order[whole:]
    if len(left):
        yield left


def in_order(count: int, batch_size: int) -> Iterator[Tensor]:
    """The last sample is repeated to fill a tile, or its place would change how it is rounded."""
    end = -(-count // TILE_ROWS) * TILE_ROWS
    size = batch_size // TILE_ROWS * TILE_ROWS or batch_size
    starts = range(0, count, size)
    return (torch.arange(i, min(i + size, end)).clamp_(max=count - 1) for i in starts)


def placed(samples: Samples, device: torch.device) -> Samples:
    """On the GPU if they take little of it. Ragged samples stay: to cut them there would wait."""
    if device.type != "cuda" or samples.offsets is not None:
        return samples
    size = sum(tensor.nbytes for tensor in samples.tensors.values())
    fits = size < GPU_SHARE * torch.cuda.mem_get_info(device)[0]
    return samples.map(lambda x: x.to(device)) if fits else samples


def batches(samples: Samples, order: Iterable[Tensor], device: torch.device) -> Iterator[Samples]:
    """Nothing here waits for the GPU. Threads gather the next batches while it works."""
    if device.type == "cpu":
        return map(samples.take, order)
    if samples.ids.is_cpu:
        gathered = in_parallel(lambda index: samples.take(index).map(Tensor.pin_memory), order)
        return (batch.map(lambda x: x.to(device, non_blocking=True)) for batch in gathered)
    return (samples.take(index.pin_memory().to(device, non_blocking=True)) for index in order)
