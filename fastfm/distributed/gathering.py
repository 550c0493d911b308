"""From a sharded model to the state dict of an ordinary one."""

from tempfile import TemporaryFile

import numpy as np
import torch
from torch import Tensor, nn

from fastfm.distributed.sharding import (
    SHARD,
    ShardedModel,
    checked_sharded,
    common_name,
    sharded_tables,
)

CHUNK_BYTES = 1 << 25


@torch.no_grad()
def whole_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Every rank calls it. The first gets the state dict, on the CPU, and the others an empty one.

    Its tables lie in temporary files, so they need not fit in memory.
    """
    sharded = checked_sharded(model)
    state = {
        name: tensor.to("cpu", copy=True)
        for name, tensor in model.state_dict().items()
        if not common_name(name).endswith(SHARD)
    }
    for name, table in sharded_tables(model).items():
        state[f"{name}.weight"] = _whole_table(sharded, table.shard)
    return state if sharded.ranks.rank == 0 else {}


def _whole_table(model: ShardedModel, shard: Tensor) -> Tensor:
    ranks, placement, row_bytes = model.ranks, model.placement, shard.shape[1] * shard.itemsize
    whole = torch.empty(0)
    with ranks.together():
        if ranks.rank == 0:
            with TemporaryFile() as file:
                mapped = np.memmap(file, np.uint8, "w+", shape=(placement.rows, row_bytes))
            whole = torch.from_numpy(mapped).view(shard.dtype)
    # Each round brings a run of the whole table, so that its file is written in order.
    step, others = max(1, CHUNK_BYTES // row_bytes), [0] * (ranks.size - 1)
    for start in range(0, placement.rows, step):
        rows = torch.arange(start, min(start + step, placement.rows), device=shard.device)
        places = placement.places(rows)
        owners, order = (places // placement.stretch).sort(stable=True)
        own = places[order[owners == ranks.rank]] % placement.stretch
        counts = torch.bincount(owners, minlength=ranks.size) * (ranks.rank == 0)
        arrived = ranks.exchange(shard[own], [len(own), *others], counts.tolist())
        if ranks.rank == 0:
            whole[rows[order].cpu()] = arrived.cpu()
    return whole
