"""How a table's columns become ids."""

import pickle
import random
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from data_cases import ALL_ROWS, encoded, fitted, source_of

from fastfm._keys import KeyIndex
from fastfm.data import cells as cell_tools
from fastfm.data.splits import TRAINING
from fastfm.training.dataset import prepare

PRICES = [f"{i * 7.31:.2f}" for i in range(200)]


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("a", ["x", "y", ""], "categorical"),
        ("a", ["1.5", "NA", "", "-inf"], "numeric"),
        ("a", ["1,5", "22,25"], "numeric"),
        ("a", [1.5, None], "numeric"),
        ("a", ["1", "2.0", "3e+2", "n/a"], "integer"),
        ("a", [True, False], "integer"),
        *((name, [1, 2], "integer") for name in ("max_bid", "days_valid")),
        ("humid", [0.5], "numeric"),
        *((name, [1, 2], "categorical") for name in ("ID", "movieId", "site_id", "ps_1_cat")),
        ("a", ["1", "2", "unknown"], "categorical"),
        ("a", ["64 GB", "128 GB"], "categorical"),
        ("a", ["4.1", "4.2.1"], "categorical"),
        ("a", [None], "categorical"),
        ("a", ["x|y", "x"], "multi"),
        ("a", [[1, 2], [], None], "multi"),
    ],
)
def test_kinds(name, cells, kind):
    assert fitted(cells * 20, name).columns[0].kind == kind


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "7"],
        ["1e5", "100000"],
        ["1e5", "100000", "ff", "0x7"],
        ["NA", "", "null", "DE"],
        ["1234567890123456789", "1234567890123456788"],
        [1234567890123456789, 1234567890123456788],
        ["aB", "Ab"],
    ],
)
def test_distinct_categories_stay_distinct(cells):
    encoder = fitted(cells * 20)
    together = encoded(encoder, cells)
    assert len({*together, *encoded(encoder, ["new"])}) == len(cells) + 1
    assert together == [encoded(encoder, [str(cell)])[0] for cell in cells]


@pytest.mark.parametrize("name", ["a", "user_id"])
def test_a_blank_does_not_turn_integers_into_other_categories(name):
    encoder = fitted([7, 12, 10**15] * 20, name)
    ids = encoded(encoder, [7, 12, 10**15, None])
    assert len(set(ids)) == 4
    assert encoded(encoder, [7.0, 12.0, 1e15, np.nan]) == ids
    assert encoded(encoder, ["7.0", " 12 ", str(10**15), ""]) == ids


def test_long_ids_that_became_floats_are_refused():
    encoder = fitted([2**60 + 1, 2**60 + 2] * 20)
    with pytest.raises(ValueError, match=r"row 0, column 'a': .* has lost digits"):
        encoded(encoder, [2.0**60, None])


def test_spellings_of_one_category():
    encoder = fitted(["Noël", "true", "x"] * 20)
    assert encoded(encoder, ["Noe\u0308l ", "TRUE"]) == encoded(encoder, ["Noël", "true"])
    assert encoded(encoder, [True]) == encoded(encoder, ["True"]) != encoded(encoder, ["new"])


def test_spellings_of_one_date():
    encoder = fitted(["2024-02-01", "2024-10-20 09:30"] * 20)
    first, second, new = encoded(encoder, ["2024-02-01", "2024-10-20 09:30", "new"])
    for day in "2024/02/01", "2024/2/1", "1.2.2024", "01 Feb 2024", "1-february-2024":
        assert encoded(encoder, [day, "20.10.2024 09:30", "01/02/2024"]) == [first, second, new]
    assert encoded(encoder, np.array(["2024-02-01"], "datetime64[ns]")) == [first]


def test_new_and_rare_categories_share_their_own_fields_row():
    columns = {"a": ["x"] * 39 + ["once"], "b": ["x", "y"] * 20, "y": [0, 1] * 20}
    encoder = prepare({TRAINING: source_of(**columns)}, ALL_ROWS).coding.encoder
    rows = next(source_of(a=["once", "y", "x", "x"], b=["p", "q", "x", "y"]).read(["a", "b"]))
    (a_once, b_new), (a_new, b_other), *known = encoder.encode(rows).ids.tolist()
    assert (a_once, b_new) == (a_new, b_other)
    assert len({a_new, b_new, *np.ravel(known)}) == encoder.rows == 5


@pytest.mark.parametrize(
    ("name", "cells"),
    [("id", range(3000)), ("a", [f"r{i}" for i in range(3000)]), ("a", range(3000))],
)
def test_row_ids_get_no_embedding_each(name, cells):
    assert fitted(list(cells), name).rows < 20


def test_only_training_rows_make_the_vocabulary():
    columns = {"a": ["old"] * 80 + ["new"] * 20, "t": list(range(100)), "y": [0, 1] * 50}
    plan = replace(ALL_ROWS, time="t", test_share=0.2)
    encoder = prepare({TRAINING: source_of(**columns)}, plan).coding.encoder
    assert encoded(encoder, ["new"]) == encoded(encoder, ["never"]) != encoded(encoder, ["old"])


