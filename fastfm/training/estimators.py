"""scikit-learn's interface to the trainer."""

import math
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, check_scalar
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from fastfm.data.encoder import Choices
from fastfm.data.kinds import KINDS
from fastfm.data.rows import Array, Source, listed
from fastfm.data.splits import TRAINING, VALIDATION
from fastfm.data.table_encoder import TableEncoder
from fastfm.environment import choose_device
from fastfm.models import Model
from fastfm.training.coding import Roles
from fastfm.training.dataset import Dataset, Plan, prepare
from fastfm.training.inputs import Inputs, position_name
from fastfm.training.loop import Trainer, seeded
from fastfm.training.predictor import Predictor
from fastfm.training.progress import showing_progress
from fastfm.training.recipes import MAX_DIM, RECIPES, Recipe
from fastfm.training.start import start
from fastfm.training.tasks import Binary, Regression, Task

Self = TypeVar("Self", bound="_Estimator")
Columns = str | int | list[str | int] | tuple[str | int, ...] | None

# No column of X is named so.
LABEL, WEIGHT = "(y)", "(sample_weight)"
# With fewer rows to validate, stopping early would be guesswork.
MIN_VALID_ROWS = 10
_LIMITS: dict[str, tuple[type, float, float]] = {
    "dim": (Integral, 1, MAX_DIM),
    "epochs": (Integral, 1, math.inf),
    "batch_size": (Integral, 1, math.inf),
    "lr": (Real, 1e-12, math.inf),
    "l2": (Real, 0, math.inf),
    "lr_decay": (Real, 1e-12, 1),
    "patience": (Integral, 1, math.inf),
    "validation_fraction": (Real, 1e-12, 0.9),
    "min_count": (Integral, 1, math.inf),
    "hash_size": (Integral, 2, math.inf),
}
_SETTINGS = "epochs", "batch_size", "lr", "l2", "lr_decay", "patience"


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """docs/estimators.md has the parameters. None leaves one to the trainer."""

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
        inputs, y, recipe = Inputs.of(X), self._checked_y(y), self._recipe()
        task, weights = self._new_task(y, None), _checked_weights(sample_weight, len(y))
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val go together")
        if X_val is not None and not self.early_stopping:
            raise ValueError("X_val is for early stopping, which is off")
        if weights is None and sample_weight_val is not None:
            weights = np.ones(len(y))
        source = _labelled(inputs, "X", y, weights, None, inputs.is_sparse)
        sources, share = {TRAINING: source}, self.validation_fraction
        if X_val is not None:
            valid, y_val = Inputs.of(X_val), self._checked_y(y_val)
            valid_weights = _checked_weights(sample_weight_val, len(y_val))
            if weights is not None and valid_weights is None:
                valid_weights = np.ones(len(y_val))
            names = self._names_for(valid, inputs.names, inputs.shape[1], inputs.is_sparse)

            sources[VALIDATION] = _labelled(
                valid, "X_val", y_val, valid_weights, names, inputs.is_sparse
            )
        if X_val is not None or not self.early_stopping or share * len(y) < MIN_VALID_ROWS:
            share = 0

        plan = self._plan(inputs, task, recipe, weights, share)
        with self._progress():
            dataset = prepare(sources, plan)
            dataset.coding.encoder.forget_counts()
            predictor, trainer = start(dataset, recipe, None, plan.seed, self._device())
            trainer.fit(dataset.parts[TRAINING], dataset.parts.get(VALIDATION))
        self._adopt(predictor, inputs.names, inputs.shape[1])
        self._report(trainer)
        return self

    def _partial_fit(self: Self, X: Any, y: Any, sample_weight: Any, classes: Any) -> Self:
        inputs, y, recipe = Inputs.of(X), self._checked_y(y), self._recipe()
        weights = _checked_weights(sample_weight, len(y))
        earlier: Predictor | None = getattr(self, "_predictor", None)
        task = self._new_task(y, classes) if earlier is None else earlier.coding.task
        names, as_matrix = (None, inputs.is_sparse) if earlier is None else self._layout(inputs)
        source = _labelled(inputs, "X", y, weights, names, as_matrix)
        plan = self._plan(inputs if earlier is None else None, task, recipe, weights, 0)
        with self._progress():
            if earlier is None:
                dataset = prepare({TRAINING: source}, plan)
                predictor, trainer = start(dataset, recipe, None, plan.seed, self._device())
                self._adopt(predictor, inputs.names, inputs.shape[1])
                self._trainer: Trainer | None = trainer
            else:
                dataset = self._extended(earlier, source, plan, recipe)
            assert self._trainer is not None
            self._trainer.partial_fit(dataset.parts[TRAINING])
        self._report(self._trainer)
        return self

    def _extended(self, earlier: Predictor, source: Source, plan: Plan, recipe: Recipe) -> Dataset:
        # Bad rows are refused before the encoder takes a value from any.
        for rows in earlier.coding.read(source, plan.roles):
            earlier.coding.encode(rows, plan.roles)
        dataset = prepare({TRAINING: source}, plan, earlier.coding)
        if self._trainer is None:
            model = earlier.model.to(self._device())
            self._trainer = Trainer(model, earlier.coding.task, recipe.settings, plan.seed)
        self._trainer.settings = recipe.settings
        with seeded(earlier.model.bias.device, self._trainer.seed, earlier.coding.encoder.rows, 0):
            earlier.add_rows(dataset.former_rows)
        return dataset

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the model file that `fastfm.load` and the command line read."""
        check_is_fitted(self)
        self._predictor.save(Path(path))

    def _outputs(self, X: Any) -> torch.Tensor:
        check_is_fitted(self)
        inputs = Inputs.of(X)
        source = inputs.source("X", {}, *self._layout(inputs))
        with self._progress():
            chunks = self._predictor.outputs(source, Roles())
            return torch.cat([outputs for outputs, _ in chunks])

    def _layout(self, inputs: Inputs) -> tuple[list[str] | None, bool]:
        """The names to give these columns, and whether the model takes a matrix."""
        as_matrix = not isinstance(self._predictor.coding.encoder, TableEncoder)
        fitted = list(getattr(self, "feature_names_in_", [])) or None
        width = getattr(self, "n_features_in_", inputs.shape[1])
        return self._names_for(inputs, fitted, width, as_matrix), as_matrix

    def _names_for(
        self, inputs: Inputs, fitted: list[str] | None, width: int, as_matrix: bool
    ) -> list[str]:
        """Columns match by name where both sides have names, and else by position."""
        if fitted and inputs.names and not as_matrix:
            return inputs.names
        if inputs.shape[1] != width:
            raise ValueError(
                f"X has {inputs.shape[1]} features, but {type(self).__name__} "
                f"is expecting {width} features as input"
            )
        return fitted or [position_name(i) for i in range(0 if as_matrix else width)]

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
        self.n_iter_, self.best_epoch_ = progress.epochs, progress.best_epoch or None
        self.loss_curve_, self.validation_scores_ = progress.losses, progress.valid

    def _recipe(self) -> Recipe:
        if not isinstance(self.model, str) or self.model.lower() not in RECIPES:
            raise ValueError(f"model must be one of {', '.join(RECIPES)}, not {self.model!r}")
        plain: dict[str, Any] = {}  # numpy's numbers are no JSON
        for name, (kind, low, high) in _LIMITS.items():
            value = getattr(self, name)
            if isinstance(value, Real) and not math.isfinite(value):
                raise ValueError(f"{name} must be finite, not {value}")
            if value is not None or name == "validation_fraction":
                check_scalar(value, name, kind, min_val=low, max_val=high)
                plain[name] = int(value) if kind is Integral else float(value)
        settings = {name: plain.get(name) for name in _SETTINGS}
        return RECIPES[self.model.lower()].changed(
            plain.get("dim"), self.model_options or {}, **settings
        )

    def _plan(
        self, inputs: Inputs | None, task: Task | None, recipe: Recipe, weights: Any, share: float
    ) -> Plan:
        """Without inputs, the columns' kinds are settled already."""
        kinds = {kind: _column_names(getattr(self, kind), inputs) for kind in KINDS if inputs}
        min_count, hash_size = (x and int(x) for x in (self.min_count, self.hash_size))
        return Plan(
            Roles(LABEL, None if weights is None else WEIGHT),
            Choices(**kinds, min_count=min_count, hash_size=hash_size),
            task=task or Regression.name,
            valid_share=share,
            with_fields=recipe.uses_fields,
            seed=_seed(self.random_state),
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


class FMClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Tells two classes apart with any of fastfm's models, from raw columns or a sparse matrix."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _new_task(self, y: Array, classes: Any) -> Binary:
        check_classification_targets(y)
        found = np.unique(y if classes is None else classes).tolist()
        if len(found) > 2:
            raise ValueError(f"Only binary classification is supported, but y has {listed(found)}")
        if len(found) < 2:
            raise ValueError("y has one class, but two are needed; partial_fit takes `classes`")
        return Binary.of(found)

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None
    ) -> "FMClassifier":
        """One pass over these rows. The first call needs `classes` if its y lacks one."""
        if classes is not None and set(getattr(self, "classes_", classes)) != set(classes):
            raise ValueError(f"classes are {classes}, but were {self.classes_} before")
        return self._partial_fit(X, y, sample_weight, classes)

    def decision_function(self, X: Any) -> Array:
        """[rows]: the log-odds of classes_[1]."""
        outputs = self._outputs(X).numpy()
        task = self._predictor.coding.task
        assert isinstance(task, Binary)
        return outputs if task.classes[1] == self.classes_[1] else -outputs

    def predict_proba(self, X: Any) -> Array:
        logits = torch.from_numpy(self.decision_function(X))
        return self._predictor.coding.task.predictions(torch.stack([-logits, logits], 1)).numpy()

    def predict(self, X: Any) -> Array:
        is_second = self.decision_function(X) > 0
        return self.classes_[is_second.astype(np.intp)]


class FMRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """Predicts a number with any of fastfm's models, from raw columns or a sparse matrix."""

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> "FMRegressor":
        """One pass over these rows. The first call's labels set the scale."""
        return self._partial_fit(X, y, sample_weight, None)

    def predict(self, X: Any) -> Array:
        outputs = self._outputs(X)
        return self._predictor.coding.task.predictions(outputs).numpy()


def load(path: str | PathLike[str]) -> FMClassifier | FMRegressor:
    """A fitted estimator, on the CPU, from `estimator.save` or `fastfm train --out`."""
    predictor = Predictor.load(Path(path))
    kind = FMClassifier if isinstance(predictor.coding.task, Binary) else FMRegressor
    estimator = kind(predictor.name, dim=predictor.dim, model_options=predictor.options)
    names: list[str] | None = getattr(predictor.coding.encoder, "inputs", None)
    is_named = names and names != [position_name(i) for i in range(len(names))]
    estimator._adopt(predictor, names if is_named else None, (names and len(names)) or None)
    return estimator


def _labelled(
    inputs: Inputs, title: str, y: Array, weights: Any, names: list[str] | None, as_matrix: bool
) -> Source:
    check_consistent_length(range(inputs.shape[0]), y)
    beside = {LABEL: y} | ({} if weights is None else {WEIGHT: weights})
    return inputs.source(title, beside, names, as_matrix)


def _checked_weights(weights: Any, count: int) -> Array | None:
    if weights is None:
        return None
    weights = np.asarray(weights, np.float64)
    if weights.shape not in ((), (count,)):
        raise ValueError(f"sample_weight has the shape {weights.shape}, but y has {count} rows")
    if not weights.any():
        raise ValueError("the sample weights are all zero")
    return np.broadcast_to(weights, count).copy()


def _column_names(columns: Columns, inputs: Inputs) -> tuple[str, ...]:
    """A number is a position."""
    if columns is None:
        return ()
    names = inputs.names or [position_name(i) for i in range(inputs.shape[1])]
    chosen: list[Any] = np.atleast_1d(np.asarray(columns, object)).tolist()
    for column in chosen:
        if not isinstance(column, str) and (
            isinstance(column, bool | np.bool_) or column not in range(-len(names), len(names))
        ):
            raise ValueError(f"{column!r} is no name or position of X's {len(names)} columns")
    return tuple(column if isinstance(column, str) else names[column] for column in chosen)


def _seed(random_state: Any) -> int:
    """A number means what --seed does."""
    generator = check_random_state(random_state)
    return int(random_state if isinstance(random_state, Integral) else generator.randint(2**31))
