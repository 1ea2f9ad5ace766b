"""Choose between sampling and integrating the effects, and check the choice against the posterior."""

from typing import Literal

import numpy as np

from pmjoint.errors import SpecError
from pmjoint.numerics.likelihood import NONE, Likelihood, gradient, much_finer, pointwise
from pmjoint.numerics.program import Program, work
from pmjoint.numerics.quadrature import n_rules
from pmjoint.numerics.tails import adapted_plan, calibrated, has_far_modes
from pmjoint.numerics.translate import FAINT, SAMPLED, Plan

Method = Literal["auto", "sampled", "integrated"]

MAX_INTEGRATED_EFFECTS = 3
MAX_BIAS = 0.05
"""The most that quadrature may move a posterior mean, in posterior SDs."""
# Gradients for an effective draw, and the cycles that each costs outside the kernel, as measured.
_INTEGRATED_STEPS, _SAMPLED_STEPS, _OVERHEAD = 3.5, 5.0, 1.2e5
# A mixture's rule is checked against one this many levels finer: the next may have the same nodes.
_MIXTURE_STEP = 2
_FINEST_MIXTURE = 6  # a gradient keeps every term at every node
_MIXTURE_BIAS, _PLANNED_BIAS = MAX_BIAS / 2, MAX_BIAS / 3
_LOOSER, _SLOW_CYCLES, _BIAS_POINTS = (30, 6), 1e6, 6


def make_plan(
    likelihood: Likelihood,
    centre: np.ndarray,
    points: np.ndarray,
    method: Method,
    strict: float = 1,
    root: np.ndarray | None = None,
) -> Plan:
    """``points`` are parameters spread like the posterior. ``strict`` divides the tolerance.

    "auto" integrates any subject with far-apart modes, between which NUTS would not move. Given
    ``root``, a square root of the posterior covariance, it integrates everyone if that is faster.
    """
    design, n = likelihood.design, len(likelihood.cohort)
    q = design.n_effects
    sited = adapted_plan(likelihood, likelihood.orders(points), centre, 0)
    # Errors of this size in every subject, all of one sign, would move a mean by 0.02 SD or so.
    tolerance = 0.02 / np.sqrt(max(n, 4_000)) / strict
    if sited.sites is None and method != "sampled":  # no hazard reads the effects
        return likelihood.levels(sited, points, tolerance)[0]
    if method == "integrated" and q > MAX_INTEGRATED_EFFECTS:
        raise SpecError(
            f'effects="integrated" is for up to {MAX_INTEGRATED_EFFECTS} random effects, and this '
            f'model has {q}. Use effects="auto".'
        )

    def integrate(units: np.ndarray) -> tuple[Plan, bool]:
        """A plan for those units, and whether it is as accurate as was asked."""
        some, plan = likelihood.take(units), sited.take(units)
        if plan.mixtures is not None:
            return _mixture_levels(some, plan, centre, points, root, _MIXTURE_BIAS / strict)
        return _levels(some, plan, centre, points, root, tolerance)

    everyone = np.arange(likelihood.units.count)
    if method == "integrated":
        return integrate(everyone)[0]
    summed = likelihood.units.sign < 0
    if sited.mixtures is not None and method == "auto":
        summed |= has_far_modes(sited.mixtures)
    sampled = sited.at(SAMPLED)._replace(mixtures=None)
    if summed.any():
        sampled = _sampled_but(sited, summed, integrate(everyone[summed])[0])
    if method == "sampled" or q > MAX_INTEGRATED_EFFECTS or root is None:
        return sampled

    def cost(plan: Plan) -> float:
        return _INTEGRATED_STEPS * gradient_cycles(likelihood.program(plan), 0)

    program = likelihood.program(sampled)
    steps = _SAMPLED_STEPS * _coupling(likelihood, program, centre, root) ** 1.5
    sampled_cost = steps * gradient_cycles(program, n * q)
    cheapest = likelihood.plan(sited.orders, FAINT) if sited.mixtures is None else sited
    if cost(cheapest) > sampled_cost:
        return sampled
    integrated, accurate = integrate(everyone)
    return integrated if accurate and cost(integrated) < sampled_cost else sampled


def gradient_cycles(program: Program, n_sampled: int) -> float:
    """Roughly what one step of NUTS costs, with that many sampled effects."""
    return work(program) + _OVERHEAD + 25 * n_sampled


