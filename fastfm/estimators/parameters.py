"""The estimators' parameters, and what they mean to the trainer."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state, check_scalar

from fastfm.data.encoder import Choices
from fastfm.data.kinds import KINDS
from fastfm.estimators.inputs import Inputs
from fastfm.training.recipes import LIMITS, RECIPES, Recipe

Columns = str | int | list[str | int] | tuple[str | int, ...] | None

_SETTINGS = "epochs", "batch_size", "lr", "l2", "lr_decay", "patience"


class Parameters(BaseEstimator):  # type: ignore[misc]
    """docs/estimators.md describes them. None leaves one to the trainer."""

    def __init__(
        self,
        model: str = "nfm",
        *,
        dim: int = 16,
        epochs: int = 100,
        batch_size: int | None = None,
        lr: float | None = None,
        l2: float | None = None,
        lr_decay: float = 0.5,
        early_stopping: bool = True,
        validation_fraction: float = 0.1,
        patience: int = 4,
        categorical: Columns = None,
        numeric: Columns = None,
        multi: Columns = None,
        ignore: Columns = None,
        min_count: int | None = None,
        hash_size: int | None = None,
        model_options: dict[str, Any] | None = None,
        device: str | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.model = model
        self.dim = dim
        self.epochs = epochs
        self.batch_size = batch_size
        self.lr = lr
        self.l2 = l2
        self.lr_decay = lr_decay
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.patience = patience
        self.categorical = categorical
        self.numeric = numeric
        self.multi = multi
        self.ignore = ignore
        self.min_count = min_count
        self.hash_size = hash_size
        self.model_options = model_options
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def _number(self, name: str) -> Any:
        """Checked, and as Python's own type, since numpy's are no JSON."""
        value, (kind, low, high) = getattr(self, name), LIMITS[name]
        if value is None:
            return None
        check_scalar(value, name, Integral if kind is int else Real, min_val=low, max_val=high)
        if not math.isfinite(value):
            raise ValueError(f"{name} must be finite, not {value}")
        return kind(value)

    def _new_recipe(self) -> Recipe:
        if not isinstance(self.model, str) or self.model.lower() not in RECIPES:
            raise ValueError(f"model must be one of {', '.join(RECIPES)}, not {self.model!r}")
        return RECIPES[self.model.lower()].changed(self._number("dim"), self.model_options or {})

    def _with_settings(self, recipe: Recipe) -> Recipe:
        return recipe.changed(None, {}, **{name: self._number(name) for name in _SETTINGS})

    def _choices(self, inputs: Inputs | None) -> Choices:
        """Without inputs, the columns' kinds are settled already."""
        kinds: dict[str, Any] = {
            k: _column_names(getattr(self, k), inputs) for k in KINDS if inputs
        }
        return Choices(**kinds, **{name: self._number(name) for name in ("min_count", "hash_size")})

    def _seed(self) -> int:
        """A number means what --seed does."""
        generator, given = check_random_state(self.random_state), self.random_state
        return int(given if isinstance(given, Integral) else generator.randint(2**31))


def _column_names(columns: Columns, inputs: Inputs) -> tuple[str, ...]:
    """A number is a position."""
    if columns is None:
        return ()
    names = inputs.column_names
    chosen: list[Any] = np.atleast_1d(np.asarray(columns, object)).tolist()
    for column in chosen:
        if not isinstance(column, str) and (
            isinstance(column, bool | np.bool_) or column not in range(-len(names), len(names))
        ):
            raise ValueError(f"{column!r} is no name or position of X's {len(names)} columns")
    return tuple(column if isinstance(column, str) else names[column] for column in chosen)
