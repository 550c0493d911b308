"""shard(): spreads a model's tables over the ranks, in place.

A call fetches the batch's distinct rows, and the model's own code then runs on them as if they were
its whole tables. So every model works, through its usual kernels.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

from fastfm import ops
from fastfm.distributed.exchange import Fetch, Inputs, Route, plan_route
from fastfm.distributed.norm import SharedBatchNorm
from fastfm.distributed.placement import MAX_ROWS, Placement
from fastfm.distributed.ranks import Ranks
from fastfm.layers import FieldEmbedding
from fastfm.layers.mlp import BatchNorm
from fastfm.models import Model
from fastfm.models.base import checked_dense
from fastfm.models.ranking import Given, bag_lengths, read_parts
from fastfm.ops.cpu import prefer_huge_pages

AnyModel = TypeVar("AnyModel", bound=Model)
SHARD = ".shard"


class ShardedTable(FieldEmbedding):
    """Its parameter is named for the rows that it holds, such as `rows_0_to_500`.

    So one rank's state dict cannot pass for another's, or for a whole table's.
    """

    fetched: Tensor | None = None

    @property
    def shard(self) -> Any:
        return next(iter(self._parameters.values()))

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if self.fetched is None:
            raise RuntimeError(
                "this table is spread over the ranks: call its model, or use "
                "fastfm.distributed.whole_state_dict"
            )
        return self.fetched

    def lookup_options(self, ids: Tensor, offsets: Tensor | None, weight: Tensor) -> dict[str, Any]:
        """The ids are checked, and name fetched rows, which all get a gradient."""
        return {}


class ShardedModel(Model):
    ranks: Ranks
    placement: Placement
    reduction: str

    def forward(
        self,
        ids: Tensor,
        values: Tensor | None = None,
        offsets: Tensor | None = None,
        *,
        dense: Tensor | None = None,
    ) -> Tensor:
        method, check = partial(super().forward, dense=dense), partial(self._check_dense, dense)
        return self._on_fetched_rows(method, (ids, values, offsets), check)

    def score(self, context: Given, candidates: Given, *, dense: Tensor | None = None) -> Tensor:
        with self.ranks.together():
            bag_lengths(*read_parts(context, candidates, self.layout.num_fields, self.bias.device))
        return super().score(context, candidates, dense=dense)

    def field_importance(
        self,
        ids: Tensor,
        values: Tensor | None = None,
        offsets: Tensor | None = None,
        *,
        dense: Tensor | None = None,
    ) -> Tensor:
        method = partial(super().field_importance, dense=dense)  # type: ignore[misc]
        return self._on_fetched_rows(method, (ids, values, offsets), lambda samples: None)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a sharded model cannot be copied or pickled; save a checkpoint of it")

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """DistributedDataParallel asks for this before it copies the first rank's rows to all."""
        raise TypeError("a sharded model adds up its own gradients; do not wrap it in DDP too")

    def _check_dense(self, dense: Tensor | None, samples: int) -> None:
        self.for_mlp(dense)
        for option in "dense_dim", "linear_dense_dim":
            if width := getattr(self, option):
                checked_dense(dense, self.bias.expand(samples), option, width)

    def _on_fetched_rows(
        self, method: Callable[..., Tensor], inputs: Inputs, check_rest: Callable[[int], None]
    ) -> Tensor:
        tables = [*sharded_tables(self).values()]
        for table in tables:
            # For the norm in fastfm.optim. Here, since a state dict may replace the parameter.
            table.shard.spread_over = self.ranks
        route = plan_route(self.ranks, self.placement, tables[0].layout, inputs, check_rest)
        with self._fetching(route, tables):
            result = method(route.ids, *inputs[1:])
        if self.reduction == "mean" and result.requires_grad:
            result.register_hook(partial(torch.mul, other=route.share))
        return result

    @contextmanager
    def _fetching(self, route: Route, tables: list[ShardedTable]) -> Iterator[None]:
        dense = [
            (module._parameters, name, weight)
            for module in self.modules()
            for name, weight in module.named_parameters(recurse=False)
            if weight.requires_grad and not isinstance(module, ShardedTable)
        ]
        served = [ops.embedding(route.wanted, t.shard, sparse=t.sparse).squeeze(1) for t in tables]
        rows, *copies = Fetch.apply(route, torch.cat(served, 1), *(weight for *_, weight in dense))
        try:
            for table, part in zip(
                tables, rows.split([x.shape[1] for x in served], 1), strict=True
            ):
                table.fetched = part.contiguous()
            for (slots, name, _), copy in zip(dense, copies, strict=True):
                slots[name] = copy
            yield
        finally:
            for table in tables:
                table.fetched = None
            for slots, name, weight in dense:
                slots[name] = weight


def common_name(name: str) -> str:
    """A parameter's name as on every rank. That of a table's part ends in SHARD."""
    return re.sub(r"\.rows_\d+_to_\d+$", SHARD, name)


