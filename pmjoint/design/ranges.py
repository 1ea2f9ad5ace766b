"""Ranges of unequal length, laid end to end."""

import numpy as np


def ragged(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every ``range(start, stop)`` end to end, as (which range, value)."""
    counts = np.maximum(stops - starts, 0)
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) - (np.cumsum(counts) - counts - starts)[which]


def rows_of(owners: np.ndarray, subjects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each subject's rows in a table that is sorted by ``owners``: (position in ``subjects``, row)."""
    return ragged(np.searchsorted(owners, subjects), np.searchsorted(owners, subjects, "right"))
