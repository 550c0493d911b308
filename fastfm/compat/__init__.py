"""Speeds up, or converts, the models of other libraries. It imports none of them."""

from fastfm.compat.conversion import convert
from fastfm.compat.deepctr_inputs import DeepCTRInputs
from fastfm.compat.patching import patch

__all__ = ["DeepCTRInputs", "convert", "patch"]
