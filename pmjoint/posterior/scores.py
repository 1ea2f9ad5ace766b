"""Pointwise log-likelihoods: one term for each subject and draw."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import xarray as xr
from pymc.util import RandomState, get_random_generator

from pmjoint.arguments import choose
from pmjoint.design.cohort import Cohort
from pmjoint.design.model import Design
from pmjoint.design.variables import baseline_coefficients
from pmjoint.errors import FitError
from pmjoint.numerics.effects import EffectSampler, common_noise
from pmjoint.numerics.hazards import SubjectHazard, masking_logs
from pmjoint.numerics.likelihood import DENSITY, NONE, SCORE, Likelihood, pointwise
from pmjoint.numerics.quadrature import time_grid
from pmjoint.numerics.units import Units, between_visits, likelihood_units, whole
from pmjoint.posterior.fit import Fit

Score = Literal["sequential", "conditional", "joint"]
GROUPS = {
    "sequential": "log_likelihood",
    "conditional": "log_likelihood_conditional",
    "joint": "log_likelihood_joint",
}
MIN_DRAWS = 400
_CHEAP = 5_000_000  # subjects and visits × draws: below this, thinning would save little
_CHUNK = 30_000  # subjects and visits, few enough for their program to stay in cache
_TOLERANCE = 0.03  # over the root of the number of subjects, in any one term


def add_log_likelihood(
    idata: xr.DataTree,
    scores: Score | Sequence[Score] = ("sequential", "conditional"),
    *,
    draws: int | None = None,
    random_seed: RandomState = None,
) -> xr.DataTree:
    """A copy of a fit with pointwise log-likelihood groups added. The draws are not copied.

    - ``"sequential"`` (group ``log_likelihood``): the outcome, predicted from each visit to the
      next with the effects integrated out. ``az.loo`` and ``az.compare`` read this one.
    - ``"conditional"``: the outcome given the effects, for the paper's DIC and WAIC.
    - ``"joint"``: the visits and outcome together, with the effects integrated out.

    ``draws`` is how many evenly spaced draws to use. The default is all for a small cohort, and
    falls to 400 for a large one. Each group's ``draw`` coordinate says which.
    """
    fit, rng = Fit(idata), get_random_generator(random_seed)
    cohort, result = fit.cohort, idata.copy()
    scores = [scores] if isinstance(scores, str) else list(scores)
    for score in scores:
        choose("score", score, GROUPS)
    if draws is None:
        size = len(cohort) + sum(len(visits.time) for visits in cohort.visits)
        draws = max(MIN_DRAWS, _CHEAP // (size * max(1, fit.design.n_effects - 1)))
    positions = fit.thinned(draws)
    coords = fit.coords(positions) | {"subject": idata["constant_data"]["subject"].to_numpy()}
    for score in scores:
        values = np.empty((len(coords["chain"]) * len(positions), len(cohort)))
        plug_in = np.empty(len(cohort))
        for subjects in cohort.chunks(_CHUNK):
            if score == "conditional":
                values[:, subjects], plug_in[subjects] = _conditional(fit, subjects, positions, rng)
            else:
                units, column = (
                    (between_visits, SCORE)
                    if score == "sequential"
                    else (likelihood_units, DENSITY)
                )
                values[:, subjects] = _integrated(fit, subjects, positions, units, column)
        if not np.isfinite(values.sum()):
            raise FitError(
                f"The {score} log-likelihood is not finite for some draws: check convergence."
            )
        array = xr.DataArray(values.reshape(-1, len(positions), len(cohort)), coords, list(coords))
        attrs = {"score": score, "draws_used": len(values), "draws_sampled": fit.n_draws}
        result[GROUPS[score]] = xr.Dataset(
            {"joint" if score == "joint" else "survival": array}, attrs=attrs
        )
        if score == "conditional":
            result["log_likelihood_plug_in"] = xr.Dataset(
                {"survival": ("subject", plug_in)}, {"subject": coords["subject"]}
            )
    return result


def subject_likelihood(
    fit: Fit, subjects: np.ndarray, units: Callable[[Design, Cohort], Units]
) -> Likelihood:
    cohort, offsets = fit.cohort.take(subjects), fit.typical_offsets
    return Likelihood(
        fit.design, cohort, units(fit.design, cohort), offsets[subjects] if offsets.size else NONE
    )


def _integrated(
    fit: Fit, subjects: np.ndarray, positions: np.ndarray, units: Callable, column: int
) -> np.ndarray:
    likelihood, offsets = subject_likelihood(fit, subjects, units), fit.offsets(positions, subjects)
    tolerance = _TOLERANCE / np.sqrt(max(len(fit.cohort), 225))
    if fit.design.n_effects > 3:  # quasi-random nodes, whose errors fall slowly but tend to cancel
        tolerance *= 10
    elif not all(marker.is_gaussian for marker in fit.design.markers):
        tolerance /= 5  # heavy tails converge slowly, so neighbouring rules understate the error
    sited = likelihood.sited(fit.orders, fit.centre, 0)
    program = likelihood.program(likelihood.levels(sited, fit.spread(3), tolerance, column)[0])
    units_, points = likelihood.units, fit.draws(positions)
    values = np.empty((len(points), len(subjects)))
    for index, point in enumerate(points):
        offset = NONE if offsets is None else likelihood.unit_offsets(offsets[index])
        terms = pointwise(program, units_.count, point, NONE, offset)[column]
        values[index] = np.bincount(units_.subject, terms * units_.sign, len(subjects))
    return values


def _conditional(
    fit: Fit, subjects: np.ndarray, positions: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The score at each draw, and at DIC's plug-in: the mean rates and mean linear predictors."""
    design, likelihood = fit.design, subject_likelihood(fit, subjects, whole)
    cohort = likelihood.cohort
    points = fit.draws(positions)
    offsets = fit.offsets(positions, subjects)
    sampler = EffectSampler(likelihood, fit.orders, fit.centre)
    values = np.empty((len(points), len(cohort)))
    effects = np.empty((len(points), len(cohort), design.n_effects))
    for index, draw in enumerate(
        sampler.draws(points, common_noise(rng, len(cohort), design.n_effects), offsets)
    ):
        values[index], effects[index] = draw.score, draw.effects

    at_exit = np.zeros(len(cohort))
    cumulative = np.zeros(len(cohort))
    everyone = np.arange(len(cohort))
    recorded = masking_logs(design, cohort, points.mean(axis=0)[None])[0]
    for k, mean in enumerate(SubjectHazard.means(design, cohort, points, effects, offsets)):
        hazard = mean.hazard
        typical = fit.values(f"{hazard.slug}_baseline")[:, positions].mean(axis=(0, 1))
        mean = mean._replace(baseline=baseline_coefficients(hazard, typical))
        cumulative += mean.cumulative(time_grid(hazard, fit.orders[k]), cohort.entry, cohort.exit)
        ended = everyone[cohort.possible[:, k]]
        at_exit[ended] += np.exp(mean.log_hazard(ended, cohort.exit[ended]) + recorded[ended, k])
    return values, np.log(at_exit + ~cohort.possible.any(axis=1)) - cumulative
