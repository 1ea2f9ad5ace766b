"""Subjects and their visits, without outcomes: all that a prediction needs to read."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from pmjoint.data.columns import Column, Problems
from pmjoint.data.ids import index_subjects, join_visits
from pmjoint.data.labels import label_of, quoted, some
from pmjoint.data.layout import Layout
from pmjoint.data.levels import twins_problems
from pmjoint.data.periods import Periods, read_periods
from pmjoint.data.tables import Rows, absent, as_frame, find
from pmjoint.data.times import Clock
from pmjoint.errors import DataError, SpecError


class Histories:
    """Subjects in the order of their sorted ``ids``, and visits sorted by subject, then time.

    ``visits`` may be None or empty. With ``subjects=None``, ``visits`` is one long table that
    repeats each subject's columns on all of their rows. ``visit_subject`` (an index into ``ids``)
    and ``visit_time`` have one value per visit.
    """

    layout: Layout
    visit_time: np.ndarray
    periods: Periods | None

    def __init__(self, visits: Any, subjects: Any, layout: Layout, periods: Any = None) -> None:
        problems = Problems()
        self._read(visits, subjects, periods, layout, problems)
        problems.check()

    def _read(
        self,
        visits: Any,
        subjects: Any,
        periods: Any,
        layout: Layout,
        problems: Problems,
        outcome_columns: Iterable[str | None] = (),
    ) -> Clock:
        self.layout = layout
        self._long = subjects is None
        visits, subjects = _frames(visits, subjects, layout)
        if not len(visits) and not outcome_columns and periods is None:
            layout = replace(layout, time_zero=None)
        title = "visits" if self._long else "subjects"
        needed = [layout.id, layout.time if self._long else None, layout.time_zero]
        problems += absent(subjects, [*needed, *outcome_columns], title)
        if len(visits) and not self._long:
            problems += absent(visits, [layout.id, layout.time], "visits")
        problems.check()

        self._subjects = index_subjects(subjects, layout.id, title, problems)
        if not self.n_subjects:
            raise DataError(*problems, f"The {title} table has no subjects.")
        clock = Clock(layout, self._subjects, problems)
        if self._long:
            rows = self._subjects
        elif len(visits):
            rows = join_visits(visits, layout.id, self.ids, problems)
        else:
            rows = Rows("visits", visits, self.ids, np.empty(0, dtype=np.int64))
        self._read_visits(rows, clock, problems)
        self.periods = (
            None if periods is None else read_periods(periods, layout, self.ids, clock, problems)
        )
        return clock

    def _read_visits(self, rows: Rows, clock: Clock, problems: Problems) -> None:
        time, placeholder = np.empty(0), np.empty(0, dtype=bool)
        if len(rows.owner):
            column = rows.column(str(self.layout.time), problems)
            time = clock.read(column)
            # A long table can list a subject without visits only as one row with no time.
            placeholder = column.blank & (np.bincount(rows.owner)[rows.owner] == 1) & self._long
            column.report(
                column.blank & ~placeholder, "is blank", "Give each visit a time, or remove it."
            )
        self._placeholders = rows.take(np.flatnonzero(placeholder))
        order = _visit_order(rows, time)
        self._visits, self.visit_time = rows.take(order), time[order]

    @property
    def ids(self) -> np.ndarray:
        """One id per subject: int64 if all are plain integers, otherwise text."""
        return self._subjects.ids

    @property
    def n_subjects(self) -> int:
        return len(self.ids)

    @property
    def visit_subject(self) -> np.ndarray:
        return self._visits.owner

    @property
    def visits(self) -> pd.DataFrame:
        """The visits as given, sorted, with canonical ids and numeric times."""
        frame = self._visits.frame.copy()
        _put(frame, self.layout.id, self.ids[self.visit_subject])
        if self.layout.time is not None:
            _put(frame, self.layout.time, self.visit_time)
        return frame

    @property
    def subjects(self) -> pd.DataFrame:
        """Row ``i`` describes ``ids[i]``, in the columns that have one value per subject."""
        rows, columns = self._subjects, {}
        for name, values in rows.frame.items():
            column = Column(str(name), values, rows.ids, rows.owner, Problems())
            if len(values) == self.n_subjects or not column.varies(any_case=True):
                filled_first = np.lexsort((values.isna().to_numpy(), rows.owner))
                first = np.searchsorted(rows.owner[filled_first], np.arange(self.n_subjects))
                columns[name] = values.take(filled_first[first]).reset_index(drop=True)
        frame = pd.DataFrame(columns)
        _put(frame, self.layout.id, self.ids)
        return frame

    def marker(self, name: str) -> np.ndarray:
        """A marker's value at each visit, NaN where blank; True/False and yes/no are 1/0."""
        problems = Problems()
        values = self._marker_column(name, problems).numbers()
        problems.check()
        return values

    def marker_labels(self, name: str) -> np.ndarray:
        """A marker's label at each visit, None where blank."""
        problems = Problems()
        labels = self._marker_column(name, problems).levels()
        problems.check()
        return np.array([*labels.categories, None], dtype=object)[labels.codes]

    def _marker_column(self, name: str, problems: Problems) -> Column:
        if self._placeholders.has(name):
            untimed = self._placeholders.column(name, problems)
            untimed.report(
                ~untimed.blank,
                f"has a value where {self.layout.time!r} is blank",
                "Give each visit a time, or remove it.",
            )
        return self._visit_column(name, problems)

    def _visit_column(self, name: str, problems: Problems) -> Column:
        if len(self.visit_time) and name != self.layout.time:
            return self._visits.column(name, problems)
        return Column(name, pd.Series(self.visit_time), self.ids, self.visit_subject, problems)

    def varies(self, column: str) -> bool:
        """Whether a column changes between some subject's visits."""
        if not len(self.visit_time):
            return False
        self.check_columns([column])
        return self._visits.has(column) and self._visit_column(column, Problems()).varies()

    def subject_covariates(self, columns: Iterable[str]) -> pd.DataFrame:
        """One row per subject: float64, or a Categorical whose first category is the reference.

        Text stays text if some of it differs only in letter case. A column comes from the subject
        table if it is there, and otherwise from the visits.
        """
        problems = Problems()
        values = {
            name: self._subject_covariate(name, problems) for name in self.check_columns(columns)
        }
        problems.check()
        return pd.DataFrame(values, index=pd.RangeIndex(self.n_subjects))

    def settled_covariates(self, columns: Iterable[str]) -> pd.DataFrame:
        """`subject_covariates` for use without a formula, so with no ``C()`` to declare levels."""
        frame, problems = self.subject_covariates(columns), Problems()
        for name, values in frame.items():
            if values.dtype.kind != "f" and not isinstance(values.dtype, pd.CategoricalDtype):
                problems += twins_problems(str(name), values.unique())
        problems.check()
        return frame

    def _subject_covariate(self, name: str, problems: Problems) -> np.ndarray | pd.Categorical:
        if self._subjects.has(name):
            return self._subjects.column(name, problems).subject_covariate()
        unseen = np.bincount(self.visit_subject, minlength=self.n_subjects) == 0
        if unseen.any():
            problems.append(
                f"Column {name!r} is only in the visits, and id {some(self.ids[unseen])} "
                "has none. Put it in the subjects table."
            )
        return self._visit_column(name, problems).subject_covariate()

    def visit_covariates(self, columns: Iterable[str]) -> pd.DataFrame:
        """One row per visit, cleaned like `subject_covariates`; varying columns keep blanks.

        A column comes from the visits if it is there, and otherwise from the subject table.
        """
        problems, values = Problems(), {}
        for name in self.check_columns(columns) if len(self.visit_time) else columns:
            if self._visits.has(name) or not len(self.visit_time):
                column = self._visit_column(name, problems)
                if not column.varies():
                    column.require()
                values[name] = column.covariate()
            else:
                values[name] = self._subject_covariate(name, problems)[self.visit_subject]
        problems.check()
        return pd.DataFrame(values, index=pd.RangeIndex(len(self.visit_time)))

    def has_subject_column(self, name: str) -> bool:
        """Whether the subjects have that column. A long table's visit times are not theirs."""
        is_visit_time = self._long and label_of(name) == label_of(self.layout.time)
        return self._subjects.has(name) and not is_visit_time

    def subject_numbers(self, name: str) -> np.ndarray:
        """Each subject's value in the subject table; NaN if it is absent, blank or not single."""
        if not self._subjects.has(name):
            return np.full(self.n_subjects, np.nan)
        problems = Problems()
        column = self._subjects.column(name, problems)
        numbers = column.numbers()
        problems.check()
        return column.per_subject(numbers)

    def visit_numbers(self, name: str) -> np.ndarray:
        """Each visit's value, or its subject's if the visits lack the column; NaN if unknown."""
        if not self._visits.has(name):
            return self.subject_numbers(name)[self.visit_subject]
        problems = Problems()
        numbers = self._visit_column(name, problems).numbers()
        problems.check()
        return numbers

    def check_columns(self, columns: Iterable[str]) -> list[str]:
        """The names as a list, if the visits or the subjects have each of them."""
        names = [columns] if isinstance(columns, str) else list(columns)
        missing = [n for n in names if not (self._subjects.has(n) or self._visits.has(n))]
        if missing:
            valid = [*self._subjects.frame.columns, *self._visits.frame.columns]
            raise DataError(
                f"The data have no column {quoted(missing)}. Their columns are {quoted(valid)}."
            )
        return names

    def subset(self, subjects: Any) -> Self:
        """Only some subjects, chosen by a mask or by positions. They stay in the order of `ids`."""
        chosen = np.asarray(subjects)
        try:
            positions = np.arange(self.n_subjects)[chosen].ravel()
        except IndexError:
            positions = np.empty(0, dtype=np.int64)
        counts = np.bincount(positions, minlength=self.n_subjects)
        if counts.max() != 1:
            raise SpecError(
                f"subset takes a mask of the {self.n_subjects} subjects or their distinct "
                "positions (not ids), and must keep at least one."
            )
        subset = copy.copy(self)
        subset._keep(counts == 1)
        return subset

    def _keep(self, keep: np.ndarray) -> None:
        self.visit_time = self.visit_time[keep[self.visit_subject]]
        self._subjects = self._subjects.of_subjects(keep)
        self._visits = self._visits.of_subjects(keep)
        self._placeholders = self._placeholders.of_subjects(keep)
        self.periods = self.periods and self.periods.of_subjects(keep)

    def __repr__(self) -> str:
        return f"Histories({self.n_subjects:,} subjects, {len(self.visit_time):,} visits)"