def test_min_count_and_hashing():
    cells = ["x"] * 5 + ["y"] * 4 + ["z"]
    assert [fitted(cells, min_count=n).rows for n in (1, 4, 5, 6)] == [4, 3, 2, 1]
    hashed = fitted(cells, hash_size=8)
    assert set(encoded(hashed, [f"new {i}" for i in range(200)])) == set(range(hashed.rows))
    assert hashed.rows == 8


def test_buckets_are_ordered_equally_full_and_take_any_number():
    rng = random.Random(0)
    numbers = sorted(rng.lognormvariate(0, 8) - 1 for _ in range(1000))
    encoder = fitted(numbers)
    ids = encoded(encoder, numbers)
    assert ids == sorted(ids)
    assert np.bincount(ids).tolist() == [0, *[100] * 10]
    assert encoded(encoder, [-1e300, np.inf, None, np.nan]) == [1, 10, 0, 0]


def test_float32_falls_in_the_same_buckets():
    tenths = [i / 10 for i in range(1, 10)]
    encoder = fitted(tenths * 200)
    assert encoded(encoder, np.float32(tenths)) == encoded(encoder, tenths) == list(range(1, 10))


def test_a_mostly_zero_column_tells_zero_from_the_rest():
    encoder = fitted([0.0] * 990 + [0.5 + i for i in range(10)])
    assert len(set(encoded(encoder, [0.0, 3.5]))) == 2


@pytest.mark.parametrize("cell", ["#DIV/0!", "about 5", "1,234.5", "12 kg", "$5", "\uff11\uff12"])
def test_a_stray_cell_among_numbers_is_named(cell):
    cells = [*PRICES[:7], cell, *PRICES]
    with pytest.raises(ValueError, match=r"row 7, column 'a': .* is not a number"):
        fitted(cells)
    with pytest.raises(ValueError, match=r"row 7, column 'a': .* is not a number"):
        encoded(fitted(PRICES), cells)
    assert fitted(cells, categorical=("A",)).columns[0].kind == "categorical"


def test_a_comma_that_may_group_thousands_is_not_guessed():
    counts = [str(i) for i in range(100)]
    for attempt in lambda: fitted([*counts, "1,234"]), lambda: encoded(fitted(counts), ["1,234"]):
        with pytest.raises(ValueError, match="'1,234' is not a number"):
            attempt()


def test_a_column_of_vectors_is_refused():
    with pytest.raises(ValueError, match="'a' holds lists of fractions"):
        fitted([[0.5, 1.0], [0.25, 2.0]])


def test_lists_and_their_text_are_the_same():
    encoder = fitted(["x|y", "y", "", "z|x"] * 10)
    x, y, blank = encoded(encoder, ["x", "y", ""])
    assert encoded(encoder, ["y | x", None, "x"]) == [y, x, blank, x]
    assert encoded(encoder, [["y", "x"], [], None, ["x"]]) == [y, x, blank, blank, x]


def test_a_list_column_makes_a_bag_of_each_field():
    columns = {"a": ["p", "q"] * 9, "b": ["x|y|x", "y"] * 9, "c": [0.5, 1.5] * 9, "y": [0, 1] * 9}
    dataset = prepare({TRAINING: source_of(**columns)}, ALL_ROWS)
    ids, _, offsets = dataset.parts[TRAINING].inputs
    assert offsets[:7].tolist() == [0, 1, 4, 5, 6, 7, 8]
    p, x, y, x_again, low, q, y_again, high = ids[:8].tolist()
    assert (x, y) == (x_again, y_again)
    assert len({p, q, x, y, low, high}) == 6


def test_the_keys_of_texts_never_change():
    texts = cell_tools.as_texts(cell_tools.standardised(pa.array(["", "a", "Noël, 9 bytes+"]), ""))
    assert texts.keys().tolist() == [
        6238072747940578789,
        16330222226554371071,
        11006670416556352300,
    ]


def test_the_index_numbers_keys_as_a_dict_does():
    keys = np.random.default_rng(0).integers(0, 5000, 20_000, np.uint64) << np.uint64(51)
    index, expected = KeyIndex(), {}
    assert index.find(keys[:3]).tolist() == [-1] * 3
    assert index.add(keys).tolist() == [expected.setdefault(k, len(expected)) for k in keys]
    assert index.keys().tolist() == list(expected)
    assert index.find(np.append(keys[:1], np.uint64(1))).tolist() == [0, -1]
    assert index.add(keys[:0]).size == 0


def test_an_encoder_can_be_pickled():
    encoder = fitted(["x", "y"] * 20)
    assert encoded(pickle.loads(pickle.dumps(encoder)), list("xyz")) == encoded(
        encoder, list("xyz")
    )
