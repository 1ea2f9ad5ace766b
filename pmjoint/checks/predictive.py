"""Predictive checks: the study run again under a fit or a prior, dropout and censoring included."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike
from pymc.util import RandomState, get_random_generator

from pmjoint import parallel
from pmjoint.accuracy.unknown import CauseShares
from pmjoint.arguments import require_count, require_probability
from pmjoint.checks.nonparametric import aalen_johansen, followed_times
from pmjoint.checks.prior import fit_or_prior
from pmjoint.checks.risk_sets import RiskSets
from pmjoint.components.families import Normal
from pmjoint.curves.draws import Outcomes, draw_outcomes, draw_values
from pmjoint.curves.follow_up import censoring_like, schedule_like, until
from pmjoint.data.rounding import lower_bound, upper_bound
from pmjoint.design.cohort import Cohort, Visits
from pmjoint.errors import FitError, SpecError
from pmjoint.posterior.fit import Fit
from pmjoint.prediction.landmark import formulas_from
from pmjoint.prediction.plans import with_plan
from pmjoint.prediction.terms import GivenTerms, TermValues, subject_terms

_QUANTILES = (0.1, 0.5, 0.9)
_SUBJECTS_PER_CORE = 1_000  # a smaller study's time goes in Python, at which threads take turns
_NUMBERS_PER_ROW = (
    12  # that a replicate holds for each subject or visit, beside the markers' states
)


class _Study(NamedTuple):
    parameters: np.ndarray
    offsets: np.ndarray | None
    outcomes: Outcomes
    rng: np.random.Generator


def check_incidence(
    idata: xr.DataTree | pm.Model,
    times: ArrayLike | None = None,
    *,
    start: float | None = None,
    periods: pd.DataFrame | None = None,
    marker_terms: TermValues = None,
    hazard_terms: TermValues = None,
    draws: int = 200,
    prob: float = 0.95,
    random_seed: RandomState = 0,
    cores: int | None = None,
) -> xr.Dataset:
    """Each cause's nonparametric cumulative incidence, in the data and in replicated studies.

    Given a model in place of a fit, the studies are drawn from its priors.

    The result has ``observed``, and the replicates' ``mean``, ``lower`` and ``upper``, by cause and
    time; ``replicated`` itself; and a ``p_value`` for each cause's whole curve. By default the
    times run until 5% of the subjects are left. The curves are for those event-free at ``start``,
    as in `observed_incidence`; it is in the result's ``attrs``.

    A replicated subject may outlive their recorded periods. ``periods`` says what would have
    followed their exit; without it, their last row carries on.

    Terms of the user's own take their stored draws, unless ``marker_terms`` or ``hazard_terms``
    gives other values, as for `predict_incidence`.
    """
    require_count("draws", draws, 2, 100_000)
    rng = get_random_generator(random_seed)
    fit = fit_or_prior(idata, draws, rng)
    cohort = fit.cohort
    require_probability(prob)
    if fit.design.spec.masking:
        raise FitError(
            "The nonparametric incidence assumes that masking does not depend on the cause."
        )
    risk_sets = RiskSets(cohort.entry, cohort.exit)
    stretch = risk_sets.stretch(start)
    if times is None:
        last = np.quantile(cohort.exit[cohort.exit >= stretch.start], 0.95)
        times = np.linspace(stretch.start, last, 101)
    labels, times = followed_times(times, np.r_[stretch.start, cohort.exit])
    covered = stretch.holds(times)
    if not covered.any():
        raise SpecError(
            f"The curves run from {lower_bound(stretch.start)} to {upper_bound(stretch.end)}. Give "
            "times in that range, or another start=."
        )
    events = cohort.exit[cohort.possible.any(axis=1)]
    risk_sets.warn_of_limits(stretch, start is not None, events, times)

    def curves(exit: np.ndarray, possible: np.ndarray) -> np.ndarray:
        return aalen_johansen(cohort.entry, exit, possible, times[covered], stretch.start)

    sets, chances = _masking(cohort)

    def replicate(study: _Study) -> np.ndarray:
        known = study.outcomes.cause[:, None] == np.arange(sets.shape[1])
        # Causes are hidden as often as in the data, so the band has that noise too.
        uniforms = study.rng.random((len(known), 1))
        which = (uniforms >= (known @ chances).cumsum(axis=1)).sum(axis=1)
        possible = known | np.vstack([sets, np.zeros(sets.shape[1], bool)])[which]
        return curves(study.outcomes.exit, possible)

    given = GivenTerms(marker_terms, hazard_terms)
    replicated = _each_study(replicate, fit, _continued(fit, periods), given, draws, rng, cores)
    coords = {"cause": list(fit.design.spec.causes), "time": labels[covered]}
    result = _comparison(fit, curves(cohort.exit, cohort.possible), replicated, coords, prob)
    return result.reindex(time=labels).assign_attrs(start=stretch.start)


def check_marker(
    idata: xr.DataTree | pm.Model,
    marker: str | None = None,
    *,
    periods: int = 8,
    marker_terms: TermValues = None,
    hazard_terms: TermValues = None,
    draws: int = 200,
    prob: float = 0.95,
    random_seed: RandomState = 0,
    cores: int | None = None,
) -> xr.Dataset:
    """The 10th, 50th and 90th percentile of a marker over time, in the data and in replicates.

    Replicated subjects leave at their own replicated events, so both sides describe those still
    followed. Visits are grouped into ``periods`` of about equal size. The result is laid out like
    that of `check_incidence`, by ``quantile`` and ``time``. Counts and levels are compared by
    their mean. ``marker_terms`` and ``hazard_terms``, and a model in place of a fit, are as for
    `check_incidence`.
    """
    require_count("draws", draws, 2, 100_000)
    rng = get_random_generator(random_seed)
    fit = fit_or_prior(idata, draws, rng)
    design, cohort = fit.design, fit.cohort
    index = design.spec.markers.index(fit.marker(marker).spec)
    require_count("periods", periods, 1, 100)
    require_probability(prob)
    real = until(cohort.visits[index], cohort.exit)
    family = design.spec.markers[index].family
    if isinstance(family, Normal):  # replicates are recorded at the detection limits
        real = real._replace(value=np.clip(real.value, *family.limits()))
    discrete = not np.array_equal(*family.bracket(real.value)) and not isinstance(family, Normal)
    ends = np.unique(np.quantile(real.time, np.arange(1, periods + 1) / periods, method="lower"))

    def by_period(visits: Visits, values: np.ndarray) -> np.ndarray:
        period = np.searchsorted(ends, visits.time).astype(np.uint8)  # bytes sort in one pass
        order = np.argsort(period, kind="stable")
        bounds = np.cumsum(np.bincount(period, minlength=len(ends)))
        groups = np.split(values[order], bounds)[: len(ends)]
        if discrete:  # percentiles of a few levels would hardly move
            return np.array([[g.mean() if len(g) else np.nan for g in groups]])
        return np.array([np.quantile(g if len(g) else np.nan, _QUANTILES) for g in groups]).T

    # Censoring is kept as it was, so only those with an event can be followed for longer.
    latest = np.where(cohort.possible.any(axis=1), cohort.exit.max(), cohort.exit)
    schedule = schedule_like(cohort, cohort.visits[index], latest)
    no_visits = Visits(*(column[:0] for column in schedule))

    def replicate(study: _Study) -> np.ndarray:
        parameters, offsets, outcomes, stream = study
        schedules = [no_visits] * len(design.markers)
        schedules[index] = until(schedule, outcomes.exit)
        drawn = draw_values(
            design, cohort, parameters, outcomes.effects, schedules, stream, offsets
        )
        return by_period(drawn[index], drawn[index].value)

    given = GivenTerms(marker_terms, hazard_terms)
    replicated = _each_study(replicate, fit, cohort, given, draws, rng, cores, len(schedule.time))
    coords = {
        "quantile": ["mean"] if discrete else list(_QUANTILES),
        "time": by_period(real, real.time)[int(not discrete)],
    }
    result = _comparison(fit, by_period(real, real.value), replicated, coords, prob)
    return result.assign_attrs(marker=design.spec.markers[index].name)


def _continued(fit: Fit, periods: pd.DataFrame | None) -> Cohort:
    """The fit's subjects, following any ``periods`` after their exits."""
    design, cohort = fit.design, fit.cohort
    if periods is None:
        return cohort
    recorded = cohort.known_by(formulas_from(design, "periods"), cohort.exit)
    return with_plan(design, recorded, cohort.exit, periods, None)


