"""Quadrature rules: over time for cumulative hazards, and over standard normal effects."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import legendre
from scipy import special

from pmjoint.design.drift import search
from pmjoint.design.hazards import HazardDesign

ORDERS = (1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 26)
"""The numbers of nodes that may be put in a grid's longest interval."""
_SINGULAR_NODES = 3  # times as many in an interval that starts at a singularity
_SINGULAR_POWER = 8
_MOST_NODES = 2_200
# The spacing and radius of each, in SDs. A steep integrand needs the first, and a skewed one the second.
_LINES = ((1.2, 5.0), (0.7, 5.5), (0.4, 6.0), (0.26, 6.0), (0.18, 6.5), (0.14, 9.0), (0.1, 13.0))
_LATTICES = (
    (1.45, 4.4),
    (1.2, 5.0),
    (1.15, 6.5),
    (1.0, 8.0),
    (0.85, 10.0),
    (0.6, 11.0),
    (0.45, 12.0),
)
# For nodes that the hazards do not move: the integrand is then steep, and never far out.
_DENSE = ((1.2, 5.2), (1.0, 5.5), (0.82, 5.7), (0.67, 5.9), (0.54, 6.2), (0.42, 6.6), (0.3, 7.0))
N_DENSE = len(_DENSE)


@cache
def _legendre() -> np.ndarray:
    """Nodes and weights on (0, 1): (2, number of nodes, node)."""
    most = ORDERS[-1] * _SINGULAR_NODES
    table = np.zeros((2, most + 1, most))
    for count in range(1, most + 1):
        table[:, count, :count] = special.roots_sh_legendre(count)
    return table


