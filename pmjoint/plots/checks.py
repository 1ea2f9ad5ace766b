"""Predictive checks and residuals."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from scipy.special import gammaincinv, ndtri

from pmjoint.plots import style

_RASTER = 5_000  # more points than this would bloat a vector file


def incidence_check(check: xr.Dataset, *, axes: Any = None) -> np.ndarray:
    """A panel for each cause of ``pj.check_incidence``."""
    axes = style.panels(axes, 1, check.sizes["cause"])[0]
    for index, ax in enumerate(axes):
        one = check.isel(cause=index)
        style.band(ax, one["time"], one, index, f"Model, {100 * check.prob:g}% band")
        ax.plot(one["time"], one["observed"], "k", drawstyle="steps-post", label="Aalen-Johansen")
        ax.set(title=style.plain(one["cause"].item()), xlabel=style.time_label(check.time_unit))
        ax.set_ylim(bottom=0)
        style.legend(ax, loc="upper left")
    start = check.attrs.get("start", 0)
    given = f"\nif event-free at {start:g}" if start else ""
    axes[0].set_ylabel(f"Cumulative incidence{given}")
    return axes


def marker_check(check: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The percentiles of ``pj.check_marker``: the data's as points, the model's as lines in bands."""
    ax = style.panel(ax)
    for index, quantile in enumerate(check["quantile"].to_numpy()):
        one = check.isel(quantile=index)
        style.band(ax, one["time"], one, index)
        label = "Mean" if quantile == "mean" else f"{100 * quantile:g}th percentile"
        ax.plot(one["time"], one["observed"], linestyle="none", label=label, **style.symbol(index))
    ax.set(xlabel=style.time_label(check.time_unit), ylabel=style.plain(check.marker))
    style.legend(ax, below=True)
    return ax


def marker_residuals(table: pd.DataFrame, *, axes: Any = None) -> np.ndarray:
    """The standardised residuals of ``pj.marker_residuals``, over time and against normal quantiles."""
    over_time, normal = axes = style.panels(axes, 1, 2, sharey=True)[0]
    dots = {"s": 6, "alpha": 0.35, "linewidth": 0, "color": style.colour(0)}
    dots["rasterized"] = len(table) > _RASTER
    over_time.axhline(0, color=style.GREY, linewidth=0.8)
    over_time.scatter(table["time"], table["standardised"], **dots)
    periods = table.groupby(np.ceil(table["time"].rank(pct=True).to_numpy() * 12))
    trend = periods[["time", "standardised"]].mean()
    over_time.plot(trend["time"], trend["standardised"], color=style.colour(1), label="Mean")
    over_time.set(xlabel="Time", ylabel="Standardised residual")
    style.legend(over_time, loc="upper right")
    quantiles = ndtri((np.arange(len(table)) + 0.5) / len(table))
    normal.axline((0, 0), slope=1, color=style.GREY, linewidth=0.8)
    normal.scatter(quantiles, np.sort(table["standardised"]), **dots | {"alpha": 1})
    normal.set_xlabel("Normal quantile")
    return axes


def cox_snell(table: pd.DataFrame, *, axes: Any = None) -> np.ndarray:
    """For each cause of ``pj.event_residuals``, the residuals' own cumulative hazard, which should
    follow the diagonal. Bands are pointwise at 95%. Curves stop when 10 subjects are left."""
    causes = table.groupby("cause", sort=False)
    axes = style.panels(axes, 1, causes.ngroups)[0]
    for index, (ax, (cause, rows)) in enumerate(zip(axes, causes, strict=True)):
        rows = rows.sort_values("cox_snell")
        left = np.arange(len(rows), 0, -1)
        hazard, variance = (np.cumsum(rows["event"].to_numpy() / left**p) for p in (1, 2))
        shown = (left >= min(10, len(rows) // 2)) & (hazard > 0)
        x, hazard, scale = rows["cox_snell"][shown], hazard[shown], variance[shown] / hazard[shown]
        # Gamma limits, which hold up with few events.
        lower, upper = (
            scale * gammaincinv(hazard / scale + up, 0.025 + 0.95 * up) for up in (0, 1)
        )
        ax.axline((0, 0), slope=1, color=style.GREY, linewidth=0.8, linestyle=":")
        ax.fill_between(x, lower, upper, step="post", color=style.colour(index), alpha=0.18, lw=0)
        ax.plot(x, hazard, drawstyle="steps-post", color=style.colour(index))
        ax.set(title=style.plain(cause), xlabel="Cox-Snell residual", xlim=0, ylim=0)
    axes[0].set_ylabel("Cumulative hazard")
    return axes
