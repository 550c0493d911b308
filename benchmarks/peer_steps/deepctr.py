"""DeepCTR-Torch's models, built like ours. None has an option for sparse gradients."""

from functools import partial

import torch
from torch import nn

from peer_steps.common import (
    ATTENTION_DIM,
    CROSS_LAYERS,
    DEEP_HIDDEN,
    HIDDEN,
    INIT_STD,
    Result,
    Task,
    compare,
    dense_training,
    our_training,
    step_title,
)
from peer_steps.imports import import_peer

_DEEP = {"dnn_hidden_units": DEEP_HIDDEN}
# By our model's name: the class and its options.
MODELS = {
    "FM": ("DeepFM", {"dnn_hidden_units": ()}),
    "NFM": ("NFM", {"dnn_hidden_units": HIDDEN}),
    "DeepFM": ("DeepFM", _DEEP),
    "AFM": ("AFM", {"attention_factor": ATTENTION_DIM}),
    "IFM": ("IFM", _DEEP),
    "DIFM": ("DIFM", {**_DEEP, "att_head_num": 2}),
    "WideDeep": ("WDL", _DEEP),
    "DCN": ("DCN", {**_DEEP, "cross_num": CROSS_LAYERS}),
    "PNN": ("PNN", _DEEP),
    "ONN": ("ONN", _DEEP),
}
NOTES = {
    "FM": "its DeepFM without a DNN",
    "DIFM": "its heads are half as wide",
    "ONN": "its MLP takes K numbers for each pair, and ours their sum",
}


def model(task: Task, name: str, **other_options: object) -> nn.Module:
    """Trained by a bare loop: its own `fit` adds a data loader, metrics and the L2 term."""
    deepctr = import_peer("deepctr_torch")
    # A DenseFeat would not take part in the pairs, so a numeric field is a table of one row.
    columns = [
        deepctr.inputs.SparseFeat(f"field{field}", size, task.dim_of(name))
        for field, size in enumerate(task.workload.field_sizes)
    ]
    kind, options = MODELS[name]
    return getattr(deepctr.models, kind)(
        *[columns] * (1 if kind == "PNN" else 2),  # It has no linear term.
        **(options | other_options),
        l2_reg_embedding=0,
        init_std=INIT_STD,  # Its default of 1e-4 risks slow denormals in the squared gradients.
        device=str(task.device),
    )


def step(name: str, task: Task) -> Result:
    peer = dense_training(task, model(task, name), torch.float32)
    return compare(task, our_training(task, name), peer, NOTES.get(name, ""))


JOBS = {step_title(name): partial(step, name) for name in MODELS}
