"""The stretches of subjects' histories whose likelihood the kernel computes."""

from typing import NamedTuple, Self

import numpy as np

from pmjoint.design.cohort import Cohort
from pmjoint.design.drift import search
from pmjoint.design.model import Design


class Units(NamedTuple):
    """Each unit has its subject's visits up to ``seen``, and their episodes from ``start`` to ``stop``.

    ``possible`` gives its outcome at ``stop``, and ``sign`` is its weight in the total. Its score is
    the log probability of that outcome, and of the time without events after ``middle``. The
    subject's earlier events are in its density, and its score is conditional on them.
    """

    subject: np.ndarray
    seen: np.ndarray
    start: np.ndarray
    middle: np.ndarray
    stop: np.ndarray
    possible: np.ndarray
    sign: np.ndarray

    def take(self, index: np.ndarray) -> Self:
        return type(self)(*(column[index] for column in self))

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.subject)

    def divisors(self) -> Self:
        """Each unit's chance of reaching ``middle``, to divide by."""
        none = np.zeros_like(self.possible)
        return self._replace(stop=self.middle, possible=none, sign=-self.sign)


def join(*parts: Units) -> Units:
    return Units(*map(np.concatenate, zip(*parts, strict=True)))


def _start(design: Design, cohort: Cohort) -> np.ndarray:
    from_entry = design.spec.entry == "from_entry"
    return cohort.entry if from_entry else np.full(len(cohort), design.span[0])


def whole(design: Design, cohort: Cohort) -> Units:
    """Every subject's full record, scored from entry."""
    n = len(cohort)
    times = (_start(design, cohort), cohort.entry, cohort.exit)
    return Units(np.arange(n), np.full(n, np.inf), *times, cohort.possible, np.ones(n))


def from_entry(design: Design, cohort: Cohort) -> Units:
    """Every subject's full record, with the hazards running only from entry."""
    return whole(design, cohort)._replace(start=cohort.entry)


def likelihood_units(design: Design, cohort: Cohort) -> Units:
    """``whole``, then under delayed entry each subject's divisor: the chance of reaching entry."""
    units = whole(design, cohort)
    if (units.start == units.middle).all():
        return units
    return join(units, units.divisors()._replace(seen=-units.seen))


def between_visits(design: Design, cohort: Cohort) -> Units:
    """From entry to each visit or event in turn, each stretch knowing only what came by its start."""
    events = cohort.episodes.earlier_events()
    cuts = [(np.arange(len(cohort)), cohort.entry), (events.subject, events.stop)]
    cuts += [(visits.subject, visits.time) for visits in cohort.visits]
    subject, time = map(np.concatenate, zip(*cuts, strict=True))
    inside = (time > cohort.entry[subject]) & (time < cohort.exit[subject])
    inside[: len(cohort)] = True
    order = np.flatnonzero(inside)[np.lexsort((time[inside], subject[inside]))]
    subject, time = subject[order], time[order]
    distinct = np.r_[True, (np.diff(subject) != 0) | (np.diff(time) != 0)]
    subject, time = subject[distinct], time[distinct]
    last = np.r_[np.diff(subject) != 0, True]
    stop = np.where(last, cohort.exit[subject], np.roll(time, -1))
    possible = cohort.possible[subject] & last[:, None]
    possible[search(subject, stop, events.subject, events.stop, "left")] = events.possible
    start = _start(design, cohort)[subject]
    return Units(subject, time, start, time, stop, possible, np.ones(len(subject)))


def event_free(design: Design, cohort: Cohort, landmark: np.ndarray) -> Units:
    """Subjects known to be event-free at their landmarks, with the visits up to then."""
    start, none = np.minimum(_start(design, cohort), landmark), np.zeros_like(cohort.possible)
    return Units(
        np.arange(len(cohort)), landmark, start, start, landmark, none, np.ones(len(cohort))
    )
