"""Curves for a population with given covariates, and the baseline hazards."""

from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from pmjoint import parallel
from pmjoint.arguments import choose
from pmjoint.data import Histories
from pmjoint.data.rounding import lower_bound, snapped
from pmjoint.design.cohort import Cohort
from pmjoint.design.reading import read
from pmjoint.design.variables import cholesky_factor, move_baselines
from pmjoint.errors import SpecError
from pmjoint.kernel.incidence import incidences, paths
from pmjoint.posterior.arrays import as_times, empty_draws
from pmjoint.posterior.fit import Fit
from pmjoint.prediction.requests import check_reach
from pmjoint.prediction.terms import GivenTerms, TermValues, profile_terms
from pmjoint.quadrature.effects import population_rule
from pmjoint.quadrature.rules import time_grid

_NODES_AT_ONCE = 64


def _read_profiles(fit: Fit, profiles: Any) -> tuple[Cohort, Any]:
    """The profiles as subjects in the order given, and their labels."""
    single = profiles is None or (
        isinstance(profiles, dict) and not any(map(np.ndim, profiles.values()))
    )
    table = pd.DataFrame(profiles, index=[0]) if single else pd.DataFrame(profiles)
    layout = fit.design.layout
    numbered = table.assign(**{layout.id: np.arange(len(table))})
    return read(
        fit.design, Histories(None, numbered, layout), markers=False
    ), table.index.to_numpy()


def _follow_up_times(fit: Fit, times: Any) -> np.ndarray:
    start, end = fit.design.span
    times = np.linspace(start, end, 201)[1:] if times is None else as_times(times)
    times = snapped(times, start, end)
    if times.min() < start:
        raise SpecError(
            f"Time {times.min():g} is before the fit's follow-up starts, at {lower_bound(start)}."
        )
    check_reach(fit, times.max(), stacklevel=3)
    return times


