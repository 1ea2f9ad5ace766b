"""Quadrature over standard normal effects. A rule is (node, effects + log weight)."""

from functools import cache

import numpy as np
from scipy import special

MOST_GRIDDED = 3
"""Up to so many effects, each unit's own rule is a grid of nodes. Beyond, it is quasi-random."""
MOST_DENSE = 5
"""Up to so many, a lattice is still affordable as a reference."""

# Each lattice's spacing and radius, in SDs. Steep integrands need the first, and skewed ones the second.
_CENTRED = (
    (1.34, 4.8), (1.15, 5.3), (1.02, 5.8), (0.85, 6.5),
    (0.75, 7.3), (0.65, 8.3), (0.56, 9.6), (0.48, 11.3),
)  # fmt: skip
_STAGGERED = (
    (1.45, 4.6), (1.3, 5.8), (1.1, 6.8), (1.0, 8.2), (0.8, 10.0), (0.6, 11.0), (0.45, 12.0),
)  # fmt: skip
_IN_ONE_EFFECT = (
    (1.2, 5.0), (0.7, 5.5), (0.4, 6.0), (0.26, 6.0), (0.18, 6.5), (0.14, 9.0), (0.1, 13.0),
)  # fmt: skip
# For nodes that the hazards do not move: the integrand is then steep, and never far out.
_DENSE = ((1.2, 5.2), (1.0, 5.5), (0.82, 5.7), (0.67, 5.9), (0.54, 6.2), (0.42, 6.6), (0.3, 7.0))
# Shifts by these shares of a cell cancel a lattice's largest errors. Neighbouring turns are far apart.
_INTERLEAVING, _PLACES = (1, 3, 7, 4, 2), (0, 4, 2, 6, 1, 5, 3, 7)
_HERMITE_ORDERS = (3, 5, 7, 9, 13, 17, 23, 31, 43)


def _quasi_random_sizes(q: int) -> tuple[int, ...]:
    small = max(32, 2 ** (3 * q - 1).bit_length())
    return 2 * q, small, 4 * small, 16 * small, max(2_048, 32 * small)


def n_rules(q: int) -> int:
    return {0: 1, 1: len(_HERMITE_ORDERS), 2: 1 + len(_CENTRED)}.get(q, 5)


@cache
def effect_rule(q: int, level: int) -> np.ndarray:
    """Levels from −1 up are ever finer.

    Up to three effects they are Gauss-Hermite rules, and then lattices. Beyond, they are mirrored
    pairs with exactly the right covariance: first the fewest that can have it, then quasi-random ones.
    """
    if q > MOST_GRIDDED:
        return mirrored_rule(q, _quasi_random_sizes(q)[max(level, 0)], level)
    if q > 1 and level > 0:
        return _lattice(*_CENTRED[level - 1], np.zeros(q), 0)
    return _hermite_rule(q, _HERMITE_ORDERS[level] if level >= 0 and q else 2)


def population_rule(q: int) -> np.ndarray:
    """The finest, for averages over subjects who have no visits."""
    if q > MOST_GRIDDED:
        return effect_rule(q, n_rules(q) - 1)
    return _hermite_rule(q, _HERMITE_ORDERS[-1] if q < 3 else 13)


def _hermite_rule(q: int, size: int) -> np.ndarray:
    nodes, weights = special.roots_hermitenorm(size)
    index = np.indices((size,) * q).reshape(q, size**q).T
    return np.column_stack([nodes[index], np.log(weights / weights.sum())[index].sum(axis=1)])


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
    half = _standardised(half, weights)
    return np.column_stack([np.vstack([half, -half]), np.log(np.tile(weights, 2) / 2)])


def n_lattices(q: int) -> int:
    return len(_STAGGERED) if q <= 2 else 5


@cache
def staggered_rule(q: int, level: int, turn: int) -> np.ndarray:
    """A rule whose error for any one integrand averages zero over the turns."""
    if q > MOST_GRIDDED:
        return mirrored_rule(q, _quasi_random_sizes(q)[1] * 2**level, turn)
    return _turned(q, *(_IN_ONE_EFFECT if q == 1 else _STAGGERED)[level], turn)


def _dense_sizes(q: int) -> tuple[tuple[float, float], ...]:
    return {1: _IN_ONE_EFFECT, 2: _DENSE, 3: _DENSE[:4], 4: _STAGGERED[:3], 5: _STAGGERED[:2]}[q]


def n_dense(q: int) -> int:
    return len(_dense_sizes(q))


@cache
def dense_rule(q: int, level: int, turn: int) -> np.ndarray:
    """A staggered lattice whose levels get finer rather than wider, or else one for many effects."""
    return _turned(q, *_dense_sizes(q)[level], turn)


def _turned(q: int, spacing: float, radius: float, turn: int) -> np.ndarray:
    """The turns come in cycles, whose lattices interleave to make a finer one."""
    cycle, place = divmod(turn, len(_PLACES))
    start = 0.25 + cycle * np.sqrt([2, 3, 5, 7, 11])
    shift = (start + _PLACES[place] * np.array(_INTERLEAVING) / len(_PLACES)) % 1
    return _lattice(spacing, radius, shift[:q], cycle)


def _lattice(spacing: float, radius: float, shift: np.ndarray, seed: int) -> np.ndarray:
    """The lattice that is as accurate as a square one of that spacing, with the fewest nodes.

    In two dimensions it is hexagonal. It is rotated at random: a hazard that reads one effect is
    steep along an axis, where a lattice that follows the axes has only a few distinct values.
    """
    q = len(shift)
    dual = np.linalg.cholesky((np.eye(q) + 1) / 2)
    rotation = np.linalg.qr(np.random.default_rng(seed).standard_normal((q, q)))[0]
    basis = spacing * np.linalg.inv(dual).T @ rotation
    reach = int(radius / spacing) + 1
    nodes = (np.indices((2 * reach + 1,) * q).reshape(q, -1).T - reach + shift) @ basis
    squares = (nodes**2).sum(axis=1)
    inside = squares <= radius**2
    weights = special.softmax(-squares[inside] / 2)
    return np.column_stack([_standardised(nodes[inside], weights), np.log(weights)])


def _standardised(nodes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Stretched so that their second moments are exact, which makes up for the tails left out."""
    return nodes @ np.linalg.inv(np.linalg.cholesky(nodes.T * weights @ nodes)).T
