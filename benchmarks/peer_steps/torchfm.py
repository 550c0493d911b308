"""torchfm's FM and NFM. Neither has an option for sparse gradients."""

import torch

import fastfm
from peer_steps.common import HIDDEN, Result, Task, compare, dense_training, our_training

NOTE = "dense gradients (no sparse option), torch's fused Adagrad, no feature values"


def fm(task: Task) -> Result:
    from torchfm.model.fm import FactorizationMachineModel

    model = FactorizationMachineModel(task.workload.field_sizes, task.workload.dim)
    peer = dense_training(task, model, torch.int64)
    return compare(task, our_training(task, fastfm.FM), peer, NOTE)


def nfm(task: Task) -> Result:
    from torchfm.model.nfm import NeuralFactorizationMachineModel

    model = NeuralFactorizationMachineModel(
        task.workload.field_sizes, task.workload.dim, mlp_dims=HIDDEN, dropouts=(0, 0)
    )
    # Batch norm cannot learn from one sample.
    model.train(task.batch > 1)
    peer = dense_training(task, model, torch.int64)
    note = f"{NOTE}, batch norm that cannot be turned off"
    return compare(task, our_training(task, fastfm.NFM), peer, note)


JOBS = {"FM step": fm, "NFM step": nfm}
