"""Discrimination and calibration."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pmjoint.plots import style


def roc(table: pd.DataFrame, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """A curve for each cause in a table from ``pj.roc``. To compare models, draw each on the same
    axes with its own ``label``."""
    ax, first = _square(ax)
    for index, (cause, rows) in enumerate(table.groupby("cause", sort=False), first):
        false, true = 1 - rows["specificity"], rows["sensitivity"]
        text = f"{_name(label, cause)} (AUC {np.trapezoid(true, false):.2f})"
        ax.plot(false, true, label=text, **style.line(index))
    ax.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01), xlabel="1 − specificity", ylabel="Sensitivity")
    style.legend(ax, loc="lower right")
    return ax


def calibration(table: pd.DataFrame, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Observed against predicted risk, from ``pj.calibration``. ``label`` is as for `roc`."""
    ax, first = _square(ax)
    for index, (cause, rows) in enumerate(table.groupby("cause", sort=False), first):
        ax.vlines(rows["predicted"], rows["lower"], rows["upper"], style.colour(index), linewidth=1)
        look: dict = style.symbol(index) | {"linestyle": "none", "clip_on": False}
        ax.plot(rows["predicted"], rows["observed"], label=_name(label, cause), **look)
    top = 1.05 * table[["predicted", "observed", "upper"]].max(axis=None)
    top = min(max(top, ax.get_xlim()[1] if first else 0), 1)
    ax.set(xlim=(0, top), ylim=(0, top), xlabel="Predicted risk", ylabel="Observed incidence")
    style.legend(ax, loc="lower right")
    return ax


def _square(ax: Axes | None) -> tuple[Axes, int]:
    """Axes with a diagonal, and how many curves they already have."""
    ax = style.panel(ax, (3.8, 3.8))
    drawn = len(ax.get_legend_handles_labels()[1])
    if not drawn:
        ax.plot([0, 1], [0, 1], color=style.GREY, linewidth=0.8, linestyle=":")
    ax.set_aspect("equal")
    return ax, drawn


def _name(label: str | None, cause: object) -> str:
    return style.plain(cause if label is None else f"{label}: {cause}")
