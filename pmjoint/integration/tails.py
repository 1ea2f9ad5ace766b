"""Plans for effects with heavy tails and several modes, which no one Gaussian can stand in for.

Each unit gets a mixture: its modes, wider copies of them, and its Gaussian part, which is wider
than any tail. A few steps of EM then fit the mixture to the unit's density.
"""

from collections.abc import Iterator

import numpy as np

from pmjoint.integration.modes import (
    MOST_MODES,
    Modes,
    Whitening,
    find_modes,
    heavy_markers,
    whitening,
)
from pmjoint.kernel.calls import DENSITY, SCORE, node_shares
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import SAMPLED, Plan
from pmjoint.parallel import each
from pmjoint.quadrature.mixtures import Mixtures, budgets

_EM_LEVELS = (2, 3, 4, 4)
_MERGED_LEVELS = 4
# From each level on, the level that checks it. A ratio's errors largely cancel, so it needs less.
_CHECKS = {DENSITY: {0: 6, 3: 8, 6: 10}, SCORE: {0: 5, 2: 7, 5: 10}}
_FINEST = 8
_ROUGH_LEVEL = 3  # a unit that needs this level has its correction taken from a finer rule still
_LEAST_WEIGHT = 1e-3
_NEGLIGIBLE = 1e-4  # a wider copy's share of the mass
_FAR = 2.5  # SDs from the main mode
_FAR_WEIGHT = 0.003
_NODES_AT_ONCE = 500_000
_UNITS_AT_ONCE = 2_000


def adapted_plan(
    likelihood: Likelihood, orders: tuple[int, ...], parameters: np.ndarray, level: int
) -> Plan:
    """``likelihood.sited``, and under heavy tails a mixture for each unit too."""
    if not heavy_markers(likelihood.design):
        return likelihood.sited(orders, parameters, level)
    parts = map(likelihood.part, _batches(np.arange(likelihood.units.count), _UNITS_AT_ONCE))
    return join_plans(each(lambda part: _fitted(part, orders, parameters), parts)).at(level)


def join_plans(plans: list[Plan]) -> Plan:
    """Plans that have sites and corrections, for their units end to end."""
    mixtures = [plan.mixtures for plan in plans if plan.mixtures is not None]
    return Plan(
        plans[0].orders,
        np.concatenate([plan.levels for plan in plans]),
        np.concatenate([plan.sites for plan in plans]),
        Mixtures(*map(np.concatenate, zip(*mixtures, strict=True))) if mixtures else None,
        np.concatenate([plan.corrections for plan in plans]),
    )


def has_far_modes(mixtures: Mixtures) -> np.ndarray:
    """Which units have mass in a mode that NUTS might not reach from the main one."""
    far = np.linalg.norm(mixtures.means[:, :MOST_MODES], axis=2) > _FAR
    return (mixtures.weights[:, :MOST_MODES] * far).sum(axis=1) > _FAR_WEIGHT


