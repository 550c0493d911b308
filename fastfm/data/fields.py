"""Finds the fields of libSVM rows, which do not name them, for the models that weigh fields."""

import torch
from torch import Tensor

from fastfm.data.samples import Samples
from fastfm.data.vocabulary import Vocabulary

# The weights of these models grow with the square of the number of fields.
MAX_FIELDS = 1024
UNKNOWN = -1


def _refusal(cause: str) -> ValueError:
    return ValueError(f"this model needs fields, but {cause}; lr, fm and nfm take any rows")


class FieldOrder:
    """A feature's field is its place in the longest training rows, as written or else once sorted.

    All samples here are encoded by the vocabulary. An entry whose value is 0 belongs to no field.
    """

    def __init__(self, train: Samples, vocabulary: Vocabulary) -> None:
        if train.offsets is not None:
            lengths = train.offsets.diff()
            train = train.take((lengths == lengths.max()).nonzero()[:, 0])
        ids = train.ids.view(len(train), -1).long()
        present = _values(train).reshape_as(ids) != 0
        self.count, self.file_ids = ids.shape[1], vocabulary.ids
        if self.count > MAX_FIELDS:
            raise _refusal(f"a row has {self.count:,} features, and the limit is {MAX_FIELDS:,}")

        first, last = self._places(ids, present)
        self.field_of = first
        if not torch.equal(first, last):
            ids, order = ids.sort(1)
            self.field_of, last_when_sorted = self._places(ids, present.gather(1, order))
            if not torch.equal(self.field_of, last_when_sorted):
                row = int((first != last).nonzero()[0])
                raise _refusal(
                    f"feature {self.file_ids[row]} stands at place {first[row] + 1} and at place "
                    f"{last[row] + 1}: write each row in the order of its fields"
                )

    def _places(self, ids: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """The first and the last column in which each feature stands."""
        first, last = torch.full((2, len(self.file_ids)), UNKNOWN)
        for column in range(self.count):
            rows = ids[:, column][present[:, column]]
            first[rows[first[rows] == UNKNOWN]] = last[rows] = column
        return first, last

    def arrange(self, samples: Samples, part: str) -> Samples:
        """[B, F], with each feature in its field's column. A field without one has the value 0."""
        ids, values, offsets = samples.ids, _values(samples), samples.offsets
        rows, fields, present = torch.arange(len(samples)), self.field_of[ids], values != 0
        shape = len(samples), self.count
        if ids.shape == shape and ((fields == torch.arange(self.count)) | ~present).all():
            return samples

        homeless = ids[present & (fields == UNKNOWN)]
        if len(homeless):
            raise _refusal(
                f"feature {self.file_ids[homeless[0]]} is in none of the longest training rows, "
                f"which have {self.count} features: write zeros out, and a missing field as 0:0"
            )
        rows = rows[:, None] if offsets is None else rows.repeat_interleave(offsets.diff())
        slots, ids = (rows * self.count + fields)[present], ids[present]
        crowded = slots[slots.bincount()[slots] > 1]
        if len(crowded):
            a, b, *_ = self.file_ids[ids[slots == crowded[0]]].tolist()
            both = f"feature {a} twice" if a == b else f"features {a} and {b}, of the same field"
            raise _refusal(f"one of the {part} rows has {both}")
        new_ids, new_values = ids.new_zeros(shape), values.new_zeros(shape)
        new_ids.view(-1)[slots], new_values.view(-1)[slots] = ids, values[present]
        return Samples(new_ids, new_values, None, samples.labels)


def _values(samples: Samples) -> Tensor:
    return torch.ones(()).expand(samples.ids.shape) if samples.values is None else samples.values
