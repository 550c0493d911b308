"""DeepCTR-Torch's FM and NFM. Its models have no option for sparse gradients."""

import torch
from torch import nn

import fastfm
from peer_steps.common import HIDDEN, INIT_STD, Result, Task, compare, dense_training, our_training
from peer_steps.imports import import_peer

NOTE = "dense gradients (no sparse option), torch's fused Adagrad, no feature values"


def model(task: Task, name: str, hidden: tuple[int, ...] = HIDDEN) -> nn.Module:
    """Trained by a bare loop: its own `fit` adds a data loader, metrics and the L2 term."""
    deepctr = import_peer("deepctr_torch")
    # A DenseFeat would not take part in the pairs, so a numeric field is a table of one row.
    columns = [
        deepctr.inputs.SparseFeat(f"field{field}", size, task.workload.dim)
        for field, size in enumerate(task.workload.field_sizes)
    ]
    return getattr(deepctr.models, name)(
        columns,
        columns,
        dnn_hidden_units=hidden,
        l2_reg_linear=0,
        l2_reg_embedding=0,
        init_std=INIT_STD,  # Its default of 1e-4 risks slow denormals in the squared gradients.
        device=str(task.device),
    )


def fm(task: Task) -> Result:
    peer = dense_training(task, model(task, "DeepFM", ()), torch.float32)
    return compare(task, our_training(task, fastfm.FM), peer, f"DeepFM without its DNN, {NOTE}")


def nfm(task: Task) -> Result:
    peer = dense_training(task, model(task, "NFM"), torch.float32)
    return compare(task, our_training(task, fastfm.NFM), peer, NOTE)


JOBS = {"FM step": fm, "NFM step": nfm}
