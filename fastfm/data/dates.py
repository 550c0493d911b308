"""Dates in the spellings that have only one reading."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastfm.data.rows import Array, Arrow

_MONTHS = "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"
_MAYBE_RESPELLED = r"^(\d{4}[/.]\d\d?[/.]\d|\d\d?\.\d\d?\.\d{4}|\d\d?[ -][A-Za-z]{3,9}[ -]\d{4})"
_END = "( .*|$)"
_TO_ISO = [
    *(
        (rf"(?i)^(\d\d?)[ -]{month}[a-z]*[ -](\d{{4}}){_END}", rf"\1.{number}.\2\3")
        for number, month in enumerate(_MONTHS, 1)
    ),
    (rf"^(\d\d?)\.(\d\d?)\.((?:19|20)\d\d){_END}", r"\3/\2/\1\4"),
    (rf"^((?:19|20)\d\d)[/.](\d\d?)[/.](\d\d?){_END}", r"\1-0\2-0\3\4"),
    (rf"^(\d{{4}})-0?(\d\d)-0?(\d\d){_END}", r"\1-\2-\3\4"),
]
_ZONE = r"[T ].*(Z|[+-]\d\d(:?\d\d)?)$"


def in_iso(texts: Arrow) -> Arrow:
    """2024/1/31, 31.01.2024 and 31 Jan 2024 become 2024-01-31. 01/02/2024 could be two days."""
    if pc.match_substring_regex(texts, _MAYBE_RESPELLED).true_count:
        for pattern, replacement in _TO_ISO:
            texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def instants(texts: Arrow) -> Array:
    """Nanoseconds of ISO times, in UTC if they have no zone. NaN from the first that is none."""
    texts = pc.replace_substring_regex(texts, " UTC$", "Z")
    zoned = np.asarray(pc.match_substring_regex(texts, _ZONE))
    found = np.full(len(texts), np.nan)
    for zone, chosen in (None, ~zoned), ("UTC", zoned):
        found[chosen] = _parse(texts.filter(pa.array(chosen)), zone)
    return found


def _parse(texts: Arrow, zone: str | None) -> Array:
    try:
        return np.asarray(texts.cast(pa.timestamp("ns", zone)).cast(pa.int64()), np.float64)
    except pa.ArrowInvalid:  # It does not say which text failed.
        found, half = np.full(len(texts), np.nan), len(texts) // 2
        if half:
            found[:half] = _parse(texts[:half], zone)
            if not np.isnan(found[:half]).any():
                found[half:] = _parse(texts[half:], zone)
        return found
