"""How finely a program integrates, over time and over each unit's effects."""

from typing import NamedTuple

import numpy as np

from pmjoint.quadrature.effects import (
    dense_rule,
    effect_rule,
    n_dense,
    n_lattices,
    n_rules,
    staggered_rule,
)
from pmjoint.quadrature.mixtures import Mixtures

SAMPLED = -3
"""The level of a unit whose effects are given to the kernel."""
FAINT, BARE = -2, -1
"""Levels with no site, for units whose outcome says little: a cheaper rule, and level 0's."""
LATTICE, DENSE = 100, 200
"""Each starts a ladder of ever finer rules that are staggered from block to block: those of
``staggered_rule``, and of ``dense_rule``."""


class Tilt(NamedTuple):
    """What a plan's total lacks beside one at the finer ``level``, near the parameters ``centre``.

    With δ the distance from there, it is slope · δ + Σ curvatures × (directions @ δ)² / 2.
    ``bias`` is the SD of the error that was left, at the points where it was tested.
    """

    level: int
    centre: np.ndarray
    slope: np.ndarray
    directions: np.ndarray
    curvatures: np.ndarray
    bias: float = 0.0


class Plan(NamedTuple):
    """How finely to integrate: an order for each hazard, and a level and site for each unit.

    With ``mixtures``, each unit has nodes of its own, and its level says how many. ``corrections``
    are then added to the log densities, to cancel the part of the error that every draw shares.
    ``coarsened_from`` has the accurate orders, if ``orders`` are only good enough for the posterior.
    A ``tilt`` is added to the first unit's log density, so only the total is then meaningful.
    """

    orders: tuple[int, ...]
    levels: np.ndarray
    sites: np.ndarray | None = None
    mixtures: Mixtures | None = None
    corrections: np.ndarray | None = None
    coarsened_from: tuple[int, ...] | None = None
    tilt: Tilt | None = None

    @property
    def accurate_orders(self) -> tuple[int, ...]:
        """Those that hold each cumulative hazard to its tolerance, as scores and risks need."""
        return self.coarsened_from or self.orders

    def at(self, level: int) -> "Plan":
        return self._replace(levels=np.full(len(self.levels), level), corrections=None, tilt=None)

    def untilted(self) -> "Plan":
        """The finer plan that a tilt imitates."""
        return self if self.tilt is None else self.at(self.tilt.level)

    def take(self, index: np.ndarray | slice) -> "Plan":
        """Without any tilt, which is for the total of all units."""
        return Plan(
            self.orders,
            self.levels[index],
            None if self.sites is None else self.sites[index],
            None if self.mixtures is None else self.mixtures.take(index),
            None if self.corrections is None else self.corrections[index],
            self.coarsened_from,
        )


def ladder(n_effects: int, level: int) -> range:
    """The levels of the same kind as that one, from the coarsest."""
    if level < LATTICE:
        return range(n_rules(n_effects))
    first = level - level % LATTICE
    return range(first, first + (n_lattices if first == LATTICE else n_dense)(n_effects))


def rule_of_level(q: int, level: int, turn: int) -> np.ndarray:
    if level == SAMPLED:
        return np.empty((0, q + 1))
    if level >= DENSE:
        return dense_rule(q, level - DENSE, turn)
    if level >= LATTICE:
        return staggered_rule(q, level - LATTICE, turn)
    return effect_rule(q, min(level + 1, 0) if level < 0 else level)
