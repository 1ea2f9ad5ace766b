"""Plans that are finer than a given one, and the error that they show in it."""

import numpy as np

from pmjoint.integration.totals import WIDE_LATTICE
from pmjoint.kernel.calls import pointwise
from pmjoint.kernel.likelihood import Likelihood, much_finer
from pmjoint.kernel.plan import LATTICE, SAMPLED, Plan, ladder
from pmjoint.kernel.program import Program
from pmjoint.parallel import each

MIXTURE_STEP = 2
"""A mixture's rule is checked against one this many levels finer: the next may have the same nodes."""
FINEST_MIXTURE = 6  # a gradient keeps every term at every node


def raised(plan: Plan, n_effects: int, steps: int) -> Plan:
    """The same sites, with each integrated unit's rule so many levels finer, as far as rules go."""
    plan = plan.untilted()
    distinct, which = np.unique(plan.levels, return_inverse=True)
    tops = np.array([ladder(n_effects, level)[-1] for level in distinct.tolist()])[which]
    if plan.mixtures is not None:
        tops = np.where(plan.levels < LATTICE, FINEST_MIXTURE, tops)
    finer = np.maximum(np.minimum(np.maximum(plan.levels, 0) + steps, tops), plan.levels)
    return plan._replace(levels=np.where(plan.levels == SAMPLED, SAMPLED, finer))


def much_finer_plan(plan: Plan, n_effects: int) -> Plan:
    """For when nothing says how much finer the rules must be. In one dimension nodes are cheap."""
    finer = raised(plan._replace(orders=plan.accurate_orders), n_effects, 2)
    if n_effects > 1 or plan.mixtures is not None or plan.sites is None:
        return finer
    levels = np.maximum(finer.levels, WIDE_LATTICE)
    return finer._replace(levels=np.where(plan.levels == SAMPLED, SAMPLED, levels))


def quadrature_bias(
    likelihood: Likelihood,
    plan: Plan,
    program: Program,
    points: np.ndarray,
    offsets: np.ndarray | None = None,
) -> float:
    """A bound on how far quadrature has moved any posterior mean, in posterior SDs.

    It is the SD, over posterior draws, of the change in the log density under finer rules: to first
    order the bias is the covariance with that change. ``offsets`` has any added terms at each point.
    """
    orders = tuple(map(much_finer, plan.orders))
    # The two errors add up, and fine rules on fine time grids would be dear.
    finer = [plan._replace(orders=orders)]
    if plan.sites is not None and (plan.levels != SAMPLED).any():
        finer.append(_checking_plan(plan, likelihood.design.n_effects))
    programs = [program, *map(likelihood.program, finer)]
    units = likelihood.units
    n_sampled = len(likelihood.cohort) if (plan.levels == SAMPLED).any() else 0

    def change(index: int) -> float:
        effects = np.random.default_rng(index).standard_normal(
            (n_sampled, likelihood.design.n_effects)
        )
        added = likelihood.unit_offsets(likelihood.offsets if offsets is None else offsets[index])
        coarse, *fine = (
            pointwise(each_program, units.count, points[index], effects, added).density
            for each_program in programs
        )
        return float((np.array(fine) - coarse).sum(axis=0) @ units.sign)

    return float(np.std(each(change, range(len(points))), ddof=1))


def _checking_plan(plan: Plan, n_effects: int) -> Plan:
    plan = plan.untilted()
    levels = raised(plan, n_effects, 1).levels
    if plan.mixtures is not None:
        levels = np.where(plan.levels >= LATTICE, levels, plan.levels + MIXTURE_STEP)
    # The finest rule can only be compared with the one before it.
    levels = np.where(plan.levels == SAMPLED, SAMPLED, levels - (levels == plan.levels))
    return plan._replace(levels=levels)
