"""The spellings of the two labels of a binary task."""

import re
from typing import Any

from fastfm.data.cells import NUMBER

_YES = "1", "true", "yes"
_NO = "0", "-1", "false", "no"
_DENIAL = re.compile(r"(no|un|miss|skip|ignor|neg|view|impression).*|n|f|false|bad")
_EVENT = re.compile(r"(click|conver|purchas|buy|bought|install|like|fraud|churn|spam|default).*")


def label_name(label: object) -> str:
    """One spelling for 1, "1.0" and "+1", and for "Yes" and "yes"."""
    text = str(label).strip().casefold()
    if re.fullmatch(r"[+-]?\d+", text):
        return str(int(text))
    return f"{float(text):.15g}" if re.fullmatch(NUMBER, text) else text


def typed(texts: list[str]) -> list[Any]:
    """As a data frame would hold them."""
    names = [label_name(text) for text in texts]
    if set(names) == {"false", "true"}:
        return [name == "true" for name in names]
    for pattern, kind in (r"-?\d+", int), (NUMBER, float):
        if all(re.fullmatch(pattern, name) for name in names):
            return [kind(name) for name in names]
    return texts


def positivity(name: str) -> int:
    """1 for a word that names what one predicts, -1 for a denial, and else 0."""
    return -1 if _DENIAL.fullmatch(name) else int(bool(_EVENT.fullmatch(name)))


def meanings(negative: str, positive: str) -> dict[str, float]:
    """The target of each name. A model of 0 and 1 also takes -1 and 1, or false and true."""
    targets = {negative: 0.0, positive: 1.0}
    for no, yes in (negative, positive), (positive, negative):
        if no in _NO and yes in _YES:
            targets |= dict.fromkeys(_NO, targets[no]) | dict.fromkeys(_YES, targets[yes])
    return targets
