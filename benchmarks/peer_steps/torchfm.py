"""torchfm's FM and NFM. Neither has an option for sparse gradients."""

from importlib import import_module

import torch
from torch import nn

import fastfm
from peer_steps.common import HIDDEN, Result, Task, compare, dense_training, our_training

NOTE = "dense gradients (no sparse option), torch's fused Adagrad, no feature values"


def model(task: Task, module: str, name: str, options: tuple[object, ...] = ()) -> nn.Module:
    kind = getattr(import_module(f"torchfm.model.{module}"), name)
    # Batch norm cannot learn from one sample.
    return kind(task.workload.field_sizes, task.workload.dim, *options).train(task.batch > 1)


def fm(task: Task) -> Result:
    peer = dense_training(task, model(task, "fm", "FactorizationMachineModel"), torch.int64)
    return compare(task, our_training(task, fastfm.FM), peer, NOTE)


def nfm(task: Task) -> Result:
    theirs = model(task, "nfm", "NeuralFactorizationMachineModel", (HIDDEN, (0, 0)))
    note = f"{NOTE}, batch norm that cannot be turned off"
    return compare(
        task, our_training(task, fastfm.NFM), dense_training(task, theirs, torch.int64), note
    )


JOBS = {"FM step": fm, "NFM step": nfm}
