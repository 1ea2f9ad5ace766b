"""Times that are equal but for rounding, and bounds that still hold when they are printed."""

from decimal import ROUND_CEILING, ROUND_FLOOR, Context

import numpy as np

from pmjoint.data.periods import ROUNDING

_DIGITS = 6


def snapped(times: np.ndarray, target: np.ndarray | float, scale: float) -> np.ndarray:
    """``times``, with ``target`` in place of those that equal it but for rounding.

    ``scale`` is the end of follow-up: a target of zero has no size of its own to judge by.
    """
    return np.where(np.abs(times - target) <= ROUNDING * scale, target, times)


def snapped_to_any(times: np.ndarray, targets: np.ndarray, scale: float) -> np.ndarray:
    """Like `snapped`, to the latest of the sorted ``targets`` that each time equals."""
    if not len(targets):
        return times
    latest = np.searchsorted(targets, times + ROUNDING * scale, "right") - 1
    return snapped(times, targets[np.maximum(latest, 0)], scale)


def upper_bound(value: float) -> str:
    """For a message: rounded down, so that the number shown is allowed."""
    return _rounded(value, ROUND_FLOOR)


def lower_bound(value: float) -> str:
    """For a message: rounded up, so that the number shown is allowed."""
    return _rounded(value, ROUND_CEILING)


def _rounded(value: float, direction: str) -> str:
    # From its shortest text, since the binary value of 0.3 is just under 0.3.
    number = Context(_DIGITS, direction).create_decimal(repr(float(value)))
    return f"{float(number):.{_DIGITS}g}"
