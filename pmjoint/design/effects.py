"""The random effects of a group, and the columns of the state that they enter."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pmjoint.components.associations import SharedEffects
from pmjoint.components.covariances import Diagonal
from pmjoint.design.markers import MarkerDesign
from pmjoint.spec import JointSpec


class Effect(NamedTuple):
    """One random effect. Its ``owner`` is the marker whose curve it moves, if there is one."""

    label: str
    owner: str | None = None
    curve_column: int | None = None
    """The column of the state through which it moves that curve."""
    is_bare: bool = True
    """Whether it has a column of the state to itself, for a hazard to read."""
    correlation_set: int | None = None
    """Effects may be correlated if they are in the same set. With None it is independent."""
    is_smoothed: bool = False
    """Whether it is a penalised spline's knot, which the covariance does not cover."""


@dataclass(frozen=True)
class Group:
    """The effects that each member of a group has, in the order of their covariance.

    The state has the curves' columns, and then one for each bare effect.
    """

    effects: tuple[Effect, ...]
    n_curve_columns: int

    @cached_property
    def labels(self) -> list[str]:
        return [effect.label for effect in self.effects]

    @cached_property
    def smoothed(self) -> np.ndarray:
        return np.array([effect.is_smoothed for effect in self.effects], bool)

    @cached_property
    def correlated(self) -> np.ndarray:
        """(effect, effect): which pairs may be correlated."""
        # None becomes NaN, which equals nothing.
        sets = np.array([effect.correlation_set for effect in self.effects], float)
        return (sets[:, None] == sets) | np.eye(len(sets), dtype=bool)

    @cached_property
    def bare(self) -> np.ndarray:
        """The effect in each column after the curves'."""
        return np.flatnonzero([effect.is_bare for effect in self.effects])

    def bare_columns(self, owner: str | None) -> np.ndarray:
        """The columns that hold that owner's effects alone."""
        is_owned = [self.effects[index].owner == owner for index in self.bare]
        return self.n_curve_columns + np.flatnonzero(is_owned)

    @cached_property
    def effect_of(self) -> np.ndarray:
        """The effect in each column of the state, or the number of effects for none."""
        in_curves = np.full(self.n_curve_columns, len(self.effects))
        for index, effect in enumerate(self.effects):
            if effect.curve_column is not None:
                in_curves[effect.curve_column] = index
        return np.concatenate([in_curves, self.bare])

    @cached_property
    def placing(self) -> np.ndarray:
        """``effect_of`` as a matrix of zeros and ones: (state column, effect)."""
        return np.eye(len(self.effects) + 1)[self.effect_of, :-1]


def subject_group(spec: JointSpec, markers: list[MarkerDesign]) -> Group:
    """Each subject's effects. The markers' come first, where ``MarkerDesign.effects`` expects them."""
    links = [link for hazard in spec.hazards for link in hazard.links]
    shared = {link.marker for link in links if isinstance(link, SharedEffects)}
    effects = []
    for index, marker in enumerate(markers):
        has_smoothing = getattr(marker.spec.trajectory, "variance", "correlated") != "correlated"
        correlation_set = index if spec.covariance.by_marker else 0
        for label, column in zip(marker.effect_labels, marker.random.tolist(), strict=True):
            is_smoothed = has_smoothing and column >= marker.n_plain
            is_independent = is_smoothed or isinstance(spec.covariance, Diagonal)
            effect = Effect(
                label,
                owner=marker.spec.name,
                curve_column=marker.first_state + column,
                is_bare=marker.spec.name in shared,
                correlation_set=None if is_independent else correlation_set,
                is_smoothed=is_smoothed,
            )
            effects.append(effect)
    return Group(tuple(effects), sum(len(marker.state) for marker in markers))
