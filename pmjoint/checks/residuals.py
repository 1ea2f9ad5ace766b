"""Residuals of the markers and of the hazards, given each subject's effects."""

import numpy as np
import pandas as pd
import xarray as xr
from pymc.util import RandomState

from pmjoint.checks.normal_scores import normal_scores
from pmjoint.curves.hazards import cause_chances
from pmjoint.integration.effects import EffectSampler, common_noise
from pmjoint.kernel.calls import NONE
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.units import whole
from pmjoint.posterior.fit import Fit
from pmjoint.posterior.scores import subject_likelihood
from pmjoint.posterior.subjects import Part, SubjectDraws, draw_effects, each_part


def _at_centre(fit: Fit, part: Part, many: SubjectDraws) -> SubjectDraws:
    """One draw of those subjects' effects, at the parameters' mean.

    Mean effects are shrunken towards the data, so only drawn ones give residuals a known
    distribution. Drawing the parameters too would shift everyone's residual at once.
    """
    typical = None if many.offsets is None else many.offsets.mean(axis=0, keepdims=True)
    sampler = EffectSampler(subject_likelihood(fit, part.rows, whole), fit.orders, fit.centre)
    noise = common_noise(part.rng, len(part.rows), fit.design.n_effects)
    effects = next(sampler.draws(fit.centre[None], noise, typical)).effects
    return SubjectDraws(many.cohort, fit.centre[None], effects[None], typical)


def marker_residuals(
    idata: xr.DataTree,
    marker: str | None = None,
    *,
    draws: int = 200,
    random_seed: RandomState = 0,
    cores: int | None = None,
) -> pd.DataFrame:
    """A row for each measurement, indexed by id, with its ``time`` and ``observed`` value.

    ``fitted`` is the posterior mean of the subject's expected value, and ``residual`` the
    difference. ``standardised`` is the value's quantile, as a normal score, at one draw of the
    subject's effects: under the model those are standard normal, whereas residuals from the mean
    are too small. For a count or a censored value, the quantile is drawn from within its range.
    """
    fit = Fit(idata)
    design, chosen, positions = fit.design, fit.marker(marker), fit.thinned(draws)
    family, index = chosen.spec.family, design.spec.markers.index(chosen.spec)

    def table(part: Part) -> pd.DataFrame:
        many = draw_effects(fit, part.rows, positions, part.rng)
        one = _at_centre(fit, part, many)
        cohort, visits = many.cohort, many.cohort.visits[index]
        at = visits.subject, visits.time
        curves, drawn = (chosen.curves(cohort, design.states(*some), *at) for some in (many, one))
        trials = chosen.trials(cohort, *at)
        fitted = family.mean(curves, design.extras(chosen, many.parameters), trials).mean(axis=0)
        extras, shares = design.extras(chosen, fit.centre), part.rng.random(len(visits.value))
        columns = {"time": visits.time, "observed": visits.value, "fitted": fitted}
        columns["residual"] = visits.value - fitted
        columns["standardised"] = normal_scores(
            family, visits.value, drawn[0], extras, trials, shares
        )
        return pd.DataFrame(columns, cohort.ids[visits.subject])

    visits_each = len(fit.cohort.visits[index].time) / len(fit.cohort)
    tables = each_part(table, fit, fit.cohort, positions, visits_each, random_seed, cores)
    return pd.concat(tables).rename_axis(design.layout.id)


def event_residuals(
    idata: xr.DataTree, *, draws: int = 200, random_seed: RandomState = 0, cores: int | None = None
) -> pd.DataFrame:
    """A row for each subject and cause, indexed by id.

    ``event`` is 1 or 0, or the cause's posterior probability where it is unknown. ``expected`` is
    the posterior mean cumulative hazard from entry to exit, and ``martingale`` the difference.
    ``cox_snell`` is the cumulative hazard at one draw of the subject's effects: under the model
    those are unit exponential, censored where there was no event of that cause.
    """
    fit = Fit(idata)
    causes, positions = fit.design.spec.causes, fit.thinned(draws)

    def table(part: Part) -> pd.DataFrame:
        many = draw_effects(fit, part.rows, positions, part.rng)
        one = _at_centre(fit, part, many)
        cohort = many.cohort
        event, expected = cause_chances(fit.design, *many), _cumulative(fit, many)
        columns = {
            "cause": np.tile(causes, len(cohort)),
            "time": np.repeat(cohort.exit, len(causes)),
            "event": event.ravel(),
            "expected": expected.ravel(),
            "martingale": (event - expected).ravel(),
            "cox_snell": _cumulative(fit, one).ravel(),
        }
        return pd.DataFrame(columns, np.repeat(cohort.ids, len(causes)))

    tables = each_part(table, fit, fit.cohort, positions, 0, random_seed, cores)
    return pd.concat(tables).rename_axis(fit.design.layout.id)


def _cumulative(fit: Fit, draws: SubjectDraws) -> np.ndarray:
    """The mean over the draws of the cumulative hazard from entry to exit: (subject, cause)."""
    units, offsets = whole(fit.design, draws.cohort), draws.offsets
    likelihood = Likelihood(
        fit.design, draws.cohort, units, NONE if offsets is None else offsets[0]
    )
    return likelihood.cumulative_hazards(fit.orders, *draws[1:]).mean(axis=1).T
