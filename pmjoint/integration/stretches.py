"""Nodes for the sequential score: the chance of each stretch, given the history before it.

That is a ratio of two integrals over the effects. Most stretches say little about the effects, so
both integrals can share a few of the history's nodes. Most of such a rule's error is the same at every
draw, and a correction takes that part away. A long stretch, or an unlikely event, moves the effects so
far that no one set of nodes serves both integrals, and each gets its own.
"""

from typing import NamedTuple

import numpy as np

from pmjoint.integration.tails import adapted_plan, calibrated, join_plans
from pmjoint.kernel.likelihood import SCORE, Likelihood
from pmjoint.kernel.translate import BARE, FAINT, Plan, site_columns
from pmjoint.kernel.units import join
from pmjoint.quadrature.effects import MOST_GRIDDED

_LEAST_SHARED_SCORE = -1.0
_FINEST_SHARED = 4
_MOST_BLIND_CORRECTION = (
    20  # tolerances: a rule that errs by less vouches for the one that checks it
)


class _Shared(NamedTuple):
    """For each stretch, a rule for both integrals and the correction to its score, if one was found."""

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
        some = likelihood.part(rest)
        history = some._replace(units=some.units.divisors()).sited(orders, centre, 0)
        sites[rest] = history.sites
        for column, found in zip(shared, _sited(some, history, points, tolerance), strict=True):
            column[rest] = found

    easy, hard = np.flatnonzero(shared.is_found), np.flatnonzero(~shared.is_found)
    plan = Plan(orders, shared.levels, sites, corrections=shared.corrections).take(easy)
    halves = join(units.take(hard), units.take(hard).divisors())
    if len(hard):
        apart = likelihood._replace(units=halves).part(np.arange(halves.count))
        own = apart.levels(apart.sited(orders, centre, 0), points, tolerance)[0]
        plan = join_plans([plan, own._replace(corrections=np.zeros(halves.count))])
    both = likelihood._replace(units=join(units.take(easy), halves))
    return both, plan, np.arange(both.units.count) < len(easy)


def _unsited(
    likelihood: Likelihood, orders: tuple[int, ...], points: np.ndarray, tolerance: float
) -> _Shared:
    """The fewest nodes, placed by the normal markers alone."""
    design, count = likelihood.design, likelihood.units.count
    level = FAINT if design.n_effects <= MOST_GRIDDED else BARE
    if not all(marker.is_gaussian for marker in design.markers):
        return _Shared(np.full(count, level), np.zeros(count), np.zeros(count, bool))
    check = 1 if 1 < design.n_effects <= MOST_GRIDDED else 2
    fine, coarse = (
        likelihood.values(likelihood.plan(orders, j), points, SCORE) for j in (check, level)
    )
    corrections, holds = _corrected(fine - coarse, tolerance)
    holds &= np.abs(corrections) <= _MOST_BLIND_CORRECTION * tolerance
    return _Shared(np.full(count, level), corrections, holds)


def _sited(likelihood: Likelihood, history: Plan, points: np.ndarray, tolerance: float) -> _Shared:
    """Refine each score until two rules agree, then take the coarsest that follows the last."""
    count = likelihood.units.count
    shared = _Shared(np.zeros(count, int), np.zeros(count), np.zeros(count, bool))
    scores, waiting = np.empty((_FINEST_SHARED + 1, len(points), count)), np.arange(count)
    for level in range(_FINEST_SHARED + 1):
        plan = history.take(waiting).at(level)
        scores[level][:, waiting] = likelihood.part(waiting).values(plan, points, SCORE)
        # The smallest rule misses the tails, so it checks nothing.
        if level < 2:
            continue
        is_settled = np.abs(scores[level] - scores[level - 1])[:, waiting].max(axis=0) <= tolerance
        settled, waiting = waiting[is_settled], waiting[~is_settled]
        shared.levels[settled], shared.is_found[settled] = level, True
        for coarser in reversed(range(level)):
            gaps = scores[level][:, settled] - scores[coarser][:, settled]
            corrections, holds = _corrected(gaps, tolerance)
            shared.levels[settled[holds]] = coarser
            shared.corrections[settled[holds]] = corrections[holds]
        if not len(waiting):
            break
    return shared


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
    """``plan_stretches`` under heavy tails. Its corrections are to whichever of the two is read.

    Surviving a stretch multiplies the effects' density by at most 1 / P(surviving). So where that
    is likely, nodes that suit the history suit the ratio. An event has no such bound.
    """
    units = likelihood.units
    history = adapted_plan(likelihood._replace(units=units.divisors()), orders, centre, 0)
    rough = likelihood.values(history.at(1), points, SCORE).min(axis=0)
    shares = (rough > _LEAST_SHARED_SCORE) & ~units.possible.any(axis=1)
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
