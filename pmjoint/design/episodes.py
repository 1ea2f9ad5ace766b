"""Follow-up as episodes: the stretches of time that each subject spent at risk in some state."""

from typing import NamedTuple, Self

import numpy as np

from pmjoint.design.ranges import rows_of

START = 0
"""The state of a subject who has had no event."""


class Spans(NamedTuple):
    """Stretches (low, high] of time, sorted by the ``row`` that each was cut from."""

    row: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Episodes(NamedTuple):
    """In each row a subject is in ``state`` throughout (start, stop], and between rows is off risk.

    Rows are sorted by subject, then time, and do not overlap. Every subject has at least one.

    ``possible`` is (episode, cause): the causes that may have acted at ``stop``, among those whose
    hazards leave the state. It has none if nothing happened then, and several if the cause is unknown.
    """

    subject: np.ndarray
    state: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    possible: np.ndarray

    @classmethod
    def competing(cls, entry: np.ndarray, exit: np.ndarray, possible: np.ndarray) -> Self:
        """Competing risks: one episode a subject, in the start state."""
        return cls(np.arange(len(exit)), np.full(len(exit), START), entry, exit, possible)

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(*(column[rows] for column in self))

    def is_first(self) -> np.ndarray:
        return np.diff(self.subject, prepend=-1) != 0

    def is_last(self) -> np.ndarray:
        return np.diff(self.subject, append=-1) != 0

    def is_in(self, states: tuple[int, ...]) -> np.ndarray:
        return (self.state[:, None] == states).any(axis=1)

    def has_event(self) -> np.ndarray:
        return self.possible.any(axis=1)

    def is_one_each(self) -> bool:
        """Whether no subject has a second episode."""
        return not len(self.subject) or len(self.subject) == self.subject[-1] + 1

    def is_unbroken(self, states: tuple[int, ...]) -> bool:
        """Whether every subject has a single episode, in one of those states."""
        return self.is_one_each() and bool(self.is_in(states).all())

    def earlier_events(self) -> Self:
        """The episodes that end in an event and are not their subject's last."""
        earlier = np.flatnonzero(~self.is_last())
        return self.take(earlier[self.possible[earlier].any(axis=1)])

    def of(self, subjects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The episodes of each of ``subjects``, end to end: (position in ``subjects``, episode)."""
        return rows_of(self.subject, subjects)

    def time_in(
        self, states: tuple[int, ...], subjects: np.ndarray, start: np.ndarray, stop: np.ndarray
    ) -> Spans:
        """The parts of each (start, stop] that its subject spends in those states.

        Each has at least one span, which may be empty. A subject's first state reaches back before
        their entry, and their last goes on after their exit.
        """
        if self.is_unbroken(states):
            return Spans(np.arange(len(subjects)), start, stop)
        row, episode = self.of(subjects)
        opens = np.where(self.is_first(), -np.inf, self.start)[episode]
        closes = np.where(self.is_last(), np.inf, self.stop)[episode]
        low, high = np.clip([opens, closes], start[row], stop[row])
        high = np.where(self.is_in(states)[episode], high, low)
        # Spans that touch are joined, so that a run of recurrences needs the nodes of one span.
        begins = np.ones(len(row), bool)
        begins[1:] = (row[1:] != row[:-1]) | (low[1:] != high[:-1])
        return Spans(row[begins], low[begins], high[np.roll(begins, -1)])
