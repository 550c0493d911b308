"""DeepCTR-Torch's FM and NFM. Its models have no option for sparse gradients."""

import sys
from importlib import import_module
from types import ModuleType
from unittest.mock import MagicMock

import torch
from torch import nn

import fastfm
from peer_steps.common import HIDDEN, INIT_STD, Result, Task, compare, dense_training, our_training

NOTE = "dense gradients (no sparse option), torch's fused Adagrad, no feature values"


def import_offline() -> ModuleType:
    """On import it starts a thread that asks the network for a version. That keeps the stub."""
    real = sys.modules.get("requests")
    sys.modules["requests"] = MagicMock()
    try:
        return import_module("deepctr_torch")
    finally:
        del sys.modules["requests"]
        if real is not None:
            sys.modules["requests"] = real


def _model(task: Task, name: str, hidden: tuple[int, ...]) -> nn.Module:
    """Trained by a bare loop: its own `fit` adds a data loader, metrics and the L2 term."""
    deepctr = import_offline()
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
    peer = dense_training(task, _model(task, "DeepFM", ()), torch.float32)
    return compare(task, our_training(task, fastfm.FM), peer, f"DeepFM without its DNN, {NOTE}")


def nfm(task: Task) -> Result:
    peer = dense_training(task, _model(task, "NFM", HIDDEN), torch.float32)
    return compare(task, our_training(task, fastfm.NFM), peer, NOTE)


JOBS = {"FM step": fm, "NFM step": nfm}
