"""The models. Each is built as Model(features, dim, ...) and returns logits [B]."""

from collections.abc import Callable

from fastfm.models.base import Model
from fastfm.models.fifm import FIFM, DeepFIFM
from fastfm.models.fm import FM
from fastfm.models.gated import GatedModel
from fastfm.models.ifm import DIFM, IFM
from fastfm.models.lr import LR
from fastfm.models.nfm import NFM

MODELS: dict[str, Callable[..., Model]] = {
    "lr": LR,
    "fm": FM,
    "nfm": NFM,
    "fifm": FIFM,
    "deepfifm": DeepFIFM,
    "ifm": IFM,
    "difm": DIFM,
}
# Those that must know each id's field.
FIELD_MODELS = [
    name
    for name, model in MODELS.items()
    if isinstance(model, type) and issubclass(model, GatedModel)
]

__all__ = ["DIFM", "FIELD_MODELS", "FIFM", "FM", "IFM", "LR", "MODELS", "NFM", "DeepFIFM", "Model"]