def _each_study(
    statistic: Callable[[_Study], np.ndarray],
    fit: Fit,
    cohort: Cohort,
    given: GivenTerms,
    draws: int,
    rng: np.random.Generator,
    cores: int | None,
    n_visits: int = 0,
) -> list[np.ndarray]:
    """A ``statistic``, which may draw up to ``n_visits`` measurements, of each replicated study.

    They have new effects: the fitted ones have seen the outcomes, and would hide a poor fit.
    """
    design, points, is_prior = fit.design, fit.parameters, "is_prior" in fit.posterior.attrs
    terms = subject_terms(fit, fit.cohort, given, has_outcomes=True)
    positions = np.linspace(0, fit.n_draws - 1, draws).astype(int)
    streams = parallel.streams(rng, draws)

    def replicate(index: int) -> np.ndarray:
        chain, draw = divmod(positions[index], fit.shape[1])
        parameters, offsets, stream = points[chain, draw], terms.at(chain, draw), streams[index]
        censoring = censoring_like(cohort, stream)
        with np.errstate(all="ignore" if is_prior else None):
            outcomes = draw_outcomes(
                design, cohort, parameters, censoring, stream, offsets, is_prior
            )
        return statistic(_Study(parameters, offsets, outcomes, stream))

    held_at_once = (3 * len(cohort) + n_visits) * (_NUMBERS_PER_ROW + len(design.effect_of))
    useful = max(len(cohort) // _SUBJECTS_PER_CORE, 1)
    with parallel.using(cores), parallel.using(min(parallel.affordable(held_at_once), useful)):
        return parallel.each(replicate, range(draws), "Replicating the study")


def _masking(cohort: Cohort) -> tuple[np.ndarray, np.ndarray]:
    """The sets that hide a cause, (set, cause), and each one's chance given the cause, transposed."""
    ended = cohort.possible.any(axis=1)
    shares = CauseShares(cohort.exit[ended], cohort.possible[ended])
    events = shares.fractions(np.ones(ended.sum())).sum(axis=0)
    sets, counts = np.unique(shares.possible[~shares.known], axis=0, return_counts=True)
    return sets, sets.T * counts / (sets @ events)


def _comparison(
    fit: Fit,
    observed: np.ndarray,
    replicated: list[np.ndarray],
    coords: dict[str, Any],
    prob: float,
) -> xr.Dataset:
    curves = xr.DataArray([observed, *replicated], coords, ["draw", *coords])
    replicates = curves[1:]
    lower, upper = np.nanquantile(replicates, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
    # The data are standardised along with the replicates, so that they are ranked on equal terms.
    spread = curves.std("draw")
    distance = (abs(curves - curves.mean("draw")) / spread.where(spread > 1e-12)).fillna(0)
    furthest = distance.max("time")
    variables = {
        "observed": curves[0],
        "mean": replicates.mean("draw"),
        "lower": (list(coords), lower),
        "upper": (list(coords), upper),
        "replicated": replicates,
        "p_value": (furthest >= furthest[0]).mean("draw"),
    }
    unit = fit.design.layout.time_unit or ""
    return xr.Dataset(variables, attrs={"prob": prob, "time_unit": unit})
