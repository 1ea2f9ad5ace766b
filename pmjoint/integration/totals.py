"""Rules for the effects that are chosen by the error of the total log density.

Where an association is strong, one rule errs the same way for all subjects. The errors add up, and
can make the density seem to rise without end, so that chains leave the posterior and stay away. On
staggered lattices they cancel instead.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import DENSE, LATTICE, Plan, ladder

WIDE_LATTICE = LATTICE + 3
"""From this level on, lattices reach far into the tails, and are dear."""
_MOST_FAR_ERROR = 1.0  # of the total, outside the posterior


class Trial(NamedTuple):
    """Parameters from the posterior, others from beyond it, and the error allowed a unit on average."""

    points: np.ndarray
    far_points: np.ndarray
    tolerance: float
    most_bias: float = 0.02
    """The SD of the total's error over the posterior, in log density."""

    @property
    def all_points(self) -> np.ndarray:
        return np.r_[self.points, self.far_points]


class Totals:
    """The log likelihood at some ``points``, with all units at one level. Each is found once."""

    def __init__(self, likelihood: Likelihood, plan: Plan, points: np.ndarray) -> None:
        self.likelihood, self.points = likelihood, points
        plain = plan._replace(mixtures=None)
        self._found: dict[int, np.ndarray] = {}
        # A large cohort's programs would fill the memory if all were kept.
        self.program = lru_cache(2)(lambda level: likelihood.program(plain.at(level)))

    def at(self, level: int) -> np.ndarray:
        if level not in self._found:
            self._found[level] = self.likelihood.totals_of(self.program(level), self.points)
        return self._found[level]


def lattice_level(
    totals: Totals, trial: Trial, cheaper: Sequence[int] = (), first: int = LATTICE
) -> tuple[int, bool]:
    """The coarsest level for all units, and whether it is accurate. ``cheaper`` ones go first.

    ``totals`` are at the trial's points, and then its far ones. ``first`` starts the ladder to try.
    """
    likelihood, n_near = totals.likelihood, len(trial.points)
    lattices = ladder(likelihood.design.n_effects, first)
    for level in [*cheaper, *lattices[:-1]]:
        near, far = np.split(totals.at(level) - totals.at(max(level + 1, first)), [n_near])
        is_close = abs(near.mean()) <= trial.tolerance * likelihood.units.count
        # A wide lattice is needed only for a skewed integrand, whose far points are mostly absurd.
        is_wide = WIDE_LATTICE <= level < DENSE
        if near.std() <= trial.most_bias and (is_wide or (is_close and are_small(far))):
            return level, True
    return lattices[-1], False


def is_safe(likelihood: Likelihood, plan: Plan, finer: Plan, far_points: np.ndarray) -> bool:
    """Whether the total holds outside the posterior too."""
    if not len(far_points):
        return True
    coarse, fine = (likelihood.totals(rules, far_points) for rules in (plan, finer))
    return are_small(coarse - fine)


def are_small(errors: np.ndarray) -> bool:
    """Bar the worst, since some far points are absurd."""
    return int((np.abs(errors) > _MOST_FAR_ERROR).sum()) <= len(errors) // 8
