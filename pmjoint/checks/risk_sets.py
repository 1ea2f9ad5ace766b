"""Where, under delayed entry, enough subjects are at risk for a nonparametric curve.

An event among few moves the curve a long way for good, and with nobody at risk events go unseen.
"""

import numbers
import warnings
from typing import NamedTuple

import numpy as np

from pmjoint.data.rounding import lower_bound, snapped_to_any, upper_bound
from pmjoint.errors import DataWarning, SpecError

ENOUGH = 10
"""At risk for a curve to start. It carries on while half as many are, or until they never return."""


class Stretch(NamedTuple):
    """A curve is for those event-free at ``start``, and can be estimated up to ``end``."""

    start: float
    end: float

    def holds(self, times: np.ndarray) -> np.ndarray:
        return (times >= self.start) & (times <= self.end)


class RiskSets:
    """``at_risk[j]`` subjects are followed from just after ``times[j]`` to the next of them."""

    def __init__(self, entry: np.ndarray, exit: np.ndarray) -> None:
        self.times = np.unique(np.r_[entry, exit])
        entered, left = (np.searchsorted(np.sort(t), self.times, "right") for t in (entry, exit))
        self.at_risk = entered - left
        # A small study is judged by its own size.
        self.enough = min(ENOUGH, -(-int(self.at_risk.max()) // 2))
        self.stretches = self._stretches()

    def _stretches(self) -> list[Stretch]:
        full, thin = self.at_risk >= self.enough, self.at_risk < self.enough / 2
        decisive = np.flatnonzero(full | thin)
        turns = self.times[decisive[np.diff(full[decisive], prepend=False)]]
        # The last stretch keeps its thinning tail, as any survival curve does.
        starts, ends = turns[::2], [*turns[1::2][: len(turns[::2]) - 1], self.times[-1]]
        return [Stretch(float(a), float(b)) for a, b in zip(starts, ends, strict=True)]

    def _person_time(self, stretch: Stretch) -> float:
        return float(self.at_risk[:-1] @ np.diff(np.clip(self.times, *stretch)))

    def stretch(self, start: float | None) -> Stretch:
        """From ``start``; by default, the stretch with the most follow-up."""
        if start is None:
            return max(self.stretches, key=self._person_time)
        last = float(self.times[-1])
        if not isinstance(start, numbers.Real) or not 0 <= start < last:
            raise SpecError(
                f"start must be from 0 to before the end of follow-up, {upper_bound(last)}, "
                f"not {start!r}."
            )
        start = float(snapped_to_any(np.array([float(start)]), self.times, last)[0])
        return Stretch(start, next((end for _, end in self.stretches if end > start), last))

    def warn_of_limits(
        self, stretch: Stretch, is_chosen: bool, events: np.ndarray, asked: np.ndarray
    ) -> None:
        """Say which of the ``events`` and times ``asked`` a curve leaves out, or that it starts thin.

        ``is_chosen`` is whether the caller gave the start, and so means to leave earlier events out.
        """
        start, end = stretch
        notes = []
        earlier = (events <= start).sum()
        filled = next(full.start for full in self.stretches if full.end == end)
        if start < filled:
            notes.append(f"Until {lower_bound(filled)} few or none are, so it is unreliable.")
        if earlier and not is_chosen:
            notes.append(f"Earlier events, of which there are {earlier:,}, are left out.")
        if (asked < start).any():
            notes.append("Earlier times are NaN.")
        if (asked > end).any():
            resumes = next(later.start for later in self.stretches if later.start >= end)
            notes.append(
                f"After {upper_bound(end)} too few are at risk to carry it on, so later times are "
                f"NaN. Another curve can start at {lower_bound(resumes)}."
            )
        if notes:
            warnings.warn(
                f"The incidence is for those event-free at {lower_bound(start)}: start= sets that "
                f"time, which by default has {self.enough} at risk. {' '.join(notes)}",
                DataWarning,
                stacklevel=3,
            )
