"""How a subject's covariates have changed since their first values."""

from typing import NamedTuple

import numpy as np


def search(
    subject: np.ndarray, time: np.ndarray, subjects: np.ndarray, times: np.ndarray, side: str
) -> np.ndarray:
    """``searchsorted`` by subject, then time: complex numbers sort in just that way."""
    keys = np.empty(len(time), complex)
    wanted = np.empty(np.broadcast(subjects, times).shape, complex)
    keys.real, keys.imag, wanted.real, wanted.imag = subject, time, subjects, times
    return np.searchsorted(keys, wanted, "right" if side == "right" else "left")


class Steps(NamedTuple):
    """Coded covariates less their first values. Every subject has a first row, of zeros."""

    subject: np.ndarray
    time: np.ndarray
    change: np.ndarray  # (row, term)

    def row(self, subjects: np.ndarray, times: np.ndarray) -> np.ndarray:
        latest = search(self.subject, self.time, subjects, times, "right") - 1
        return np.maximum(latest, np.searchsorted(self.subject, subjects))

    def is_first(self) -> np.ndarray:
        return np.diff(self.subject, prepend=-1) != 0


class Drift(NamedTuple):
    """Step functions, one for each of ``subjects``, that an association reads like a curve."""

    steps: Steps
    subjects: np.ndarray

    def value(self, time: np.ndarray) -> np.ndarray:
        return self.steps.change[self.steps.row(self.subjects, time)]

    def slope(self, time: np.ndarray) -> np.ndarray:
        return 0 * self.value(time)

    def area(self, time: np.ndarray) -> np.ndarray:
        steps, starts = self.steps, np.maximum(self.steps.time, 0)
        spans = np.where(steps.is_first()[1:], 0, np.diff(starts))[:, None]
        before = np.cumsum(np.vstack([0 * steps.change[:1], spans * steps.change[:-1]]), axis=0)
        row, first = steps.row(self.subjects, time), np.searchsorted(steps.subject, self.subjects)
        return before[row] - before[first] + (time - starts[row])[:, None] * steps.change[row]

    def breaks(self) -> tuple[float, ...]:
        """One jump, at zero: a link's breaks for it say how far after each real jump to cut."""
        return (0.0,)


def one_step(n_terms: int, time: float, count: int) -> Drift:
    """Stand-in subjects whose every term rises by one at ``time``."""
    steps = Steps(np.zeros(2, int), np.array([0, time]), np.outer([0.0, 1.0], np.ones(n_terms)))
    return Drift(steps, np.zeros(count, int))
