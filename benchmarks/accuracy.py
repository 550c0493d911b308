"""Test AUC of `fastfm train` with default options, beside a tuned logistic regression.

python benchmarks/accuracy.py FOLDER

FOLDER has criteo/sample.tsv.xz, avazu/sample.csv.xz and porto_seguro/sample.csv.xz.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fastfm.data.splits import PARTS, TEST, TRAINING, VALIDATION, split
from fastfm.distributed.ranks import Ranks
from fastfm.training.dataset import Plan
from fastfm.training.job import Paths, train_and_test

FILES = {
    "criteo": "criteo/sample.tsv.xz",
    "avazu": "avazu/sample.csv.xz",
    "porto_seguro": "porto_seguro/sample.csv.xz",
}
STRENGTHS = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0]


def usual_features(name: str, path: Path) -> tuple[pd.DataFrame, pd.Series, list[str]]:
    """As each set is usually prepared: features, labels, and the columns to one-hot encode."""
    if name == "criteo":
        table = pd.read_csv(path, sep="\t", header=None).rename(columns=str)
        counts = table.iloc[:, 1:14]
        table[counts.columns] = counts.where(counts <= 2, np.log(counts.clip(2)) ** 2 // 1 + 2)
        labels = table.pop("0")
    else:
        table = pd.read_csv(path).drop(columns="id")
        labels = table.pop("click" if name == "avazu" else "target")
    return table, labels, [c for c in table if name != "porto_seguro" or c.endswith("_cat")]


def logistic_aucs(name: str, folder: Path, seed: int) -> list[float]:
    """On our test rows: with our split; and with cross-validation over all other rows."""
    table, labels, categorical = usual_features(name, folder / FILES[name])
    parts = np.array(PARTS)[split(len(table), Plan.valid_share, Plan.test_share, seed)]
    is_test, parts = parts == TEST, parts[parts != TEST]
    one_hot = OneHotEncoder(handle_unknown="ignore"), categorical
    encoder = make_column_transformer(one_hot, remainder=StandardScaler())
    x, y = encoder.fit_transform(table[~is_test]), labels[~is_test]
    train, valid = (np.flatnonzero(parts == part) for part in (TRAINING, VALIDATION))
    found = []
    for folds, rows in ([(train, valid)], train), (3, np.arange(len(y))):
        model = LogisticRegression(max_iter=500)
        search = GridSearchCV(model, {"C": STRENGTHS}, scoring="roc_auc", cv=folds, refit=False)
        model.set_params(**search.fit(x, y).best_params_).fit(x[rows], y.iloc[rows])
        scores = model.decision_function(encoder.transform(table[is_test]))
        found.append(roc_auc_score(labels[is_test], scores))
    return found


def our_auc(name: str, folder: Path, seed: int, model: str) -> float:
    paths = Paths(folder / FILES[name])
    return train_and_test(paths, Plan(seed=seed), model, None, {}, Ranks()).test["auc"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", default="lr,fm,nfm,fifm")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default=",".join(FILES))
    options = parser.parse_args()
    models, seeds = options.models.split(","), range(options.seeds)
    print(f"| sample | same split | cross-validated | {' | '.join(models)} |")
    for name in options.only.split(","):
        rows = list(zip(*(logistic_aucs(name, options.folder, i) for i in seeds), strict=True))
        rows += [[our_auc(name, options.folder, seed, m) for seed in seeds] for m in models]
        print(f"| {name} | {' | '.join(f'{np.mean(row):.4f}' for row in rows)} |", flush=True)


if __name__ == "__main__":
    main()
