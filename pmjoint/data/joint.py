"""The data of a joint model: histories, and how and when each one ended."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pmjoint.data import display
from pmjoint.data.columns import Column, Problems
from pmjoint.data.histories import Histories
from pmjoint.data.labels import listed, some
from pmjoint.data.layout import Layout
from pmjoint.data.outcomes import read_outcomes
from pmjoint.data.periods import ROUNDING
from pmjoint.data.times import Clock
from pmjoint.errors import SpecError

_AFTER_EXIT = ("raise", "drop", "keep")
_START_STOP = (
    "If these are start-stop rows, pass them as periods=, and give the subjects one row each, with "
    "their last stop and its outcome."
)


class JointData(Histories):
    """Repeated visits and one outcome per subject, checked and joined on id.

    Parameters
    ----------
    visits
        A pandas or polars table with one row per visit, or None for survival data alone.
    subjects
        A table with one row per subject. Leave it out if ``visits`` repeats the subjects'
        columns on every row.
    id, time, event_time
        The columns of the subject's id, the visit's time, and the time of the event or censoring.
    cause, event
        A column of outcome labels, a yes/no column, or both. With both, an event whose cause is
        blank is of unknown cause. With ``event`` alone there is one cause, called ``"event"``.
    censored
        The label, or labels, that mean no event.
    unknown
        The label, or labels, of an event of unknown cause, or ``{label: [causes it may be]}``.
    entry_time
        The column of the time at which each subject came under observation, for delayed entry.
    time_zero, time_unit
        For times given as dates: the column of each subject's start date, and the unit to count
        in (years by default). For numbers, ``time_unit`` only names their unit.
    after_exit
        What to do with visits after a subject's exit: ``"raise"``, ``"drop"`` or ``"keep"``.
    periods, start, stop
        A table of hazard covariates that change over follow-up, with each row holding on
        (start, stop], and the names of those two columns.

    Raises
    ------
    DataError
        Listing every problem found, each with its column and first ids.
    """

    exit: np.ndarray
    entry: np.ndarray | None
    outcome_columns: tuple[str, ...]

    def __init__(
        self,
        visits: Any,
        subjects: Any = None,
        *,
        id: str,
        time: str | None = None,
        event_time: str,
        cause: str | None = None,
        event: str | None = None,
        censored: Any = 0,
        unknown: Any = None,
        entry_time: str | None = None,
        time_zero: str | None = None,
        time_unit: str | None = None,
        after_exit: str = "raise",
        periods: Any = None,
        start: str = "start",
        stop: str = "stop",
    ) -> None:
        if after_exit not in _AFTER_EXIT:
            raise SpecError(f"after_exit={after_exit!r} is not one of {', '.join(_AFTER_EXIT)}.")
        if not all(isinstance(name, str) for name in (event_time, cause or "", event or "")):
            raise SpecError("event_time=, cause= and event= take the names of columns.")
        self.after_exit = after_exit
        self.outcome_columns = tuple(name for name in (cause, event) if name is not None)
        layout = Layout(id, time, event_time, entry_time, time_zero, time_unit, start, stop)
        problems = Problems()
        clock = self._read(
            visits, subjects, periods, layout, problems, [event_time, cause, event, entry_time]
        )
        cause_column, event_column, entry_column = (
            None if name is None else self._subjects.column(name, problems)
            for name in (cause, event, entry_time)
        )
        self._outcomes = read_outcomes(cause_column, event_column, censored, unknown)
        self._read_follow_up(clock, self._subjects.column(event_time, problems), entry_column)
        self._settle_late_visits(problems)
        if self.periods is not None:
            first, last = self.periods.ends()
            entry = 0 if self.entry is None else self.entry
            if (
                short := (first > entry * (1 + ROUNDING)) | (last < self.exit * (1 - ROUNDING))
            ).any():
                problems.append(
                    f"The periods of id {some(self.ids[short])} do not cover entry to exit."
                )
        problems.check()

    def _read_follow_up(self, clock: Clock, exit: Column, entry: Column | None) -> None:
        self.exit, self.entry = _subject_times(clock, exit, _START_STOP), None
        exit.report(
            ((self.exit == 0) & self.is_event)[exit.owner],
            "puts an event at time zero",
            "An event needs some time at risk: give its real time, such as half a day.",
        )
        if entry is not None:
            self.entry = _subject_times(clock, entry)
            entry.report(
                (self.entry >= self.exit)[entry.owner],
                f"is not before {exit.name!r}",
                "Correct the times, or remove those subjects, who were never at risk.",
            )

    def _settle_late_visits(self, problems: Problems) -> None:
        exit = self.exit[self.visit_subject]
        late = self.visit_time > exit * (1 + ROUNDING)
        self.visit_time = np.where(late, self.visit_time, np.fmin(self.visit_time, exit))
        self._late = np.bincount(self.visit_subject[late], minlength=self.n_subjects)
        if late.any() and self.after_exit == "raise":
            problems.append(
                f"Column {self.layout.time!r} puts {late.sum():,} of {len(late):,} visits after "
                f"the exit in {self.layout.event_time!r}, for id {some(self.ids[self._late > 0])}. "
                "The two clocks may differ in unit or origin. If they agree, pass "
                'after_exit="drop" or after_exit="keep".'
            )
        if self.after_exit == "drop":
            self._visits = self._visits.take(np.flatnonzero(~late))
            self.visit_time = self.visit_time[~late]

    @property
    def causes(self) -> tuple[str, ...]:
        """The labels of the known causes that occur, sorted."""
        return self._outcomes.causes

    @property
    def outcome(self) -> np.ndarray:
        """Each subject's label: a cause, or the label for censored or unknown."""
        return self._outcomes.each("label")

    @property
    def is_event(self) -> np.ndarray:
        """Whether each subject had an event, of known cause or not."""
        return self._outcomes.each("is_event")

    @property
    def is_unknown(self) -> np.ndarray:
        """Whether each subject had an event of unknown cause."""
        return self._outcomes.each("is_unknown")

    def possible(self, causes: Sequence[Any], *, require_events: bool = True) -> np.ndarray:
        """Which of ``causes`` may have ended each subject's follow-up: bool (subject, cause).

        Every cause in the data must be among ``causes``. Each of those must also occur, unless
        ``require_events=False``, as for held-out subjects.
        """
        return self._outcomes.possible(listed(causes), self.ids, require_events)

    def _marker_column(self, name: str, problems: Problems) -> Column:
        # New patients may come without visits; a marker to be fitted must exist.
        self._visits.column(name, problems)
        return super()._marker_column(name, problems)

    def _keep(self, keep: np.ndarray) -> None:
        super()._keep(keep)
        self.exit, self._late = self.exit[keep], self._late[keep]
        self.entry = None if self.entry is None else self.entry[keep]
        self._outcomes = self._outcomes.subset(keep)

    def _facts(self) -> list[tuple[str, str]]:
        tables = [self._subjects] if self._long else [self._subjects, self._visits]
        return [
            *display.visit_facts(self._visits, self.visit_time, self._late, self.after_exit),
            *display.follow_up_facts(self.entry, self.exit, self.layout.time_unit),
            *display.outcome_facts(self._outcomes),
            *display.blank_facts(tables),
        ]

    def __repr__(self) -> str:
        return display.as_text("JointData", self._facts())

    def _repr_html_(self) -> str:
        return display.as_html("JointData", self._facts())


def _subject_times(clock: Clock, column: Column, advice: str = "") -> np.ndarray:
    column.require()
    times = clock.read(column)
    column.report(times < 0, "is before time zero", "Correct those times.", show=True)
    return column.per_subject(np.where(times < 0, np.nan, times), advice)
