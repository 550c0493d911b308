"""The pictures: a run's learning curve and field importance, and a comparison of models."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from fastfm.training.metrics import TITLES
from fastfm.training.schedule import Progress
from fastfm.training.standings import Entry
from fastfm.training.storage import replacing

FORMATS = ".png", ".svg", ".pdf"
MOST_FIELDS = 30


def check(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{path}: a plot's name must end in {', '.join(FORMATS)}")
    if find_spec("matplotlib") is None:
        raise ValueError("plots need matplotlib: pip install matplotlib")


def draw(path: Path, progress: Progress, importance: dict[str, float]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure((13 if importance else 7, 6), layout="constrained")
    panels = figure.subplot_mosaic(
        [[name, "fields"] if importance else [name] for name in ("loss", "metric")]
    )
    epochs = range(1, progress.epochs + 1)
    loss, metric = panels["loss"], panels["metric"]
    loss.plot(epochs, progress.losses, ".-", label="training")
    for name in progress.valid[0]:
        values = [metrics[name] for metrics in progress.valid]
        panel = loss if name == "logloss" else metric
        panel.plot(epochs, values, ".-", label=f"validation {TITLES[name]}")  # type: ignore[arg-type]
    loss.set(title="Learning curve", ylabel="loss")
    metric.set(xlabel="epoch")
    for panel in loss, metric:
        if progress.first_round:
            panel.axvline(progress.first_round + 0.5, color="lightgrey", label="second round")
        panel.axvline(progress.best_epoch, color="grey", linestyle=":", label="kept epoch")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.legend()

    if importance:
        names = sorted(importance, key=importance.__getitem__)[-MOST_FIELDS:]
        places, fields = range(len(names)), panels["fields"]
        fields.barh(places, [importance[name] for name in names])
        # A $ in a column's name is no formula.
        fields.set_yticks(places, [" ".join(name.split())[:40] for name in names], parse_math=False)
        fields.set(title="Field importance", xlabel="rise in validation loss when it is shuffled")
    _save(figure, path)


def draw_comparison(path: Path, entries: Sequence[Entry], metric: str) -> None:
    """The ranking metric first, with a dot for each seed."""
    from matplotlib.figure import Figure

    first, places = entries[0].runs[0], range(len(entries))
    metrics = [metric] + ["logloss"] * (metric == "auc")
    figure = Figure((3.5 * len(metrics) + 7, 1.5 + 0.35 * len(entries)), layout="constrained")
    *panels, sizes, times = figure.subplots(1, len(metrics) + 2, sharey=True)
    for panel, name in zip(panels, metrics, strict=True):
        found = [entry.over_seeds(name) for entry in entries]
        panel.plot(found, places, ".", color="grey", alpha=0.6)
        panel.plot([seeds.mean() for seeds in found], places, "|", markersize=14, markeredgewidth=3)
        panel.set(title=f"{first.part} {TITLES[name]}", xlabel="each seed, and their mean")
        panel.locator_params("x", nbins=4)
        panel.grid(axis="y", alpha=0.3)
    sizes.barh(places, [entry.runs[0].parameters for entry in entries], log=True)
    sizes.set(title="parameters")
    times.barh(places, [fmean(run.seconds for run in entry.runs) for entry in entries])
    times.set(title="seconds of training")
    panels[0].set_yticks(places, [entry.name for entry in entries])
    panels[0].invert_yaxis()
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    with replacing(path) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(partial, format=path.suffix.lower()[1:])
