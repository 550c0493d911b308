"""Calls csrc/row_merge.cpp and csrc/update.cpp."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastfm.ops import cpu
from fastfm.optim.inputs import Update
from fastfm.optim.reference import Merge

# From this width up, it pays to leave the rows that have one entry where they are.
WIDE_ROW = 64


@dataclass
class SumRows:
    merged: Any

    def __call__(self, values: Tensor) -> Tensor:
        sums = values.new_empty(self.merged.row_count, values.shape[1])
        self.merged.sum(values, sums)
        return sums


def merge(entry_rows: Tensor, table_rows: int, parameter: Tensor) -> Merge:
    merged = cpu.kernels.merge_rows(entry_rows, table_rows)
    rows = entry_rows.new_empty(merged.row_count)
    merged.list_rows(rows)
    return rows, SumRows(merged)


def apply(updates: list[Update]) -> None:
    cpu.kernels.apply_updates(updates)
