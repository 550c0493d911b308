"""The collectives that sharded models use. Without a group, each one does nothing."""

import re
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed.nn  # If imported later, its default arguments keep the group alive.
from torch import Tensor, nn
from torch import distributed as dist


class RankLostError(ConnectionError):
    """Another rank ended, or did not answer within the process group's timeout."""


class Ranks:
    """Every rank must make the same calls in the same order. Tensors are on `device`."""

    def __init__(self, group: Any = None, device: torch.device | str = "cpu") -> None:
        # Weakly, so that destroy_process_group ends gloo's threads. If Python ends while they are
        # still freeing tensors, they abort the process.
        self._group = None if group is None else weakref.ref(group)
        self.device = torch.device(device)
        self.sent_bytes = 0  # by `exchange`, to other ranks

    @property
    def group(self) -> Any:
        if self._group is None:
            return None
        if (group := self._group()) is None:
            raise RuntimeError("this model's process group has been destroyed")
        return group

    @property
    def rank(self) -> int:
        return 0 if self.group is None else dist.get_rank(self.group)

    @property
    def size(self) -> int:
        return 1 if self.group is None else dist.get_world_size(self.group)

    def share(self, index: Tensor) -> Tensor:
        """This rank's part of a batch."""
        return index.tensor_split(self.size)[self.rank]

    def sum(self, tensor: Tensor) -> Tensor:
        if self.group is None:
            return tensor
        total = tensor.clone(memory_format=torch.contiguous_format)
        with self.talking():
            dist.all_reduce(total, group=self.group)
        return total

    def copy_from_first(self, tensor: Tensor) -> None:
        with self.talking():
            dist.broadcast(tensor, group=self.group, group_src=0)

    def exchange(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Sends each rank its run of rows, and returns the runs that come back, in rank order."""
        incoming = rows.new_empty(sum(received), *rows.shape[1:])
        with self.talking():
            dist.all_to_all_single(incoming, rows.contiguous(), [*received], [*sent], self.group)
        self.sent_bytes += rows.nbytes // max(len(rows), 1) * (len(rows) - sent[self.rank])
        return incoming

    def join(self, share: Tensor, count: int) -> Tensor:
        """Undoes `share`, for a batch of that many, on every rank."""
        if self.group is None:
            return share
        sizes = [len(part) for part in torch.empty(count, 0).tensor_split(self.size)]
        return self.exchange(torch.cat([share] * self.size), [len(share)] * self.size, sizes)

    def each(self, value: Any) -> list[Any]:
        """Every rank's value."""
        values = [value] * self.size
        if self.group is not None:
            with self.talking():
                dist.all_gather_object(values, value, self.group)
        return values

    def raise_any(self, error: Exception | None) -> None:
        """If some rank has an error, all raise it."""
        errors = self.each(error)
        if error is not None:
            raise error
        for rank, other in enumerate(errors):
            if other is not None:
                raise type(other)(f"on rank {rank}: {other}")

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work without collectives that may fail on one rank alone, such as writing a file."""
        try:
            yield
        except (OSError, TypeError, ValueError) as error:
            self.raise_any(error)
        else:
            self.raise_any(None)

    @contextmanager
    def talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # Gloo has no class of its own.
            if not re.search("connection|broken pipe|timed out|timeout", str(error), re.IGNORECASE):
                raise
            raise RankLostError(
                f"rank {self.rank} lost another rank, which has ended or did not answer in time"
            ) from error


def ranks_of(model: nn.Module) -> Ranks:
    ranks = vars(model).get("ranks")
    return ranks if isinstance(ranks, Ranks) else Ranks()
