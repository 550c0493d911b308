"""Tables spread over the ranks of torch.distributed."""

from fastfm.distributed.checkpoint import load_checkpoint, save_checkpoint
from fastfm.distributed.gathering import whole_state_dict
from fastfm.distributed.ranks import RankLostError
from fastfm.distributed.sharding import shard

__all__ = ["RankLostError", "load_checkpoint", "save_checkpoint", "shard", "whole_state_dict"]
