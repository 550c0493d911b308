"""Fused kernels, layers and models for factorization machines."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastfm import compat, distributed, layers, ops, optim, reference
from fastfm.compat import convert, patch
from fastfm.models import (
    AFM,
    DCN,
    DIFM,
    FFM,
    FIFM,
    FM,
    IFM,
    LR,
    NFM,
    ONN,
    PNN,
    DeepFIFM,
    DeepFM,
    WideDeep,
)
from fastfm.ops.backend import use_backend
from fastfm.training.step import TrainStep
from fastfm.version import __version__

if TYPE_CHECKING:
    from fastfm.estimators import FMClassifier, FMRegressor, load

__all__ = [
    "AFM",
    "DCN",
    "DIFM",
    "FFM",
    "FIFM",
    "FM",
    "IFM",
    "LR",
    "NFM",
    "ONN",
    "PNN",
    "DeepFIFM",
    "DeepFM",
    "FMClassifier",
    "FMRegressor",
    "TrainStep",
    "WideDeep",
    "__version__",
    "compat",
    "convert",
    "distributed",
    "layers",
    "load",
    "ops",
    "optim",
    "patch",
    "reference",
    "use_backend",
]


def __getattr__(name: str) -> Any:
    """The estimators import scikit-learn and pyarrow, so they load on first use."""
    if name in ("FMClassifier", "FMRegressor", "load"):
        return getattr(import_module("fastfm.estimators"), name)
    raise AttributeError(f"module 'fastfm' has no attribute {name!r}")
