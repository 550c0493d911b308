"""The three tables of the FIFM paper (Liao, Zou and Hu), and FIFM with one channel at a time.

python benchmarks/papers/fifm.py CRITEO_FILE --dim 16
python benchmarks/papers/fifm.py AVAZU_FILE --dim 40
"""

from collections.abc import Sequence

from common import entries_of, parser_for, positive, run

from fastfm.models import MODELS
from fastfm.training.job import Paths
from fastfm.training.recipes import RECIPES, Recipe, Settings
from fastfm.training.report import as_text

# The paper states no L2, batch size or rule for stopping, so the last two are the trainer's.
PAPER = Settings(lr=0.1, epoch_decay=0.9, lr_decay=1.0, l2=0.0)
PAPER_MLP = {"hidden": [512, 512], "dropout": 0.5}
DEEP = "widedeep", "deepfm", "dcn", "deepfifm"
SIZES = range(8, 49, 8)
ONE_CHANNEL = {"fifm, bit-wise only": "bit", "fifm, vector-wise only": "vector"}


def recipe_of(title: str, dim: int, as_in_paper: bool) -> Recipe:
    model = title if title in MODELS else "fifm"
    options = {"channels": [ONE_CHANNEL[title]]} if title in ONE_CHANNEL else {}
    if not as_in_paper:
        return RECIPES[model].changed(dim, options)
    return Recipe(model, PAPER_MLP if model in (*DEEP, "ifm") else options, PAPER, dim)


def main(arguments: Sequence[str]) -> None:
    parser = parser_for(__doc__, "file")
    parser.add_argument("--dim", type=positive, default=16, help="(default: 16)")
    parser.add_argument(
        "--recipe",
        choices=("paper", "default"),
        default="paper",
        help="the paper's settings, or those of fastfm train (default: paper)",
    )
    options = parser.parse_args(arguments)
    tables = {
        "Shallow models": [(name, options.dim) for name in ("lr", "fm", "afm", "ifm", "fifm")],
        "Deep models": [(name, options.dim) for name in DEEP],
        "Embedding size": [("fifm", dim) for dim in SIZES],
        "Channels": [(title, options.dim) for title in ("fifm", *ONE_CHANNEL)],
    }
    rows = list(dict.fromkeys(row for table in tables.values() for row in table))
    candidates = [(title, recipe_of(title, dim, options.recipe == "paper")) for title, dim in rows]
    found = entries_of(Paths(options.file), candidates, range(options.seeds), options)
    for heading, table in tables.items():
        print(f"{heading}\n\n{as_text([found[rows.index(row)] for row in table])}\n")


if __name__ == "__main__":
    run(main)