def _batches(units: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (units[start : start + size] for start in range(0, len(units), size))


def _first_guess(modes: Modes, sited: Whitening) -> Mixtures:
    """The modes, a wider copy of each, a still wider one of the first, and the Gaussian part."""
    count, n_modes, q = modes.places.shape
    source = np.r_[np.arange(n_modes), np.arange(n_modes), 0, 0]
    # Raising a mode's terms to a power below 1 widens it, and moves it towards the Gaussian part.
    powers = np.r_[np.repeat([0.9, 0.25], n_modes), 0.05, 0.0]
    weights = modes.masses[:, source] * np.r_[np.repeat([0.7, 0.25], n_modes), 0.04, 0.01]
    weights[:, :-1] = np.maximum(weights[:, :-1], _LEAST_WEIGHT) * (weights[:, :-1] > 0)
    used = weights > 0
    unit, component = np.nonzero(used)
    curvature, place = (part[unit, source[component]] for part in (modes.curvatures, modes.places))
    power = powers[component, None, None]
    covariance = np.linalg.pinv(np.eye(q) + power * curvature, hermitian=True)
    mean = covariance @ (power * (np.eye(q) + curvature)) @ place[..., None]

    inverse = np.linalg.inv(sited.root)
    shift = (inverse @ (modes.plain.mean - sited.mean)[..., None])[unit]
    stretch = (inverse @ modes.plain.root)[unit]
    means, covariances = np.zeros((count, len(source), q)), np.zeros((count, len(source), q, q))
    means[used] = (shift + stretch @ mean)[..., 0]
    covariances[used] = stretch @ covariance @ stretch.swapaxes(1, 2)
    return Mixtures.of(weights, means, covariances)


def _fitted(likelihood: Likelihood, orders: tuple[int, ...], parameters: np.ndarray) -> Plan:
    modes = find_modes(likelihood, orders, parameters)
    plan = likelihood.plan(orders, SAMPLED, modes.sites)
    mixtures = _first_guess(modes, whitening(likelihood, likelihood.program(plan), parameters))
    # The modes and the Gaussian part stay, however light: other parameters may give them weight.
    stays = np.zeros(mixtures.weights.shape, bool)
    stays[:, :MOST_MODES], stays[:, -1] = modes.masses > 0, True
    offsets = likelihood.unit_offsets(likelihood.offsets)
    for level in _EM_LEVELS:
        plan = plan.at(level)._replace(mixtures=mixtures)
        shares = node_shares(likelihood.program(plan), parameters, offsets)
        weights, means, covariances = mixtures.moments(plan.levels, shares)
        means[:, -1], covariances[:, -1] = mixtures.means[:, -1], mixtures.covariances[:, -1]
        weights = np.maximum(weights, _LEAST_WEIGHT) * (stays | (weights > _NEGLIGIBLE))
        mixtures = Mixtures.of(weights, means, covariances)
    return plan._replace(mixtures=mixtures, corrections=np.zeros(likelihood.units.count))


def choose_levels(
    likelihood: Likelihood, plan: Plan, points: np.ndarray, tolerance: float
) -> tuple[Plan, np.ndarray]:
    """``likelihood.levels``, or ``calibrated`` for a plan that has mixtures."""
    if plan.mixtures is None:
        return likelihood.levels(plan, points, tolerance)
    return calibrated(likelihood, plan, points, tolerance)


def most_demanding(
    likelihood: Likelihood, orders: tuple[int, ...], points: np.ndarray, count: int
) -> np.ndarray:
    """The points at which the mixtures' rules stray furthest from their usual error."""
    plan = adapted_plan(likelihood, orders, points.mean(axis=0), 1)
    gaps = likelihood.values(plan, points) - likelihood.values(plan.at(3), points)
    strays = np.abs(gaps - gaps.mean(axis=0)).sum(axis=1)
    return points[np.argsort(-strays)[:count]]


def calibrated(
    likelihood: Likelihood,
    plan: Plan,
    points: np.ndarray,
    tolerance: float,
    column: int = DENSITY,
    finest: int = _FINEST,
) -> tuple[Plan, np.ndarray]:
    """Give each unit the coarsest rule that agrees with a far finer one, and the error then left.

    Under heavy tails rules converge slowly, so neighbouring ones cannot check each other. But most
    of a rule's error is the same at every point, and the plan's corrections take that part away.
    """
    count, sizes = likelihood.units.count, budgets(likelihood.design.n_effects)
    assert plan.mixtures is not None

    def values(
        units: np.ndarray, mixtures: Mixtures, level: int, at: np.ndarray = points
    ) -> np.ndarray:
        trial = plan.at(level)._replace(mixtures=mixtures)
        return np.hstack([
            likelihood.part(batch).values(trial.take(batch), at, column)
            for batch in _batches(units, _NODES_AT_ONCE // sizes[level])
        ])  # fmt: skip

    full, merged = plan.mixtures, plan.mixtures.merged()
    open_units, checks = np.arange(count), _CHECKS[column]
    fine, is_merged = np.empty((len(points), count)), np.zeros(count, bool)
    levels, corrections, errors = np.zeros(count, int), np.zeros(count), np.zeros(count)
    for level in range(finest + 1):
        if level in checks and len(open_units):
            fine[:, open_units] = values(open_units, full, min(checks[level], finest + 2))
        # Few nodes go further in one Gaussian, if the unit is nearly one.
        candidates = [merged] if level < _MERGED_LEVELS else []
        if level > 0:
            candidates.append(full)
        for mixtures in candidates:
            if not len(open_units):
                break
            gaps = np.nan_to_num(fine[:, open_units] - values(open_units, mixtures, level))
            levels[open_units], is_merged[open_units] = level, mixtures is merged
            corrections[open_units] = gaps.mean(axis=0)
            errors[open_units] = np.abs(gaps - gaps.mean(axis=0)).max(axis=0)
            open_units = open_units[errors[open_units] > tolerance]
    if len(rough := np.flatnonzero(levels >= _ROUGH_LEVEL)):
        # The check's own error is nearly the same at every point too, so one point measures it.
        corrections[rough] += values(rough, full, finest + 3, points[-1:])[0] - fine[-1, rough]
    chosen = full.replaced(is_merged, merged)
    return plan._replace(levels=levels, mixtures=chosen, corrections=corrections), errors
