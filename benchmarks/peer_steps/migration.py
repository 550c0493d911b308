"""Each peer's layers and models, before and after fastfm.patch or fastfm.convert."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import fastfm
from fastfm.bench import timing
from fastfm.bench.timing import Run
from peer_steps import deepctr, torchfm
from peer_steps.common import (
    ATTENTION_DIM,
    HIDDEN,
    Result,
    Task,
    compare,
    each_batch,
    peer_training,
)
from peer_steps.imports import import_peer

Job = Callable[[Task], Result]
Build = Callable[[Task], nn.Module]


def patched(module: nn.Module, sparse: bool = False) -> nn.Module:
    twin = copy.deepcopy(module)
    if not fastfm.patch(twin, sparse=sparse):
        raise RuntimeError(f"patch left {type(module).__name__} alone")
    return twin


def _embeddings(task: Task, ids: Tensor) -> Tensor:
    return torch.randn(*ids.shape, task.workload.dim, device=ids.device, requires_grad=True)


def _list_of_embeddings(task: Task, ids: Tensor) -> list[Tensor]:
    return [_embeddings(task, column) for column in ids.split(1, dim=1)]


def layer(
    module: str, name: str, arguments: Callable[..., tuple], inputs: Any = _embeddings
) -> Job:
    """`arguments` gives the constructor's from the field sizes and K."""

    def passes(task: Task, layer: nn.Module) -> Run:
        def step(x: Any) -> None:
            leaves = [*(x if isinstance(x, list) else [x]), *layer.parameters()]
            out = layer(x)
            torch.autograd.grad(out, [leaf for leaf in leaves if leaf.requires_grad], out.detach())

        run = each_batch(step, ([inputs(task, ids)] for ids, _, _ in task.batches))
        return (timing.as_cuda_graph(run) if task.device.type == "cuda" else None) or run

    def job(task: Task) -> Result:
        kind = getattr(import_peer(module), name)
        original = kind(*arguments(task.workload.field_sizes, task.workload.dim)).to(task.device)
        return compare(task, passes(task, patched(original)), passes(task, original), "")

    return job


class FirstColumn(nn.Module):
    """Stands in for an MLP."""

    def forward(self, x: Tensor) -> Tensor:
        return x[:, :1]


def prediction(build: Build) -> Job:
    @torch.no_grad()
    def job(task: Task) -> Result:
        model = build(task).to(task.device).eval()
        note = "without its MLP" if hasattr(model, "mlp") else ""
        model.mlp = FirstColumn()
        batches = [[task.local(ids)] for ids, _, _ in task.batches]
        return compare(task, each_batch(patched(model), batches), each_batch(model, batches), note)

    return job


def _training(task: Task, model: nn.Module, optimizer: Any) -> Run:
    is_deepctr = hasattr(model, "get_regularization_loss")
    id_dtype = torch.float32 if is_deepctr else torch.int64
    return peer_training(task, model, id_dtype, optimizer(model.to(task.device).parameters()))


def step(build: Build) -> Job:
    def job(task: Task) -> Result:
        model = build(task)
        sides = (_training(task, m, torch.optim.Adam) for m in (patched(model), model))
        return compare(task, *sides, "torch's Adam on both sides")

    return job


def sparse_step(build: Build, faster: Callable[[Task, nn.Module], Run], fused: bool) -> Job:
    def job(task: Task) -> Result:
        model = build(task)
        ours = faster(task, model)
        peer = _training(task, model, partial(torch.optim.Adam, fused=fused or None))
        return compare(task, ours, peer, f"our Adam against torch's{' fused one' * fused}")

    return job


def _patched_sparse(task: Task, model: nn.Module) -> Run:
    return _training(task, patched(model, sparse=True), fastfm.optim.Adam)


def _converted(task: Task, peer: nn.Module) -> Run:
    """From the same float matrix that the peer is given."""
    model, inputs = fastfm.convert(peer, sparse=True), fastfm.compat.DeepCTRInputs(peer)
    optimizer = fastfm.optim.Adam(model.parameters())
    train = fastfm.TrainStep(model, optimizer, functional.binary_cross_entropy_with_logits)
    batches = ((task.local(ids).float(), labels) for ids, _, labels in task.batches)
    return each_batch(lambda x, labels: train(**inputs(x), target=labels), batches)


def _torchfm(name: str, *options: Any) -> Build:
    return lambda task: torchfm.model(task, name, *options)


def _deepctr(name: str) -> Build:
    return partial(deepctr.model, name=name, dnn_hidden_units=HIDDEN)


def _layers(module: str, **layers: tuple) -> dict[str, Job]:
    return {name: layer(module, name, *details) for name, details in layers.items()}


_MODELS = {
    "FM": _torchfm("FM"),
    "NFM": _torchfm("NFM"),
    "DeepFM": _torchfm("DeepFM", HIDDEN, 0),
    "AFM": _torchfm("AFM"),
    "FFM, K = 4,": _torchfm("FFM"),
}
TORCHFM = {
    **_layers(
        "torchfm.layer",
        FactorizationMachine=(lambda sizes, dim: (),),
        AttentionalFactorizationMachine=(lambda sizes, dim: (dim, ATTENTION_DIM, (0, 0)),),
        FeaturesEmbedding=(lambda sizes, dim: (sizes, dim), Task.local),
        FeaturesLinear=(lambda sizes, dim: (sizes,), Task.local),
    ),
    **{f"{name} prediction": prediction(build) for name, build in _MODELS.items()},
    **{f"{name} step": step(build) for name, build in _MODELS.items()},
    "NFM step, sparse": sparse_step(_MODELS["NFM"], _patched_sparse, fused=False),
    "NFM step, sparse, fused peer": sparse_step(_MODELS["NFM"], _patched_sparse, fused=True),
}
DEEPCTR = {
    **_layers(
        "deepctr_torch.layers",
        FM=(lambda sizes, dim: (),),
        BiInteractionPooling=(lambda sizes, dim: (),),
        SENETLayer=(lambda sizes, dim: (len(sizes),),),
        InteractingLayer=(lambda sizes, dim: (dim,),),
        AFMLayer=(lambda sizes, dim: (dim,), _list_of_embeddings),
    ),
    **{f"{name} step": step(_deepctr(name)) for name in ("NFM", "DeepFM", "IFM", "DIFM")},
    "NFM step, converted": sparse_step(_deepctr("NFM"), _converted, fused=False),
    "NFM step, converted, fused peer": sparse_step(_deepctr("NFM"), _converted, fused=True),
}
FUXICTR = _layers(
    "fuxictr.pytorch.layers",
    InnerProductInteraction=(lambda sizes, dim: (len(sizes),),),
    SqueezeExcitation=(lambda sizes, dim: (len(sizes),),),
)
TORCH = _layers(
    "torch.nn", EmbeddingBag=(lambda sizes, dim: (sum(sizes), dim), lambda task, ids: ids)
)
