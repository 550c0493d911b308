"""Damaged files give ids inside the table, or an error that the command line can show."""

import gzip
import io
from dataclasses import replace
from functools import cache
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from data_cases import ALL_ROWS, as_text, clicks, write
from pyarrow import parquet
from random_cases import random_runs, size

from fastfm.data.files import open_file
from fastfm.data.splits import TRAINING
from fastfm.training.coding import Roles, find_label
from fastfm.training.dataset import prepare
from fastfm.training.predictor import Predictor

PIECES = [
    *(bytes([byte]) for byte in b"\0\n\r\t ,;:|\"'#-+.e0\x80\xff"),
    *(b"\r\n", b"\n\n", b'""', b"\xef\xbb\xbf", b"\xff\xfe", b"qid:1 ", b"sep=;\n", b"Total"),
    *(b"nan", b"inf", b"-inf", b"1e999", b"1e38", b"1e-999", b"4294967296", b"9" * 25, b"true"),
    *(b"31.01.2024", b"2024-13-45", b"1,5", "½€٣\u2028".encode(), b"x" * 3000),
]


@cache
def clean_files():
    table = clicks(40)
    sparse = [(row["click"], row["site"], row["id"] % 5, row["price"] or 1) for row in table]
    parquet.write_table(pa.Table.from_pylist(table), packed := io.BytesIO(), compression="none")
    texts = {
        "csv": as_text(table),
        "tsv": as_text(table, delimiter="\t"),
        "criteo": "".join(
            f"{y}\t" + f"{a}\t" * 13 + f"a{b:07}\t" * 25 + "\n" for y, a, b, _ in sparse
        ),
        "libsvm": "".join(f"{y} {a}:1 {10 + b}:{x}\n" for y, a, b, x in sparse),
        "libffm": "".join(f"{y} 0:{a}:1 1:{10 + b}:{x}\n" for y, a, b, x in sparse),
    }
    files = {name: text.encode() for name, text in texts.items()}
    return files | {"parquet": packed.getvalue(), "gz": gzip.compress(files["csv"], mtime=0)}


def damaged(rng, content):
    content = bytearray(content)
    for _ in range(size(rng, 1, 12)):
        at, other = (size(rng, 0, len(content)) for _ in range(2))
        at = rng.choice([at, len(content) - at, rng.randint(0, len(content))])
        piece = rng.choice([rng.choice(PIECES)] * 3 + [rng.randbytes(1), content[other:][:99], b""])
        content[at : at + rng.choice([0, len(piece), len(piece), size(rng, 1, 50)])] = piece
    return bytes(content)


def encoded(path):
    with open_file(path) as source:
        plan = replace(ALL_ROWS, roles=Roles(find_label(source, None, None)))
        return prepare({TRAINING: source}, plan)


def assert_sound(samples, encoder):
    assert ((samples.ids >= 0) & (samples.ids < encoder.rows)).all()
    assert samples.labels.isfinite().all()
    assert samples.values is None or samples.values.isfinite().all()
    assert samples.offsets is None or (samples.offsets.diff() >= 0).all()


def refusal(action):
    try:
        action()
    except (OSError, ValueError) as error:
        return error
    return None


@pytest.mark.parametrize("form", clean_files())
@random_runs(15)
def test_damaged_data(tmp_path, form, rng):
    clean = clean_files()[form]
    coding = encoded(write(tmp_path / "clean", clean)).coding
    path = write(tmp_path / "damaged", damaged(rng, clean))

    def train():
        dataset = encoded(path)
        assert_sound(dataset.parts[TRAINING], dataset.coding.encoder)

    def predict():
        with open_file(path) as source:
            for rows in coding.read(source, Roles()):
                assert_sound(coding.encode(rows, Roles()), coding.encoder)

    for error in filter(None, map(refusal, (train, predict))):
        # A subclass is a library's own error, in its own words.
        assert type(error) is ValueError, repr(error)
        assert "\n" not in str(error)
        assert len(str(error)) < 1000


@random_runs(40)
def test_a_damaged_model_file_is_refused_or_loads_the_same(tmp_path, rng):
    stored = rng.choice(sorted(Path(__file__).parents[1].glob("training/stored/*.safetensors")))
    path = write(tmp_path / "model", damaged(rng, stored.read_bytes()))
    if error := refusal(lambda: Predictor.load(path)):
        assert str(error).startswith(str(path))
    else:
        loaded, original = (Predictor.load(file).model.state_dict() for file in (path, stored))
        torch.testing.assert_close(loaded, original, rtol=0, atol=0)
