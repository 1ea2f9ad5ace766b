"""What the figures share. Nothing here changes matplotlib's global settings."""

from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from pmjoint.errors import SpecError

GREY = "0.45"
# Okabe and Ito's colours, which survive colour blindness; the dashes survive grey print.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_SYMBOLS = "os^Dv"


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def line(index: int) -> dict[str, Any]:
    return {"color": colour(index), "linestyle": _DASHES[index % len(_DASHES)]}


def symbol(index: int) -> dict[str, Any]:
    return {"color": colour(index), "marker": _SYMBOLS[index % len(_SYMBOLS)], "markersize": 5}


def plain(label: Any) -> str:
    """A user's label, safe from mathtext and from the legend's hiding of a leading underscore."""
    text = str(label).replace("$", r"\$") if plt.rcParams["text.parse_math"] else str(label)
    return " " * text.startswith("_") + text


def time_label(unit: str | None) -> str:
    return f"Time ({plain(unit)})" if unit else "Time"


def panels(
    axes: Any, rows: int, columns: int, size: tuple[float, float] = (3.6, 3.0), **sharing: Any
) -> np.ndarray:
    """The given axes or new ones, as (row, column). ``size`` is one panel's, in inches."""
    if axes is None:
        figsize = (size[0] * columns, size[1] * rows)
        axes = plt.subplots(rows, columns, figsize=figsize, layout="constrained", **sharing)[1]
    grid = np.asarray(axes, object)
    if grid.size != rows * columns or not all(isinstance(ax, Axes) for ax in grid.flat):
        raise SpecError(
            f"This figure needs {rows * columns} axes: plt.subplots({rows}, {columns})."
        )
    for ax in grid.flat:
        ax.spines[["top", "right"]].set_visible(False)
    return grid.reshape(rows, columns)


def panel(ax: Axes | None, size: tuple[float, float] = (4.8, 3.4)) -> Axes:
    return panels(ax, 1, 1, size)[0, 0]


def band(ax: Axes, x: Any, table: Any, index: int, label: str | None = None) -> None:
    """A table's ``mean`` as a line, between its ``lower`` and ``upper``."""
    ax.fill_between(x, table["lower"], table["upper"], color=colour(index), alpha=0.18, linewidth=0)
    ax.plot(x, table["mean"], label=label, **line(index))


def legend(ax: Axes, below: bool = False, **options: Any) -> None:
    if below:  # under the x label, which leaves the top free for the user's title
        options |= {
            "loc": "upper center",
            "bbox_to_anchor": (0.5, 0),
            "ncols": 3,
            "borderaxespad": 4,
        }
    ax.legend(frameon=False, fontsize="small", **options)


def label_rows(ax: Axes, labels: Iterable[Any]) -> None:
    """Rows 0, 1, ... from the top down."""
    texts = [plain(label) for label in labels]
    ax.set_yticks(range(len(texts)), texts)
    ax.set_ylim(len(texts) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)


def ratio_axis(ax: Axes) -> None:
    """A log x axis with plain numbers, whatever its range."""
    ax.set_xscale("log")
    decades = np.ptp(np.log10(ax.get_xlim()))
    steps = (1, 2, 5) if decades < 2.5 else (1,)
    ax.xaxis.set_major_locator(
        MaxNLocator(5) if decades < 1 else LogLocator(subs=steps, numticks=5)
    )
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    ax.xaxis.set_minor_formatter(NullFormatter())
