"""Fused kernels, layers and models for factorization machines."""

from fastfm import compat, layers, ops, optim, reference
from fastfm.compat import convert, patch
from fastfm.models import AFM, DIFM, FIFM, FM, IFM, LR, NFM, DeepFIFM, DeepFM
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
    "DeepFM",
    "TrainStep",
    "compat",
    "convert",
    "layers",
    "ops",
    "optim",
    "patch",
    "reference",
    "use_backend",
]
