"""The baselines: each op and model as PyTorch users usually write it."""

from torch import Tensor
from torch.nn import functional

from fastfm.models import NFM, Model
from fastfm.models.base import PairModel


def bi_interaction(x: Tensor) -> Tensor:
    return 0.5 * (x.sum(1).square() - x.square().sum(1))


def embedding(ids: Tensor, weight: Tensor, values: Tensor, *, sparse: bool) -> Tensor:
    return functional.embedding(ids, weight, sparse=sparse) * values.unsqueeze(2)


def embedding_bag(ids: Tensor, weight: Tensor, values: Tensor, *, sparse: bool) -> Tensor:
    return functional.embedding_bag(
        ids, weight, per_sample_weights=values, mode="sum", sparse=sparse
    )


def linear_term(ids: Tensor, linear: Tensor, values: Tensor, *, sparse: bool) -> Tensor:
    return (functional.embedding(ids, linear, sparse=sparse).squeeze(2) * values).sum(1)


def lookup_bi_interaction(
    ids: Tensor, weight: Tensor, values: Tensor, *, linear: Tensor, sparse: bool
) -> tuple[Tensor, Tensor]:
    pairs = bi_interaction(embedding(ids, weight, values, sparse=sparse))
    return pairs, linear_term(ids, linear, values, sparse=sparse)


def logits(model: Model, ids: Tensor, values: Tensor) -> Tensor:
    """What LR, FM or NFM computes, from the same parameters."""
    sparse = model.linear.sparse
    first = linear_term(ids, model.linear.weight, values, sparse=sparse) + model.bias
    if not isinstance(model, PairModel):
        return first
    pairs = bi_interaction(embedding(ids, model.embedding.weight, values, sparse=sparse))
    if isinstance(model, NFM) and model.head is not None:
        pairs = model.head(model.mlp(pairs))
    return first + pairs.sum(1)
