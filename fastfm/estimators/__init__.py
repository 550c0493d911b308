"""scikit-learn's interface to the trainer."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets

from fastfm.data.rows import Array, listed
from fastfm.estimators.base import Estimator
from fastfm.estimators.inputs import position_names
from fastfm.training.predictor import Predictor
from fastfm.training.tasks import Binary


class FMClassifier(ClassifierMixin, Estimator):  # type: ignore[misc]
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


class FMRegressor(RegressorMixin, Estimator):  # type: ignore[misc]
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
    is_named = names and names != position_names(len(names))
    estimator._adopt(predictor, names if is_named else None, len(names) if names else None)
    return estimator
