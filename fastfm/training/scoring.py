"""Runs a model over samples, without training it."""

from itertools import tee

import torch
from torch import Tensor

from fastfm.data.samples import Samples
from fastfm.distributed.ranks import ranks_of
from fastfm.layers import FieldAttention, FieldAwareEmbedding, PairAttention
from fastfm.models import PNN
from fastfm.models.base import Model, PairModel
from fastfm.training import loader
from fastfm.training.metrics import Metrics
from fastfm.training.tasks import Task, mean_loss

BATCH_SIZE = 16384
# Past the limits of its Triton kernels, attention holds up to `dim` numbers for each pair of fields
# in a batch, as does a field-aware table on bags. The CPU obeys this too, so that both train alike.
MAX_PAIR_NUMBERS = 1 << 29
DIVERGED = "training diverged: the loss is no longer finite; try a smaller learning rate or L2"


def fitting(model: Model, batch_size: int) -> int:
    """The batch size, or a smaller one if the model pairs very many or very wide fields."""
    pairing = FieldAttention | PairAttention | FieldAwareEmbedding | PNN
    if not (isinstance(model, PairModel) and any(isinstance(m, pairing) for m in model.modules())):
        return batch_size
    fields, dim = model.embedding.layout.num_fields or 1, max(16, model.dim)
    return max(1, min(batch_size, MAX_PAIR_NUMBERS // (fields**2 * dim)))


@torch.no_grad()
def outputs_of(model: Model, samples: Samples) -> Tensor:
    """[B], on the CPU. Ranks share the work, and each gets all outputs."""
    model.eval()
    ranks = ranks_of(model)
    order, wholes = tee(loader.in_order(len(samples), fitting(model, BATCH_SIZE)))
    batches = loader.batches(samples, map(ranks.share, order), model.bias.device)
    parts = [ranks.join(model(*batch.inputs), len(next(wholes))) for batch in batches]
    outputs = torch.cat(parts)[: len(samples)].cpu()
    if not outputs.isfinite().all():
        raise FloatingPointError(DIVERGED)
    return outputs


def evaluate(model: Model, task: Task, samples: Samples) -> Metrics:
    return task.metrics(outputs_of(model, samples), samples)


def field_importance(model: Model, task: Task, samples: Samples, most_rows: int = 20_000) -> Tensor:
    """[F]: by how much the loss rises when each field is shuffled among the samples."""
    generator = torch.Generator().manual_seed(0)
    samples = samples.take(torch.randperm(len(samples), generator=generator)[:most_rows])
    slots = samples.slots(torch.arange(len(samples)))

    def loss_with(slots: Tensor) -> float:
        mixed = Samples(*samples.gather(slots), samples.labels)
        return mean_loss(task, outputs_of(model, mixed), samples)

    rolled, columns = slots.roll(1, 0), torch.arange(slots.shape[1])
    losses = [loss_with(torch.where(columns == i, rolled, slots)) for i in columns]
    return torch.tensor(losses, dtype=torch.float64) - loss_with(slots)
