"""Pointwise log-likelihoods: one term for each subject and draw."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import xarray as xr
from pymc.util import RandomState, get_random_generator

from pmjoint.arguments import choose
from pmjoint.curves.hazards import SubjectHazard, masking_logs
from pmjoint.design.cohort import Cohort
from pmjoint.design.model import Design
from pmjoint.design.variables import baseline_coefficients
from pmjoint.errors import FitError
from pmjoint.integration.effects import EffectSampler, common_noise
from pmjoint.integration.modes import heavy_markers
from pmjoint.integration.stretches import plan_heavy_stretches, plan_stretches
from pmjoint.integration.tails import adapted_plan, choose_levels, most_demanding
from pmjoint.kernel.calls import NONE, pointwise
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import Plan
from pmjoint.kernel.units import Units, between_visits, likelihood_units, whole
from pmjoint.parallel import affordable, each, n_cores, streams, using
from pmjoint.posterior.fit import Fit
from pmjoint.quadrature.rules import time_grid

Score = Literal["sequential", "conditional", "joint"]
GROUPS = {
    "sequential": "log_likelihood",
    "conditional": "log_likelihood_conditional",
    "joint": "log_likelihood_joint",
}
MIN_DRAWS = 400
_CHEAP = 5_000_000  # subjects and visits × draws: below this, thinning would save little
_CHUNK = 50_000  # subjects and visits, few enough for their program to stay in cache
_HEAVY_CHUNK = 4_000  # the same, when each unit has nodes of its own
_TOLERANCE = 0.03  # over the root of the number of subjects, in any one term
_HAZARD_TOLERANCE = 1e-3  # relative
_TRIED_SUBJECTS, _TRIED_DRAWS = 128, 100  # in the search for demanding draws


def add_log_likelihood(
    idata: xr.DataTree,
    scores: Score | Sequence[Score] = ("sequential", "conditional"),
    *,
    draws: int | None = None,
    random_seed: RandomState = None,
    cores: int | None = None,
) -> xr.DataTree:
    """A copy of a fit with pointwise log-likelihood groups added. The draws are not copied.

    - ``"sequential"`` (group ``log_likelihood``): the outcome, predicted from each visit to the
      next with the effects integrated out. ``loo`` and ``compare`` read this one.
    - ``"conditional"``: the outcome given the effects, for the paper's DIC and WAIC.
    - ``"joint"``: the visits and outcome together, with the effects integrated out.

    ``draws`` is how many evenly spaced draws to use. The default is all for a small cohort, and
    falls to 400 for a large one. Each group's ``draw`` coordinate says which. By default it
    works on all the ``cores`` that the process may use.
    """
    fit, rng = Fit(idata), get_random_generator(random_seed)
    cohort, result = fit.cohort, idata.copy()
    scores = [scores] if isinstance(scores, str) else list(scores)
    for score in scores:
        choose("score", score, GROUPS)
    if draws is None:
        size = len(cohort) + sum(len(visits.time) for visits in cohort.visits)
        cost = max(1, fit.design.n_effects - 1)
        if heavy_markers(fit.design) and fit.design.n_effects == 3:
            cost *= 2  # the most effects that are held to the full tolerance, so the most nodes
        draws = max(MIN_DRAWS, _CHEAP // (size * cost))
    positions = fit.thinned(draws)
    coords = fit.coords(positions) | {"subject": idata["constant_data"]["subject"].to_numpy()}
    with using(cores):
        found, plug_in = _scored(fit, scores, positions, rng)
    for score, values in found.items():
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


def _scored(
    fit: Fit, scores: list[Score], positions: np.ndarray, rng: np.random.Generator
) -> tuple[dict[Score, np.ndarray], np.ndarray]:
    """Each score (draw, subject), and the conditional one at DIC's plug-in."""
    cohort = fit.cohort
    found = {score: np.empty((fit.shape[0] * len(positions), len(cohort))) for score in scores}
    plug_in = np.empty(len(cohort))
    chunks = cohort.chunks(_HEAVY_CHUNK if heavy_markers(fit.design) else _CHUNK)
    rngs = streams(rng, len(chunks))
    integrals = _Integrals(fit) if set(scores) - {"conditional"} else None

    def fill(task: tuple[Score, int]) -> None:
        score, chunk = task
        subjects, values = chunks[chunk], found[score]
        at = slice(subjects[0], subjects[-1] + 1)
        if integrals is None or score == "conditional":
            values[:, at], plug_in[at] = _conditional(fit, subjects, positions, rngs[chunk])
        else:
            values[:, at] = integrals.values(subjects, positions, score == "sequential")

    tasks = [(score, j) for score in found for j, chunk in enumerate(chunks) if len(chunk)]
    n_draws, n_effects = fit.shape[0] * len(positions), fit.design.n_effects
    with using(affordable(n_draws * max(map(len, chunks)) * (n_effects + 2))):
        each(fill, tasks, "Scoring subjects")
    return found, plug_in


