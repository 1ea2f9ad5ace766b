"""Choose between sampling and integrating the effects, and check the choice against the posterior."""

from typing import Literal

import numpy as np

from pmjoint.errors import SpecError
from pmjoint.integration.tails import adapted_plan, calibrated, has_far_modes
from pmjoint.integration.totals import WIDE_LATTICE, Trial, is_safe, lattice_level
from pmjoint.kernel.likelihood import NONE, Likelihood, gradient, much_finer, pointwise
from pmjoint.kernel.program import Program, work
from pmjoint.kernel.translate import BARE, DENSE, FAINT, LATTICE, SAMPLED, Plan
from pmjoint.quadrature.effects import N_DENSE, n_lattices, n_rules
from pmjoint.quadrature.rules import ORDERS

Method = Literal["auto", "sampled", "integrated"]

MAX_INTEGRATED_EFFECTS = 3
MAX_BIAS = 0.05
"""The most that quadrature may move a posterior mean, in posterior SDs."""
# Gradients for an effective draw, and the cycles that each costs outside the kernel, as measured.
_INTEGRATED_STEPS, _SAMPLED_STEPS, _OVERHEAD = 3.5, 5.0, 1.2e5
# A mixture's rule is checked against one this many levels finer: the next may have the same nodes.
_MIXTURE_STEP = 2
_FINEST_MIXTURE = 6  # a gradient keeps every term at every node
_MIXTURE_BIAS = MAX_BIAS / 2
_BIAS_POINTS = 6
_MANY_SUBJECTS = 3_000
_DEAR_LEVEL = 2  # from here on a lattice may have fewer nodes


def make_plan(
    likelihood: Likelihood,
    centre: np.ndarray,
    points: np.ndarray,
    method: Method,
    strict: float = 1,
    root: np.ndarray | None = None,
    far_points: np.ndarray | None = None,
) -> Plan:
    """``points`` are parameters spread like the posterior. ``strict`` divides the tolerance.

    "auto" integrates any subject with far-apart modes, between which NUTS would not move. Given
    ``root``, a square root of the posterior covariance, it integrates everyone if that is faster.
    ``far_points`` lie outside the posterior.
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

    spread = points if root is None else np.r_[points, _around(centre, root)]
    # In a large cohort even the far points are so close that they tell nothing new.
    far = points[:0] if far_points is None or n > _MANY_SUBJECTS else far_points
    trial = Trial(spread, far, tolerance)
    is_divisor = likelihood.units.sign < 0
    sampled_levels = np.where(is_divisor, BARE, SAMPLED)
    if is_divisor.any() and sited.sites is not None:
        divisors = np.flatnonzero(is_divisor)
        cheaper = [FAINT, BARE] if sited.mixtures is None and q <= MAX_INTEGRATED_EFFECTS else []
        level, is_found = lattice_level(
            likelihood.take(divisors), sited.take(divisors), trial, cheaper
        )
        # If no rule holds at the pilot's points, those are more likely at fault. Draws will tell.
        is_doubtful = not is_found and root is not None
        sampled_levels[divisors] = min(level, WIDE_LATTICE) if is_doubtful else level

    def integrate(units: np.ndarray) -> tuple[Plan, bool]:
        """A plan that integrates those units too, and whether it is as accurate as was asked."""
        plan = sited._replace(levels=sampled_levels)
        if not len(units):
            return plan._replace(mixtures=None, corrections=None), True
        some, own = likelihood.take(units), sited.take(units)
        if own.mixtures is None:
            own, is_accurate = _levels(some, own, points, trial, strict)
        else:
            # Beside sampled subjects, one block of fine rules would cost more than all the rest.
            finest = _FINEST_MIXTURE - 2 * (len(units) < n and strict == 1)
            bias = _MIXTURE_BIAS / strict
            own, is_accurate = _mixture_levels(some, own, centre, points, root, bias, finest)
            for _ in range(2):
                finer = raised(own, q, _MIXTURE_STEP)
                if is_safe(some, own, finer, far):
                    break
                own = finer
        return _with_part(plan, units, own), is_accurate

    subjects = np.flatnonzero(~is_divisor)
    if method == "integrated":
        return thrifty(likelihood, integrate(subjects)[0], spread)
    is_stuck = np.zeros(len(subjects), bool)
    if sited.mixtures is not None and method == "auto":
        is_stuck = has_far_modes(sited.mixtures)[subjects]
    sampled = integrate(subjects[is_stuck])[0]
    if method == "sampled" or q > MAX_INTEGRATED_EFFECTS or root is None:
        return thrifty(likelihood, sampled, spread)

    def cost(plan: Plan) -> float:
        return _INTEGRATED_STEPS * gradient_cycles(likelihood.program(plan), 0)

    program = likelihood.program(sampled)
    steps = _SAMPLED_STEPS * _coupling(likelihood, program, centre, root) ** 1.5
    sampled_cost = steps * gradient_cycles(program, n * q)
    cheapest = likelihood.plan(sited.orders, FAINT) if sited.mixtures is None else sited
    if cost(cheapest) <= sampled_cost:
        integrated, accurate = integrate(subjects)
        if accurate and cost(integrated) < sampled_cost:
            return thrifty(likelihood, integrated, spread)
    return thrifty(likelihood, sampled, spread)


def thrifty(likelihood: Likelihood, plan: Plan, points: np.ndarray) -> Plan:
    """Coarser time grids, if a plan needs its finest lattices and they do not move the posterior."""
    if plan.levels.max() < WIDE_LATTICE or likelihood.design.n_effects == 1:
        return plan
    integrated = np.flatnonzero(plan.levels != SAMPLED)
    some, rules = likelihood.take(integrated), plan.take(integrated)
    exact = some.totals(rules, points)
    for order in ORDERS[2:]:
        orders = tuple(min(order, own) for own in plan.orders)
        totals = some.totals(rules._replace(orders=orders), points)
        if np.std(totals - exact) <= MAX_BIAS / 10:
            return plan._replace(orders=orders, coarsened_from=plan.orders)
    return plan


def raised(plan: Plan, n_effects: int, steps: int) -> Plan:
    """The same sites, with each integrated unit's rule so many levels finer, as far as rules go."""
    top = n_rules(n_effects) - 1 if plan.mixtures is None else _FINEST_MIXTURE
    tops = np.where(plan.levels >= LATTICE, LATTICE + n_lattices(n_effects) - 1, top)
    tops = np.where(plan.levels >= DENSE, DENSE + N_DENSE - 1, tops)
    finer = np.maximum(np.minimum(np.maximum(plan.levels, 0) + steps, tops), plan.levels)
    return plan._replace(levels=np.where(plan.levels == SAMPLED, SAMPLED, finer))


