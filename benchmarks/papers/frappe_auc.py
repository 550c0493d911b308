"""Test AUC on Frappe, beside the BARS benchmark's. The validation file alone chooses the settings.

python benchmarks/papers/frappe_auc.py TRAIN VALID TEST
"""

from collections.abc import Sequence
from dataclasses import replace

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
# Batch norm undoes the shrinking of an MLP's input, so those models bear a far stronger L2.
SHALLOW = [{}, {"l2": 2e-5}, {"l2": 1e-4}]
DEEP = [{}, {"lr": 0.003, "l2": 1e-3}, {"lr": 0.001, "l2": 0.05}]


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
        tried = [(model, recipe.changed(None, {}, **settings)) for settings in grid]
        trials = entries_of(replace(paths, test=None), tried, [0], options)
        scores = [0 if trial.failure else trial.runs[0].valid["auc"] or 0 for trial in trials]
        chosen = scores.index(max(scores))
        (entry,) = entries_of(paths, [tried[chosen]], range(options.seeds), options)
        if entry.failure:
            print(f"| {model} | failed: {entry.failure} |")
            continue
        aucs = entry.over_seeds("auc")
        settings = " ".join(f"--{name} {x:g}" for name, x in grid[chosen].items()) or "defaults"
        cells = [model, settings, f"{scores[chosen]:.4f}", ", ".join(f"{x:.4f}" for x in aucs)]
        cells += [f"{aucs.mean():.4f}", str(PUBLISHED.get(model) or "")]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    run(main)