def _levels(
    likelihood: Likelihood,
    plan: Plan,
    centre: np.ndarray,
    points: np.ndarray,
    root: np.ndarray | None,
    tolerance: float,
) -> tuple[Plan, bool]:
    """Rules within ``tolerance`` for each unit, and whether they were found.

    Where those would be slow, looser ones do if their errors hardly change over the posterior.
    """
    if root is None:
        spread = points
    else:
        noise = np.random.default_rng(0).standard_normal((_BIAS_POINTS, root.shape[1]))
        spread = np.r_[points, centre + noise @ root.T]
    middling = work(likelihood.program(plan.at(2)))
    for looser in _LOOSER if middling > _SLOW_CYCLES else ():
        chosen = likelihood.levels(plan, points, looser * tolerance)[0]
        if chosen.levels.max() < 2:
            break
        if quadrature_bias(likelihood, chosen, likelihood.program(chosen), spread) <= _PLANNED_BIAS:
            return chosen, True
    chosen, errors = likelihood.levels(plan, points, tolerance)
    return chosen, errors.mean() <= tolerance


def _mixture_levels(
    likelihood: Likelihood,
    plan: Plan,
    centre: np.ndarray,
    points: np.ndarray,
    root: np.ndarray | None,
    bias: float,
) -> tuple[Plan, bool]:
    """Rules that move no posterior mean by more than ``bias`` SDs, and whether they were found."""
    if root is None:
        root = (points - points.mean(axis=0)).T / np.sqrt(len(points))
    offsets = likelihood.unit_offsets(likelihood.offsets)

    def slope(rules: Plan) -> np.ndarray:
        return gradient(likelihood.program(rules), centre, NONE, offsets)[1] @ root

    # The first tolerance would do if units erred independently. The total's slope says if they do.
    for tolerance in bias / np.sqrt(max(likelihood.units.count, 4)) / 2.0 ** np.arange(4):
        chosen = calibrated(likelihood, plan, points, tolerance, finest=_FINEST_MIXTURE)[0]
        finer = plan._replace(levels=np.maximum(chosen.levels + _MIXTURE_STEP, 4))
        if np.linalg.norm(slope(finer) - slope(chosen)) <= bias:
            return chosen, True
    return chosen, False


def _sampled_but(sited: Plan, summed: np.ndarray, some: Plan) -> Plan:
    """A plan that integrates the units ``summed`` by ``some``, and samples the others' effects."""
    plan = sited.at(SAMPLED)
    plan.levels[summed] = some.levels
    if some.mixtures is None:
        return plan
    # Each unit's place in ``some``. The sampled ones borrow a neighbour's mixture, and never read it.
    place = np.maximum(np.cumsum(summed) - 1, 0)
    corrections = np.zeros(len(plan.levels))
    corrections[summed] = some.corrections
    return plan._replace(mixtures=some.mixtures.take(place), corrections=corrections)


def _coupling(
    likelihood: Likelihood, program: Program, centre: np.ndarray, root: np.ndarray
) -> float:
    """How many times more the data say about some parameter once the whitened effects are given.

    NUTS has to cross the posterior in steps of that narrower width. The excess is the variance of
    the gradient over the effects, here taken robustly.
    """
    rng, offsets = np.random.default_rng(0), likelihood.unit_offsets(likelihood.offsets)
    shape = len(likelihood.cohort), likelihood.design.n_effects
    pulls = (
        np.array(
            [gradient(program, centre, rng.standard_normal(shape), offsets)[1] for _ in range(24)]
        )
        @ root
    )
    return (
        1 + float((1.48 * np.median(np.abs(pulls - np.median(pulls, axis=0)), axis=0)).max()) ** 2
    )


def method_of(plan: Plan) -> Method:
    return "sampled" if (plan.levels == SAMPLED).any() else "integrated"


def quadrature_bias(
    likelihood: Likelihood, plan: Plan, program: Program, points: np.ndarray
) -> float:
    """A bound on how far quadrature has moved any posterior mean, in posterior SDs.

    It is the SD, over posterior draws, of the change in the log density under finer rules: to first
    order the bias is the covariance with that change.
    """
    q, count = likelihood.design.n_effects, likelihood.units.count
    if plan.sites is None:
        levels = plan.levels
    elif plan.mixtures is not None:
        higher = plan.levels + _MIXTURE_STEP
        levels = np.where(plan.levels == SAMPLED, SAMPLED, higher)
    else:
        # The finest rule can only be compared with the one before it.
        higher = np.maximum(plan.levels, 0) + 1
        levels = np.where(
            plan.levels == SAMPLED, SAMPLED, np.where(higher < n_rules(q), higher, higher - 2)
        )
    orders = tuple(map(much_finer, plan.orders))
    finer = likelihood.program(plan._replace(orders=orders, levels=levels))
    rng, offsets = np.random.default_rng(0), likelihood.unit_offsets(likelihood.offsets)
    changes = []
    for point in points:
        effects = rng.standard_normal((len(likelihood.cohort), q))
        coarse, fine = (
            pointwise(p, count, point, effects, offsets).density for p in (program, finer)
        )
        changes.append((fine - coarse) @ likelihood.units.sign)
    return float(np.std(changes, ddof=1))
