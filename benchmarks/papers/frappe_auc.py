"""Test AUC on Frappe, beside the BARS benchmark's. The validation file alone chooses the settings.

python benchmarks/papers/frappe_auc.py TRAIN VALID TEST
"""

from collections.abc import Sequence

import numpy as np
from common import entries_of, parser_for, run

from fastfm.training.job import Paths
from fastfm.training.recipes import RECIPES

PUBLISHED = {
    "lr": 0.9356,
    "fm": 0.9671,
    "afm": 0.9697,
    "nfm": 0.9804,
    "dcn": 0.9839,
    "widedeep": 0.9841,
    "deepfm": 0.9842,
    "fifm": None,
}
# Each is a dim, the model's options, and the trainer's settings. Batch norm undoes the shrinking
# of an MLP's input, so the deep models bear a far stronger L2.
SHALLOW = [(16, {}, {}), (16, {}, {"l2": 2e-5}), (16, {}, {"l2": 1e-4}), (32, {}, {"l2": 1e-4})]
DEEP = [
    (16, {}, {"lr": 0.003, "l2": 1e-3}),
    (16, {}, {"lr": 0.001, "l2": 0.05}),
    (16, {"hidden": [256, 256], "dropout": 0.3}, {"lr": 0.001, "l2": 0.05}),
]


def main(arguments: Sequence[str]) -> None:
    parser = parser_for(__doc__, "train", "valid", "test")
    parser.add_argument("--models", nargs="+", choices=RECIPES, default=list(PUBLISHED))
    options = parser.parse_args(arguments)
    paths = Paths(options.train, options.valid, options.test)
    print("| model | chosen settings | validation | test, each seed | test mean | published |")
    print("|---|---|--:|--:|--:|--:|")
    for model in options.models:
        recipe = RECIPES[model]
        grid = DEEP if recipe.options.get("batch_norm") and recipe.uses_fields else SHALLOW
        tried = [(model, recipe.changed(dim, built, **settings)) for dim, built, settings in grid]
        trials = entries_of(paths, tried, [0], options)
        scores = [0 if trial.failure else trial.runs[0].valid["auc"] or 0 for trial in trials]
        chosen = scores.index(max(scores))
        entries = (
            trials[chosen],
            *entries_of(paths, [tried[chosen]], range(1, options.seeds), options),
        )
        if failure := next((entry.failure for entry in entries if entry.failure), None):
            print(f"| {model} | failed: {failure} |")
            continue
        aucs = np.concatenate([entry.over_seeds("auc") for entry in entries])
        dim, built, settings = grid[chosen]
        named = ({"dim": dim} if trials[chosen].dim else {}) | built | settings
        cells = [model, ", ".join(f"{name} {x}" for name, x in named.items()) or "defaults"]
        cells += [f"{scores[chosen]:.4f}", ", ".join(f"{x:.4f}" for x in aucs)]
        cells += [f"{aucs.mean():.4f}", str(PUBLISHED.get(model) or "")]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    run(main)
