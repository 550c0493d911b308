"""The models. Each is built as Model(features, dim, ...) and returns logits [B]."""

from collections.abc import Callable

from fastfm.models.base import Model
from fastfm.models.fm import FM
from fastfm.models.lr import LR
from fastfm.models.nfm import NFM

MODELS: dict[str, Callable[..., Model]] = {"lr": LR, "fm": FM, "nfm": NFM}

__all__ = ["FM", "LR", "MODELS", "NFM", "Model"]
