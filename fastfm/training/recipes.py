"""The settings that the trainer uses for each model, which may differ from the class's defaults."""

from dataclasses import dataclass, field, replace
from typing import Any

from fastfm.models import MODELS

MAX_DIM = 4096


@dataclass(frozen=True)
class Settings:
    """After each epoch without a gain the learning rate is multiplied by `lr_decay`, and after
    `patience` in a row training stops. `batch_size=None` picks one by the number of rows, and
    `l2=None` lets the loop try a second, cautious round on a small file.
    """

    epochs: int = 100
    batch_size: int | None = None
    lr: float = 0.01
    l2: float | None = None
    lr_decay: float = 0.5
    patience: int = 4
    # For that round: the learning rate, and the weight decay times the number of rows, of the
    # linear table, the other tables, the layers' matrices and the rest.
    cautious_rates: tuple[float, ...] = 0.005, 0.001, 0.0002, 0.0002
    cautious_l2: tuple[float, ...] = 12.0, 300.0, 100.0, 0.0


@dataclass(frozen=True)
class Recipe:
    """`model` is a name in MODELS, and `options` are its class's."""

    model: str
    options: dict[str, Any] = field(default_factory=dict)
    settings: Settings = field(default_factory=Settings)
    dim: int = 16

    @property
    def uses_fields(self) -> bool:
        return MODELS[self.model].uses_fields

    def changed(self, dim: int | None, options: dict[str, Any], **settings: Any) -> "Recipe":
        """None leaves a setting as it is."""
        given = {name: value for name, value in settings.items() if value is not None}
        return Recipe(
            self.model, self.options | options, replace(self.settings, **given), dim or self.dim
        )


# These gates start near 0 and weigh the linear term, so that both must be freer to grow.
_GATED = Settings(cautious_rates=(0.01, 0.001, 0.0002, 0.0002), cautious_l2=(1.0, 300.0, 60.0, 0.0))
_TUNED = [
    Recipe("fifm", settings=_GATED),
    Recipe("difm", settings=_GATED),
    Recipe("lr", settings=Settings(lr=0.05)),
    # The NFM paper's regularisation; the class's two plain layers overfit sooner.
    Recipe("nfm", {"hidden": [64], "batch_norm": True, "pool_dropout": 0.5, "dropout": 0.2}),
    # These three also overfit with their classes' wider layers.
    Recipe("deepfm", {"hidden": [128, 128], "batch_norm": True, "dropout": 0.2}),
    Recipe("deepfifm", {"hidden": [128, 128], "dropout": 0.0}, _GATED),
    Recipe("ifm", {"hidden": [64]}),
]
RECIPES = {name: Recipe(name) for name in MODELS} | {recipe.model: recipe for recipe in _TUNED}