def _frames(visits: Any, subjects: Any, layout: Layout) -> tuple[pd.DataFrame, pd.DataFrame]:
    if visits is None and subjects is None:
        raise DataError("Give a table of visits, a table of subjects, or both.")
    visits = pd.DataFrame() if visits is None else as_frame(visits, "visits", layout.id)
    if len(visits) and layout.time is None:
        raise SpecError(
            "time= must name the visits' time column. For survival data alone, pass visits=None."
        )
    return visits, visits if subjects is None else as_frame(subjects, "subjects", layout.id)


def _visit_order(rows: Rows, time: np.ndarray) -> np.ndarray:
    """The positions of the timed rows, by subject, then time, then content."""
    order = np.lexsort((time, rows.owner))
    order = order[~np.isnan(time[order])]
    repeats = (np.diff(rows.owner[order]) == 0) & (np.diff(time[order]) == 0)
    if repeats.any():
        # Without this, the order of two visits at one time would follow the file's.
        tied = np.append(repeats, False) | np.append(False, repeats)
        at = order[tied]
        cells = rows.frame.take(at).sort_index(axis=1)
        cells = cells.apply(lambda values: values.map(str) if values.dtype == object else values)
        content = pd.util.hash_pandas_object(cells, index=False).to_numpy()
        order[tied] = at[np.lexsort((content, time[at], rows.owner[at]))]
    return order


def _put(frame: pd.DataFrame, name: str, values: np.ndarray) -> None:
    existing = find(frame, name)
    frame[name if existing is None else existing.name] = values
