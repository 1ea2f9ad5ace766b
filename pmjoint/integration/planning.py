"""Choose between sampling and integrating the effects, and choose the rules."""

from typing import Literal, NamedTuple

import numpy as np

from pmjoint.design.causes import confusable_pairs
from pmjoint.integration.refining import FINEST_MIXTURE, MIXTURE_STEP, raised
from pmjoint.integration.tails import adapted_plan, calibrated, has_far_modes
from pmjoint.integration.tilting import tilted_plan
from pmjoint.integration.totals import WIDE_LATTICE, Totals, Trial, is_safe, lattice_level
from pmjoint.kernel.calls import NONE, gradient
from pmjoint.kernel.cost import work
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import BARE, FAINT, LATTICE, SAMPLED, Plan
from pmjoint.kernel.program import Program
from pmjoint.quadrature.effects import MOST_GRIDDED
from pmjoint.quadrature.rules import ORDERS

Method = Literal["auto", "sampled", "integrated"]

MAX_BIAS = 0.05
"""The most that quadrature may move a posterior mean, in posterior SDs."""
_TIME_BIAS, _MIXTURE_BIAS = MAX_BIAS / 10, MAX_BIAS / 2
# Gradients for an effective draw, and the cycles that each costs outside the kernel, as measured.
_INTEGRATED_STEPS, _SAMPLED_STEPS, _OVERHEAD = 7.0, 13.0, 1.6e5
_BIAS_POINTS = 6
_MANY_SUBJECTS, _TILTED_SUBJECTS = 3_000, 1_000
_TIMED_SUBJECTS = 2_000  # on whom coarser time grids are tried
_DEAR_RATIO = 2.0  # times the cost of the smallest lattice, from which a tilt is tried
_DEAR_LEVEL = 1  # from here on a staggered lattice may have fewer nodes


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
    ``far_points`` lie outside the posterior. They come from the pilot, whose ``points`` are so few
    that more are made from ``root``.
    """
    n, accurate = len(likelihood.cohort), likelihood.orders(points)
    is_pilots, spread = far_points is not None, points
    if is_pilots and root is not None:
        spread = np.r_[points, _around(centre, root)]
    # In a large cohort even the far points are so close that they tell nothing new.
    far = points[:0] if far_points is None or n > _MANY_SUBJECTS else far_points
    # Errors of this size in every subject, all of one sign, would move a mean by 0.02 SD or so.
    trial = Trial(spread, far, 0.02 / np.sqrt(max(n, 4_000)) / strict)
    orders = accurate
    if method != "sampled":
        orders = thrifty_orders(likelihood, accurate, centre, spread, _TIME_BIAS / strict**0.5)
    sited = adapted_plan(likelihood, orders, centre, 0)
    plan = _Planner(likelihood, sited, centre, points, root, trial, strict, is_pilots).plan(method)
    return plan._replace(coarsened_from=accurate)


class _Planner(NamedTuple):
    likelihood: Likelihood
    sited: Plan
    centre: np.ndarray
    points: np.ndarray
    root: np.ndarray | None
    trial: Trial
    strict: float
    is_pilots: bool
    """Whether the points are the pilot's, and not draws."""

    def plan(self, method: Method) -> Plan:
        likelihood, sited = self.likelihood, self.sited
        if sited.sites is None and method != "sampled":  # no hazard reads the effects
            return likelihood.plan(sited.orders, BARE)
        if method != "sampled" and self._is_large and (tilted := self._tilted()):
            return tilted
        subjects, start = np.flatnonzero(likelihood.units.sign > 0), self._with_divisors()
        if method == "integrated":
            return self._integrating_all(start, subjects)[0]
        is_stuck = np.zeros(len(subjects), bool)
        if sited.mixtures is not None and method == "auto":
            is_stuck = has_far_modes(sited.mixtures)[subjects]
        sampled = self._integrating(start, subjects[is_stuck])[0]
        if method == "sampled" or likelihood.design.n_effects > MOST_GRIDDED or self.root is None:
            return sampled
        most_cycles = self._sampled_cycles(sampled, self.root) / _INTEGRATED_STEPS
        cheapest = likelihood.plan(sited.orders, FAINT) if sited.mixtures is None else sited.at(2)
        if gradient_cycles(likelihood.program(cheapest), 0) > most_cycles:
            return sampled
        integrated, is_accurate = self._integrating_all(start, subjects)
        is_faster = gradient_cycles(likelihood.program(integrated), 0) < most_cycles
        return integrated if is_accurate and is_faster else sampled

    @property
    def _is_large(self) -> bool:
        """Whether a tilt is the first choice. In a small cohort it saves little, and is less safe."""
        return len(self.likelihood.cohort) > _TILTED_SUBJECTS

    def _integrating_all(self, plan: Plan, subjects: np.ndarray) -> tuple[Plan, bool]:
        plan, is_accurate = self._integrating(plan, subjects)
        if self._is_large or plan.mixtures is not None or np.median(plan.levels) < _DEAR_LEVEL:
            return plan, is_accurate
        own, lattice = (work(self.likelihood.program(p)) for p in (plan, self.sited.at(LATTICE)))
        if own > _DEAR_RATIO * lattice and (tilted := self._tilted()):
            return tilted, True
        return plan, is_accurate

    def _tilted(self) -> Plan | None:
        """A tilt knows nothing of the user's added terms, or of far modes in which causes swap."""
        likelihood, has_mixtures = self.likelihood, self.sited.mixtures is not None
        is_unsuited = has_mixtures or likelihood.offsets.size or confusable_pairs(likelihood.cohort)
        if self.root is None or is_unsuited:
            return None
        return tilted_plan(
            likelihood, self.sited, self.centre, self.root, self.trial, may_reweight=self.is_pilots
        )

    def _with_divisors(self) -> Plan:
        """Every subject sampled, and rules for the chances of reaching entry."""
        likelihood, sited = self.likelihood, self.sited
        divisors = np.flatnonzero(likelihood.units.sign < 0)
        levels = np.where(likelihood.units.sign < 0, BARE, SAMPLED)
        if len(divisors) and sited.sites is not None:
            is_plain = sited.mixtures is None and likelihood.design.n_effects <= MOST_GRIDDED
            totals = Totals(likelihood.take(divisors), sited.take(divisors), self.trial.all_points)
            cheaper = [FAINT, BARE] if is_plain else []
            level, is_found = lattice_level(totals, self.trial, cheaper)
            # If no rule holds at the pilot's points, those are more likely at fault. Draws will tell.
            is_doubtful = not is_found and self.is_pilots
            levels[divisors] = min(level, WIDE_LATTICE) if is_doubtful else level
        return sited._replace(levels=levels)

    def _integrating(self, plan: Plan, units: np.ndarray) -> tuple[Plan, bool]:
        """``plan`` with those units integrated too, and whether it is as accurate as was asked."""
        if not len(units):
            return plan._replace(mixtures=None, corrections=None), True
        some, own = self.likelihood.take(units), self.sited.take(units)
        if own.mixtures is None:
            own, is_accurate = _levels(some, own, self.points, self.trial, self.strict)
            return _with_part(plan, units, own), is_accurate
        # Beside sampled subjects, one block of fine rules would cost more than all the rest.
        finest = FINEST_MIXTURE - 2 * (len(units) < len(some.cohort) and self.strict == 1)
        bias = _MIXTURE_BIAS / self.strict
        own, is_accurate = _mixture_levels(
            some, own, self.centre, self.points, self.root, bias, finest
        )
        for _ in range(2):
            finer = raised(own, some.design.n_effects, MIXTURE_STEP)
            if is_safe(some, own, finer, self.trial.far_points):
                break
            own = finer
        return _with_part(plan, units, own), is_accurate

    def _sampled_cycles(self, plan: Plan, root: np.ndarray) -> float:
        """For an effective draw."""
        likelihood = self.likelihood
        program = likelihood.program(plan)
        steps = _SAMPLED_STEPS * _coupling(likelihood, program, self.centre, root)
        return steps * gradient_cycles(
            program, len(likelihood.cohort) * likelihood.design.n_effects
        )


