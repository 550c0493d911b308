import bz2
import gzip
import lzma

import pytest
import torch

from fastfm.data import libsvm
from fastfm.data.libsvm import read_libsvm
from fastfm.data.samples import Samples
from fastfm.data.synthetic import synthetic_clicks
from fastfm.data.vocabulary import Vocabulary

CLEAN = "1 7:1 3:0.5\n-1\n1 0:-2 9007199254740993:1 7:1000\n"


def read(tmp_path, content, name="rows.libfm"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_libsvm(path)


def assert_is_clean(samples):
    assert samples.labels.tolist() == [1, -1, 1]
    assert samples.offsets.tolist() == [0, 2, 2, 5]
    assert samples.ids.tolist() == [7, 3, 0, 9007199254740993, 7]
    assert samples.values.tolist() == [1, 0.5, -2, 1, 1000]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "  ").replace("\n", " \n \n "),
        "# a title\n" + CLEAN.replace("\n", " # 5:5\n"),
        "+1 qid:4 007:1.0 3:.5\n-1.0 qid:4\n1e0 qid:5 0:-2. 9007199254740993:+1 7:1E+3\n",
    ],
)
def test_spellings_of_one_file(tmp_path, text):
    assert_is_clean(read(tmp_path, text))


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed(tmp_path, suffix, codec):
    packed = codec.compress(CLEAN.encode())
    assert_is_clean(read(tmp_path, packed, f"rows.{suffix}"))
    assert_is_clean(read(tmp_path, packed, "ROWS"))
    for damaged in packed[:-9], packed[:12] + bytes(20) + packed[32:], CLEAN:
        with pytest.raises(ValueError, match=f"rows.{suffix} is damaged"):
            read(tmp_path, damaged, f"rows.{suffix}")


def test_chunks_join_and_keep_count_of_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(libsvm, "CHUNK_CHARACTERS", 1)
    assert_is_clean(read(tmp_path, "# only a comment\n" + CLEAN))
    with pytest.raises(ValueError, match="line 4"):
        read(tmp_path, CLEAN + "1 x\n")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("label,user,item", "not a numeric label"),
        ("3:1 4:1", "not a numeric label"),
        ("nan 3:1", "not a numeric label"),
        ("1e999 3:1", "too large"),
        ("1 3:1e999", "too large"),
        ("1 3:1 4", "'4' is not id:value"),
        ("1 -3:1", "not id:value"),
        ("1 3:nan", "not id:value"),
        ("1 3:0,5", "not id:value"),
        ("1 " + "9" * 20 + ":1", "not id:value"),
        ("1 0:3:1", "libFFM"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(ValueError, match=f"rows.libfm, line 5: .*{cause}"):
        read(tmp_path, f"{CLEAN}\n{line}\n{CLEAN}")


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "no rows"), ("\n# nothing\n", "no rows"), (CLEAN.encode("utf-16"), "not UTF-8")],
)
def test_a_bad_file_is_named(tmp_path, content, cause):
    with pytest.raises(ValueError, match=f"rows.libfm .*{cause}"):
        read(tmp_path, content)


def test_take_keeps_ragged_rows_whole(tmp_path):
    taken = read(tmp_path, CLEAN).take(torch.tensor([2, 1, 0, 1]))
    assert taken.labels.tolist() == [1, -1, 1, -1]
    assert taken.offsets.tolist() == [0, 3, 3, 5, 5]
    assert taken.values.tolist() == [-2, 1, 1000, 1, 0.5]


def test_split_loses_and_repeats_nothing():
    rows = torch.arange(10)
    rest, held = Samples(rows[:, None], None, None, rows).split(0.2, torch.Generator())
    assert len(held) == 2
    assert sorted([*rest.labels.tolist(), *held.labels.tolist()]) == rows.tolist()


def test_vocabulary_is_compact_scaled_and_drops_unseen_features(tmp_path):
    vocabulary = Vocabulary(read(tmp_path, CLEAN))
    samples = read(tmp_path, "1 7:500 5:1\n1 3:1 9007199254740994:1\n")
    encoded = vocabulary.encode(samples)
    assert vocabulary.unseen_share(samples) == 0.5
    assert len(vocabulary) == 4
    assert encoded.offsets is None
    assert encoded.ids[:, 0].tolist() == [2, 1]
    assert encoded.values.tolist() == [[0.5, 0], [2, 0]]


def test_synthetic_log_is_seeded():
    first, again, other = (synthetic_clicks(500, seed) for seed in (1, 1, 2))
    assert torch.equal(first.ids, again.ids)
    assert torch.equal(first.labels, again.labels)
    assert not torch.equal(first.labels, other.labels)
