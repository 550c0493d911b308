"""Calls csrc/row_merge.cpp and csrc/update.cpp."""

from torch import Tensor

from fastfm.ops import cpu
from fastfm.optim.inputs import Update
from fastfm.optim.reference import Merge


def merge(entry_rows: Tensor, table_rows: int, parameter: Tensor) -> Merge:
    merged = cpu.kernels.merge_rows(entry_rows, table_rows)
    rows = entry_rows.new_empty(merged.row_count)
    merged.list_rows(rows)

    def sum_rows(values: Tensor) -> Tensor:
        sums = values.new_empty(merged.row_count, values.shape[1])
        merged.sum(values, sums)
        return sums

    return rows, sum_rows


def apply(updates: list[Update]) -> None:
    cpu.kernels.apply_updates(updates)
