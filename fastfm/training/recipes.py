"""The settings that the trainer uses for each model, which may differ from the class's defaults."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from fastfm.data.encoder import MAX_ROWS
from fastfm.models import MODELS

# For the command line and the estimators: each option's type, and its lowest and highest value.
LIMITS: dict[str, tuple[type, float, float]] = {
    "dim": (int, 1, 4096),
    "epochs": (int, 1, math.inf),
    "batch_size": (int, 1, math.inf),
    "lr": (float, 1e-12, math.inf),
    "l2": (float, 0, math.inf),
    "lr_decay": (float, 1e-12, 1),
    "patience": (int, 1, math.inf),
    "validation_fraction": (float, 1e-9, 0.9),
    "min_count": (int, 1, math.inf),
    "hash_size": (int, 2, MAX_ROWS),
}


@dataclass(frozen=True)
class Pace:
    """What an epoch trained with. A model that goes on at a faster pace unlearns what it knew.

    The rates are for the linear table, the other tables, the layers' matrices, and the rest.
    """

    rates: list[float]
    batch_size: int


@dataclass(frozen=True)
class Settings:
    """After each epoch without a gain the learning rate is multiplied by `lr_decay`, and after
    `patience` in a row training stops. `batch_size=None` picks one by the number of rows, and
    `l2=None` lets the loop pick one, and try a second, cautious round on a small file.
    """

    epochs: int = 100
    batch_size: int | None = None
    lr: float = 0.01
    l2: float | None = None
    lr_decay: float = 0.5
    patience: int = 4
    epoch_decay: float = 1.0  # multiplies the learning rate after every epoch
    # In place of `lr`, as in Pace.
    rates: list[float] | None = None
    # The smallest batch to pick. Fewer rows than that make one step, at lower rates.
    least_batch: int = 8
    # The weight decay of the linear and the other tables, times a large file's rows.
    mild_l2: tuple[float, ...] = 2.0, 5.0
    # For the cautious round: the rates, and each group's weight decay times the rows.
    cautious_rates: tuple[float, ...] = 0.005, 0.001, 0.0002, 0.0002
    cautious_l2: tuple[float, ...] = 8.0, 300.0, 100.0, 0.0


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

    def after(self, pace: Pace) -> "Recipe":
        """To train on. L2 would wipe out what is known of values that the new rows lack."""
        return self.changed(None, {}, rates=pace.rates, least_batch=pace.batch_size, l2=0.0)

    def changed(self, dim: int | None, options: dict[str, Any], **settings: Any) -> "Recipe":
        """None leaves a setting as it is."""
        given = {name: value for name, value in settings.items() if value is not None}
        if "lr" in given:
            given["rates"] = None
        changed = replace(self.settings, **given)
        return Recipe(self.model, self.options | options, changed, dim or self.dim)


# These gates start near 0 and weigh the linear term, so that both must be freer to grow.
_GATED = Settings(cautious_rates=(0.01, 0.001, 0.0002, 0.0002), cautious_l2=(1.0, 300.0, 60.0, 0.0))
_NORMED = {"hidden": [128, 128], "batch_norm": True, "dropout": 0.2}
_TUNED = [
    # It averages its pairs, so their gradients are small.
    Recipe("afm", settings=Settings(mild_l2=(1.0, 1.0))),
    Recipe("fifm", settings=_GATED),
    Recipe("difm", settings=_GATED),
    Recipe("lr", settings=Settings(lr=0.05)),
    # The NFM paper's regularisation; the class's two plain layers overfit sooner.
    Recipe("nfm", {"hidden": [64], "batch_norm": True, "pool_dropout": 0.5, "dropout": 0.2}),
    # These also overfit with their classes' wider layers.
    *(Recipe(name, _NORMED) for name in ("deepfm", "widedeep", "dcn", "pnn", "onn")),
    Recipe("deepfifm", {"hidden": [128, 128], "dropout": 0.0}, _GATED),
    Recipe("ifm", {"hidden": [64]}),
]
RECIPES = {name: Recipe(name) for name in MODELS} | {recipe.model: recipe for recipe in _TUNED}
