"""torchfm's models, built like ours. None has an option for sparse gradients."""

from functools import partial
from importlib import import_module

import torch
from torch import nn

from peer_steps.common import (
    ATTENTION_DIM,
    CROSS_LAYERS,
    DEEP_HIDDEN,
    HIDDEN,
    Result,
    Task,
    compare,
    dense_training,
    our_training,
    step_title,
)

# By our model's name: the module, the class, and its arguments after the field sizes and K.
MODELS = {
    "LR": ("lr", "LogisticRegressionModel"),
    "FM": ("fm", "FactorizationMachineModel"),
    "NFM": ("nfm", "NeuralFactorizationMachineModel", HIDDEN, (0, 0)),
    "DeepFM": ("dfm", "DeepFactorizationMachineModel", DEEP_HIDDEN, 0),
    "AFM": ("afm", "AttentionalFactorizationMachineModel", ATTENTION_DIM, (0, 0)),
    "WideDeep": ("wd", "WideAndDeepModel", DEEP_HIDDEN, 0),
    "DCN": ("dcn", "DeepCrossNetworkModel", CROSS_LAYERS, DEEP_HIDDEN, 0),
    "FFM": ("ffm", "FieldAwareFactorizationMachineModel"),
    "PNN": ("pnn", "ProductNeuralNetworkModel", DEEP_HIDDEN, 0),
}


def model(task: Task, name: str, *other_options: object) -> nn.Module:
    module, kind, *options = MODELS[name]
    sizes = [task.workload.field_sizes] + [task.dim_of(name)] * (name != "LR")
    built = getattr(import_module(f"torchfm.model.{module}"), kind)(
        *sizes, *(other_options or options)
    )
    return built.train(task.batch > 1)  # Batch norm cannot learn from one sample.


def step(name: str, task: Task) -> Result:
    theirs = model(task, name)
    has_norm = any(isinstance(module, nn.BatchNorm1d) for module in theirs.modules())
    peer = dense_training(task, theirs, torch.int64)
    return compare(task, our_training(task, name), peer, "it always has batch norm" * has_norm)


JOBS = {step_title(name): partial(step, name) for name in MODELS}