def sharded_tables(model: nn.Module) -> dict[str, ShardedTable]:
    return {name: m for name, m in model.named_modules() if isinstance(m, ShardedTable)}


def checked_sharded(model: nn.Module) -> ShardedModel:
    if not isinstance(model, ShardedModel):
        raise TypeError(
            f"model must come from fastfm.distributed.shard, not be a plain {type(model).__name__}"
        )
    return model


def shard(
    model: AnyModel,
    *,
    group: Any = None,
    device: torch.device | str | None = None,
    reduction: str = "mean",
) -> AnyModel:
    """Gives each rank its part of the tables' rows, and the first rank's dense weights.

    A model on the meta device is drawn afresh, one part on each rank. `device` defaults to the
    current GPU if the group has NCCL. Gradients are those of one process on all ranks' samples, if
    each rank's loss has this `reduction`, "mean" or "sum".
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must be one of fastfm's, not {type(model).__name__}")
    if isinstance(model, ShardedModel):
        raise ValueError("this model is sharded already")
    if reduction not in ("mean", "sum"):
        raise ValueError(f'reduction must be "mean" or "sum", not {reduction!r}')
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group first")
    with torch.device("cpu"):  # The caller may still be under the meta device.
        _spread(model, Ranks(group or dist.group.WORLD, _device(group, device)), reduction)
    return model


def _spread(model: Any, ranks: Ranks, reduction: str) -> None:
    tables = [module for module in model.modules() if isinstance(module, FieldEmbedding)]
    _check_tables(model, tables, ranks)
    placement = Placement(tables[0].num_embeddings, ranks.size)

    # Ranks are often seeded alike, and must still draw different rows.
    seed = ranks.each(int(torch.randint(2**62, ())))[0] + ranks.rank
    generator = torch.Generator(ranks.device).manual_seed(seed)
    for module in model.modules():
        if isinstance(module, FieldEmbedding):
            _keep_own_rows(module, placement, ranks, generator)
        else:
            _replicate(module, ranks)
    model.__class__ = _mixed(ShardedModel, type(model))
    model.ranks, model.placement, model.reduction = ranks, placement, reduction


def _device(group: Any, device: torch.device | str | None) -> torch.device:
    default = "cuda" if "nccl" in dist.get_backend_config(group) else "cpu"
    return torch.empty(0, device=default if device is None else device).device


def _check_tables(model: Model, tables: list[FieldEmbedding], ranks: Ranks) -> None:
    shapes = [(n, p.shape, p.dtype, p.requires_grad) for n, p in model.named_parameters()]
    built = ranks.each((shapes, tables[0].layout.features))
    if any(other != built[0] for other in built):
        raise ValueError("every rank must build the same model")
    if any(t.padding_idx is not None or t.layout.features != built[0][1] for t in tables):
        raise ValueError("a sharded model's tables must have the same rows, and no padding_idx")
    if tables[0].num_embeddings > MAX_ROWS:
        raise ValueError(f"a sharded table may have {MAX_ROWS:,} rows")


@torch.no_grad()
def _keep_own_rows(
    table: Any, placement: Placement, ranks: Ranks, generator: torch.Generator
) -> None:
    whole, span = table._parameters.pop("weight"), placement.span(ranks.rank)
    own = torch.empty(len(span), whole.shape[1], dtype=whole.dtype, device=ranks.device)
    prefer_huge_pages(own)
    if whole.is_meta:
        own.normal_(std=table.init_std, generator=generator)
    else:
        own.copy_(whole.index_select(0, placement.rows_at(span, whole.device)))
    table.__class__ = _mixed(ShardedTable, type(table))
    _refill(whole, own)
    table.register_parameter(f"rows_{span.start}_to_{span.stop}", whole)


def _refill(tensor: Tensor, contents: Tensor) -> None:
    """The parameter stays the same object, so an optimiser that was built earlier still has it."""
    tensor.grad = None
    if not tensor.is_meta:
        tensor.data = contents
    elif isinstance(tensor, nn.Parameter):
        torch.utils.swap_tensors(tensor, nn.Parameter(contents, tensor.requires_grad))
    else:
        torch.utils.swap_tensors(tensor, contents)


@torch.no_grad()
def _replicate(module: Any, ranks: Ranks) -> None:
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    is_new = any(tensor.is_meta for tensor in tensors)
    for x in tensors:
        _refill(x, torch.empty_like(x, device=ranks.device) if is_new else x.to(ranks.device))
    if is_new:
        module.reset_parameters()
    for tensor in tensors:
        ranks.copy_from_first(tensor)
    if isinstance(module, BatchNorm):
        module.__class__, module.ranks = SharedBatchNorm, ranks  # type: ignore[assignment]


def _mixed(sharded: type, kind: type) -> type:
    return type(kind)(
        f"Sharded{kind.__name__}", (sharded,) if issubclass(sharded, kind) else (sharded, kind), {}
    )
