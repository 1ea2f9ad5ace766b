"""Visit schedules and censoring times: as the user gives them, or like a real cohort's."""

from typing import Any

import numpy as np

from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.ranges import ragged
from pmjoint.errors import SpecError

MAX_VISITS = 50_000_000


def per_subject(what: str, given: Any, n: int, rng: np.random.Generator) -> np.ndarray:
    """A number, an array, a frozen scipy distribution or a function ``(rng, n)``, as an array."""
    if hasattr(given, "rvs"):
        given = given.rvs(size=n, random_state=rng)
    try:
        values = np.broadcast_to(np.asarray(given(rng, n) if callable(given) else given, float), n)
    except (TypeError, ValueError):
        raise SpecError(
            f"{what} must give one time, or one for each of the {n} subjects."
        ) from None
    if not (np.isfinite(values) & (values >= 0)).all():
        raise SpecError(f"{what} must give finite times that are not negative.")
    return values


def scheduled(given: Any, n: int, rng: np.random.Generator) -> Visits:
    """Times common to all, or an array (subject, visit) with NaN for none, or a function for one."""
    times = np.atleast_2d(np.asarray(given(rng, n) if callable(given) else given, float))
    if times.ndim != 2 or len(times) not in (1, n) or np.isinf(times).any():
        raise SpecError(f"visits must give a list of finite times, or an array with {n} rows.")
    if n * times.shape[1] > MAX_VISITS:
        raise SpecError(f"That is more than the limit of {MAX_VISITS:,} simulated visits.")
    times = np.broadcast_to(np.sort(times, axis=1), (n, times.shape[1]))
    subject, visit = np.nonzero(~np.isnan(times))
    return Visits(subject, times[subject, visit], np.zeros(len(subject)))


def censoring_like(cohort: Cohort, rng: np.random.Generator) -> np.ndarray:
    """When each subject's follow-up would have ended: known if censored, else drawn from the
    Kaplan-Meier estimate of censoring beyond their event."""
    censored = ~cohort.possible.any(axis=1)
    times, counts = np.unique(cohort.exit[censored], return_counts=True)
    at_risk = np.searchsorted(np.sort(cohort.entry), times) - np.searchsorted(
        np.sort(cohort.exit), times
    )
    hazard = np.r_[0, np.cumsum(-np.log1p(-np.minimum(counts / np.maximum(at_risk, 1), 1 - 1e-12)))]
    reached = hazard[np.searchsorted(times, cohort.exit)] + rng.standard_exponential(len(cohort))
    drawn = np.r_[times, cohort.exit.max()][np.searchsorted(hazard[1:], reached)]
    return np.where(censored, cohort.exit, drawn)


def schedule_like(cohort: Cohort, visits: Visits, until: np.ndarray) -> Visits:
    """The real visits, continued after a subject's event at the cohort's rate of visits."""
    during = visits.time <= cohort.exit[visits.subject]
    later = (visits.time > cohort.entry[visits.subject]) & during
    gap = (cohort.exit - cohort.entry).sum() / max(later.sum(), 1)
    last = cohort.entry.copy()
    np.maximum.at(last, visits.subject, visits.time)
    first = np.maximum((cohort.exit - last) // gap, 0).astype(int) + 1
    subject, step = ragged(first, np.where(later.any(), (until - last) // gap + 1, 0).astype(int))
    subject, time = np.r_[visits.subject, subject], np.r_[visits.time, last[subject] + gap * step]
    order = np.lexsort((time, subject))
    return Visits(subject[order], time[order], np.zeros(len(order)))


def until(visits: Visits, exit: np.ndarray) -> Visits:
    return Visits(*(column[visits.time <= exit[visits.subject]] for column in visits))
