import pytest
from data_cases import read, write

from fastfm.data import text
from fastfm.data.rows import FIELDS, IDS, LABEL, VALUES

CLEAN = "1 7:1 3:0.5\n-1\n1 0:-2 9007199254740993:1 7:1000\n"
CELLS = {
    IDS: [[7, 3], [], [0, 9007199254740993, 7]],
    VALUES: [[1, 0.5], [], [-2, 1, 1000]],
    LABEL: [1, -1, 1],
}


@pytest.fixture
def parsed(tmp_path):
    return lambda content: read(write(tmp_path / "rows.libfm", content))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "  ").replace("\n", " \n \n "),
        "# a title, café\n" + CLEAN.replace("\n", " # 5:5\n"),
        "+1 qid:4 007:1.0 3:.5\n-1.0 qid:4\n1e0 qid:5 0:-2. 9007199254740993:+1 7:1E+3\n",
    ],
)
def test_spellings_of_one_file(parsed, content):
    assert parsed(content)[0] == CELLS


def test_the_first_rows_may_have_no_features(parsed):
    assert parsed("0\n\n1 # none\n" + CLEAN)[1] == [1, 3, 4, 5, 6]


def test_rows_to_score_need_no_label(parsed):
    cells, _ = parsed("3:1 4:2\n5:1\n")
    assert cells[IDS] == [[3, 4], [5]]
    assert str(cells[LABEL]) == "[nan, nan]"


def test_libffm(parsed):
    cells, _ = parsed("1 0:7:1 2:3:0.5 # a comment\n0\n")
    assert cells == {FIELDS: [[0, 2], []], IDS: [[7, 3], []], VALUES: [[1, 0.5], []], LABEL: [1, 0]}
    with pytest.raises(ValueError, match="line 2, column 2: '7:1' is not field:id:value"):
        parsed("1 0:7:1\n1 7:1\n")


def test_blocks_join_and_keep_count_of_lines(parsed, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 8)
    assert parsed("#\n\n" + CLEAN) == (CELLS, [3, 4, 5])
    with pytest.raises(ValueError, match="line 4"):
        parsed(CLEAN + "1 x\n")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("label,user,item", "1: .* not a numeric label"),
        ("1e999x 3:1", "1: .* not a numeric label"),
        ("1 3:1e999", "2: .* too large"),
        ("1 3:1 4", "3: '4' is not id:value"),
        ("1 " + "9" * 20 + ":1", "2: .* too large"),
        ("1 " + "9" * 5000 + ":1", "2: .* too large"),
        *(
            (f"1 {entry} 4:1", "2: .* not id:value")
            for entry in ("-3:1", "3:nan", "3:0,5", "0:3:1", "3:", ":3", ":", "a:1", '"3":1')
        ),
    ],
    ids=lambda x: x[:20],
)
def test_a_bad_line_is_named(parsed, line, cause):
    with pytest.raises(ValueError, match=f"rows.libfm, line 5, column {cause}"):
        parsed(f"{CLEAN}\n{line}\n{CLEAN}")
