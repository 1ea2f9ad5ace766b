"""Pareto-smoothed importance weights (Vehtari et al. 2024), for many subjects at once.

ArviZ smooths one subject at a time. The choices that the method leaves open are ArviZ's, so the
numbers agree to rounding.
"""

import math

import numpy as np
from arviz_stats.base import array_stats

_SHORTEST_TAIL = 5
_FEW_DRAWS = 225  # effective ones; up to here the tail is a fifth of the draws
_PRIOR_SHAPE, _PRIOR_WEIGHT = 0.5, 10  # k is shrunk toward the first, as by so many more draws


def log_sum_exp(logs: np.ndarray) -> np.ndarray:
    """Over the last axis. SciPy's takes several times as long."""
    top = logs.max(axis=-1, keepdims=True)
    return top[..., 0] + np.log(np.exp(logs - top).sum(axis=-1))


def smoothed_weights(
    log_likelihood: np.ndarray, efficiency: float
) -> tuple[np.ndarray, np.ndarray]:
    """Normalised log weights that leave each subject out, (subject, draw), and each one's k.

    ``log_likelihood`` is (subject, draw), and ``efficiency`` the share of draws that are effective.
    """
    n_draws = log_likelihood.shape[1]
    is_long = n_draws * efficiency > _FEW_DRAWS
    length = int(3 * math.sqrt(n_draws / efficiency)) if is_long else n_draws // 5
    if length < _SHORTEST_TAIL:
        return array_stats.psislw(log_likelihood, efficiency)  # it says what is wrong
    with np.errstate(all="ignore"):
        log_weights, shape = _smoothed(log_likelihood, length)
    # Ties and infinities are rare, and ArviZ has a rule or an error for each.
    irregular = ~np.isfinite(shape + log_weights.sum(axis=1))
    if irregular.any():
        log_weights[irregular], shape[irregular] = array_stats.psislw(
            log_likelihood[irregular], efficiency
        )
    return log_weights, shape


def _smoothed(log_likelihood: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's ``length`` largest weights give way to the quantiles of a fit to them."""
    logs = log_likelihood.min(axis=1, keepdims=True) - log_likelihood  # the largest weight is one
    largest = np.argsort(logs, axis=1)[:, -length - 1 :]
    weights = np.exp(np.take_along_axis(logs, largest, axis=1))
    threshold = weights[:, :1]
    shape, scale = _generalised_pareto(weights[:, 1:] - threshold)
    shape = (length * shape + _PRIOR_WEIGHT * _PRIOR_SHAPE) / (length + _PRIOR_WEIGHT)
    log_beyond = np.log1p(-(np.arange(length) + 0.5) / length)
    quantiles = threshold + scale * np.expm1(-shape * log_beyond) / shape
    np.put_along_axis(logs, largest[:, 1:], np.log(np.minimum(quantiles, 1)), axis=1)
    return logs - log_sum_exp(logs)[:, None], shape[:, 0]


def _generalised_pareto(excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shape k and scale σ of each sorted row, as columns (Zhang and Stephens 2009).

    Given θ = k / σ, the likeliest k is the mean of log(1 + θx). So θ is averaged over a grid of its
    prior's quantiles, weighted by that profile likelihood. A row whose lowest quarter is tied is NaN.
    """
    length = excess.shape[1]
    quartile = excess[:, [(length + 2) // 4 - 1]]
    quartile[quartile <= excess[:, :1]] = np.nan
    n_points = 30 + math.isqrt(length)
    spacing = np.sqrt(n_points / (np.arange(n_points) + 0.5)) - 1
    grid = spacing / (3 * quartile) - 1 / excess[:, -1:]

    def likeliest_shape(theta: np.ndarray) -> np.ndarray:
        return sum(np.log1p(theta * column[:, None]) for column in excess.T) / length

    shapes = likeliest_shape(grid)
    profile = length * (np.log(grid / shapes) - shapes)
    shares = np.exp(profile - log_sum_exp(profile)[:, None])
    theta = (shares * grid).sum(axis=1, keepdims=True)
    shape = likeliest_shape(theta)
    return shape, shape / theta
