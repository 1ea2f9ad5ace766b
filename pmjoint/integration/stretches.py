"""Nodes for the sequential score: the chance of each stretch, given the history before it.

That is a ratio of two integrals over the effects. Most stretches say little about the effects, so
both integrals can share a few of the history's nodes. Most of such a rule's error is the same at every
draw, and a correction takes that part away. A long stretch, or an unlikely event, moves the effects so
far that no one set of nodes serves both integrals, and each gets its own.
"""

from typing import NamedTuple

import numpy as np

from pmjoint.integration.tails import adapted_plan, calibrated, join_plans
from pmjoint.kernel.calls import DENSITY, SCORE
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import BARE, FAINT, Plan
from pmjoint.kernel.translate import site_columns
from pmjoint.kernel.units import join
from pmjoint.quadrature.effects import MOST_GRIDDED, n_rules

_LEAST_SHARED_SCORE = -1.0
_REFERENCE_SHARE = 0.2  # of the tolerance: neighbouring lattices understate a slow tail
# In tolerances. A rule that errs by less vouches for the one that checks it.
_MOST_BLIND_CORRECTION = 20


class _Rules(NamedTuple):
    """For each unit a rule, the correction to its value, and whether that is known to be accurate."""

    levels: np.ndarray
    corrections: np.ndarray
    is_found: np.ndarray


def plan_stretches(
    likelihood: Likelihood,
    orders: tuple[int, ...],
    centre: np.ndarray,
    points: np.ndarray,
    tolerance: float,
) -> tuple[Likelihood, Plan, np.ndarray]:
    """New units, their plan, and which of them to read by their score rather than their density."""
    units, design = likelihood.units, likelihood.design
    n_columns = len(site_columns(design))
    if not n_columns:
        return likelihood, likelihood.plan(orders, BARE), np.ones(units.count, bool)
    shared = _unsited(likelihood, orders, points, tolerance)
    sites = np.zeros((units.count, n_columns * (n_columns + 1)))
    if len(rest := np.flatnonzero(~shared.is_found)):
        sites[rest], sited = _sited(likelihood.part(rest), orders, centre, points, tolerance)
        for column, found in zip(shared, sited, strict=True):
            column[rest] = found

    easy, hard = np.flatnonzero(shared.is_found), np.flatnonzero(~shared.is_found)
    plan = Plan(orders, shared.levels, sites, corrections=shared.corrections).take(easy)
    halves = join(units.take(hard), units.take(hard).divisors())
    if len(hard):
        apart = likelihood._replace(units=halves).part(np.arange(halves.count))
        own = apart.sited(orders, centre, 0)
        rules = _refined(apart, own, points, tolerance, DENSITY)
        plan = join_plans([plan, own._replace(levels=rules.levels, corrections=rules.corrections)])
    both = likelihood._replace(units=join(units.take(easy), halves))
    return both, plan, np.arange(both.units.count) < len(easy)


def _unsited(
    likelihood: Likelihood, orders: tuple[int, ...], points: np.ndarray, tolerance: float
) -> _Rules:
    """The fewest nodes, placed by the normal markers alone."""
    design, count = likelihood.design, likelihood.units.count
    level = FAINT if design.n_effects <= MOST_GRIDDED else BARE
    if not design.is_gaussian:
        return _Rules(np.full(count, level), np.zeros(count), np.zeros(count, bool))
    check = 1 if 1 < design.n_effects <= MOST_GRIDDED else 2
    fine, coarse = (
        likelihood.values(likelihood.plan(orders, j), points, SCORE) for j in (check, level)
    )
    corrections, holds = _corrected(fine - coarse, tolerance)
    holds &= np.abs(corrections) <= _MOST_BLIND_CORRECTION * tolerance
    if design.n_effects > MOST_GRIDDED:
        holds &= _is_likely_survival(likelihood, fine)
    return _Rules(np.full(count, level), corrections, holds)


