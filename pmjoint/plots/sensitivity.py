"""How estimates move with the priors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pmjoint.arguments import choose, require_count
from pmjoint.errors import SpecError
from pmjoint.plots import style
from pmjoint.workflows.sensitivity import REFERENCE, Sensitivity


def _chosen(result: Sensitivity, parameters: Any) -> list[str]:
    table = result.table
    if parameters is None:
        moves = table["shift"].abs().groupby(table["parameter"]).max()
        moves = moves[~moves.index.str.startswith("masking_odds")]
        parameters = moves.sort_values(ascending=False).index[:3].tolist()
    parameters = [parameters] if isinstance(parameters, str) else list(parameters)
    require_count("The number of parameters", len(parameters), 1, 12)
    for parameter in parameters:
        choose("parameter", parameter, table["parameter"].unique())
    return parameters


def masking_sensitivity(
    result: Sensitivity, parameters: str | Sequence[str] | None = None, *, axes: Any = None
) -> np.ndarray:
    """A panel for each parameter: its estimate and interval against the relative odds of masking."""
    if "odds" not in result.table:
        raise SpecError("This plot takes the result of pj.masking_sensitivity.")
    table, parameters = result.table.sort_values("odds"), _chosen(result, parameters)
    axes = style.panels(axes, 1, len(parameters))[0]
    for ax, parameter in zip(axes, parameters, strict=True):
        rows = table[table["parameter"] == parameter]
        style.band(ax, rows["odds"], rows, 0)
        ax.plot(rows["odds"], rows["mean"], linestyle="none", **style.symbol(0))
        ax.axvline(1, color=style.GREY, linewidth=0.8)
        style.ratio_axis(ax)
        ax.set_xticks(rows["odds"], [f"{odds:.3g}" for odds in rows["odds"]])
        ax.set_title(style.plain(parameter), size="medium")
        ax.set_xlabel(f"Relative odds that {style.plain(table.attrs['cause'])} is masked")
    return axes


def prior_sensitivity(
    result: Sensitivity, parameters: str | Sequence[str] | None = None, *, axes: Any = None
) -> np.ndarray:
    """A panel for each parameter with its interval under each prior; the band is the reference's.

    By default it shows the three parameters that move the most.
    """
    table, parameters = result.table, _chosen(result, parameters)
    priors, axes = list(result.fits), style.panels(axes, 1, len(parameters))[0]
    for ax, parameter in zip(axes, parameters, strict=True):
        rows = table[table["parameter"] == parameter].set_index("prior").reindex(priors)
        if REFERENCE in priors:
            ax.axvspan(*rows.loc[REFERENCE, ["lower", "upper"]], color=style.GREY, alpha=0.15, lw=0)
        ax.hlines(range(len(priors)), rows["lower"], rows["upper"], style.colour(0))
        ax.plot(rows["mean"], range(len(priors)), linestyle="none", **style.symbol(0))
        style.label_rows(ax, priors if ax is axes[0] else [""] * len(priors))
        ax.set_xlabel(style.plain(parameter))
        ax.locator_params(axis="x", nbins=5)
    return axes
