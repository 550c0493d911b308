"""Fused kernels, layers and models for factorization machines."""

from fastfm import layers, ops, reference
from fastfm.models import DIFM, FIFM, FM, IFM, LR, NFM, DeepFIFM
from fastfm.ops.backend import use_backend

__version__ = "0.1.0"
__all__ = [
    "DIFM",
    "FIFM",
    "FM",
    "IFM",
    "LR",
    "NFM",
    "DeepFIFM",
    "layers",
    "ops",
    "reference",
    "use_backend",
]
