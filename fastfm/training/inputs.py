"""Turns what scikit-learn's users call X into a Source."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.utils import check_array

from fastfm.data.frames import from_columns, from_matrix
from fastfm.data.rows import Array, Source


def position_name(position: object) -> str:
    return f"x{position}"


@dataclass(frozen=True)
class Inputs:
    """A list of columns, or a CSR matrix. `names` is None where only positions count."""

    data: Any
    names: list[str] | None
    shape: tuple[int, int]

    @classmethod
    def of(cls, x: Any) -> "Inputs":
        # Neither is imported for this: an X of its type would have done so.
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

    def source(
        self, title: str, beside: dict[str, Array], names: list[str] | None, as_matrix: bool
    ) -> Source:
        """`names` are for the columns, in place of their own."""
        data = self.data
        if as_matrix:
            if not self.is_sparse:
                data = sparse.csr_array(np.column_stack(data).astype(np.float64))
            return from_matrix(title, data, beside)
        names = names or self.names or [position_name(i) for i in range(self.shape[1])]
        columns = list(data.toarray().T) if self.is_sparse else data
        return from_columns(title, [*names, *beside], [*columns, *beside.values()])
