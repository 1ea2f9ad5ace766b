"""Tables of estimates."""

import re
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats

from pmjoint.arguments import choose, require_probability
from pmjoint.design.labels import labelled, original, owner
from pmjoint.design.variables import move_baselines, named_variables
from pmjoint.errors import SpecError
from pmjoint.posterior.fit import Fit

_RATIOS = ("coef", "association", "association_star")


def reported_names(fit: Fit, own_only: bool = False) -> list[str]:
    """The population variables: pmjoint's, and unless ``own_only`` the user's too."""
    names = [str(name) for name, array in fit.posterior.items() if "subject" not in array.dims]
    names = [name for name in names if name not in fit.record["auxiliary"]]
    ours = [
        n
        for n in names
        if owner(fit.design, n) or n in ("effect_sd", "effect_corr", "effect_chol", "masking_odds")
    ]
    theirs = [name for name in names if name not in ours and not re.search(r"_raw(_\d+)?$", name)]
    return ours if own_only else ours + theirs


def labelled_draws(fit: Fit, baseline_at: str = "reference") -> dict[str, np.ndarray]:
    """Every population parameter's draws (chain, draw), by its label in tables."""
    choose("baseline_at", baseline_at, ["reference", "zero"])
    design, posterior = fit.design, fit.posterior
    if baseline_at == "zero":
        moved = named_variables(design, move_baselines(design, fit.parameters, -1))
        names = [f"{hazard.slug}_baseline" for hazard in design.hazards]
        posterior = posterior.assign(
            {name: (fit.posterior[name].dims, moved[name]) for name in names}
        )
    draws: dict[str, np.ndarray] = {}
    for name in reported_names(fit):
        array = posterior[name].transpose("chain", "draw", ...)
        terms = [array[dim].to_numpy() for dim in array.dims[2:]]
        draws |= labelled(design, name, array.to_numpy().astype(float, copy=False), terms)
    return draws


def _diagnostics(values: np.ndarray) -> dict[str, np.ndarray]:
    """``values`` is (parameter, chain, draw)."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return {
            "ess_bulk": array_stats.ess(values, method="bulk"),
            "r_hat": array_stats.rhat(values)
            if values.shape[1] > 1
            else np.full(len(values), np.nan),
        }


def convergence(draws: dict[str, np.ndarray]) -> pd.DataFrame:
    """R-hat, and the ESS of the bulk and of the 5% and 95% quantiles."""
    values = np.array(list(draws.values()))
    with np.errstate(invalid="ignore", divide="ignore"):
        tail = array_stats.ess(values, method="tail", prob=(0.05, 0.95))
    return pd.DataFrame(_diagnostics(values) | {"ess_tail": tail}, index=list(draws))


def estimates(draws: dict[str, np.ndarray], prob: float) -> pd.DataFrame:
    require_probability(prob)
    values = np.array(list(draws.values()))
    flat = values.reshape(len(values), -1)
    lower, upper = array_stats.hdi(flat, prob, axis=-1).T
    columns = {
        "mean": flat.mean(axis=1),
        "sd": flat.std(axis=1, ddof=1),
        "lower": lower,
        "upper": upper,
    }
    return pd.DataFrame(columns | _diagnostics(values), index=pd.Index(draws, name="parameter"))


def _insert_ratios(table: pd.DataFrame, name: str, rows: Any) -> pd.DataFrame:
    with np.errstate(over="ignore"):
        for place, (column, suffix) in enumerate(
            (("mean", ""), ("lower", "_lower"), ("upper", "_upper"))
        ):
            table.insert(4 + place, name + suffix, np.exp(table[column].where(rows)))
    return table


def summary(
    idata: xr.DataTree,
    *,
    prob: float = 0.95,
    baseline_at: Literal["reference", "zero"] = "reference",
) -> pd.DataFrame:
    """One row per population parameter, in the user's units.

    ``lower`` and ``upper`` bound the highest-density interval. ``hr``, ``hr_lower`` and
    ``hr_upper`` are the exponentials of the mean and of those bounds, for hazard coefficients and
    associations. Baselines refer to the reference subject, or to covariates and markers of zero.
    """
    fit = Fit(idata)
    table = estimates(labelled_draws(fit, baseline_at), prob)
    causes = [original(fit.design, hazard.slug) for hazard in fit.design.hazards]
    ratios = tuple(f"{cause}_{kind}[" for cause in causes for kind in _RATIOS)
    return _insert_ratios(table, "hr", table.index.str.startswith(ratios))


def contrast(idata: xr.DataTree, first: Any, second: Any, *, prob: float = 0.95) -> pd.DataFrame:
    """``first`` minus ``second`` for every coefficient and association that two causes both have.

    ``ratio`` is the ratio of their hazard ratios, and ``p_positive`` the posterior probability that
    the difference is above zero.
    """
    fit = Fit(idata)
    slugs = [fit.design.hazards[fit.design.spec.cause_index(c)].slug for c in (first, second)]
    draws: dict[str, np.ndarray] = {}
    for kind in _RATIOS:
        names = [f"{slug}_{kind}" for slug in slugs]
        if all(name in fit.posterior for name in names):
            a, b = (
                dict(
                    zip(
                        fit.posterior[f"{n}_term"].to_numpy(),
                        np.moveaxis(fit.values(n), 2, 0),
                        strict=True,
                    )
                )
                for n in names
            )
            draws |= {f"{kind}[{term}]": a[term] - b[term] for term in a if term in b}
    if slugs[0] == slugs[1] or not draws:
        raise SpecError(
            "A contrast needs two different causes with a covariate or association in common."
        )
    table = _insert_ratios(estimates(draws, prob), "ratio", np.ones(len(draws), bool))
    table.insert(7, "p_positive", [(values > 0).mean() for values in draws.values()])
    return table