def population_incidence(
    idata: xr.DataTree,
    profiles: Any = None,
    *,
    times: Any,
    marker_terms: TermValues = None,
    hazard_terms: TermValues = None,
    draws: int = 400,
    cores: int | None = None,
) -> xr.DataArray:
    """The share of a population with each event by ``times``: (chain, draw, profile, cause, time).

    ``profiles`` is a dict of covariates, or a table with one row for each profile. The random
    effects are averaged out within each draw, so intervals show uncertainty about the population,
    not differences between its members.

    A model with terms of the user's own needs their values in ``marker_terms`` and
    ``hazard_terms``. They are as for ``predict_incidence``, but by profile: the table's index.
    ``cores`` is as there too.
    """
    fit = Fit(idata)
    design, times, positions = fit.design, _follow_up_times(fit, times), fit.thinned(draws)
    cohort, labels = _read_profiles(fit, profiles)
    terms = profile_terms(fit, labels, GivenTerms(marker_terms, hazard_terms))
    coords = fit.coords(positions) | {
        "profile": labels,
        "cause": list(design.spec.causes),
        "time": times,
    }
    result = empty_draws(coords, "Ask for fewer draws, profiles or times.")
    parameters = fit.draws(positions)
    rule = population_rule(design.n_effects)
    rule = rule[rule[:, -1] > np.log(1e-7)]
    weights = np.exp(rule[:, -1]) / np.exp(rule[:, -1]).sum()
    factors = cholesky_factor(design, parameters)
    route = paths(design, cohort, fit.orders, cohort.entry, np.tile(times, (len(cohort), 1)))
    flat = result.data.reshape(len(parameters), *result.shape[2:])
    groups = np.array_split(np.arange(len(rule)), -(-len(rule) // _NODES_AT_ONCE))

    def weighted_sum(profile: int, nodes: np.ndarray) -> np.ndarray:
        path, effects = np.full(len(nodes), profile), rule[nodes, :-1] @ factors.swapaxes(1, 2)
        offsets = terms.draws(positions, path)
        values = incidences(design, cohort.take(path), route, parameters, effects, path, offsets)
        return np.einsum("n,dnkt->dkt", weights[nodes], values[:, :, :-1])

    def fill(profile: int) -> None:
        flat[:, profile] = sum(parallel.each(partial(weighted_sum, profile), groups))

    held_at_once = (2 * _NODES_AT_ONCE + len(groups)) * flat[:, 0].size
    with parallel.using(cores), parallel.using(parallel.affordable(held_at_once)):
        parallel.each(fill, range(len(cohort)), "Predicting")
    return result.rename("incidence")


def population_marker(
    idata: xr.DataTree,
    profiles: Any = None,
    *,
    times: Any,
    marker: str | None = None,
    marker_terms: TermValues = None,
    hazard_terms: TermValues = None,
    draws: int = 1_000,
) -> xr.DataArray:
    """A marker's mean curve in a population, had nobody left: (chain, draw, profile, time).

    See ``population_incidence`` for the other arguments.
    """
    fit = Fit(idata)
    chosen, times, positions = fit.marker(marker), as_times(times), fit.thinned(draws)
    check_reach(fit, times.max(), stacklevel=2)
    (cohort, labels), parameters = _read_profiles(fit, profiles), fit.draws(positions)
    offsets = profile_terms(fit, labels, GivenTerms(marker_terms, hazard_terms)).draws(positions)
    result = empty_draws(
        fit.coords(positions) | {"profile": labels, "time": times}, "Ask for fewer times."
    )
    design, effects = fit.design, np.zeros((len(parameters), len(cohort), fit.design.n_effects))
    at = np.repeat(np.arange(len(cohort)), len(times)), np.tile(times, len(cohort))
    curves = chosen.curves(cohort, design.states(cohort, parameters, effects, offsets), *at)
    # The curve is normal over the effects, so the link's inverse needs only one integral.
    rows = cholesky_factor(design, parameters)[:, chosen.effects]
    sds = np.linalg.norm(chosen.curve.value(at[1])[:, chosen.random] @ rows, axis=-1)
    extras, trials = design.extras(chosen, parameters), chosen.trials(cohort, *at)
    nodes = np.linspace(-10, 10, 201)
    weights = np.exp(-(nodes**2) / 2) / np.exp(-(nodes**2) / 2).sum()
    means = sum(
        w * chosen.spec.family.mean(curves + z * sds, extras, trials)
        for z, w in zip(nodes, weights, strict=True)
    )
    result.data[:] = np.reshape(means, result.shape)
    return result.rename(chosen.spec.name)


def baseline_hazard(
    idata: xr.DataTree,
    times: Any = None,
    *,
    cumulative: bool = False,
    baseline_at: Literal["reference", "zero"] = "reference",
    draws: int = 1_000,
) -> xr.DataArray:
    """Each cause's baseline hazard: (chain, draw, cause, time), by default across the follow-up.

    A stratified fit has a ``stratum`` dimension too, and NaN where a cause has no such stratum.
    """
    choose("baseline_at", baseline_at, ["reference", "zero"])
    fit = Fit(idata)
    design, times, positions = fit.design, _follow_up_times(fit, times), fit.thinned(draws)
    parameters = move_baselines(design, fit.draws(positions), -(baseline_at == "zero"))
    strata = list(dict.fromkeys(name for hazard in design.hazards for name in hazard.strata)) or [
        ""
    ]
    coords = fit.coords(positions) | {
        "cause": list(design.spec.causes),
        "stratum": strata,
        "time": times,
    }
    result = empty_draws(coords, "Ask for fewer draws or times.")
    flat = result.data.reshape(len(parameters), *result.shape[2:])
    flat[:] = np.nan
    for k, hazard in enumerate(design.hazards):
        grid = time_grid(hazard, 10, times.max())
        edges = np.unique(np.r_[grid.edges[grid.edges < times.max()], times])
        counts = np.full(len(edges) - 1, grid.counts.max())
        _, nodes, weights = grid.nodes(edges[:-1, None], edges[1:, None], counts)
        at = nodes[:, 0] if cumulative else times
        for code, name in enumerate(hazard.strata or [None]):
            with np.errstate(divide="ignore"):
                basis = hazard.baseline(at, np.full(len(at), code))
            values = np.exp(basis @ parameters[:, design.at(hazard, "baseline")].T)
            if cumulative:
                running = np.vstack(
                    [np.zeros(len(parameters)), np.cumsum(weights * values, axis=0)]
                )
                values = running[np.searchsorted(edges, times) * grid.counts.max()]
            where = slice(None) if name is None else [strata.index(name)]
            flat[:, k, where] = values.T[:, None]
    result = result.rename("cumulative_hazard" if cumulative else "hazard")
    return result if design.strata else result.squeeze("stratum", drop=True)
