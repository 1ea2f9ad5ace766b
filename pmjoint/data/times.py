"""Time columns, given as numbers, durations or dates, on one numeric scale."""

import re

import numpy as np
import pandas as pd

from pmjoint.data.columns import Column, Problems
from pmjoint.data.layout import DAYS_PER_UNIT, Layout
from pmjoint.data.tables import Rows

_ISO_DATE = re.compile(r"\d{4}[-/]\d\d?[-/]\d\d?([ T].*)?")
_ANY_DATE = re.compile(r"\d{1,4}([-/. ])\w{1,9}\1\d{2,4}([ T].*)?")
_UTC_OFFSET = re.compile(r":.*(Z|[-+]\d\d(:?\d\d)?)$")
# Whole microseconds are exact in a float64, so equal dates give equal times.
_TICK = pd.Timedelta(1, "us")
_TICKS_PER_DAY = 86_400e6


class Clock:
    """Reads time columns as float64 in the layout's unit, from each subject's time zero."""

    def __init__(self, layout: Layout, subjects: Rows, problems: Problems) -> None:
        self._unit = DAYS_PER_UNIT.get(layout.time_unit or "", np.nan) * _TICKS_PER_DAY
        self._zero: np.ndarray | None = None
        if layout.time_zero is not None:
            column = subjects.column(layout.time_zero, problems)
            column.require()
            ticks, self._zoned = _dates(column)
            self._zero = column.per_subject(ticks)

    def read(self, column: Column) -> np.ndarray:
        """One time per row, NaN where it is blank or was reported as unreadable."""
        if self._zero is not None:
            ticks, zoned = _dates(column)
            column.report(
                ~np.isnan(ticks) & (zoned != self._zoned),
                "and time zero do not both have a time zone",
                "Remove it with .dt.tz_localize(None).",
            )
            return (ticks - self._zero[column.owner]) / self._unit
        if column.values.dtype.kind == "m":
            if np.isnan(self._unit):
                units = ", ".join(DAYS_PER_UNIT)
                column.report(~column.blank, "holds durations", f"Give time_unit=: {units}.")
            return (column.values.astype("timedelta64[us]") / _TICK).to_numpy() / self._unit
        if not column.is_numeric and any(map(_ANY_DATE.fullmatch, column.distinct[1])):
            return column.numbers(
                yes_no=False,
                remedy="For dates, name the column of each subject's start date as time_zero=.",
            )
        return column.numbers(yes_no=False)


def _dates(column: Column) -> tuple[np.ndarray, bool]:
    """Microseconds since 1970 for each row, and whether the dates have a time zone."""
    if column.values.dtype.kind == "M" and not isinstance(column.values.dtype, pd.ArrowDtype):
        return _ticks(column.values), column.values.dt.tz is not None
    codes, texts = column.distinct
    # Only year-first text is read: 01/02/2024 is two different days.
    iso = [text if _ISO_DATE.fullmatch(text) else None for text in texts]
    parsed = pd.to_datetime(pd.Series(iso), format="ISO8601", errors="coerce", utc=True)
    ticks = _ticks(parsed)[codes]
    column.report(
        np.isnan(ticks) & ~column.blank,
        "has values that are not year-month-day dates",
        "With time_zero=, every time is a date, and day and month order is never guessed: "
        'convert the column first, as in pd.to_datetime(column, format="%d/%m/%Y").',
        show=True,
    )
    return ticks, any(_UTC_OFFSET.search(text) for text in iso if text)


def _ticks(dates: pd.Series) -> np.ndarray:
    moments = pd.to_datetime(dates, utc=True).dt.tz_localize(None).to_numpy("datetime64[us]")
    return np.where(np.isnat(moments), np.nan, moments.astype(np.int64))
