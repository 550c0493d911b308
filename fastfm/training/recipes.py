"""The settings that the trainer uses for each model, which may differ from the class's defaults."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from fastfm.models import FM, LR, NFM, Model
from fastfm.training.loop import Settings


@dataclass(frozen=True)
class Recipe:
    build: Callable[[int, int], Model]  # from the table's rows and dim
    settings: Settings = field(default_factory=Settings)
    dim: int = 16


RECIPES = {
    "lr": Recipe(LR, Settings(lr=0.05)),
    "fm": Recipe(FM),
    # The NFM paper's regularisation; the class's two plain layers overfit sooner.
    "nfm": Recipe(partial(NFM, hidden=(64,), batch_norm=True, pool_dropout=0.5, dropout=0.2)),
}