def much_finer_plan(plan: Plan, n_effects: int) -> Plan:
    """For when nothing says how much finer the rules must be. In one dimension nodes are cheap."""
    finer = raised(plan, n_effects, 2)
    if n_effects > 1 or plan.mixtures is not None or plan.sites is None:
        return finer
    levels = np.maximum(finer.levels, WIDE_LATTICE)
    return finer._replace(levels=np.where(plan.levels == SAMPLED, SAMPLED, levels))


def gradient_cycles(program: Program, n_sampled: int) -> float:
    """Roughly what one step of NUTS costs, with that many sampled effects."""
    return work(program) + _OVERHEAD + 25 * n_sampled


def _around(centre: np.ndarray, root: np.ndarray) -> np.ndarray:
    return centre + np.random.default_rng(0).standard_normal((_BIAS_POINTS, root.shape[1])) @ root.T


def _levels(
    likelihood: Likelihood, plan: Plan, points: np.ndarray, trial: Trial, strict: float
) -> tuple[Plan, bool]:
    """Each unit's own Gauss-Hermite rule, or lattices if those are safer or cheaper."""
    chosen, errors = likelihood.levels(plan, points, trial.tolerance)
    finer = raised(chosen, likelihood.design.n_effects, 1)
    is_sound = errors.mean() <= trial.tolerance and is_safe(
        likelihood, chosen, finer, trial.far_points
    )
    if is_sound and np.median(chosen.levels) < _DEAR_LEVEL:
        return chosen, True
    level, is_accurate = lattice_level(likelihood, plan, trial)
    costs = [work(likelihood.program(rules)) for rules in (chosen, plan.at(level))]
    if is_sound and not (is_accurate and costs[1] < costs[0]):
        return chosen, True
    # A run that asked for stricter rules did not go as far as the next one will. In one dimension
    # a spare level costs little.
    q = likelihood.design.n_effects
    return raised(plan.at(level), q, int(strict > 1 and q == 1)), is_accurate


def _mixture_levels(
    likelihood: Likelihood,
    plan: Plan,
    centre: np.ndarray,
    points: np.ndarray,
    root: np.ndarray | None,
    bias: float,
    finest: int,
) -> tuple[Plan, bool]:
    """Rules that move no posterior mean by more than ``bias`` SDs, and whether they were found."""
    if root is None:
        root = (points - points.mean(axis=0)).T / np.sqrt(len(points))
    offsets = likelihood.unit_offsets(likelihood.offsets)

    def slope(rules: Plan) -> np.ndarray:
        return gradient(likelihood.program(rules), centre, NONE, offsets)[1] @ root

    # The first tolerance would do if units erred independently. The total's slope says if they do.
    for tolerance in bias / np.sqrt(max(likelihood.units.count, 4)) / 2.0 ** np.arange(4):
        chosen = calibrated(likelihood, plan, points, tolerance, finest=finest)[0]
        finer = plan._replace(levels=np.maximum(chosen.levels + _MIXTURE_STEP, 4))
        if np.linalg.norm(slope(finer) - slope(chosen)) <= bias:
            return chosen, True
    return chosen, False


def _with_part(plan: Plan, units: np.ndarray, part: Plan) -> Plan:
    """``plan``, with those sorted units integrated as in ``part``."""
    levels = plan.levels.copy()
    levels[units] = part.levels
    if part.mixtures is None:
        return plan._replace(levels=levels)
    # Each unit's place in ``part``. The others borrow a neighbour's mixture, and never read it.
    place = np.minimum(np.searchsorted(units, np.arange(len(levels))), len(units) - 1)
    corrections = np.zeros(len(levels))
    corrections[units] = part.corrections
    return plan._replace(levels=levels, mixtures=part.mixtures.take(place), corrections=corrections)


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
    levels = plan.levels
    if plan.sites is not None:
        levels = raised(plan, q, 1).levels
        if plan.mixtures is not None:
            levels = np.where(plan.levels >= LATTICE, levels, plan.levels + _MIXTURE_STEP)
        # The finest rule can only be compared with the one before it.
        levels = np.where(plan.levels == SAMPLED, SAMPLED, levels - (levels == plan.levels))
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
