"""A mixture of Gaussians for each unit's whitened effects, to draw from and to integrate with.

With m the mixture's density and N the standard normal's, ∫ f N = Σ_k weight_k E_k[f N / m]. Each
component's expectation has its own rule. The sum converges whatever m is, and quickly if m ∝ f N.
"""

import math
from functools import cache
from typing import NamedTuple, Self

import numba
import numpy as np
from scipy import special

from pmjoint.quadrature.effects import effect_rule, mirrored_rule

_N_LEVELS = 12
_RADIUS = 5.0  # of a lattice, in SDs
_HERMITE_ORDERS = (2, 3, 4, 5, 6, 7)
_USUAL_COMPONENTS = 4
_INERTIA = 0.1  # the share of a component's old shape in its new one, since its nodes are few


def budgets(q: int) -> np.ndarray:
    """About how many nodes a unit has at each level, or in proportion if it has many components."""
    return {1: 4, 2: 16}.get(q, 32) * 2 ** np.arange(_N_LEVELS)


def _product_rule(q: int, nodes: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
    index = np.indices((len(nodes),) * q).reshape(q, -1).T
    index = index[np.linalg.norm(nodes[index], axis=1) <= _RADIUS + 0.5]
    return np.column_stack([nodes[index], special.log_softmax(log_weights[index].sum(axis=1))])


@cache
def _component_rules(q: int) -> tuple[np.ndarray, np.ndarray]:
    """Ever finer rules for N(0, I), end to end as (node, effects + log weight), and their bounds."""
    if q > 3:
        rules = [effect_rule(q, 0), effect_rule(q, 1)]
        while len(rules[-1]) < budgets(q)[-1] / 4:
            rules.append(mirrored_rule(q, 2 * len(rules[-1]), len(rules)))
    else:
        hermite = map(special.roots_hermitenorm, _HERMITE_ORDERS)
        rules = [_product_rule(q, nodes, np.log(weights)) for nodes, weights in hermite]
        # High Gauss-Hermite orders spend their nodes far out, where even spacing resolves more.
        order = 9
        while len(rules[-1]) < budgets(q)[-1]:
            nodes = np.linspace(-_RADIUS, _RADIUS, order)
            rules.append(_product_rule(q, nodes, -(nodes**2) / 2))
            order = math.ceil(order * 1.4 ** (1 / q))
    return np.concatenate(rules), np.cumsum([0, *map(len, rules)])


def _positive(covariances: np.ndarray) -> np.ndarray:
    """Mend what rounding or overflow has spoilt. Any mixture is valid, if not efficient."""
    identity = np.eye(covariances.shape[-1])
    finite = np.isfinite(covariances).all(axis=(1, 2), keepdims=True)
    covariances = np.where(finite, covariances, identity)
    values = np.linalg.eigvalsh(covariances)
    lacking = 1e-12 * np.maximum(np.abs(values).max(axis=1), 1) - values[:, 0]
    return covariances + np.maximum(lacking, 0)[:, None, None] * identity


class Mixtures(NamedTuple):
    """Arrays are (unit, component, ...). A component with no weight is not in use.

    ``roots`` are lower Cholesky factors of the covariances, and ``inverses`` their inverses.
    """

    weights: np.ndarray
    means: np.ndarray
    roots: np.ndarray
    inverses: np.ndarray
    heights: np.ndarray
    """weight / det(root): a component's weighted density at its mean, but for (2π)^(q/2)."""

    @classmethod
    def of(cls, weights: np.ndarray, means: np.ndarray, covariances: np.ndarray) -> Self:
        weights, used = weights / weights.sum(axis=1, keepdims=True), weights > 0
        roots, inverses = np.zeros(covariances.shape), np.zeros(covariances.shape)
        roots[used] = np.linalg.cholesky(_positive(covariances[used]))
        inverses[used] = np.linalg.inv(roots[used])
        heights = weights * np.diagonal(inverses, axis1=2, axis2=3).prod(axis=2)
        return cls(
            weights,
            np.ascontiguousarray(np.where(np.isfinite(means), means, 0)),
            roots,
            inverses,
            heights,
        )

    @property
    def covariances(self) -> np.ndarray:
        return self.roots @ self.roots.swapaxes(2, 3)

    def take(self, index: np.ndarray) -> Self:
        return type(self)(*(column[index] for column in self))

    def replaced(self, units: np.ndarray, others: "Mixtures") -> Self:
        """With the mixtures of ``others`` for those units."""
        result = type(self)(*map(np.copy, self))
        for column, other in zip(result, others, strict=True):
            column[units] = other[units]
        return result

    def floored(self, least: float) -> Self:
        """With about ``least`` weight, or more, in every component that is in use."""
        weights = np.maximum(self.weights, least) * (self.weights > 0)
        return self.of(weights, self.means, self.covariances)

    def merged(self) -> Self:
        """One component for each unit, with its mixture's mean and covariance."""
        mean = np.einsum("uk,uki->ui", self.weights, self.means)
        gaps = self.means - mean[:, None]
        spreads = self.covariances + gaps[..., None] * gaps[..., None, :]
        weights, means, covariances = map(np.zeros_like, (self.weights, self.means, self.roots))
        weights[:, 0], means[:, 0] = 1, mean
        covariances[:, 0] = np.einsum("uk,ukij->uij", self.weights, spreads)
        return self.of(weights, means, covariances)

    def propose(
        self, uniforms: np.ndarray, normals: np.ndarray, current: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A draw for each unit, and the log density at ``current`` less that at the draw."""
        return _propose(*self, uniforms, np.ascontiguousarray(normals), current)

    def _rule_bounds(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each component's rule starts and stops. Light ones get more than their share."""
        q = self.means.shape[2]
        bounds, claims = _component_rules(q)[1], self.weights ** (1 / 3)
        crowding = np.maximum((self.weights > 0).sum(axis=1) / _USUAL_COMPONENTS, 1)
        allowed = (
            (budgets(q)[levels] * crowding)[:, None] * claims / claims.sum(axis=1, keepdims=True)
        )
        rule = np.maximum(np.searchsorted(np.diff(bounds), 1.2 * allowed, "right") - 1, 0)
        return bounds[rule], bounds[rule + (self.weights > 0)]

    def node_counts(self, levels: np.ndarray) -> np.ndarray:
        starts, stops = self._rule_bounds(levels)
        return (stops - starts).sum(axis=1)

    def nodes(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Units' rules for N(0, I), end to end as (node, effects + log weight), and their sizes."""
        starts, stops = self._rule_bounds(levels)
        rules = _component_rules(self.means.shape[2])[0]
        return _place_nodes(*self, rules, starts, stops), (stops - starts).sum(axis=1)

    def moments(self, levels: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, ...]:
        """An EM step's weights, means and covariances, from the target's ``shares`` (unit, node)."""
        masses, first, second = _moments(*self, *self.nodes(levels), shares)
        # Moments are about the old means.
        total = masses + _INERTIA * np.maximum(self.weights, masses) + 1e-300
        moves = first / total[..., None]
        kept = (1 - masses / total)[..., None, None]
        covariances = second / total[..., None, None] + kept * self.covariances
        return masses, self.means + moves, covariances - moves[..., None] * moves[..., None, :]


_compiled = numba.njit(cache=True, nogil=True, error_model="numpy")


@numba.njit(inline="always")
def _density(
    means: np.ndarray, inverses: np.ndarray, heights: np.ndarray,
    unit: int, points: np.ndarray, row: int, parts: np.ndarray,
) -> float:  # fmt: skip
    """A unit's mixture density at ``points[row]``, but for (2π)^(q/2). ``parts`` gets its terms."""
    density = 1e-300
    for k in range(heights.shape[1]):
        parts[k] = 0.0
        if heights[unit, k] > 0:
            square = 0.0
            for r in range(means.shape[2]):
                white = 0.0
                for c in range(r + 1):
                    white += inverses[unit, k, r, c] * (points[row, c] - means[unit, k, c])
                square += white * white
            parts[k] = heights[unit, k] * math.exp(-0.5 * min(square, 1_200.0))
            density += parts[k]
    return density


@_compiled
def _propose(
    weights: np.ndarray, means: np.ndarray, roots: np.ndarray, inverses: np.ndarray,
    heights: np.ndarray, uniforms: np.ndarray, normals: np.ndarray, current: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    proposal, odds = np.empty(current.shape), np.empty(len(current))
    parts = np.empty(weights.shape[1])
    for unit in range(len(current)):
        chosen, left = 0, uniforms[unit]
        for k in range(weights.shape[1]):
            if weights[unit, k] > 0 and left >= 0:
                chosen, left = k, left - weights[unit, k]
        for r in range(current.shape[1]):
            proposal[unit, r] = means[unit, chosen, r]
            for c in range(r + 1):
                proposal[unit, r] += roots[unit, chosen, r, c] * normals[unit, c]
        back = _density(means, inverses, heights, unit, current, unit, parts)
        odds[unit] = math.log(
            back / _density(means, inverses, heights, unit, proposal, unit, parts)
        )
    return proposal, odds


@_compiled
def _place_nodes(
    weights: np.ndarray, means: np.ndarray, roots: np.ndarray, inverses: np.ndarray,
    heights: np.ndarray, rules: np.ndarray, starts: np.ndarray, stops: np.ndarray,
) -> np.ndarray:  # fmt: skip
    q, row = means.shape[2], 0
    nodes, parts = np.empty(((stops - starts).sum(), q + 1)), np.empty(weights.shape[1])
    for unit in range(len(weights)):
        for k in range(weights.shape[1]):
            for n in range(starts[unit, k], stops[unit, k]):
                square = 0.0
                for r in range(q):
                    entry = means[unit, k, r]
                    for c in range(r + 1):
                        entry += roots[unit, k, r, c] * rules[n, c]
                    nodes[row, r] = entry
                    square += entry * entry
                density = _density(means, inverses, heights, unit, nodes, row, parts)
                nodes[row, q] = rules[n, q] + math.log(weights[unit, k] / density) - 0.5 * square
                row += 1
    return nodes


@_compiled
def _moments(
    weights: np.ndarray, means: np.ndarray, roots: np.ndarray, inverses: np.ndarray,
    heights: np.ndarray, nodes: np.ndarray, counts: np.ndarray, shares: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:  # fmt: skip
    masses, first, second = np.zeros(weights.shape), np.zeros(means.shape), np.zeros(roots.shape)
    q, row, parts = means.shape[2], 0, np.empty(weights.shape[1])
    for unit in range(len(weights)):
        for n in range(counts[unit]):
            density = _density(means, inverses, heights, unit, nodes, row, parts)
            for k in range(weights.shape[1]):
                if parts[k] > 0 and shares[unit, n] > 0:
                    share = shares[unit, n] * parts[k] / density
                    masses[unit, k] += share
                    for r in range(q):
                        pull = share * (nodes[row, r] - means[unit, k, r])
                        first[unit, k, r] += pull
                        for c in range(q):
                            second[unit, k, r, c] += pull * (nodes[row, c] - means[unit, k, c])
            row += 1
    return masses, first, second