def _sited(
    likelihood: Likelihood,
    orders: tuple[int, ...],
    centre: np.ndarray,
    points: np.ndarray,
    tolerance: float,
) -> tuple[np.ndarray | None, _Rules]:
    """Sites that allow for all of the history, and rules on them."""
    history = likelihood._replace(units=likelihood.units.divisors()).sited(orders, centre, 0)
    may_share = np.ones(likelihood.units.count, bool)
    if likelihood.design.n_effects > MOST_GRIDDED:
        may_share = _is_likely_survival(likelihood, likelihood.values(history, points, SCORE))
    return history.sites, _refined(likelihood, history, points, tolerance, SCORE, may_share)


def _is_likely_survival(likelihood: Likelihood, scores: np.ndarray) -> np.ndarray:
    """There, nodes that suit the history suit the ratio too.

    Surviving multiplies the effects' density by at most 1 / P(surviving). An event has no such bound.
    Elsewhere, quasi-random rules can agree and both miss where the outcome moves the effects to.
    """
    has_event = likelihood.units.possible.any(axis=1)
    return (scores.min(axis=0) > _LEAST_SHARED_SCORE) & ~has_event


def _refined(
    likelihood: Likelihood,
    plan: Plan,
    points: np.ndarray,
    tolerance: float,
    column: int,
    wanted: np.ndarray | bool = True,
) -> _Rules:
    """Refine each wanted unit until two rules agree, then take the coarsest that follows the last."""
    count, q = likelihood.units.count, likelihood.design.n_effects
    n_levels, aim = n_rules(q), tolerance * (_REFERENCE_SHARE if q <= MOST_GRIDDED else 1)
    rules = _Rules(np.zeros(count, int), np.zeros(count), np.zeros(count, bool))
    values = np.empty((n_levels, len(points), count))
    waiting = np.flatnonzero(np.broadcast_to(wanted, count))
    for level in range(n_levels):
        if not len(waiting):
            break
        trial = plan.take(waiting).at(level)
        values[level][:, waiting] = likelihood.part(waiting).values(trial, points, column)
        # The smallest rule misses the tails, so it checks nothing.
        if level < 2:
            continue
        changes = np.abs(values[level][:, waiting] - values[level - 1][:, waiting]).max(axis=0)
        rules.is_found[waiting] = changes <= tolerance
        is_done = (changes <= aim) | (level == n_levels - 1)
        done, waiting = waiting[is_done], waiting[~is_done]
        rules.levels[done] = level
        for coarser in reversed(range(level)):
            gaps = values[level][:, done] - values[coarser][:, done]
            corrections, holds = _corrected(gaps, tolerance)
            rules.levels[done[holds]], rules.corrections[done[holds]] = coarser, corrections[holds]
    return rules


def _corrected(gaps: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """From a rule's errors (point, unit), each unit's correction and whether it is enough."""
    return gaps.mean(axis=0), np.ptp(gaps, axis=0) <= tolerance


def plan_heavy_stretches(
    likelihood: Likelihood,
    orders: tuple[int, ...],
    centre: np.ndarray,
    points: np.ndarray,
    tolerance: float,
) -> tuple[Likelihood, Plan, np.ndarray]:
    """``plan_stretches`` under heavy tails. Its corrections are to whichever of the two is read."""
    history = adapted_plan(
        likelihood._replace(units=likelihood.units.divisors()), orders, centre, 0
    )
    shares = _is_likely_survival(likelihood, likelihood.values(history.at(1), points, SCORE))
    easy, hard = np.flatnonzero(shares), np.flatnonzero(~shares)
    plans, parts = [], []
    if len(easy):
        ratios = likelihood.take(easy)
        plans.append(calibrated(ratios, history.take(easy), points, tolerance, SCORE)[0])
        parts.append(ratios.units)
    if len(hard):
        above = likelihood.take(hard)
        below = above._replace(units=above.units.divisors())
        informed = adapted_plan(above, orders, centre, 0)
        plans.append(calibrated(above, informed, points, tolerance)[0])
        plans.append(calibrated(below, history.take(hard), points, tolerance)[0])
        parts += [above.units, below.units]
    joined = likelihood._replace(units=join(*parts))
    return joined, join_plans(plans), np.arange(joined.units.count) < len(easy)
