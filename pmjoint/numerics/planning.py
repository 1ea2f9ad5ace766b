"""Choose between sampling and integrating the effects, and check the choice against the posterior."""

from typing import Any, Literal

import numpy as np

from pmjoint.errors import SpecError
from pmjoint.numerics.likelihood import Likelihood, gradient, much_finer, pointwise
from pmjoint.numerics.program import Program, work
from pmjoint.numerics.quadrature import n_rules
from pmjoint.numerics.translate import FAINT, SAMPLED, Plan

Method = Literal["auto", "sampled", "integrated"]

MAX_INTEGRATED_EFFECTS = 3
MAX_BIAS = 0.05
"""The most that quadrature may move a posterior mean, in posterior SDs."""
# Gradients for an effective draw, and the cycles that each costs outside the kernel, as measured.
_INTEGRATED_STEPS, _SAMPLED_STEPS, _OVERHEAD = 3.5, 5.0, 1.2e5


def make_plan(
    likelihood: Likelihood,
    centre: np.ndarray,
    points: np.ndarray,
    method: Method,
    strict: float = 1,
    root: np.ndarray | None = None,
) -> Plan:
    """``points`` are parameters spread like the posterior. ``strict`` divides the tolerance.

    "auto" also needs ``root``, a square root of the posterior covariance.
    """
    design, n = likelihood.design, len(likelihood.cohort)
    q = design.n_effects
    sited = likelihood.sited(likelihood.orders(points), centre, 0)
    # Errors of this size in every subject, all of one sign, would move a mean by 0.02 SD or so.
    tolerance = 0.02 / np.sqrt(max(n, 4_000)) / strict
    if sited.sites is None and method != "sampled":  # no hazard reads the effects
        return likelihood.levels(sited, points, tolerance)[0]
    if method == "integrated" and q > MAX_INTEGRATED_EFFECTS:
        raise SpecError(
            f'effects="integrated" is for up to {MAX_INTEGRATED_EFFECTS} random effects, and this '
            f'model has {q}. Use effects="auto".'
        )
    levels = np.full(likelihood.units.count, SAMPLED)
    if len(divisors := np.flatnonzero(likelihood.units.sign < 0)):
        levels[divisors] = (
            likelihood.take(divisors).levels(sited.take(divisors), points, tolerance)[0].levels
        )
    sampled = sited._replace(levels=levels)
    if method == "sampled" or q > MAX_INTEGRATED_EFFECTS:
        return sampled
    if method == "integrated":
        return likelihood.levels(sited, points, tolerance)[0]

    def cost(plan: Plan) -> float:
        return _INTEGRATED_STEPS * gradient_cycles(likelihood.program(plan), 0)

    program = likelihood.program(sampled)
    steps = _SAMPLED_STEPS * _coupling(likelihood, program, centre, root) ** 1.5
    sampled_cost = steps * gradient_cycles(program, n * q)
    if cost(likelihood.plan(sited.orders, FAINT)) > sampled_cost:
        return sampled
    integrated, errors = likelihood.levels(sited, points, tolerance)
    return integrated if errors.mean() <= tolerance and cost(integrated) < sampled_cost else sampled


def gradient_cycles(program: Program, n_sampled: int) -> float:
    """Roughly what one step of NUTS costs, with that many sampled effects."""
    return work(program) + _OVERHEAD + 25 * n_sampled


def _coupling(likelihood: Likelihood, program: Program, centre: np.ndarray, root: Any) -> float:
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
    else:
        # The finest rule can only be compared with the one before it.
        higher = np.maximum(plan.levels, 0) + 1
        levels = np.where(
            plan.levels == SAMPLED, SAMPLED, np.where(higher < n_rules(q), higher, higher - 2)
        )
    orders = tuple(map(much_finer, plan.orders))
    finer = likelihood.program(Plan(orders, levels, plan.sites))
    rng, offsets = np.random.default_rng(0), likelihood.unit_offsets(likelihood.offsets)
    changes = []
    for point in points:
        effects = rng.standard_normal((len(likelihood.cohort), q))
        coarse, fine = (
            pointwise(p, count, point, effects, offsets).density for p in (program, finer)
        )
        changes.append((fine - coarse) @ likelihood.units.sign)
    return float(np.std(changes, ddof=1))
