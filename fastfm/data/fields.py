"""Finds the fields of libSVM rows, which do not name them, for the models that weigh fields."""

import torch
from torch import Tensor

from fastfm.data.samples import Samples
from fastfm.data.vocabulary import Vocabulary

# The weights of these models grow with the square of the number of fields.
MAX_FIELDS = 1024

_NEED = "this model needs one feature of each field in every training row"
_OTHERWISE = "lr, fm and nfm take any rows"


class FieldOrder:
    """A feature's field is its place in the training rows, as written or else once sorted.

    All samples here are encoded by the vocabulary.
    """

    def __init__(self, train: Samples, vocabulary: Vocabulary) -> None:
        if train.offsets is not None:
            shortest, longest = (int(length) for length in train.offsets.diff().aminmax())
            raise ValueError(
                f"{_NEED}, but the rows have from {shortest} to {longest} features: "
                f"write zeros out, and give a missing category an id of its own; {_OTHERWISE}"
            )
        self.count, self.file_ids = train.ids.shape[1], vocabulary.ids
        if self.count > MAX_FIELDS:
            raise ValueError(
                f"this model takes up to {MAX_FIELDS:,} fields, "
                f"but the rows have {self.count:,}; {_OTHERWISE}"
            )
        first, last = self._places(train.ids)
        self.field_of = first
        if not torch.equal(first, last):
            self.field_of, last_when_sorted = self._places(train.ids.sort(1).values)
            if not torch.equal(self.field_of, last_when_sorted):
                row = int((first != last).nonzero()[0])
                raise ValueError(
                    f"{_NEED}, in one order, but feature {self.file_ids[row]} stands at place "
                    f"{first[row] + 1} and at place {last[row] + 1}; {_OTHERWISE}"
                )

    def _places(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The first and the last column in which each feature stands."""
        first, last = (torch.empty_like(self.file_ids, dtype=torch.int64) for _ in range(2))
        for column in range(self.count):
            last[ids[:, column]] = column
            first[ids[:, ~column]] = self.count - 1 - column
        return first, last

    def arrange(self, samples: Samples, part: str) -> Samples:
        """[B, F], with each feature in its field's column. A field without one has the value 0."""
        ids, values, offsets = samples.inputs
        rows, fields = torch.arange(len(samples)), self.field_of[ids]
        if offsets is None and ids.shape[1] == self.count:
            in_place = fields == torch.arange(self.count)
            if (in_place if values is None else in_place | (values == 0)).all():
                return samples

        rows = rows[:, None] if offsets is None else rows.repeat_interleave(offsets.diff())
        values = torch.ones(ids.shape) if values is None else values
        present = values != 0
        slots, ids = (rows * self.count + fields)[present], ids[present]
        shape = len(samples), self.count
        new_ids, new_values = ids.new_zeros(shape), values.new_zeros(shape)
        crowded = slots.bincount()[slots] > 1
        if crowded.any():
            a, b, *_ = self.file_ids[ids[slots == slots[crowded][0]]].tolist()
            raise ValueError(
                f"one of the {part} rows has features {a} and {b}, "
                f"which are one field in the training rows; {_OTHERWISE}"
            )
        new_ids.view(-1)[slots], new_values.view(-1)[slots] = ids, values[present]
        return Samples(new_ids, new_values, None, samples.labels)
