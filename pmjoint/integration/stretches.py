"""Nodes for the sequential score: the chance of each stretch, given the history before it.

That is a ratio of two integrals over the effects. Most stretches say little about the effects, so
both integrals can share the history's few nodes. A long stretch, or an unlikely event, moves the
effects so far that no one set of nodes serves both, and each integral gets its own.
"""

import numpy as np

from pmjoint.integration.tails import adapted_plan, calibrated, join_plans
from pmjoint.kernel.likelihood import SCORE, Likelihood
from pmjoint.kernel.translate import BARE, FAINT, Plan
from pmjoint.kernel.units import join

_LEAST_SHARED_SCORE = -1.0


def plan_stretches(
    likelihood: Likelihood,
    informed: Plan,
    centre: np.ndarray,
    points: np.ndarray,
    tolerance: float,
    own_tolerance: float,
) -> tuple[Likelihood, Plan, np.ndarray]:
    """New units, their plan, and which of them to read by their score rather than their density.

    ``informed`` has the stretches' sites at ``centre``. ``tolerance`` is for a ratio on shared
    nodes, and ``own_tolerance`` for an integral on its own.
    """
    units, design, orders = likelihood.units, likelihood.design, informed.orders
    if informed.sites is None:
        return likelihood, likelihood.plan(orders, BARE), np.ones(units.count, bool)
    if all(marker.is_gaussian for marker in design.markers):
        shared, candidates = informed, [FAINT, BARE] if design.n_effects <= 3 else [BARE]
    else:
        shared = likelihood._replace(units=units.divisors()).sited(orders, centre, 0)
        candidates = [0, 1, 2] if design.n_effects <= 3 else [0]

    def scores(plan: Plan, level: int) -> np.ndarray:
        return likelihood.take(hard).values(plan.take(hard).at(level), points, SCORE)

    # Two rules with the same centre can agree and both be wrong, so the check's nodes are moved.
    levels, hard = np.zeros(units.count, int), np.arange(units.count)
    fine = scores(informed, 1)
    for level in candidates:
        if level > 0:
            fine = scores(informed, level + 1)
        agree = np.abs(scores(shared, level) - fine).max(axis=0) <= tolerance
        levels[hard], hard, fine = level, hard[~agree], fine[:, ~agree]
        if not len(hard):
            return likelihood, shared._replace(levels=levels), np.ones(units.count, bool)

    halves = likelihood._replace(units=join(units.take(hard), units.take(hard).divisors()))
    own = halves.levels(halves.sited(orders, centre, 0), points, own_tolerance)[0]
    easy = np.setdiff1d(np.arange(units.count), hard)
    kept = shared._replace(levels=levels).take(easy)
    plan = Plan(orders, np.r_[kept.levels, own.levels], np.r_[kept.sites, own.sites])
    both = likelihood._replace(units=join(units.take(easy), halves.units))
    return both, plan, np.arange(both.units.count) < len(easy)


def plan_heavy_stretches(
    likelihood: Likelihood,
    orders: tuple[int, ...],
    centre: np.ndarray,
    points: np.ndarray,
    tolerance: float,
    own_tolerance: float,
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
        plans.append(calibrated(above, informed, points, own_tolerance)[0])
        plans.append(calibrated(below, history.take(hard), points, own_tolerance)[0])
        parts += [above.units, below.units]
    joined = likelihood._replace(units=join(*parts))
    return joined, join_plans(plans), np.arange(joined.units.count) < len(easy)
