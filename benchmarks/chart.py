"""The README's chart, from the CSV files in results/."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from tables import HEADLINE, read, speedup, where

from fastfm.models import MODELS

STEP = "Adagrad step"


def draw(path: Path) -> None:
    """Every model, so that the chart flatters none."""
    rows = [
        row
        for row in read("cuda") or read("cpu")
        if where(row) == HEADLINE and row["subject"] in MODELS and row["launch"] == "eager"
    ]
    steps, forwards = (
        {row["subject"]: speedup(row) for row in rows if row["mode"] == mode}
        for mode in (STEP, "forward")
    )
    names = sorted(steps, key=steps.__getitem__, reverse=True)
    figure = Figure((9, 2.6), layout="constrained")
    axes = figure.subplots()
    for shift, ratios, label, color in (
        (-0.22, steps, "training step", "#1f6fb2"),
        (0.22, forwards, "prediction", "#9cc7e8"),
    ):
        places = [i + shift for i in range(len(names))]
        bars = axes.bar(places, [ratios[name] for name in names], 0.44, label=label, color=color)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.axhline(1, color="grey", linewidth=0.8, linestyle="--", label="PyTorch", zorder=0)
    axes.set_xticks(range(len(names)), [MODELS[name].__name__ for name in names], fontsize=8)
    axes.set_title(
        "Times as fast as the faster of eager and compiled PyTorch\n"
        f"{HEADLINE} in float32, on {rows[0]['hardware']}",
        fontsize=9,
    )
    axes.margins(x=0.01, y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9)
    # The same figures then give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
