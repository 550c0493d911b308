"""Fused kernels, layers and models for factorization machines."""

from fastfm import layers, ops, optim, reference
from fastfm.models import AFM, DIFM, FIFM, FM, IFM, LR, NFM, DeepFIFM
from fastfm.ops.backend import use_backend
from fastfm.training.step import TrainStep

__version__ = "0.1.0"
__all__ = [
    "AFM",
    "DIFM",
    "FIFM",
    "FM",
    "IFM",
    "LR",
    "NFM",
    "DeepFIFM",
    "TrainStep",
    "layers",
    "ops",
    "optim",
    "reference",
    "use_backend",
]
