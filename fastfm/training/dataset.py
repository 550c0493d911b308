"""From sources to encoded samples: split the rows, fit the encoder on those to train, encode."""

import io
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO

import numpy as np

from fastfm.data.encoder import MAX_FIELDS, Choices, Encoder
from fastfm.data.kinds import IGNORE
from fastfm.data.parallel import in_parallel
from fastfm.data.rows import Array, Passes, Rows, Source, folded, quoted
from fastfm.data.samples import Samples
from fastfm.data.sparse_encoder import SparseEncoder
from fastfm.data.splits import PARTS, TRAINING, read_times, split
from fastfm.data.store import NewFile, SampleWriter, spill
from fastfm.data.table_encoder import TableEncoder, choose_columns
from fastfm.training import storage
from fastfm.training.coding import Coding, Roles, find_label
from fastfm.training.task_choice import choose_task
from fastfm.training.tasks import Task

SPILL = "spill"  # the name of the one file that no Dataset needs


@dataclass(frozen=True)
class Plan:
    """Shares are set aside from the training source. `task` may be a name, or None to choose."""

    roles: Roles = field(default_factory=Roles)
    choices: Choices = field(default_factory=Choices)
    time: str | None = None
    task: Task | str | None = None
    positive: str | None = None
    valid_share: float = 0.1
    test_share: float = 0.2
    with_fields: bool = False
    seed: int = 0


@dataclass(frozen=True)
class Dataset:
    """`former_rows` has, for each row that an earlier coding lacked, the one it shared, or -1."""

    coding: Coding
    parts: dict[str, Samples]
    former_rows: Array

    def checksum(self) -> int:
        tree, arrays = self.coding.state()
        samples = (x.numpy() for part in self.parts.values() for x in part.tensors.values())
        return storage.checksum(json.dumps(tree), [*arrays.values(), *samples])

    def describe(self) -> list[str]:
        sizes = (f"{len(samples):,} {part} rows" for part, samples in self.parts.items())
        return [*self.coding.encoder.describe(), *sizes]


def in_memory(name: str) -> IO[bytes]:
    return io.BytesIO()


def prepare(
    sources: Mapping[str, Source],
    plan: Plan,
    earlier: Coding | None = None,
    new_file: NewFile = in_memory,
) -> Dataset:
    """`sources` are by part. An `earlier` coding is extended in place."""
    source = sources[TRAINING]
    label = find_label(source, plan.roles.label, earlier.label if earlier else None)
    roles = replace(plan.roles, label=label)
    weight, time = (source.spelled([] if x is None else [x]) for x in (roles.weight, plan.time))
    kinds: dict[str, str | None] = {}
    if earlier is not None:
        features = earlier.encoder.needs(source, learning=True)
    else:
        if source.form == "table":
            kinds = choose_columns(source, [label, *weight], time, plan.choices)
        features = [name for name, kind in kinds.items() if kind != IGNORE]
    if folded(label) in map(folded, [*features, *weight, *time]):
        raise ValueError(f"column {quoted(label)} is the label, so it can be nothing else")
    if plan.with_fields and len(features) > MAX_FIELDS:
        raise ValueError(
            f"{source.name} has {len(features):,} columns, and this model's limit is "
            f"{MAX_FIELDS:,}; lr, fm and nfm take more"
        )
    for other in sources.values():  # before the long work
        other.find(roles.names)

    names = [*features, *roles.names, *([] if plan.time is None else [plan.time])]
    with new_file(SPILL) as file:
        everything = spill(source.read(names, has_labels=True), file)
    parts = _split(everything, plan, source.name)

    def training() -> Iterator[Rows]:
        kept = in_parallel(lambda item: item[0].filter(item[1] == 0), _beside(everything, parts))
        return (rows for rows in kept if len(rows))

    former_rows = np.zeros(0, np.int64)
    if earlier is None:
        task = plan.task
        if task is None or isinstance(task, str):
            task = choose_task(task, plan.positive, everything, training, label)
        count = int(np.count_nonzero(parts == 0))
        coding = Coding(_fit_encoder(training, count, source, kinds, plan), task, label)
    else:
        coding = replace(earlier, label=label)
        former_rows = coding.encoder.extend(training, plan.choices.min_count)
    coding.check_roles(roles)

    def chunks() -> Iterator[tuple[str, Rows, Array | None]]:
        for rows, places in _beside(everything, parts):
            yield from ((PARTS[i], rows, places == i) for i in np.unique(places))
        for part, other in sources.items():
            if part != TRAINING:
                yield from ((part, rows, None) for rows in coding.read(other, roles))

    encoded = _encode(chunks(), coding, roles, new_file)
    for part in sources.keys() | encoded.keys():
        _check(encoded.get(part), part, sources.get(part, source).name, part in sources)
    return Dataset(coding, {part: encoded[part] for part in PARTS if part in encoded}, former_rows)


def _split(everything: Passes, plan: Plan, name: str) -> Array:
    count = sum(map(len, everything()))
    if not count:
        raise ValueError(f"{name} has no rows")
    times = None
    if plan.time is not None:
        times = np.concatenate([read_times(rows, plan.time) for rows in everything()])
    return split(count, plan.valid_share, plan.test_share, plan.seed, times)


def _beside(everything: Passes, parts: Array) -> Iterator[tuple[Rows, Array]]:
    start = 0
    for rows in everything():
        yield rows, parts[start : start + len(rows)]
        start += len(rows)


def _fit_encoder(
    training: Passes, count: int, source: Source, kinds: dict[str, str | None], plan: Plan
) -> Encoder:
    if source.form == "table":
        return TableEncoder.fit(training, count, kinds, plan.choices)
    return SparseEncoder.fit(training, source, plan.choices, plan.with_fields)


def _encode(
    chunks: Iterator[tuple[str, Rows, Array | None]],
    coding: Coding,
    roles: Roles,
    new_file: NewFile,
) -> dict[str, Samples]:
    def encode(item: tuple[str, Rows, Array | None]) -> tuple[str, Samples]:
        part, rows, keep = item
        return part, coding.encode(rows if keep is None else rows.filter(keep), roles)

    with ExitStack() as stack:

        def open_file(part: str, name: str) -> IO[bytes]:
            return stack.enter_context(new_file(f"{part}.{name}"))

        has_fields = bool(coding.encoder.fields)
        writers = {part: SampleWriter(partial(open_file, part), has_fields) for part in PARTS}
        for part, samples in in_parallel(encode, chunks):
            writers[part].append(samples)
        return {part: writer.finish() for part, writer in writers.items() if writer.files}


def _check(samples: Samples | None, part: str, name: str, is_whole_file: bool) -> None:
    if samples is None:
        raise ValueError(f"{name} has no rows")
    if samples.weights is not None and not samples.weights.any():
        raise ValueError(f"{name}: the weights of the {part} rows are all zero")
    has_features = samples.ids.numel() and (samples.values is None or samples.values.any())
    if is_whole_file and part != TRAINING and not has_features:
        raise ValueError(f"{name}: the {part} rows share no feature with the training rows")
