"""Quantiles of measurements as normal scores, computed in logs so that far tails keep their size."""

from typing import Protocol

import numpy as np
from scipy.special import ndtri_exp

from pmjoint.components.families import Bernoulli, Family, Values

_UNDERFLOW = -690.0  # the log of a probability below which SciPy's tails lose their digits


class _Distribution(Protocol):
    """The last three are needed only by a distribution whose log tails can underflow."""

    def logcdf(self, values: np.ndarray) -> np.ndarray: ...
    def logsf(self, values: np.ndarray) -> np.ndarray: ...
    def logpdf(self, values: np.ndarray) -> np.ndarray: ...
    def logpmf(self, values: np.ndarray) -> np.ndarray: ...
    def support(self) -> tuple[np.ndarray, np.ndarray]: ...


def normal_scores(
    family: Family,
    values: np.ndarray,
    curves: np.ndarray,
    extras: Values,
    trials: np.ndarray,
    shares: np.ndarray,
) -> np.ndarray:
    """For a value that stands for a range of quantiles, ``shares`` says how far up it to go."""
    mirrored = np.zeros(len(values), bool)
    if isinstance(family, Bernoulli):  # a chance near 1 rounds to it, so count the failures
        mirrored = curves > 0
        values = np.where(mirrored, trials - values, values)
        shares = np.where(mirrored, 1 - shares, shares)
        curves = -np.abs(curves)
    distribution = family.distribution(curves, extras, trials)
    with np.errstate(all="ignore"):
        low, high = (_log_tails(distribution, end) for end in family.bracket(values))
        below, above = np.logaddexp(np.log1p(-shares) + low, np.log(shares) + high)
    scores = np.where(below < above, 1, -1) * ndtri_exp(np.minimum(below, above))
    return np.where(mirrored, -scores, scores)


def _log_tails(distribution: _Distribution, values: np.ndarray) -> np.ndarray:
    """The log chance of at most each value, and of more: (2, value)."""
    tails = np.array([distribution.logcdf(values), distribution.logsf(values)])
    if not hasattr(distribution, "support"):
        return tails
    lowest, highest = distribution.support()
    possible = (values >= lowest) & (values < highest) & np.isfinite(values)
    for tail, direction in zip(tails, (-1, 1), strict=True):
        if (lost := possible & ~(tail > _UNDERFLOW)).any():
            tail[lost] = _far_tail(distribution, values, direction)[lost]
    return tails


def _far_tail(distribution: _Distribution, values: np.ndarray, direction: int) -> np.ndarray:
    """So far out, the density falls almost geometrically, and a tail is the sum of that series."""
    if hasattr(getattr(distribution, "dist", None), "pmf"):
        log_density, step = distribution.logpmf, np.ones(len(values))
        first = values + max(direction, 0)
    else:
        lowest, highest = distribution.support()
        room = np.minimum(values - lowest, highest - values)
        step = 1e-8 * np.where(np.isfinite(room), room, np.maximum(np.abs(values), 1))
        log_density, first = distribution.logpdf, values + direction * step / 2
    log_ratio = log_density(first + direction * step) - log_density(first)
    return log_density(first) + np.log(step) - np.log(-np.expm1(log_ratio))
