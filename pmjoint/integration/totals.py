"""Rules for the effects that are chosen by the error of the total log density.

Where an association is strong, one rule errs the same way for all subjects. The errors add up, and
can make the density seem to rise without end, so that chains leave the posterior and stay away. On
staggered lattices they cancel instead.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.translate import LATTICE, Plan
from pmjoint.quadrature.effects import n_lattices

WIDE_LATTICE = LATTICE + 3
"""From this level on, lattices reach far into the tails, and are dear."""
_MOST_BIAS = 0.02  # the SD of the total's error over the posterior, in log density
_MOST_FAR_ERROR = 1.0  # of the total, outside the posterior


class Trial(NamedTuple):
    """Parameters from the posterior, others from beyond it, and the error allowed a unit on average."""

    points: np.ndarray
    far_points: np.ndarray
    tolerance: float


def lattice_level(
    likelihood: Likelihood, plan: Plan, trial: Trial, cheaper: Sequence[int] = ()
) -> tuple[int, bool]:
    """The coarsest level for all units, and whether it is accurate. ``cheaper`` ones go first."""
    plain, n_near = plan._replace(mixtures=None), len(trial.points)
    lattices = range(LATTICE, LATTICE + n_lattices(likelihood.design.n_effects))

    @cache
    def totals(level: int) -> np.ndarray:
        return likelihood.values(plain.at(level), np.r_[trial.points, trial.far_points]).sum(axis=1)

    for level in [*cheaper, *lattices[:-1]]:
        near, far = np.split(totals(level) - totals(max(level + 1, LATTICE)), [n_near])
        is_close = abs(near.mean()) <= trial.tolerance * likelihood.units.count
        # A wide lattice is needed only for a skewed integrand, whose far points are mostly absurd.
        is_wide = level >= WIDE_LATTICE
        if near.std() <= _MOST_BIAS and (is_wide or (is_close and _are_small(far))):
            return level, True
    return lattices[-1], False


def is_safe(likelihood: Likelihood, plan: Plan, finer: Plan, far_points: np.ndarray) -> bool:
    """Whether the total holds outside the posterior too."""
    if not len(far_points):
        return True
    coarse, fine = (likelihood.values(rules, far_points).sum(axis=1) for rules in (plan, finer))
    return _are_small(coarse - fine)


def _are_small(errors: np.ndarray) -> bool:
    """Bar the worst, since some far points are absurd."""
    return int((np.abs(errors) > _MOST_FAR_ERROR).sum()) <= len(errors) // 8
