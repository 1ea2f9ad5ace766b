"""How estimates move with the priors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pmjoint.components.base import choose, require_count
from pmjoint.plots import style
from pmjoint.workflows.sensitivity import REFERENCE, Sensitivity


def prior_sensitivity(
    result: Sensitivity, parameters: str | Sequence[str] | None = None, *, axes: Any = None
) -> np.ndarray:
    """A panel for each parameter with its interval under each prior; the band is the reference's.

    By default it shows the three parameters that move the most.
    """
    table = result.table
    if parameters is None:
        moves = table["shift"].abs().groupby(table["parameter"]).max()
        parameters = moves.sort_values(ascending=False).index[:3].tolist()
    parameters = [parameters] if isinstance(parameters, str) else list(parameters)
    require_count("The number of parameters", len(parameters), 1, 12)
    priors, axes = list(result.fits), style.panels(axes, 1, len(parameters))[0]
    for ax, parameter in zip(axes, parameters, strict=True):
        choose("parameter", parameter, table["parameter"].unique())
        rows = table[table["parameter"] == parameter].set_index("prior").reindex(priors)
        if REFERENCE in priors:
            ax.axvspan(*rows.loc[REFERENCE, ["lower", "upper"]], color=style.GREY, alpha=0.15, lw=0)
        ax.hlines(range(len(priors)), rows["lower"], rows["upper"], style.colour(0))
        ax.plot(rows["mean"], range(len(priors)), linestyle="none", **style.symbol(0))
        style.label_rows(ax, priors if ax is axes[0] else [""] * len(priors))
        ax.set_xlabel(style.plain(parameter))
        ax.locator_params(axis="x", nbins=5)
    return axes
