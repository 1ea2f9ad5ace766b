"""Residuals of the markers and of the hazards, given each subject's effects."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from pymc.util import RandomState, get_random_generator

from pmjoint.checks.normal_scores import normal_scores
from pmjoint.curves.hazards import cause_chances
from pmjoint.design.cohort import Cohort
from pmjoint.integration.effects import EffectSampler, common_noise
from pmjoint.kernel.likelihood import NONE, Likelihood
from pmjoint.kernel.units import whole
from pmjoint.posterior.fit import Fit
from pmjoint.posterior.scores import subject_likelihood
from pmjoint.posterior.subjects import draw_effects

_CHUNK = 10_000


class _Draws(NamedTuple):
    """Some of a fit's subjects, with draws of all that their curves and hazards depend on."""

    cohort: Cohort
    parameters: np.ndarray
    effects: np.ndarray
    offsets: np.ndarray | None


def _chunks(fit: Fit, draws: int, random_seed: RandomState) -> Iterator[tuple[_Draws, _Draws]]:
    """Posterior draws, and one draw of the effects at the parameters' mean.

    Mean effects are shrunken towards the data, so only drawn ones give residuals a known
    distribution. Drawing the parameters too would shift everyone's residual at once.
    """
    rng, positions = get_random_generator(random_seed), fit.thinned(draws)
    for subjects in fit.cohort.chunks(_CHUNK):
        cohort, effects = draw_effects(fit, subjects, positions, rng)
        offsets = fit.offsets(positions, subjects)
        typical = None if offsets is None else offsets.mean(axis=0, keepdims=True)
        sampler = EffectSampler(subject_likelihood(fit, subjects, whole), fit.orders, fit.centre)
        noise = common_noise(rng, len(subjects), fit.design.n_effects)
        one = next(sampler.draws(fit.centre[None], noise, typical)).effects
        yield (
            _Draws(cohort, fit.draws(positions), effects, offsets),
            _Draws(cohort, fit.centre[None], one[None], typical),
        )


def marker_residuals(
    idata: xr.DataTree, marker: str | None = None, *, draws: int = 200, random_seed: RandomState = 0
) -> pd.DataFrame:
    """A row for each measurement, indexed by id, with its ``time`` and ``observed`` value.

    ``fitted`` is the posterior mean of the subject's expected value, and ``residual`` the
    difference. ``standardised`` is the value's quantile, as a normal score, at one draw of the
    subject's effects: under the model those are standard normal, whereas residuals from the mean
    are too small. For a count or a censored value, the quantile is drawn from within its range.
    """
    fit, rng = Fit(idata), get_random_generator(random_seed)
    design, part, tables = fit.design, fit.marker(marker), []
    family = part.spec.family
    for many, one in _chunks(fit, draws, rng):
        cohort, visits = many.cohort, many.cohort.visits[design.spec.markers.index(part.spec)]
        at = visits.subject, visits.time
        curves, drawn = (part.curves(cohort, design.states(*some), *at) for some in (many, one))
        trials = part.trials(cohort, *at)
        fitted = family.mean(curves, design.extras(part, many.parameters), trials).mean(axis=0)
        extras, shares = design.extras(part, fit.centre), rng.random(len(visits.value))
        columns = {"time": visits.time, "observed": visits.value, "fitted": fitted}
        columns["residual"] = visits.value - fitted
        columns["standardised"] = normal_scores(
            family, visits.value, drawn[0], extras, trials, shares
        )
        tables.append(pd.DataFrame(columns, cohort.ids[visits.subject]))
    return pd.concat(tables).rename_axis(design.layout.id)


def event_residuals(
    idata: xr.DataTree, *, draws: int = 200, random_seed: RandomState = 0
) -> pd.DataFrame:
    """A row for each subject and cause, indexed by id.

    ``event`` is 1 or 0, or the cause's posterior probability where it is unknown. ``expected`` is
    the posterior mean cumulative hazard from entry to exit, and ``martingale`` the difference.
    ``cox_snell`` is the cumulative hazard at one draw of the subject's effects: under the model
    those are unit exponential, censored where there was no event of that cause.
    """
    fit = Fit(idata)
    causes, tables = fit.design.spec.causes, []
    for many, one in _chunks(fit, draws, random_seed):
        cohort, event, expected = (
            many.cohort,
            cause_chances(fit.design, *many),
            _cumulative(fit, many),
        )
        columns = {
            "cause": np.tile(causes, len(cohort)),
            "time": np.repeat(cohort.exit, len(causes)),
            "event": event.ravel(),
            "expected": expected.ravel(),
            "martingale": (event - expected).ravel(),
            "cox_snell": _cumulative(fit, one).ravel(),
        }
        tables.append(pd.DataFrame(columns, np.repeat(cohort.ids, len(causes))))
    return pd.concat(tables).rename_axis(fit.design.layout.id)


def _cumulative(fit: Fit, draws: _Draws) -> np.ndarray:
    """The mean over the draws of the cumulative hazard from entry to exit: (subject, cause)."""
    units, offsets = whole(fit.design, draws.cohort), draws.offsets
    likelihood = Likelihood(
        fit.design, draws.cohort, units, NONE if offsets is None else offsets[0]
    )
    return likelihood.cumulative_hazards(fit.orders, *draws[1:]).mean(axis=1).T
