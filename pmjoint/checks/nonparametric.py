"""Cumulative incidence from the outcomes alone."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pmjoint.accuracy.unknown import CauseShares, membership
from pmjoint.checks.risk_sets import RiskSets
from pmjoint.data import JointData
from pmjoint.data.rounding import snapped_to_any, upper_bound
from pmjoint.errors import SpecError


def aalen_johansen(
    entry: np.ndarray, exit: np.ndarray, possible: np.ndarray, times: np.ndarray, start: float
) -> np.ndarray:
    """(cause, time), from ``start``. A subject is at risk after ``entry`` and through ``exit``."""
    ended = possible.any(axis=1) & (exit > start)
    if not ended.any():
        return np.zeros((possible.shape[1], len(times)))
    steps, step, counts = np.unique(exit[ended], return_inverse=True, return_counts=True)
    at_risk = np.searchsorted(np.sort(entry), steps) - np.searchsorted(np.sort(exit), steps)
    before = np.r_[1, np.cumprod(1 - counts / at_risk)][:-1]
    mass = (before / at_risk)[step]
    shares = CauseShares(exit[ended], possible[ended]).fractions(mass) * mass[:, None]
    incidence = np.cumsum(membership(step + 1, len(steps) + 1).T @ shares, axis=0)
    return incidence[np.searchsorted(steps, times, side="right")].T


def followed_times(times: ArrayLike, exact: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorted ``times`` as given, and as any of the ``exact`` times that they equal but for rounding."""
    given, last = np.unique(np.asarray(times, float)), exact.max()
    values = snapped_to_any(given, np.unique(np.r_[0, exact]), last)
    if not len(values) or not ((values >= 0) & (values <= last)).all():
        raise SpecError(f"times must lie between 0 and the end of follow-up, {upper_bound(last)}.")
    return given, values


def observed_incidence(
    data: JointData, times: ArrayLike | None = None, *, start: float | None = None
) -> pd.DataFrame:
    """The Aalen-Johansen estimate of each cause's cumulative incidence, by default at each event.

    An event of unknown cause is split among its possible causes in the proportions of the events
    near it in time.

    The curve is for those event-free at ``start``, which is in the result's ``attrs["start"]``.
    Under delayed entry it is by default a time at which 10 subjects are at risk. Earlier times are
    NaN, and so are those after the risk set has thinned out in the middle of follow-up.
    """
    entry = np.zeros(data.n_subjects) if data.entry is None else data.entry
    sets, events = RiskSets(entry, data.exit), data.exit[data.is_event]
    stretch = sets.stretch(start)
    if times is None:
        times = np.r_[stretch.start, events[events > stretch.start]]
    labels, times = followed_times(times, np.r_[stretch.start, data.exit])
    sets.warn_of_limits(stretch, start is not None, events, times)
    incidence = aalen_johansen(entry, data.exit, data.possible(data.causes), times, stretch.start)
    incidence[:, ~stretch.holds(times)] = np.nan
    table = pd.DataFrame(
        incidence.T, pd.Index(labels, name="time"), pd.Index(data.causes, name="cause")
    )
    table.attrs["start"] = stretch.start
    return table
