"""CSV, TSV and Parquet, and what all formats share."""

import bz2
import csv
import gzip
import lzma
import os
import threading

import pyarrow as pa
import pytest
from data_cases import as_text, read, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from fastfm.data import text

CLEAN = "user,price,click\n007,1.5,1\n7,,0\nNA,3,1\n"
CELLS = {"user": ["007", "7", "NA"], "price": ["1.5", "", "3"], "click": ["1", "0", "1"]}
CRITEO = "\t".join(["1", "5", *[""] * 11, "-1", "68fd1e64", *[""] * 25]) + "\n"


@pytest.fixture
def parsed(tmp_path):
    return lambda content, name="rows.csv": read(write(tmp_path / name, content))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", ", ", " , ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", "\n  \n")),
        '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
        '"' + CLEAN.replace(",", '", "').replace("\n", '"\n"')[:-1],
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Clicks,,\n,,\n" + CLEAN,
        "Exported,2024-01-31\nBy,Ann\n\n" + CLEAN,
        CLEAN.replace("1\n", "1,\n"),
        CLEAN.replace("\n", ",,\n"),
    ],
)
def test_spellings_of_one_table(parsed, content):
    assert parsed(content)[0] == CELLS


@pytest.mark.parametrize("labelled", [True, False])
def test_raw_criteo_has_no_header(parsed, labelled):
    cells, lines = parsed(CRITEO[0 if labelled else 2 :] * 2)
    assert lines == [1, 2]
    assert ("label" in cells) == labelled
    assert [cells[name][0] for name in ("I1", "I13", "C1", "C26")] == ["5", "-1", "68fd1e64", ""]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "8,1\n", ", line 5 has 2 cells, but the table has 3 columns"),
        (CLEAN + "\n\n8,1,0,9\n", ", line 7 has 4 cells"),
        ("a,b\n1,5\n2,6,7,8,9,10\n3,7\n", ", line 3 has 6 cells"),
        ("a;b\n999;1,5\n1.234;2\n", ", line 3, column 'a': '1.234' may group thousands"),
        (CLEAN + '"a\nb",1,0\n8\n', ", line 7 has 1 cell,"),
        (CLEAN + '"8,1,0\n9,1,0\n', ", line 5: a cell starts with a quote"),
        (CLEAN + '"8,1,0\n"9,1,0\n', ", line 5: a cell starts with a quote"),
        (CLEAN + "Total,,2\n", ", line 5 looks like a row of totals"),
        (CLEAN.encode() + "é,1,0\n".encode("latin-1"), ", line 5 is not UTF-8"),
        (CLEAN.encode("utf-16"), ", line 1 is not UTF-8"),
        ("a,A,click\n1,2,3\n", " has two columns named 'A'"),
        (",".join(map("c{}".format, range(4097))), " has 4,097 columns, and the limit is 4,096"),
        ("", " has no rows"),
        ("\n \n", " has no rows"),
        (b"PK\x03\x04....", " is a zip archive or a workbook"),
        (b"PAR1 and no more", " is damaged"),
    ],
    ids=lambda x: x[-24:],
)
def test_a_bad_file_is_named(parsed, content, message):
    with pytest.raises(ValueError, match=f"rows.csv{message}"):
        parsed(content)


def test_a_line_past_the_limit_is_refused_unread(parsed, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 40)
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 100)
    assert parsed(CLEAN + "a" * 95 + ",1,0\n")[1] == [2, 3, 4, 5]
    with pytest.raises(ValueError, match="line 5 is past the limit of 100"):
        parsed((CLEAN + "a" * 50_000).encode() + b"\xff")


CELL = st.text('ab ,;\t"\né', max_size=6).map(lambda cell: cell.strip().replace("é", "ß"))


@settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.lists(st.tuples(CELL, CELL, CELL), max_size=12), st.sampled_from(",;\t"), st.integers(40, 90)
)
def test_any_cells_come_back_wherever_blocks_end(parsed, monkeypatch, cells, separator, block):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", block)
    table = [dict(zip("xyz", row, strict=True)) for row in [("1", "2", "3")] * 6 + cells]
    found, lines = parsed(as_text(table, delimiter=separator, quoting=csv.QUOTE_MINIMAL))
    assert found == {name: [row[name] for row in table] for name in "xyz"}
    assert lines[-1] == 1 + len(table) + sum(
        "".join(row.values()).count("\n") for row in table[:-1]
    )


def test_total_may_be_a_category(parsed):
    assert parsed("brand,click\nShell,0\nTotal,1\n")[0]["brand"] == ["Shell", "Total"]


def test_a_stray_quote_inside_a_cell_is_text(parsed, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 40)
    cells, _ = parsed(CLEAN + '5" disk,1,0\n' + '"a\nb\nc",1,0\n' * 9)
    assert cells["user"][3:] == ['5" disk', *["a\nb\nc"] * 9]


def parquet_bytes():
    sink = pa.BufferOutputStream()
    parquet.write_table(pa.table(CELLS), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("content", [CLEAN.encode(), b"1 3:1\n0 4:1\n", parquet_bytes()], ids=len)
@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed(parsed, content, suffix, codec):
    packed = codec.compress(content)
    assert parsed(packed, f"rows.{suffix}") == parsed(packed, "ROWS") == parsed(content)
    for damaged in packed[:-9], packed[:12] + bytes(20) + packed[32:], content:
        with pytest.raises(ValueError, match=f"rows.{suffix} is damaged"):
            parsed(damaged, f"rows.{suffix}")


def test_parquet(parsed):
    assert parsed(parquet_bytes()) == (CELLS, [1, 2, 3])


@pytest.mark.parametrize("word", [b"name", b"cell"])
def test_parquet_whose_text_is_not_utf8(parsed, word):
    sink = pa.BufferOutputStream()
    parquet.write_table(pa.table({"name": ["cell"]}), sink, compression="none", store_schema=False)
    with pytest.raises(ValueError, match=r"rows\.parquet is damaged"):
        parsed(sink.getvalue().to_pybytes().replace(word, b"\xff" * 4), "rows.parquet")


@pytest.mark.parametrize("content", [CLEAN.encode(), parquet_bytes()], ids=["csv", "parquet"])
def test_a_pipe_loses_no_row(tmp_path, content):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=write, args=(tmp_path / "pipe", content))
    writer.start()
    assert read(tmp_path / "pipe")[0] == CELLS
    writer.join()
