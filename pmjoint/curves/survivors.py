"""Exact draws of subjects' effects, given that they were event-free at a delayed entry.

With standardised effects z, the density is proportional to φ(z) exp(−H(z)), where H is the
cumulative hazard from the origin to entry. Every log hazard is linear in z, so H is convex and lies
above its tangent at any point m. With g the gradient there,

    φ(z) exp(−H(z)) ∝ φ(z + g) exp(−[H(z) − H(m) − g·(z − m)]),

and the bracket is never negative. So a proposal from N(−g, I), accepted with the second factor as
its probability, is an exact draw. That holds for any m. At the mode many proposals are accepted,
however unlikely survival was.
"""

from typing import NamedTuple, Self

import numpy as np

from pmjoint.curves.hazards import HazardBasis, SubjectHazard, predictors
from pmjoint.curves.outcomes import nodes_at_risk
from pmjoint.data import some
from pmjoint.design.cohort import Cohort
from pmjoint.design.model import Design
from pmjoint.design.variables import cholesky_factor
from pmjoint.errors import SpecError
from pmjoint.quadrature.rules import Grid

_SUBJECTS_AT_ONCE = 2_000
_MOST_STEPS = 500
_MOST_PROPOSALS = 10_000
_NEAR_MODE = 0.01  # the gradient that is left; it costs only proposals
_LARGEST_LOG = 20.0  # of a term in Newton's method, whose matrix must stay well conditioned


class _Terms(NamedTuple):
    """A subject's H(z) is the sum over their terms of exp(``offset`` + ``loading`` · z).

    There is a term for each cause and quadrature node, sorted by subject. Every subject has one.
    """

    subject: np.ndarray
    offset: np.ndarray
    loading: np.ndarray  # (term, effect)

    def along(self, points: np.ndarray) -> np.ndarray:
        """Each term's loading times its subject's row of ``points``."""
        return np.einsum("te,te->t", self.loading, points[self.subject])

    def by_subject(self, values: np.ndarray, combine: np.ufunc = np.add) -> np.ndarray:
        return combine.reduceat(values, np.flatnonzero(np.diff(self.subject, prepend=-1)))

    def of(self, kept: np.ndarray) -> Self:
        """The terms of the subjects in a mask, who are numbered afresh."""
        rows, position = kept[self.subject], np.cumsum(kept) - 1
        return type(self)(position[self.subject[rows]], self.offset[rows], self.loading[rows])


def hazards_given(
    design: Design,
    cohort: Cohort,
    parameters: np.ndarray,
    effects: np.ndarray,
    offsets: np.ndarray | None,
) -> list[SubjectHazard]:
    """Each cause's hazard under one draw of the parameters, effects and added terms."""
    added = None if offsets is None else offsets[None]
    return SubjectHazard.means(design, cohort, parameters[None], effects[None], added)


def selecting_causes(design: Design, cohort: Cohort) -> list[int]:
    """The causes whose hazards before entry make the entrants' effects differ from everyone's."""
    if design.spec.entry == "from_entry" or (cohort.entry == design.span[0]).all():
        return []
    return [cause for cause, hazard in enumerate(design.hazards) if len(hazard.columns)]


def effects_at_entry(
    design: Design,
    cohort: Cohort,
    parameters: np.ndarray,
    grids: list[Grid],
    rng: np.random.Generator,
    offsets: np.ndarray | None = None,
    may_be_absurd: bool = False,
) -> np.ndarray:
    """(subject, effect). ``grids`` has each hazard's, reaching at least to the last entry.

    Parameters from a weak prior ``may_be_absurd``. A subject who then has next to no chance of
    entering gets their most likely effects, where otherwise that is an error.
    ``offsets`` are the values of any terms that the user added: (subject, marker or cause).
    """
    factor = cholesky_factor(design, parameters)
    effects = rng.standard_normal((len(cohort), design.n_effects)) @ factor.T
    origin = np.full(len(cohort), design.span[0])
    selecting = {k: grids[k] for k in selecting_causes(design, cohort)}
    if not selecting:
        return effects
    # H is never below zero either, so most subjects are settled by one cheap proposal.
    hazards = hazards_given(design, cohort, parameters, effects, offsets)
    spent = sum(hazards[k].cumulative(grid, origin, cohort.entry) for k, grid in selecting.items())
    rejected = np.flatnonzero(~(spent <= rng.standard_exponential(len(cohort))))
    for first in range(0, len(rejected), _SUBJECTS_AT_ONCE):
        rows = rejected[first : first + _SUBJECTS_AT_ONCE]
        added = None if offsets is None else offsets[rows]
        terms = _all_terms(design, cohort.take(rows), parameters, selecting, added)
        with np.errstate(over="ignore", invalid="ignore"):
            modes = _modes(terms)
            drawn = _draw(terms, modes, rng)
        if may_be_absurd:
            drawn = np.where(np.isnan(drawn), np.nan_to_num(modes, posinf=0, neginf=0), drawn)
        effects[rows] = drawn @ factor.T
        if (failed := np.isnan(effects[rows]).any(axis=1)).any():
            raise SpecError(
                f"Under these parameters the hazard of id {some(cohort.ids[rows[failed]])} before "
                "entry is too large to compute with. Check the baselines and the unit of time."
            )
    return effects


