"""Spline bases and penalties that several components share."""

from functools import lru_cache

import numpy as np
from scipy.interpolate import CubicSpline, PPoly


@lru_cache(maxsize=64)
def natural_cardinal(knots: tuple[float, ...]) -> PPoly:
    """Natural cubic splines that are 1 at one knot and 0 at the others, and linear outside."""
    inner = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
    span = knots[-1] - knots[0]
    ends = np.zeros((4, 2, len(knots)))
    ends[2] = inner([knots[0], knots[-1]], 1)
    ends[3] = inner(knots[0]) - span * ends[2, 0], inner(knots[-1])
    pieces = np.concatenate([ends[:, :1], inner.c, ends[:, 1:]], axis=1)
    return PPoly(pieces, [knots[0] - span, *knots, knots[-1] + span])


def difference_penalty(size: int, order: int) -> np.ndarray:
    """The precision, up to scale, of a random walk of that order."""
    differences = np.diff(np.eye(size), order, axis=0)
    return differences.T @ differences
