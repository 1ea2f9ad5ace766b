"""Subjects as plain numbers: coded covariates, measurements and outcomes."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from pmjoint.design.drift import Drift, Steps
from pmjoint.design.episodes import Episodes
from pmjoint.design.ranges import rows_of


class Visits(NamedTuple):
    """One marker's measurements, sorted by subject, then time."""

    subject: np.ndarray
    time: np.ndarray
    value: np.ndarray


@dataclass(frozen=True)
class Cohort:
    """``covariates`` holds a matrix for each formula, and ``strata`` the level codes of each column.

    ``episodes`` are the follow-up. ``entry``, ``exit`` and ``possible`` show only its two ends.
    """

    ids: np.ndarray
    covariates: dict[str, np.ndarray]
    strata: dict[str, np.ndarray]
    visits: tuple[Visits, ...]
    episodes: Episodes
    steps: dict[str, Steps] = field(default_factory=dict)
    """For each formula whose covariates change, how they move from those in ``covariates``."""

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def entry(self) -> np.ndarray:
        return self.episodes.start[self.episodes.is_first()]

    @cached_property
    def exit(self) -> np.ndarray:
        return self.episodes.stop[self.episodes.is_last()]

    @cached_property
    def possible(self) -> np.ndarray:
        """(subject, cause): the causes that may have acted at ``exit``."""
        return self.episodes.possible[self.episodes.is_last()]

    def with_entry(self, entry: np.ndarray) -> Self:
        """With each subject's first episode starting then."""
        start = self.episodes.start.copy()
        start[self.episodes.is_first()] = entry
        return replace(self, episodes=self.episodes._replace(start=start))

    def with_possible(self, possible: np.ndarray) -> Self:
        """With other causes at each subject's exit."""
        causes = self.episodes.possible.copy()
        causes[self.episodes.is_last()] = possible
        return replace(self, episodes=self.episodes._replace(possible=causes))

    def take(self, subjects: np.ndarray) -> Self:
        """The subjects at those sorted, distinct positions."""
        owner, episode = self.episodes.of(subjects)

        def of_these(table: Any) -> Any:
            position, rows = rows_of(table.subject, subjects)
            return type(table)(position, *(column[rows] for column in table[1:]))

        return type(self)(
            self.ids[subjects],
            {formula: matrix[subjects] for formula, matrix in self.covariates.items()},
            {column: codes[subjects] for column, codes in self.strata.items()},
            tuple(map(of_these, self.visits)),
            self.episodes.take(episode)._replace(subject=owner),
            {formula: of_these(steps) for formula, steps in self.steps.items()},
        )

    def distinct_rows(self, formula: str) -> tuple[np.ndarray, np.ndarray]:
        """A formula's covariates with a row for each subject, or for each change: (subject, matrix)."""
        if (steps := self.steps.get(formula)) is None:
            return np.arange(len(self)), self.covariates[formula]
        return steps.subject, self.covariates[formula][steps.subject] + steps.change

    def carried(self, formula: str, subjects: np.ndarray, time: np.ndarray) -> np.ndarray:
        """A changing formula's covariates at each of those subjects' time: (row, term)."""
        return self.covariates[formula][subjects] + Drift(self.steps[formula], subjects).value(time)

    def known_by(self, formulas: list[str], times: np.ndarray) -> Self:
        """Without the changes in those formulas' covariates that come after each subject's time."""
        steps = dict(self.steps)
        for formula in formulas:
            table = steps[formula]
            rows = table.is_first() | (table.time <= times[table.subject])
            steps[formula] = Steps(*(column[rows] for column in table))
        return replace(self, steps=steps)

    def chunks(self, size: int) -> list[np.ndarray]:
        """Runs of positions with at most about ``size`` subjects and visits in each."""
        load = 1 + sum(np.bincount(v.subject, minlength=len(self)) for v in self.visits)
        group = np.cumsum(np.broadcast_to(load, len(self))) // size
        return np.split(np.arange(len(self)), np.flatnonzero(np.diff(group)) + 1)
