"""NFM with the sum head on Porto Seguro, by normalised Gini, beside a learned head, FM and LR.

python benchmarks/papers/nfm_porto_seguro.py FILE
"""

from collections.abc import Sequence

from common import entries_of, parser_for, run

from fastfm.training.job import Paths
from fastfm.training.recipes import RECIPES, Recipe
from fastfm.training.standings import summarise

DIM, HIDDEN = 8, [32, 32]
CANDIDATES = [
    ("nfm, sum head", Recipe("nfm", {"hidden": HIDDEN, "head": "sum"}, dim=DIM)),
    ("nfm, learned head", Recipe("nfm", {"hidden": HIDDEN}, dim=DIM)),
    *((name, RECIPES[name].changed(DIM, {})) for name in ("fm", "lr")),
]


def main(arguments: Sequence[str]) -> None:
    options = parser_for(__doc__, "file").parse_args(arguments)
    entries = entries_of(Paths(options.file), CANDIDATES, range(options.seeds), options)
    for row in summarise(entries):
        if row.get("auc") is None:
            print(f"{row['model']:<19}{row['failure'] or 'the test rows have one label'}")
            continue
        # With two labels, the normalised Gini is 2 AUC - 1.
        spread = f" +- {2 * row['auc_spread']:.4f}" if options.seeds > 1 else ""
        print(f"{row['model']:<19}test Gini {2 * row['auc'] - 1:.4f}{spread}  {row['standing']}")


if __name__ == "__main__":
    run(main)