def thrifty_orders(
    likelihood: Likelihood,
    orders: tuple[int, ...],
    centre: np.ndarray,
    points: np.ndarray,
    most_bias: float = _TIME_BIAS,
) -> tuple[int, ...]:
    """The coarsest time grids whose error in the total has at most that SD over the points."""
    if max(orders) == 1 or all(hazard.is_constant for hazard in likelihood.design.hazards):
        return orders
    some = likelihood.part(likelihood.evenly(_TIMED_SUBJECTS))
    plan = some.sited(orders, centre, 0)
    exact = some.totals(plan, points)
    for order in ORDERS[1 : ORDERS.index(max(orders))]:
        coarser = tuple(min(order, own) for own in orders)
        errors = some.totals(plan._replace(orders=coarser), points) - exact
        if errors.std() * len(likelihood.cohort) / len(some.cohort) <= most_bias:
            return coarser
    return orders


def gradient_cycles(program: Program, n_sampled: int) -> float:
    """Roughly what one step of NUTS costs, with that many sampled effects."""
    return work(program) + _OVERHEAD + 25 * n_sampled


def root_of(draws: np.ndarray) -> np.ndarray:
    """(parameter, direction): a square root of the covariance of ``draws`` (draw, parameter)."""
    moves = draws - draws.mean(axis=0)
    sds = np.where(np.ptp(draws, axis=0) > 0, moves.std(axis=0), 0)
    _, lengths, directions = np.linalg.svd(
        moves / np.where(sds > 0, sds, np.inf), full_matrices=False
    )
    kept = lengths > 1e-9 * lengths[0]
    return sds[:, None] * directions[kept].T * lengths[kept] / np.sqrt(len(draws))


def _around(centre: np.ndarray, root: np.ndarray) -> np.ndarray:
    return centre + np.random.default_rng(0).standard_normal((_BIAS_POINTS, root.shape[1])) @ root.T


def _levels(
    likelihood: Likelihood, plan: Plan, points: np.ndarray, trial: Trial, strict: float
) -> tuple[Plan, bool]:
    """Each unit's own rule, or staggered lattices if those are safer or cheaper."""
    totals = Totals(likelihood, plan, trial.all_points)
    if likelihood.design.n_effects > MOST_GRIDDED:
        level, is_accurate = lattice_level(totals, trial)
        return plan.at(level), is_accurate
    chosen, errors = likelihood.levels(plan, points, trial.tolerance)
    finer = raised(chosen, likelihood.design.n_effects, 1)
    is_sound = errors.mean() <= trial.tolerance and is_safe(
        likelihood, chosen, finer, trial.far_points
    )
    if is_sound and np.median(chosen.levels) < _DEAR_LEVEL:
        return chosen, True
    level, is_accurate = lattice_level(totals, trial)
    is_cheaper = work(totals.program(level)) < work(likelihood.program(chosen))
    if is_sound and not (is_accurate and is_cheaper):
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
        finer = plan._replace(levels=np.maximum(chosen.levels + MIXTURE_STEP, 4))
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
