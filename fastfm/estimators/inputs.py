"""Turns what scikit-learn's users call X into a Source."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.utils import check_array, check_consistent_length

from fastfm.data.frames import from_columns, from_matrix
from fastfm.data.rows import Array, Source

# No column of X is named so.
LABEL, WEIGHT = "(y)", "(sample_weight)"


def position_names(count: int) -> list[str]:
    return [f"x{position}" for position in range(count)]


@dataclass(frozen=True)
class Layout:
    """The X that an estimator was fitted on. A model from a libSVM file has only a least width."""

    owner: str
    names: list[str] | None
    width: int | None
    is_sparse: bool
    least_width: int = 0

    def check_width(self, width: int) -> None:
        if self.width not in (None, width):
            raise ValueError(
                f"X has {width} features, but {self.owner} "
                f"is expecting {self.width} features as input"
            )
        if width < self.least_width:
            raise ValueError(
                f"X has {width} columns, but a column's position is its id, and the model has the "
                f"id {self.least_width - 1}; load_svmlight_file needs zero_based=True, "
                "and may need n_features"
            )


@dataclass(frozen=True)
class Inputs:
    """A list of columns, or a CSR matrix. `names` is None where only positions count."""

    data: Any
    names: list[str] | None
    shape: tuple[int, int]

    @classmethod
    def of(cls, x: Any) -> "Inputs":
        # If X is a data frame, pandas is imported already.
        pandas = sys.modules.get("pandas")
        if pandas is not None and isinstance(x, pandas.DataFrame):
            is_named = any(isinstance(name, str) for name in x.columns)
            columns = [column for _, column in x.items()]
            inputs = cls(columns, list(map(str, x.columns)) if is_named else None, x.shape)
        elif hasattr(x, "__arrow_c_stream__") and hasattr(x, "columns"):
            table = pa.table(x)
            inputs = cls(table.columns, table.column_names, table.shape)
        else:
            if isinstance(x, list | tuple) and np.asarray(x).dtype.kind == "U":
                x = np.asarray(x, object)  # or None and NaN would become words
            x = check_array(x, "csr", dtype=None, ensure_all_finite=False, input_name="X")
            inputs = cls(sparse.csr_array(x) if sparse.issparse(x) else list(x.T), None, x.shape)
        if not all(inputs.shape):
            raise ValueError(f"X has the shape {inputs.shape}, but needs rows and columns")
        return inputs

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.data, list)

    @property
    def column_names(self) -> list[str]:
        return self.names or position_names(self.shape[1])

    def layout(self, owner: str) -> Layout:
        return Layout(owner, self.names, self.shape[1], self.is_sparse)

    def source(
        self, title: str, layout: Layout, y: Array | None = None, weights: Any = None
    ) -> Source:
        """Columns match the layout's by name where both have names, and else by position."""
        beside = {} if y is None else {LABEL: y}
        if y is not None:
            check_consistent_length(range(self.shape[0]), y)
        if weights is not None:
            beside[WEIGHT] = _checked_weights(weights, self.shape[0])
        by_name = layout.names and self.names and not layout.is_sparse
        if not by_name:
            layout.check_width(self.shape[1])
        if layout.is_sparse:
            dense = None if self.is_sparse else np.column_stack(self.data).astype(np.float64)
            return from_matrix(
                title, self.data if dense is None else sparse.csr_array(dense), beside
            )
        names = self.column_names if by_name else layout.names or position_names(self.shape[1])
        columns = list(self.data.toarray().T) if self.is_sparse else self.data
        return from_columns(title, [*names, *beside], [*columns, *beside.values()])


def _checked_weights(weights: Any, count: int) -> Array:
    array = np.asarray(weights, np.float64)
    if array.shape not in ((), (count,)):
        raise ValueError(f"sample_weight has the shape {array.shape}, but y has {count} rows")
    return np.broadcast_to(array, count).copy()
