"""How a DeepCTR-Torch model's features become the inputs of its converted copy."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastfm.compat.copying import CannotConvert
from fastfm.compat.rules import author


@dataclass(frozen=True)
class Field:
    name: str
    table: str
    combiner: str | None  # None for a single id
    length_name: str | None


def fields_of(columns: Any) -> list[Field]:
    """In the peer's order: single ids, then lists."""
    fields = [
        Field(
            c.name, c.embedding_name, getattr(c, "combiner", None), getattr(c, "length_name", None)
        )
        for c in columns
        if hasattr(c, "embedding_name")
    ]
    return sorted(fields, key=lambda field: field.combiner is not None)


def dense_names(columns: Any) -> list[str]:
    return [column.name for column in columns if hasattr(column, "dimension")]


class DeepCTRInputs:
    """Turns a batch for a DeepCTR-Torch model into keywords for `fastfm.convert(model)`.

    Call it with what the peer's forward takes, one matrix, or with what its `fit` takes: columns
    by name, or a list of them. Numbers get the model's dtype. It holds no reference to the peer.
    """

    def __init__(self, model: Any) -> None:
        if not author(model, "input_from_feature_columns").startswith("deepctr_torch."):
            raise TypeError(f"model must be one of DeepCTR-Torch's, not {type(model).__name__}")
        self.spans: dict[str, tuple[int, int]] = dict(model.feature_index)
        self.fields = fields_of(model.dnn_feature_columns)
        if not self.fields:
            raise CannotConvert("dnn_feature_columns", "it has no sparse feature")
        for field in self.fields:
            if field.combiner not in (None, "mean", "sum"):
                raise CannotConvert(
                    f"feature {field.name!r}", f"we do not pool by {field.combiner}"
                )
        # IFM and DIFM ignore the dense features among their dnn_feature_columns.
        self.mlp_dense = dense_names(model.dnn_feature_columns) if hasattr(model, "dnn") else []
        self.linear_dense = dense_names(model.linear_model.dense_feature_columns)
        self.dense = list(dict.fromkeys(self.mlp_dense + self.linear_dense))

        self.table_sizes = {
            f.table: model.embedding_dict[f.table].weight.shape[0] for f in self.fields
        }
        self.starts = dict(
            zip(self.table_sizes, accumulate([0, *self.table_sizes.values()]), strict=False)
        )
        self.shares_tables = len(self.table_sizes) < len(self.fields)
        self.dtype = model.embedding_dict[self.fields[0].table].weight.dtype
        self.pooling = "sum" if any(f.combiner == "sum" for f in self.fields) else "mean"

    def dense_columns(self, names: list[str]) -> list[int]:
        """Where these features' numbers stand in `dense`."""
        owners = [name for name in self.dense for _ in range(*self.spans[name])]
        return [place for name in names for place, owner in enumerate(owners) if owner == name]

    def __call__(self, batch: Any) -> dict[str, Tensor]:
        columns = self._columns(batch)
        parts = [columns[field.name].long() for field in self.fields]
        if all(field.combiner is None for field in self.fields):
            inputs = {"ids": self._rows(parts, None)}
        else:
            inputs = self._bags(columns, parts)
        if self.dense:
            inputs["dense"] = torch.cat([columns[name].to(self.dtype) for name in self.dense], 1)
        return inputs

    def _columns(self, batch: Any) -> Mapping[str, Tensor]:
        """Each feature as [B, width]. Named columns keep their dtypes, so large ids stay exact."""
        if isinstance(batch, Tensor | np.ndarray):
            matrix, width = torch.as_tensor(batch), max(end for _, end in self.spans.values())
            if matrix.shape[1:] != (width,):
                raise ValueError(
                    f"the batch must have shape [B, {width}], not {list(matrix.shape)}"
                )
            return {name: matrix[:, start:end] for name, (start, end) in self.spans.items()}

        if isinstance(batch, list | tuple):
            if len(batch) != len(self.spans):
                raise ValueError(f"the batch must list the columns {list(self.spans)}")
            batch = dict(zip(self.spans, batch, strict=True))
        columns = {}
        for name, (start, end) in self.spans.items():
            if name not in batch:
                raise ValueError(f"the batch has no column {name!r}")
            column = batch[name]
            column = column if isinstance(column, Tensor) else torch.tensor(np.asarray(column))
            columns[name] = column.unsqueeze(1) if column.ndim == 1 else column
            if columns[name].shape[1:] != (end - start,):
                raise ValueError(
                    f"column {name!r} must have shape [B, {end - start}], not {list(column.shape)}"
                )
        return columns

    def _rows(self, parts: list[Tensor], present: Tensor | None) -> Tensor:
        """All ids side by side. If fields share rows they are global, and so are checked here."""
        ids = torch.cat(parts, 1)
        if not self.shares_tables:
            return ids
        owners = [
            f for f, part in zip(self.fields, parts, strict=True) for _ in range(part.shape[1])
        ]
        bad = (ids < 0) | (ids >= ids.new_tensor([self.table_sizes[f.table] for f in owners]))
        bad = bad if present is None else bad & present
        if bad.any():
            sample, place = bad.nonzero()[0].tolist()
            raise IndexError(
                f"id {ids[sample, place]} of feature {owners[place].name!r} is out of range"
            )
        return ids + ids.new_tensor([self.starts[f.table] for f in owners])

    def _bags(self, columns: Mapping[str, Tensor], parts: list[Tensor]) -> dict[str, Tensor]:
        masks, divisors = [], []
        for field, ids in zip(self.fields, parts, strict=True):
            if field.length_name is None:
                mask = ids != 0 if field.combiner else torch.ones_like(ids, dtype=torch.bool)
                length = mask.sum(1, keepdim=True)
            else:
                length = columns[field.length_name].long()
                mask = torch.arange(ids.shape[1], device=ids.device) < length
            masks.append(mask)
            divisors.append(length if field.combiner == "mean" else torch.ones_like(length))

        present = torch.cat(masks, 1)
        counts = torch.stack([mask.sum(1) for mask in masks], 1).flatten()
        inputs = {
            "ids": self._rows(parts, present)[present],
            "offsets": torch.cat([counts.new_zeros(1), counts.cumsum(0)]),
        }
        # Values make up for a mean among sums, and for the peer's dividing by an uncut length.
        if any(
            f.combiner == "mean" and (self.pooling == "sum" or f.length_name) for f in self.fields
        ):
            ours = counts if self.pooling == "mean" else torch.ones_like(counts)
            values = ours.double() / torch.cat(divisors, 1).flatten()
            inputs["values"] = values.to(self.dtype).repeat_interleave(counts)
        return inputs
