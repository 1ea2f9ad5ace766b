import numpy as np
import pandas as pd
import polars as pl
import pytest

from pmjoint.data import Histories
from pmjoint.errors import SpecError


def as_dates(study, write=lambda dates: dates, days=2):
    """The study with each unit of time as that many days after the subject's own start."""
    long = study.long
    start = pd.Timestamp("2020-02-25") + pd.to_timedelta(long["id"], unit="D")
    for name in ("t", "exit"):
        long[name] = write(start + pd.to_timedelta(long[name] * days, unit="D"))
    return long.assign(start=write(start))


@pytest.mark.parametrize(
    "write",
    [
        lambda dates: dates,
        lambda dates: dates.astype("datetime64[s]"),
        lambda dates: dates.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris"),
        lambda dates: dates.dt.strftime("%Y-%m-%d %H:%M"),
        lambda dates: dates.dt.strftime("%Y/%m/%dT%H:%M:%S+02:00"),
    ],
)
@pytest.mark.parametrize(("unit", "days"), [(None, 365.25), ("Day", 1), ("months", 30.4375)])
def test_dates(study, write, unit, days):
    long = as_dates(study, write, days)
    assert study.is_clean(study.read(long, time_zero="start", time_unit=unit))


def test_calendar_days_in_two_tables_and_in_polars(study):
    long = as_dates(study, lambda dates: dates.dt.date, days=14)
    visits = long[["id", "t", "y"]].dropna(subset="t")
    subjects = long.drop(columns=["t", "y"])
    for tables in [
        (visits, subjects),
        [pl.DataFrame(table.to_dict("list")) for table in (visits, subjects)],
    ]:
        data = study.read(*tables, time_zero="start", time_unit="weeks")
        assert data.exit.tolist() == [8, 5, 6, 12, 2]
        assert data.visits["t"].tolist() == [0, 2, 8, -1, 4, 0, 0, 6]


def test_new_patients_are_read_in_the_fitted_unit(study):
    long = as_dates(study, days=7)
    layout = study.read(long, time_zero="start", time_unit="weeks").layout
    assert Histories(long[["id", "t", "start"]][:3], None, layout).visit_time.tolist() == [0, 1, 4]
    assert Histories(None, study.subjects[["id"]], layout).n_subjects == 5


@pytest.mark.parametrize("format", ["%d/%m/%Y", "%m/%d/%y", "%y-%m-%d", "%d.%m.%Y", "%Y%m%d"])
def test_the_order_of_day_and_month_is_never_guessed(study, format):
    long = as_dates(study, lambda dates: dates.dt.strftime(format))
    assert "pd.to_datetime(column, format=" in study.error(long, time_zero="start")


@pytest.mark.parametrize("write", [lambda d: d, lambda d: d.dt.strftime("%d/%m/%Y")])
def test_dates_need_a_time_zero(study, write):
    assert "time_zero=" in study.error(as_dates(study, write))


def test_dates_and_numbers_do_not_mix(study):
    long = as_dates(study).assign(exit=4.0)
    assert "'exit' has values that are not year-month-day" in study.error(long, time_zero="start")


def test_dates_with_and_without_a_time_zone_do_not_mix(study):
    long = as_dates(study)
    long["start"] = long["start"].dt.tz_localize("Asia/Tokyo")
    assert "time zone" in study.error(long, time_zero="start")


def test_durations(study):
    long = study.long
    long["t"] = pd.to_timedelta(long["t"], unit="D")
    assert study.is_clean(study.read(long, time_unit="days"))
    assert "time_unit=" in study.error(long)


def test_a_misspelt_unit(study):
    with pytest.raises(SpecError, match="days, weeks, months, years"):
        study.read(as_dates(study), time_zero="start", time_unit="yrs")


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        (-1.0, "is before time zero ('-1')"),
        (np.inf, "is infinite ('inf')"),
        (np.nan, "is blank"),
        (0.0, "puts an event at time zero"),
        ("1,5", "has values that are not numbers ('1,5')"),
        (True, "has values that are not numbers ('True')"),
    ],
)
def test_impossible_exit(study, value, fault):
    study.subjects["exit"] = [4, 2.5, 3, 6, value]
    assert study.error().startswith(f"Column 'exit' {fault} for id 30.")


def test_censoring_at_time_zero_is_kept(study):
    study.subjects.loc[4, ["exit", "status"]] = 0.0, "alive"
    assert study.read().exit[4] == 0


@pytest.mark.parametrize("value", [np.nan, -np.inf, "n/a"])
def test_impossible_visit_time(study, value):
    study.visits["t"] = [0, 1, 4, value, 2, 0, 0, 3]
    for message in (study.error(), study.error(study.long)):
        assert message.startswith("Column 't'")
        assert "for id 2." in message


def test_entry(study):
    study.subjects["entry"] = [0, 1, 2, 3, 0.5]
    assert study.read(entry_time="entry").entry.tolist() == [0, 1, 2, 3, 0.5]
    study.subjects["entry"] = [0, 2.5, 4, 3, 0.5]
    assert "'entry' is not before 'exit' for id 2, 7." in study.error(entry_time="entry")


def test_visits_after_exit(study):
    study.subjects.loc[0, "exit"] = 0.5
    message = study.error()
    for part in ("2 of 8 visits", "id 1.", "clocks", 'after_exit="drop"', 'after_exit="keep"'):
        assert part in message
    dropped, kept = study.read(after_exit="drop"), study.read(after_exit="keep")
    assert dropped.marker("y").tolist() == [1.5, 0.25, 0.75, 3, 4, 5]
    assert dropped.visit_time.tolist() == [0, -0.5, 2, 0, 0, 3]
    assert "after exit, dropped  2" in repr(dropped)
    assert kept.visit_time.tolist() == study.visits["t"].tolist()
    with pytest.raises(SpecError, match="raise, drop, keep"):
        study.read(after_exit="remove")


def test_a_visit_after_exit_by_rounding_alone_is_at_exit(study):
    study.visits.loc[2, "t"] = np.nextafter(4, 5)
    assert study.is_clean(study.read(after_exit="drop"))
