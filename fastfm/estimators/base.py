"""What the classifier and the regressor share: fitting, and the model's raw outputs."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, column_or_1d

from fastfm.data.rows import Array
from fastfm.data.sparse_encoder import SparseEncoder
from fastfm.data.splits import TRAINING, VALIDATION
from fastfm.environment import choose_device
from fastfm.estimators.inputs import LABEL, WEIGHT, Inputs, Layout
from fastfm.estimators.parameters import Parameters
from fastfm.models import Model
from fastfm.training.coding import Roles
from fastfm.training.dataset import Plan, prepare
from fastfm.training.loop import Trainer, seeded
from fastfm.training.predictor import Predictor
from fastfm.training.progress import showing_progress
from fastfm.training.recipes import Recipe
from fastfm.training.start import start
from fastfm.training.tasks import Binary, Regression, Task

Self = TypeVar("Self", bound="Estimator")

# With fewer rows to validate, stopping early would be guesswork.
MIN_VALID_ROWS = 10
# A call of partial_fit is a small part of the data, and is not to be cut into dozens of steps.
STREAM_BATCH = 64


class Estimator(Parameters):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_predictor")

    @property
    def model_(self) -> Model:
        """The torch module. It takes the encoder's ids."""
        check_is_fitted(self)
        return self._predictor.model

    def fit(
        self: Self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Starts afresh. `X_val` takes the place of a random `validation_fraction` of X."""
        inputs, y, recipe = (
            Inputs.of(X),
            self._checked_y(y),
            self._with_settings(self._new_recipe()),
        )
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val go together")
        if X_val is not None and not self.early_stopping:
            raise ValueError("X_val is for early stopping, which is off")
        weights = [sample_weight, sample_weight_val]
        if any(x is not None for x in weights):
            weights = [1.0 if x is None else x for x in weights]
        layout = inputs.layout(type(self).__name__)
        sources = {TRAINING: inputs.source("X", layout, y, weights[0])}
        plan = self._plan(inputs, self._new_task(y, None), recipe, weights[0])
        share = self._number("validation_fraction") or 0
        if X_val is not None:
            y_val = self._checked_y(y_val)
            sources[VALIDATION] = Inputs.of(X_val).source("X_val", layout, y_val, weights[1])
        elif self.early_stopping and share * len(y) >= MIN_VALID_ROWS:
            plan = replace(plan, valid_share=share)

        with self._progress():
            dataset = prepare(sources, plan)
            dataset.coding.encoder.forget_counts()
            predictor, trainer = start(dataset, recipe, None, plan.seed, self._device())
            trainer.fit(dataset.parts[TRAINING], dataset.parts.get(VALIDATION))
        self._adopt(predictor, layout.names, layout.width)
        self._report(trainer)
        return self

    def _partial_fit(self: Self, X: Any, y: Any, sample_weight: Any, classes: Any) -> Self:
        inputs, y = Inputs.of(X), self._checked_y(y)
        with self._progress():
            if self.__sklearn_is_fitted__():
                trainer = self._go_on(inputs, y, sample_weight)
            else:
                trainer = self._begin(inputs, y, sample_weight, self._new_task(y, classes))
        self._trainer: Trainer | None = trainer
        self._report(trainer)
        return self

    def _begin(self, inputs: Inputs, y: Array, weights: Any, task: Task | None) -> Trainer:
        recipe = self._new_recipe().changed(None, {}, least_batch=STREAM_BATCH, l2=0.0)
        layout = inputs.layout(type(self).__name__)
        plan = self._plan(inputs, task, recipe, weights)
        dataset = prepare({TRAINING: inputs.source("X", layout, y, weights)}, plan)
        recipe = self._with_settings(recipe)
        predictor, trainer = start(dataset, recipe, None, plan.seed, self._device())
        trainer.partial_fit(dataset.parts[TRAINING])
        self._adopt(predictor, layout.names, layout.width)
        return trainer

    def _go_on(self, inputs: Inputs, y: Array, weights: Any) -> Trainer:
        predictor, trainer, device = self._predictor, self._trainer, self._device()
        recipe = self._with_settings(predictor.recipe())
        source = inputs.source("X", self._layout(), y, weights)
        plan = self._plan(None, predictor.coding.task, recipe, weights)
        predictor.evaluate(source, plan.roles)  # Refuses bad rows before the encoder takes any in.
        dataset = prepare({TRAINING: source}, plan, predictor.coding)
        if trainer is None:
            _, trainer = start(dataset, recipe, predictor, plan.seed, device)
        else:
            trainer.settings = recipe.settings
            with seeded(predictor.model.bias.device, trainer.seed, trainer.progress.epochs, 0):
                predictor.add_rows(dataset.former_rows)
        trainer.partial_fit(dataset.parts[TRAINING])
        return trainer

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the model file that `fastfm.load` and the command line read."""
        check_is_fitted(self)
        self._predictor.save(Path(path))

    def _outputs(self, X: Any) -> torch.Tensor:
        check_is_fitted(self)
        source = Inputs.of(X).source("X", self._layout())
        with self._progress():
            return torch.cat([outputs for outputs, _ in self._predictor.outputs(source, Roles())])

    def _layout(self) -> Layout:
        encoder = self._predictor.coding.encoder
        names = list(getattr(self, "feature_names_in_", [])) or None
        layout = Layout(type(self).__name__, names, getattr(self, "n_features_in_", None), False)
        if not isinstance(encoder, SparseEncoder):
            return layout
        known = layout.width or encoder.form == "libffm"
        return replace(layout, is_sparse=True, least_width=0 if known else encoder.largest_id + 1)

    def _adopt(self, predictor: Predictor, names: list[str] | None, width: int | None) -> None:
        self._predictor, self._trainer = predictor, None
        if names is not None:
            self.feature_names_in_ = np.array(names, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        if width is not None:
            self.n_features_in_ = width
        if isinstance(predictor.coding.task, Binary):
            self.classes_ = np.sort(predictor.coding.task.classes)

    def _report(self, trainer: Trainer) -> None:
        progress = trainer.progress
        self._predictor.pace = self._predictor.pace or progress.kept_pace
        self.n_iter_, self.best_epoch_ = progress.epochs, progress.best_epoch or None
        self.loss_curve_, self.validation_scores_ = progress.losses, progress.valid

    def _plan(self, inputs: Inputs | None, task: Task | None, recipe: Recipe, weights: Any) -> Plan:
        return Plan(
            Roles(LABEL, None if weights is None else WEIGHT),
            self._choices(inputs),
            task=task or Regression.name,
            valid_share=0,
            test_share=0,
            with_fields=recipe.uses_fields,
            seed=self._seed(),
        )

    def _device(self) -> torch.device:
        return choose_device(None if self.device is None else str(self.device))

    def _progress(self) -> AbstractContextManager[None]:
        return showing_progress() if self.verbose else nullcontext()

    def _checked_y(self, y: Any) -> Array:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        return np.asarray(
            check_array(column_or_1d(y, warn=True), dtype=None, ensure_2d=False, input_name="y")
        )

    def _new_task(self, y: Array, classes: Any) -> Task | None:
        """None leaves it to the trainer."""
        return None
