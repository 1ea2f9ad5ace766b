"""Cumulative incidence from the outcomes alone."""

from typing import Any

import numpy as np
import pandas as pd

from pmjoint.accuracy.unknown import CauseShares, membership
from pmjoint.data import JointData
from pmjoint.errors import SpecError


def aalen_johansen(
    entry: np.ndarray, exit: np.ndarray, possible: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """(cause, time). A subject is at risk after ``entry``, up to and including ``exit``."""
    ended = possible.any(axis=1)
    steps, step, counts = np.unique(exit[ended], return_inverse=True, return_counts=True)
    at_risk = np.searchsorted(np.sort(entry), steps) - np.searchsorted(np.sort(exit), steps)
    before = np.r_[1, np.cumprod(1 - counts / at_risk)][:-1]
    mass = (before / at_risk)[step]
    shares = CauseShares(exit[ended], possible[ended]).fractions(mass) * mass[:, None]
    incidence = np.cumsum(membership(step + 1, len(steps) + 1).T @ shares, axis=0)
    return incidence[np.searchsorted(steps, times, side="right")].T


def followed_times(times: Any, last: float) -> np.ndarray:
    values = np.unique(np.asarray(times, float))
    if not len(values) or not ((values >= 0) & (values <= last)).all():
        raise SpecError(f"times must lie between 0 and the end of follow-up, {last:g}.")
    return values


def observed_incidence(data: JointData, times: Any = None) -> pd.DataFrame:
    """The Aalen-Johansen estimate of each cause's cumulative incidence, by default at each event.

    It allows for delayed entry. An event of unknown cause is split among its possible causes in
    the proportions of the events near it in time.
    """
    times = np.r_[0, data.exit[data.is_event]] if times is None else times
    times = followed_times(times, data.exit.max())
    entry = np.zeros(data.n_subjects) if data.entry is None else data.entry
    incidence = aalen_johansen(entry, data.exit, data.possible(data.causes), times)
    return pd.DataFrame(
        incidence.T, pd.Index(times, name="time"), pd.Index(data.causes, name="cause")
    )
