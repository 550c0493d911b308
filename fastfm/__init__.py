"""Fused kernels, layers and models for factorization machines."""

from fastfm import layers, ops, reference
from fastfm.models import FM, LR, NFM
from fastfm.ops.backend import use_backend

__version__ = "0.1.0"
__all__ = ["FM", "LR", "NFM", "layers", "ops", "reference", "use_backend"]