def _all_terms(
    design: Design,
    cohort: Cohort,
    parameters: np.ndarray,
    grids: dict[int, Grid],
    offsets: np.ndarray | None,
) -> _Terms:
    causes = [
        _cause_terms(design, cohort, parameters, k, grid, offsets) for k, grid in grids.items()
    ]
    terms = _Terms(*map(np.concatenate, zip(*causes, strict=True)))
    order = np.argsort(terms.subject, kind="stable")
    return _Terms(*(column[order] for column in terms))


def _cause_terms(
    design: Design,
    cohort: Cohort,
    parameters: np.ndarray,
    cause: int,
    grid: Grid,
    offsets: np.ndarray | None,
) -> _Terms:
    hazard, origin = design.hazards[cause], np.full(len(cohort), design.span[0])
    subject, time, weight = nodes_at_risk(hazard, grid, cohort, origin, cohort.entry)

    # The log hazard is linear in z, so z = 0 and each unit vector give all of it.
    corners = np.vstack([np.zeros(design.n_effects), cholesky_factor(design, parameters).T])
    effects = np.repeat(corners[:, None], len(cohort), axis=1)
    repeated = np.tile(parameters, (len(corners), 1))
    states = design.states(cohort, repeated, effects, offsets)
    constant, multipliers = predictors(design, cause, cohort, repeated, states, offsets)
    basis = HazardBasis.at(hazard, cohort, subject, time)
    baseline = parameters[design.at(hazard, "baseline")]
    at_zero = basis.log_hazard(baseline, constant[0, subject], multipliers[0, subject])
    loadings = [basis.linked(change[subject]) for change in multipliers[1:] - multipliers[0]]
    with np.errstate(divide="ignore"):
        return _Terms(subject, at_zero + np.log(weight), np.column_stack(loadings))


def _modes(terms: _Terms) -> np.ndarray:
    """Newton's method on |z|²/2 + H(z): (subject, effect)."""
    modes = np.zeros((terms.subject[-1] + 1, terms.loading.shape[1]))
    moving, identity = np.arange(len(modes)), np.eye(modes.shape[1])
    for _ in range(_MOST_STEPS):
        logs = np.minimum(terms.offset + terms.along(modes[moving]), _LARGEST_LOG)
        slopes = np.exp(logs)[:, None] * terms.loading
        gradient = modes[moving] + terms.by_subject(slopes)
        curvature = identity + terms.by_subject(slopes[:, :, None] * terms.loading[:, None])
        step = -np.linalg.solve(curvature, gradient[..., None])[..., 0]
        # Shortened by log(1 + r) / r, where r is the most that it raises a log, it cannot overshoot.
        rise = np.maximum(terms.by_subject(terms.along(step), np.maximum), 1e-12)
        modes[moving] += step * (np.log1p(rise) / rise)[:, None]
        far = np.abs(gradient).max(axis=1) > _NEAR_MODE
        if not far.any():
            break
        moving, terms = moving[far], terms.of(far)
    return modes


def _draw(terms: _Terms, modes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Standardised effects, or NaN for a subject with no proposal accepted."""
    # From here each term's offset is its log at the mode.
    terms = terms._replace(offset=terms.offset + terms.along(modes))
    gradient = terms.by_subject(np.exp(terms.offset)[:, None] * terms.loading)
    drawn, waiting = np.full(modes.shape, np.nan), np.arange(len(modes))
    for _ in range(_MOST_PROPOSALS):
        proposal = rng.standard_normal((len(waiting), modes.shape[1])) - gradient[waiting]
        move = terms.along(proposal - modes[waiting])
        excess = terms.by_subject(np.exp(terms.offset) * (np.expm1(move) - move))
        accepted = excess <= rng.standard_exponential(len(waiting))
        drawn[waiting[accepted]] = proposal[accepted]
        if accepted.all():
            break
        waiting, terms = waiting[~accepted], terms.of(~accepted)
    return drawn