def subject_likelihood(
    fit: Fit, subjects: np.ndarray, units: Callable[[Design, Cohort], Units]
) -> Likelihood:
    cohort, offsets = fit.cohort.take(subjects), fit.typical_offsets
    return Likelihood(
        fit.design, cohort, units(fit.design, cohort), offsets[subjects] if offsets.size else NONE
    )


class _Integrals:
    """The sequential or joint score, on nodes that suit even the fit's most demanding draws."""

    def __init__(self, fit: Fit) -> None:
        self.fit, n = fit, len(fit.cohort)
        chosen = np.unique(np.linspace(0, n - 1, _TRIED_SUBJECTS).astype(int))
        some, tried = (
            subject_likelihood(fit, chosen, whole),
            fit.spread(min(fit.n_draws, _TRIED_DRAWS)),
        )
        self.heavy = bool(heavy_markers(fit.design))
        if self.heavy:
            # A corrected rule errs by what varies between draws, which takes more to see.
            self.points = np.r_[most_demanding(some, fit.orders, tried, 8), fit.spread(4)]
        else:
            ranked = some.by_difficulty(fit.orders, tried)
            self.points = np.r_[ranked[:3], ranked[-1:], fit.spread(2)]
        self.orders = fit.orders
        if (
            max(fit.orders) > 1
        ):  # a grid far coarser than the fit's errs less than the effects' rule
            self.orders = tuple(map(min, fit.orders, some.orders(self.points, _HAZARD_TOLERANCE)))
        self.tolerance, many = _TOLERANCE / np.sqrt(max(n, 225)), fit.design.n_effects > 3
        if not many and not fit.design.is_gaussian:
            # Neighbouring rules understate the error, and a few draws understate the worst one's.
            self.tolerance /= 2.5 if self.heavy else 5
        # Quasi-random nodes' errors fall slowly, but tend to cancel.
        self.tolerance *= 5 if many else 1

    def _plan(self, subjects: np.ndarray, sequential: bool) -> tuple[Likelihood, Plan, np.ndarray]:
        units = between_visits if sequential else likelihood_units
        likelihood, centre = subject_likelihood(self.fit, subjects, units), self.fit.centre
        if sequential:
            planner = plan_heavy_stretches if self.heavy else plan_stretches
            return planner(likelihood, self.orders, centre, self.points, self.tolerance)
        sited = adapted_plan(likelihood, self.orders, centre, 0)
        plan = choose_levels(likelihood, sited, self.points, self.tolerance)[0]
        return likelihood, plan, np.zeros(likelihood.units.count, bool)

    def values(self, subjects: np.ndarray, positions: np.ndarray, sequential: bool) -> np.ndarray:
        """(draw, subject)."""
        likelihood, plan, scored = self._plan(subjects, sequential)
        program, units = likelihood.program(plan), likelihood.units
        points, offsets = self.fit.draws(positions), self.fit.offsets(positions, subjects)
        values = np.empty((len(points), len(subjects)))

        def fill(rows: np.ndarray) -> None:
            for row in rows:
                offset = NONE if offsets is None else likelihood.unit_offsets(offsets[row])
                density, terms, _ = pointwise(program, units.count, points[row], NONE, offset)
                if not scored.all():
                    terms = np.where(scored, terms, density * units.sign)
                values[row] = np.bincount(units.subject, terms, len(subjects))

        each(fill, np.array_split(np.arange(len(points)), n_cores()))
        if plan.corrections is not None:  # the kernel adds them to densities, but not to scores
            values += np.bincount(units.subject, plan.corrections * scored, len(subjects))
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
    recorded = masking_logs(design, cohort.possible, points.mean(axis=0)[None])[0]
    for k, mean in enumerate(SubjectHazard.means(design, cohort, points, effects, offsets)):
        hazard = mean.hazard
        typical = fit.values(f"{hazard.slug}_baseline")[:, positions].mean(axis=(0, 1))
        mean = mean._replace(baseline=baseline_coefficients(hazard, typical))
        cumulative += mean.cumulative(time_grid(hazard, fit.orders[k]), cohort.entry, cohort.exit)
        ended = everyone[cohort.possible[:, k]]
        at_exit[ended] += np.exp(mean.log_hazard(ended, cohort.exit[ended]) + recorded[ended, k])
    return values, np.log(at_exit + ~cohort.possible.any(axis=1)) - cumulative
