"""Under delayed entry, the effects of those who were still event-free when they entered."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pmjoint.curves.hazards import log_hazard
from pmjoint.curves.outcomes import TimeNodes, cumulative_hazard
from pmjoint.curves.survivors import selecting_causes
from pmjoint.design.arrays import Array, inner, namespace
from pmjoint.design.cohort import Cohort
from pmjoint.design.model import Design
from pmjoint.design.variables import cholesky_factor
from pmjoint.quadrature.effects import effect_rule, n_rules

_MOST_ERROR = 0.01  # the SD of the total's error over the posterior, in log density
_MOST_SUBJECT_ERROR = 3e-4


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """An entrant's effects b have the density N(b) × S(entry | b) / S(entry).

    ``points`` are parameters spread like the posterior, at which the rule for S(entry) is chosen.
    """

    design: Design
    cohort: Cohort
    orders: tuple[int, ...]
    points: np.ndarray

    @cached_property
    def _nodes(self) -> dict[int, TimeNodes]:
        design, cohort = self.design, self.cohort
        origin = np.full(len(cohort), design.span[0])
        return {
            k: TimeNodes.between(design.hazards[k], self.orders[k], cohort, origin, cohort.entry)
            for k in selecting_causes(design, cohort)
        }

    def log_ratio(self, parameters: Array, factor: Array, effects: Array, offsets: Array) -> Array:
        """log S(entry | b) − log S(entry), for each subject."""
        spent = cumulative_hazard(
            self.design, self.cohort, self._nodes, parameters, effects, offsets
        )
        return -spent - self.log_entry(parameters, factor, offsets, self.level)

    def log_entry(
        self, parameters: Array, factor: Array, offsets: Array | None, level: int
    ) -> Array:
        """log S(entry), with the effects integrated out by the rule of that level."""
        design, cohort, xp = self.design, self.cohort, namespace(parameters)
        rule, q = effect_rule(design.n_effects, level), design.n_effects
        rule = rule[rule[:, -1] > np.log(1e-12)]

        def logs_at(cause: int, times: np.ndarray, effects: Array) -> Array:
            states = design.states(cohort, parameters, effects, offsets)
            return log_hazard(design, cause, cohort, times, parameters, states, offsets)

        # A log hazard is linear in the effects, so zero and each column of Γ give all of it.
        spent: Array = np.zeros((len(cohort), len(rule)))
        everyone = np.ones((len(cohort), 1))
        for cause, (times, weights) in self._nodes.items():
            at_zero = logs_at(cause, times, np.zeros((len(cohort), q)))
            slopes = [logs_at(cause, times, everyone * factor[:, j]) - at_zero for j in range(q)]
            moves = sum(slope[:, None] * rule[:, [j]] for j, slope in enumerate(slopes))
            spent = inner(xp.exp(at_zero[:, None] + moves), weights[:, None]) + spent
        logs = rule[:, -1] - spent
        top = logs.max(axis=1)
        return top + xp.log(xp.exp(logs - top[:, None]).sum(axis=1))

    def errors(
        self, points: np.ndarray, level: int, offsets: np.ndarray | None = None
    ) -> np.ndarray:
        """Against the next finer rule, or for the finest against the one before: (point, subject)."""
        other = level + 1 if level + 1 < n_rules(self.design.n_effects) else level - 1
        factors = cholesky_factor(self.design, points)
        return np.array([
            self.log_entry(point, factor, offsets, level) - self.log_entry(point, factor, offsets, other)
            for point, factor in zip(points, factors, strict=True)
        ])  # fmt: skip

    @cached_property
    def level(self) -> int:
        finest = n_rules(self.design.n_effects) - 1
        for level in range(finest):
            errors = self.errors(self.points, level)
            if np.abs(errors).mean() <= _MOST_SUBJECT_ERROR and errors.sum(1).std() <= _MOST_ERROR:
                return level
        return finest
