"""The models. Each is built as Model(features, dim, ...) and returns logits [B]."""

from fastfm.models.afm import AFM
from fastfm.models.base import Model
from fastfm.models.dcn import DCN
from fastfm.models.deepfm import DeepFM
from fastfm.models.ffm import FFM
from fastfm.models.fifm import FIFM, DeepFIFM
from fastfm.models.fm import FM
from fastfm.models.ifm import DIFM, IFM
from fastfm.models.lr import LR
from fastfm.models.nfm import NFM
from fastfm.models.onn import ONN
from fastfm.models.pnn import PNN
from fastfm.models.widedeep import WideDeep

MODELS: dict[str, type[Model]] = {
    "lr": LR,
    "fm": FM,
    "nfm": NFM,
    "deepfm": DeepFM,
    "afm": AFM,
    "fifm": FIFM,
    "deepfifm": DeepFIFM,
    "ifm": IFM,
    "difm": DIFM,
    "widedeep": WideDeep,
    "dcn": DCN,
    "ffm": FFM,
    "pnn": PNN,
    "onn": ONN,
}
FIELD_MODELS = [name for name, model in MODELS.items() if model.uses_fields]

__all__ = [
    "AFM",
    "DCN",
    "DIFM",
    "FFM",
    "FIELD_MODELS",
    "FIFM",
    "FM",
    "IFM",
    "LR",
    "MODELS",
    "NFM",
    "ONN",
    "PNN",
    "DeepFIFM",
    "DeepFM",
    "Model",
    "WideDeep",
]
