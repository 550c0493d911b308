"""Small files and tables for the tests of readers, encoders and the trainer."""

import csv
import io
import random
from dataclasses import replace

import pyarrow as pa

from fastfm.data.encoder import Choices
from fastfm.data.files import open_file
from fastfm.data.frames import from_columns
from fastfm.data.splits import TRAINING
from fastfm.training.coding import Roles
from fastfm.training.dataset import Plan, prepare

ALL_ROWS = Plan(Roles("y"), valid_share=0, test_share=0)
GENRES = "Action", "Comedy", "Drama", "Noël"


def clicks(rows=400, seed=0, users=range(8)):
    """A user clicks if their parity is the site's. The other columns are of every kind."""
    rng = random.Random(seed)
    table = []
    for row in range(rows):
        user, site = rng.choice(users), rng.randrange(4)
        table.append(
            {
                "id": row,
                "user": f"u{user}",
                "site": site,
                "price": round(rng.lognormvariate(0, 2), 2) if rng.random() < 0.9 else None,
                "country": rng.choice(["DE", "NA", "US", None]),
                "genres": "|".join(rng.sample(GENRES, rng.randrange(3))),
                "click": int(user % 2 == site % 2),
            }
        )
    return table


def as_text(table, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, table[0], lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(table)
    return text.getvalue()


def write(path, content):
    """Bytes, text, or rows as dicts."""
    content = as_text(content) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path):
    """{column: its cells}, and each row's line."""
    cells, lines = {}, []
    with open_file(path) as source:
        for rows in source.read(source.columns):
            lines += rows.lines.tolist()
            for name, column in rows.columns.items():
                cells.setdefault(name, []).extend(column.to_pylist())
    return cells, lines


def source_of(**columns):
    return from_columns("X", list(columns), [pa.array(cells) for cells in columns.values()])


def fitted(cells, name="a", **choices):
    """The encoder of one column, with all rows to train on."""
    source = source_of(**{name: cells, "y": [i % 2 for i in range(len(cells))]})
    return prepare({TRAINING: source}, replace(ALL_ROWS, choices=Choices(**choices))).coding.encoder


def encoded(encoder, cells):
    """That column's ids."""
    name = encoder.fields[0]
    return encoder.encode(next(source_of(**{name: cells}).read([name]))).ids.flatten().tolist()
