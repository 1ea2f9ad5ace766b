"""Quadrature over time, for cumulative hazards."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import legendre
from scipy import special

from pmjoint.design.drift import search
from pmjoint.design.hazards import HazardDesign
from pmjoint.design.ranges import ragged

ORDERS = (1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 26)
"""The numbers of nodes that may be put in a grid's longest interval."""
_SINGULAR_NODES = 3  # times as many in an interval that starts at a singularity
_SINGULAR_POWER = 8


@cache
def _legendre() -> np.ndarray:
    """Nodes and weights on (0, 1): (2, number of nodes, node)."""
    most = ORDERS[-1] * _SINGULAR_NODES
    table = np.zeros((2, most + 1, most))
    for count in range(1, most + 1):
        table[:, count, :count] = special.roots_sh_legendre(count)
    return table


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