def ragged(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every ``range(start, stop)`` end to end, as (which range, value)."""
    counts = np.maximum(stops - starts, 0)
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) - (np.cumsum(counts) - counts - starts)[which]


def split(
    breaks: tuple[np.ndarray, np.ndarray], subjects: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut spans at their subjects' own ``breaks`` (subject, time): (span of origin, low, high)."""
    first = search(*breaks, subjects, low, "right")
    stop = np.maximum(search(*breaks, subjects, high, "left"), first)
    span, index = ragged(first, stop + 1)
    times = np.r_[breaks[1], np.nan]
    lows = np.where(index == first[span], low[span], times[index - 1])
    return span, lows, np.where(index == stop[span], high[span], times[index])


@dataclass(frozen=True)
class Grid:
    """Intervals on which a log hazard is smooth, with the Gauss-Legendre nodes for each."""

    edges: np.ndarray
    counts: np.ndarray
    singular: bool

    def interval(self, time: np.ndarray) -> np.ndarray:
        """Intervals close on the right."""
        return np.clip(np.searchsorted(self.edges, time) - 1, 0, len(self.counts) - 1)

    def nodes(
        self, low: np.ndarray, high: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Expand rows of ``low`` and ``high`` (row, lane) to (row of origin, time, weight)."""
        row, node = ragged(np.zeros_like(counts), counts)
        share, weight = _legendre()[:, counts[row], node, None]
        low, length = low[row], (high - low)[row]
        if self.singular:
            # In t^(1/8) a power of t is smooth enough for Gauss-Legendre, whatever the shape.
            power = 1 / _SINGULAR_POWER
            near = (
                low < self.edges[1]
                if self.edges[0] < self.edges[1] / 4
                else np.zeros_like(low, bool)
            )
            first, width = low**power, (low + length) ** power - low**power
            root = first + share * width
            time = np.where(near, root**_SINGULAR_POWER, low + share * length)
            stretch = np.where(
                near, width * _SINGULAR_POWER * root ** (_SINGULAR_POWER - 1), length
            )
            return row, np.where(time > 0, time, self.edges[1]), weight * stretch
        return row, low + share * length, weight * length


def time_grid(hazard: HazardDesign, order: int, until: float = 0.0, parts: int = 2) -> Grid:
    """The grid for a hazard. Up to the end of follow-up it does not depend on ``until``."""
    return common_grid([hazard], order, until, parts)


def common_grid(hazards: list[HazardDesign], order: int, until: float, parts: int) -> Grid:
    start, end = hazards[0].span
    longest = (end - start) / parts
    singular = any(hazard.spec.baseline.singular for hazard in hazards)
    breaks = [hazard.breaks for hazard in hazards]
    edges = np.unique(
        np.concatenate([[start], np.arange(end, max(until, end) + longest, longest), *breaks])
    )
    edges = edges[
        (edges >= start) & (edges <= max(end, edges[np.searchsorted(edges, min(until, edges[-1]))]))
    ]
    while True:
        low, high = edges[:-1], edges[1:]
        wide = high - low > longest * (1 + 1e-9)
        # Away from its singularity a power of t needs intervals of bounded ratio.
        steep = singular & (low < high / 4) & ((low > start) | (high > end / 16))
        if not (wide | steep).any():
            break
        edges = np.unique(np.r_[edges, np.where(steep, high / 4, (low + high) / 2)[wide | steep]])
    lengths = np.diff(edges)
    relative = np.minimum(lengths / lengths[edges[1:] <= end].max(), 2)
    counts = np.ceil(order * relative ** (1 / 3) - 1e-9).astype(int).clip(min(order, 2), ORDERS[-1])
    if singular:
        counts = np.maximum(counts, order)
        counts[0] *= _SINGULAR_NODES
    return Grid(edges, counts, singular)


@cache
def partial_sums(count: int) -> np.ndarray:
    """The matrix from a Gauss-Legendre rule's weighted values to the integral up to each node."""
    nodes, _ = legendre.leggauss(count)
    values = legendre.legvander(nodes, count - 1)
    integrals = legendre.legval(nodes, legendre.legint(np.eye(count), lbnd=-1)).T
    return integrals @ (values * (np.arange(count) + 0.5)).T


@cache
def _sizes(q: int) -> tuple[int, ...]:
    if q > 3:
        small = max(32, 2 ** (3 * q - 1).bit_length())
        return 2 * q, small, 4 * small, 16 * small, max(2_048, 32 * small)
    return tuple(n for n in (3, 5, 7, 9, 13, 17, 23, 31, 43) if n**q <= _MOST_NODES)


def n_rules(q: int) -> int:
    return len(_sizes(q)) if q else 1


@cache
def effect_rule(q: int, level: int) -> np.ndarray:
    """Nodes for N(0, I) with their log weights: (node, q + 1). Levels from −1 up are ever finer.

    Up to three effects they are products of Gauss-Hermite rules. Beyond, they are mirrored pairs
    with exactly the right covariance: first the fewest that can have it, then quasi-random ones.
    """
    size = _sizes(q)[level] if level >= 0 and q else 2 if q <= 3 else _sizes(q)[0]
    if q <= 3:
        nodes, weights = special.roots_hermitenorm(size)
        index = np.indices((size,) * q).reshape(q, size**q).T
        log_weights = np.log(weights / weights.sum())[index].sum(axis=1)
        return np.column_stack([nodes[index], log_weights])
    return mirrored_rule(q, size, level)


def mirrored_rule(q: int, size: int, seed: int) -> np.ndarray:
    """A rule like ``effect_rule``'s beyond three effects. ``size`` is 2q, or a power of 2 from 3q."""
    # Laplace's approximation is often too narrow, so rules with nodes to spare reach further.
    width = 1 + 0.5 / np.sqrt(q) * (size >= 128)
    if size == 2 * q:  # Hartley's orthogonal matrix, which strays far along no effect
        angles = 2 * np.pi / q * np.outer(range(q), range(q))
        half = np.cos(angles) + np.sin(angles)
    else:
        from scipy.stats import qmc  # slow to import, and seldom needed

        half = width * special.ndtri(qmc.Sobol(q, rng=seed).random(size // 2))
    weights = special.softmax((width**-2 - 1) / 2 * (half**2).sum(axis=1))
    half = half @ np.linalg.inv(np.linalg.cholesky(half.T * weights @ half)).T
    return np.column_stack([np.vstack([half, -half]), np.log(np.tile(weights, 2) / 2)])


def n_lattices(q: int) -> int:
    return len(_LATTICES) - {1: 0, 2: 0, 3: 3}.get(q, 2)


@cache
def staggered_rule(q: int, level: int, turn: int) -> np.ndarray:
    """A rule like ``effect_rule``'s, whose error for any one integrand averages zero over the turns.

    Up to three effects it is an even lattice in a ball, shifted by a part of its spacing.
    """
    if q > 3:
        return mirrored_rule(q, _sizes(q)[1] * 2**level, turn)
    return _lattice(q, *(_LINES if q == 1 else _LATTICES)[level], turn)


@cache
def dense_rule(q: int, level: int, turn: int) -> np.ndarray:
    """A staggered rule for one or two effects, whose levels get finer rather than wider."""
    return _lattice(q, *(_LINES if q == 1 else _DENSE)[level], turn)


def _lattice(q: int, spacing: float, radius: float, turn: int) -> np.ndarray:
    reach = int(radius / spacing) + 1
    cells = np.indices((2 * reach + 1,) * q).reshape(q, -1).T - reach
    # Each two turns mirror each other, and the pairs spread evenly over a cell.
    shift = (0.25 + turn // 2 * np.sqrt([2, 3, 5])[:q]) % 1 * (-1) ** turn
    nodes = spacing * (cells + shift)
    nodes = nodes[np.linalg.norm(nodes, axis=1) <= radius]
    return np.column_stack([nodes, special.log_softmax(-(nodes**2).sum(axis=1) / 2)])
