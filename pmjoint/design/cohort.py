"""Subjects as plain numbers: coded covariates, measurements and outcomes."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np


class Visits(NamedTuple):
    """One marker's measurements, sorted by subject, then time."""

    subject: np.ndarray
    time: np.ndarray
    value: np.ndarray


@dataclass(frozen=True)
class Cohort:
    """``covariates`` holds a matrix for each formula, and ``strata`` the level codes of each column.

    ``possible`` is (subject, cause): the causes that may have ended follow-up at ``exit``.
    """

    ids: np.ndarray
    covariates: dict[str, np.ndarray]
    strata: dict[str, np.ndarray]
    visits: tuple[Visits, ...]
    entry: np.ndarray
    exit: np.ndarray
    possible: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, subjects: np.ndarray) -> Self:
        """The subjects at those sorted, distinct positions."""
        position = np.full(len(self), -1)
        position[subjects] = np.arange(len(subjects))
        visits = []
        for subject, time, value in self.visits:
            rows = position[subject] >= 0
            visits.append(Visits(position[subject[rows]], time[rows], value[rows]))
        return type(self)(
            self.ids[subjects],
            {formula: matrix[subjects] for formula, matrix in self.covariates.items()},
            {column: codes[subjects] for column, codes in self.strata.items()},
            tuple(visits),
            self.entry[subjects],
            self.exit[subjects],
            self.possible[subjects],
        )

    def chunks(self, size: int) -> list[np.ndarray]:
        """Runs of positions with at most about ``size`` subjects and visits in each."""
        load = 1 + sum(np.bincount(v.subject, minlength=len(self)) for v in self.visits)
        group = np.cumsum(np.broadcast_to(load, len(self))) // size
        return np.split(np.arange(len(self)), np.flatnonzero(np.diff(group)) + 1)
