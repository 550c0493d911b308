"""Tells the task from a file's labels."""

import re
from collections import Counter
from typing import Any

from fastfm.data import cells
from fastfm.data.rows import Passes, quoted
from fastfm.training.labels import label_name, typed
from fastfm.training.tasks import Binary, Regression, Task


def choose_task(
    name: str | None, positive: str | None, everything: Passes, training: Passes, column: str
) -> Task:
    """The named task, or without a name the one that the labels suggest."""
    if name == Regression.name:
        if positive is not None:
            raise ValueError("a regression has no positive label")
        return Regression.fit(training, column)
    counts, spellings = _count_labels(everything, column)
    common = [label for label, _ in counts.most_common(2)]
    is_numeric = all(re.fullmatch(cells.NUMBER, label) for label in common)
    if len(counts) == 1:
        raise ValueError(f"there is nothing to learn: every label is {quoted(common[0])}")
    if name is None and positive is None and len(counts) > 2 and is_numeric:
        if set(counts) == {"-1", "0", "1"}:
            raise ValueError(
                "the labels are -1, 0 and 1: spell the negative one way, or give --task regression"
            )
        strays = counts.total() - sum(counts[label] for label in common)
        if not (set(common) <= {"-1", "0", "1"} and strays <= max(1, counts.total() // 1000)):
            return Regression.fit(training, column)
    common.sort(key=float if is_numeric else str)
    task = Binary.of(typed([spellings[label] for label in common]), positive)
    try:
        for rows in everything() if len(counts) > 2 else ():
            task.targets(rows, column)
    except ValueError as error:
        advice = "for numbers, give --task regression" if is_numeric else "there can be only two"
        raise ValueError(f"{error}; {advice}") from None
    return task


def _count_labels(everything: Passes, column: str) -> tuple[Counter[str], dict[str, Any]]:
    """It stops at a few dozen distinct labels. Each also has its first spelling."""
    counts: Counter[str] = Counter()
    spellings: dict[str, Any] = {}
    for rows in everything():
        rows.refuse(cells.is_blank(rows.columns[column]), column, "stands where a label is needed")
        texts = cells.single_texts(rows, column)
        for text, count in zip(texts.distinct.to_pylist(), texts.counts().tolist(), strict=True):
            label = label_name(text)
            counts += {label: count}
            spellings.setdefault(label, text)
            if len(counts) > 32:
                return counts, spellings
    return counts, spellings
