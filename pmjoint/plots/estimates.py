"""What a fit has estimated, and how fits compare."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from pmjoint.arguments import choose, require_positive
from pmjoint.errors import SpecError
from pmjoint.plots import style
from pmjoint.posterior import criteria
from pmjoint.posterior.fit import Fit
from pmjoint.posterior.summary import estimates
from pmjoint.prediction.population import baseline_hazard
from pmjoint.prediction.tidy import tidy


def forest(
    idata: xr.DataTree,
    terms: Any = None,
    *,
    per: Mapping[str, float] | None = None,
    prob: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Each cause's hazard ratios, as in ``pj.summary``, with their values in the margin.

    ``terms`` chooses and orders the rows. ``per={"age": 10}`` gives a term's ratio for so many units.
    """
    fit, per = Fit(idata), per or {}
    draws: dict[Any, np.ndarray] = {}
    for kind in "coef", "association":
        for k, hazard in enumerate(fit.design.hazards):
            labels = hazard.labels if kind == "coef" else hazard.association_labels
            for j, term in enumerate(labels):
                draws[term, k] = fit.values(f"{hazard.slug}_{kind}")[..., j]
    known = list(dict.fromkeys(term for term, _ in draws))
    terms = known if terms is None else [terms] if isinstance(terms, str) else list(terms)
    if not terms:
        raise SpecError("A forest plot needs at least one covariate or association.")
    for term in [*terms, *per]:
        choose("term", term, known)
        require_positive(f"per[{term!r}]", per.get(term, 1))

    causes = fit.design.spec.causes
    ax = style.panel(ax, (7.0, 1.4 + len(terms) * (0.14 + 0.19 * len(causes))))
    ax.axvline(1, color=style.GREY, linewidth=0.8)
    for k, cause in enumerate(causes):
        if not (own := {t: draws[t, k] * per.get(t, 1) for t in terms if (t, k) in draws}):
            continue
        table = np.exp(estimates(own, prob)[["mean", "lower", "upper"]])
        rows = np.array([terms.index(t) for t in own]) + 0.75 * ((k + 0.5) / len(causes) - 0.5)
        ax.hlines(rows, table["lower"], table["upper"], style.colour(k))
        ax.plot(table["mean"], rows, linestyle="none", label=style.plain(cause), **style.symbol(k))
        for row, values in zip(rows, table.to_numpy(), strict=True):
            text = "{} ({} to {})".format(*(f"{v:,.{2 * (v < 100)}f}" for v in values))
            ax.text(1.02, row, text, transform=ax.get_yaxis_transform(), va="center", size="small")
    style.label_rows(ax, [f"{t}, per {per[t]:g}" if t in per else t for t in terms])
    style.ratio_axis(ax)
    ax.set_xlabel(f"Hazard ratio ({100 * prob:g}% HDI)")
    style.legend(ax, below=True)
    return ax


def baseline_hazards(
    idata: xr.DataTree,
    times: Any = None,
    *,
    cumulative: bool = False,
    prob: float = 0.95,
    axes: Any = None,
) -> np.ndarray:
    """A panel for each cause, with the reference subject's hazard in each stratum."""
    hazards = baseline_hazard(idata, times, cumulative=cumulative).sortby("time")
    design = Fit(idata).design
    axes = style.panels(axes, 1, len(design.hazards))[0]
    for k, (ax, hazard) in enumerate(zip(axes, design.hazards, strict=True)):
        own = hazards.isel(cause=k)
        for index, stratum in enumerate(hazard.strata):
            table = tidy(own.sel(stratum=stratum), prob)
            style.band(ax, table["time"], table, index, style.plain(stratum))
        if hazard.strata:
            style.legend(ax, title=style.plain(hazard.spec.strata))
        else:
            table = tidy(own.isel(stratum=0, missing_dims="ignore"), prob)
            style.band(ax, table["time"], table, k)
        ax.set(title=style.plain(hazard.spec.cause), ylim=0)
        ax.set_xlabel(style.time_label(design.layout.time_unit))
    axes[0].set_ylabel("Cumulative baseline hazard" if cumulative else "Baseline hazard")
    return axes


def cause_probabilities(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """A stacked bar for each subject in a table from ``pj.cause_probabilities``."""
    if table.empty:
        raise SpecError("No subject has an unknown cause, so there is nothing to draw.")
    ax, table = style.panel(ax, (6.4, 3.2)), table.sort_values(list(table), ascending=False)
    tops, edges = table.cumsum(axis=1), np.arange(len(table) + 1) + 0.5
    for k, cause in enumerate(table):
        ax.stairs(
            tops[cause], edges, baseline=tops[cause] - table[cause], fill=True,
            color=style.colour(k), label=style.plain(cause),
        )  # fmt: skip
    if len(table) <= 50:
        ax.vlines(edges[1:-1], 0, 1, "white", linewidth=1)
        ax.set_xticks(edges[1:] - 0.5, map(style.plain, table.index), rotation=90, size="x-small")
    ax.set(xlim=edges[[0, -1]], ylim=(0, 1), ylabel="Posterior probability")
    ax.set_xlabel("Subjects with an unknown cause")
    style.legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def delta_waic(
    fits: Mapping[str, xr.DataTree],
    null: xr.DataTree,
    *,
    penalty: Literal["paper", "variance"] = "paper",
    ax: Axes | None = None,
) -> Axes:
    """Each named fit's ``pj.delta_waic`` against ``null``, by both scores, with ± 2 standard errors."""
    if isinstance(fits, xr.DataTree) or not isinstance(fits, Mapping) or not fits:
        raise SpecError('delta_waic takes a dict of fits, such as {"linear": a, "spline": b}.')
    tables = [criteria.delta_waic(fit, null, penalty=penalty) for fit in fits.values()]
    ax = style.panel(ax, (5.6, 1.2 + 0.5 * len(fits)))
    ax.axvline(0, color=style.GREY, linewidth=0.8)
    for index, score in enumerate(tables[0].index):
        delta, se = np.array([table.loc[score, ["delta", "se"]] for table in tables]).T
        rows = np.arange(len(fits)) + 0.3 * (index - 0.5)
        ax.hlines(rows, delta - 2 * se, delta + 2 * se, style.colour(index))
        ax.plot(delta, rows, linestyle="none", label=score.capitalize(), **style.symbol(index))
    style.label_rows(ax, fits)
    ax.set_xlabel("ΔWAIC ± 2 SE (higher is better)")
    style.legend(ax, below=True)
    return ax
