"""Choose between sampling and integrating the effects, and check the choice against the posterior."""

from typing import Literal

import numpy as np

from pmjoint.errors import SpecError
from pmjoint.numerics.likelihood import Likelihood, much_finer, pointwise
from pmjoint.numerics.program import Program, work
from pmjoint.numerics.quadrature import n_rules
from pmjoint.numerics.translate import SAMPLED, Plan

Method = Literal["auto", "sampled", "integrated"]

MAX_INTEGRATED_EFFECTS = 3
MAX_BIAS = 0.05
"""The most that quadrature may move a posterior mean, in posterior SDs."""
_INTEGRATED_STEPS = 8


def make_plan(
    likelihood: Likelihood,
    centre: np.ndarray,
    points: np.ndarray,
    method: Method,
    strict: float = 1,
) -> Plan:
    """``points`` are parameters spread like the posterior. ``strict`` divides the tolerance."""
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

    def cost(plan: Plan, steps: float, overhead: float) -> float:
        return steps * (work(likelihood.program(plan)) + overhead + 1e5)

    # NUTS takes steps in proportion to the fourth root of the dimension, and pays for each effect.
    sampled_cost = cost(sampled, 3.6 * (n * q) ** 0.25, 25 * n * q)
    if method == "auto" and cost(sited._replace(sites=None), _INTEGRATED_STEPS, 0) > sampled_cost:
        return sampled
    integrated, errors = likelihood.levels(sited, points, tolerance)
    accurate = errors.mean() <= tolerance
    if method == "integrated" or (
        accurate and cost(integrated, _INTEGRATED_STEPS, 0) < sampled_cost
    ):
        return integrated
    return sampled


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
