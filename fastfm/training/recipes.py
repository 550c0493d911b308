"""The settings that the trainer uses for each model, which may differ from the class's defaults."""

from dataclasses import dataclass, field
from typing import Any

from fastfm.models import AFM, DIFM, FIFM, FM, IFM, LR, NFM, DeepFIFM, DeepFM, Model
from fastfm.training.loop import Settings


@dataclass(frozen=True)
class Recipe:
    model: type[Model]
    options: dict[str, Any] = field(default_factory=dict)
    settings: Settings = field(default_factory=Settings)
    dim: int = 16

    def build(self, rows: int, num_fields: int | None) -> Model:
        options: dict[str, Any] = {"dim": self.dim, "num_fields": num_fields, **self.options}
        # L2 is to decay whole tables, and a sparse gradient would decay only its own rows.
        return self.model(rows, sparse=not self.settings.l2, **options)


RECIPES = {
    "lr": Recipe(LR, settings=Settings(lr=0.05)),
    "fm": Recipe(FM),
    # The NFM paper's regularisation; the class's two plain layers overfit sooner.
    "nfm": Recipe(NFM, {"hidden": (64,), "batch_norm": True, "pool_dropout": 0.5, "dropout": 0.2}),
    "afm": Recipe(AFM),
    "fifm": Recipe(FIFM),
    # These three also overfit with their classes' wider layers.
    "deepfm": Recipe(DeepFM, {"hidden": (128, 128), "batch_norm": True, "dropout": 0.2}),
    "deepfifm": Recipe(DeepFIFM, {"hidden": (128, 128), "dropout": 0.0}),
    "ifm": Recipe(IFM, {"hidden": (64,)}),
    "difm": Recipe(DIFM),
}
