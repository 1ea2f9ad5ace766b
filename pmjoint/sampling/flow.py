"""Straighten a curved posterior, using the draws of a run that found it hard.

Each coordinate in turn is a regression on the earlier ones, with a few of their products, plus
skewed noise whose log SD is linear in them. That map from the noise is one-to-one, so a poor one
costs only time. It undoes the usual faults of a marker that says little: an association that is
looser when the effects' SD is small, and a baseline that must offset association × marker.
"""

from typing import NamedTuple

import numba
import numpy as np
from scipy import special

from pmjoint.pilot.optimise import Density

_REACH = 4.0  # SDs, beyond which a coordinate's pull on later ones levels off
_KNEE = 1.6  # SDs of the noise, over which its skew sets in
_MOST_DRIVERS = 16
_MOST_TERMS = 8
# The draws are worth far fewer independent ones, so a term must explain this share of the variance.
_LEAST_GAIN, _LEAST_SCALE_GAIN = 0.04, 0.02


class Flow(NamedTuple):
    """With x standardised and in ``order``, and s its soft limit:

    x[j] = level[j] + linear[j] @ x + Σ weight × s[a] × s[b] + exp(log_sd[j] + scale[j] @ s) × noise[j]

    ``products`` has a row (j, a, b) for each weight, sorted by j.
    """

    order: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    level: np.ndarray
    linear: np.ndarray
    products: np.ndarray
    weights: np.ndarray
    log_sd: np.ndarray
    scale: np.ndarray
    skew: np.ndarray

    def log_density(self, evaluate: Density, z: np.ndarray) -> tuple[float, np.ndarray]:
        """The flow covers the first coordinates, and the rest are left as they are."""
        size, point = len(self.order), z.copy()
        x, log_jacobian = _forward(z[:size].copy(), *self[3:])
        point[self.order] = self.mean + self.sd * x
        value, gradient = evaluate(point)
        gradient[:size] = _backward(z[:size].copy(), x, gradient[self.order] * self.sd, *self[3:])
        return value + log_jacobian + float(np.log(self.sd).sum()), gradient

    def unfold(self, evaluate: Density, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        point = z.copy()
        point[self.order] = (
            self.mean + self.sd * _forward(z[: len(self.order)].copy(), *self[3:])[0]
        )
        return point


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _forward(
    z: np.ndarray, level: np.ndarray, linear: np.ndarray, products: np.ndarray, weights: np.ndarray,
    log_sd: np.ndarray, scale: np.ndarray, skew: np.ndarray,
) -> tuple[np.ndarray, float]:  # fmt: skip
    x, soft, log_jacobian, term = np.empty(len(z)), np.empty(len(z)), 0.0, 0
    for j in range(len(z)):
        centre, log_width, radius = level[j], log_sd[j], np.hypot(z[j], _KNEE)
        for i in range(j):
            centre += linear[j, i] * x[i]
            log_width += scale[j, i] * soft[i]
        while term < len(weights) and products[term, 0] == j:
            centre += weights[term] * soft[products[term, 1]] * soft[products[term, 2]]
            term += 1
        x[j] = centre + np.exp(log_width) * (z[j] + skew[j] * (radius - _KNEE))
        soft[j] = x[j] / np.hypot(1.0, x[j] / _REACH)
        log_jacobian += log_width + np.log(1 + skew[j] * z[j] / radius)
    return x, log_jacobian


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _backward(
    z: np.ndarray, x: np.ndarray, d_x: np.ndarray, level: np.ndarray, linear: np.ndarray,
    products: np.ndarray, weights: np.ndarray, log_sd: np.ndarray, scale: np.ndarray,
    skew: np.ndarray,
) -> np.ndarray:  # fmt: skip
    """The gradient in z of a density plus the log Jacobian, from the density's gradient in x."""
    soft, d_soft, d_z, term = np.empty(len(z)), np.zeros(len(z)), np.empty(len(z)), len(weights) - 1
    for j in range(len(z)):
        soft[j] = x[j] / np.hypot(1.0, x[j] / _REACH)
    for j in range(len(z) - 1, -1, -1):
        pull = d_x[j] + d_soft[j] / np.hypot(1.0, x[j] / _REACH) ** 3
        log_width, radius = log_sd[j], np.hypot(z[j], _KNEE)
        for i in range(j):
            log_width += scale[j, i] * soft[i]
        width, slope = np.exp(log_width), 1 + skew[j] * z[j] / radius
        d_z[j] = pull * width * slope + skew[j] * _KNEE**2 / radius**3 / slope
        d_log_width = 1 + pull * width * (z[j] + skew[j] * (radius - _KNEE))
        for i in range(j):
            d_x[i] += pull * linear[j, i]
            d_soft[i] += d_log_width * scale[j, i]
        while term >= 0 and products[term, 0] == j:
            a, b = products[term, 1], products[term, 2]
            d_soft[a] += pull * weights[term] * soft[b]
            d_soft[b] += pull * weights[term] * soft[a]
            term -= 1
    return d_z


def fit_flow(points: np.ndarray, order: np.ndarray) -> Flow:
    """``order`` lists the columns of ``points`` (draw, coordinate), those that drive others first."""
    mean, sd, size = points[:, order].mean(axis=0), points[:, order].std(axis=0), len(order)
    x = (points[:, order] - mean) / sd
    soft = x / np.hypot(1, x / _REACH)
    level, log_sd, skew = np.zeros((3, size))
    linear, scale, products, weights = np.zeros((size, size)), np.zeros((size, size)), [], []
    for j in range(size):
        earlier = np.column_stack([np.ones(len(x)), x[:, :j]])
        drivers = soft[:, : min(j, _MOST_DRIVERS)]
        a, b = np.tril_indices(drivers.shape[1])
        candidates, widths = drivers[:, a] * drivers[:, b], np.ones(len(x))
        for _ in range(2):  # the second turn weighs each draw by its own width
            chosen, found, residuals = _select(
                x[:, j] / widths,
                earlier / widths[:, None],
                candidates / widths[:, None],
                _LEAST_GAIN,
            )
            residuals *= widths
            sizes = np.log(np.abs(residuals) + 0.1 * np.abs(residuals).mean())
            scaled, slopes, _ = _select(sizes, earlier[:, :1], drivers, _LEAST_SCALE_GAIN)
            widths = np.exp(drivers[:, scaled] @ slopes[1:])
        level[j], linear[j, :j], scale[j, scaled] = found[0], found[1 : j + 1], slopes[1:]
        products += [(j, a[k], b[k]) for k in chosen]
        weights += list(found[j + 1 :])
        median, spread, skew[j] = _noise(residuals / widths)
        level[j], log_sd[j] = level[j] + median * np.median(widths), np.log(spread)
    table = np.array(products, int).reshape(-1, 3)
    return Flow(
        order, mean, sd, level, linear, table, np.array(weights, float), log_sd, scale, skew
    )


def _select(
    target: np.ndarray, always: np.ndarray, candidates: np.ndarray, least_gain: float
) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Forward selection: the candidates chosen, every coefficient, and the residuals."""
    basis = np.linalg.qr(always)[0]
    chosen: list[int] = []
    left, rest = target - basis @ (basis.T @ target), candidates - basis @ (basis.T @ candidates)
    while len(chosen) < min(_MOST_TERMS, candidates.shape[1]):
        lengths = np.linalg.norm(rest, axis=0) + 1e-6 * np.sqrt(len(target))
        gains = (left @ rest / lengths) ** 2
        if gains.max() <= least_gain * (left @ left):
            break
        chosen.append(int(gains.argmax()))
        direction = rest[:, chosen[-1]] / lengths[chosen[-1]]
        left, rest = (
            left - direction * (direction @ left),
            rest - np.outer(direction, direction @ rest),
        )
    terms = np.hstack([always, candidates[:, chosen]])
    found = np.linalg.lstsq(terms, target)[0]
    return chosen, found, target - terms @ found


def _noise(values: np.ndarray) -> tuple[float, float, float]:
    """The median, scale and skew of the noise with those quantiles."""
    z = np.linspace(-2, 2, 17)
    shapes = np.column_stack([z**0, z, np.hypot(z, _KNEE) - _KNEE])
    median, spread, bend = np.linalg.lstsq(shapes, np.quantile(values, special.ndtr(z)))[0]
    return median, spread, float(np.clip(bend / spread, -0.7, 0.7))
