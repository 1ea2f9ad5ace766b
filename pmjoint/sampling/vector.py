"""The likelihood's vector as a function of the pool, in as few operations as possible."""

import numpy as np

from pmjoint.design.model import Design
from pmjoint.design.reporting import own_factor
from pmjoint.model.graphs import Tensor
from pmjoint.model.quantities import ZERO
from pmjoint.model.requests import Requests
from pmjoint.sampling.factor import to_lower
from pmjoint.sampling.ops import lower_inverse, product
from pmjoint.sampling.pool import ONE, Pool, datum, joined

_Part = tuple[Tensor, tuple[int, ...], np.ndarray]
"""A tensor, its shape, and the matrix (parameter, element) that puts it in the vector."""


def pooled_vector(design: Design, requests: Requests, pool: Pool) -> Tensor:
    """One matrix times the pool's values, Γ⁻¹, and each α found from its α*."""
    matrix = np.zeros((design.n_parameters, pool.size))
    matrix[:, pool.at(np.arange(len(requests.table.rows)))] = requests.plain
    matrix[:, list(pool.log_places.values())] = requests.logged[:, list(pool.log_places)]
    matrix[:, pool.at(ONE)] = requests.constant
    parts: list[_Part] = [(pool.values, (pool.size,), matrix)]
    if covariance := requests.covariance:
        root = covariance.root(pool)
        factor = root if covariance.is_triangular else to_lower(root)
        inverse, placed = lower_inverse(factor), np.eye(design.n_parameters)
        parts.append((inverse, (design.n_effects,) * 2, placed[:, design.slices["precision"]]))
        parts += _from_stars(design, requests, pool, factor, inverse)
    values = joined([], [(tensor, shape) for tensor, shape, _ in parts])
    return product(datum(np.hstack([part[2] for part in parts])), values[:, None]).squeeze(1)


def _from_stars(
    design: Design, requests: Requests, pool: Pool, factor: Tensor, inverse: Tensor
) -> list[_Part]:
    """α = Γ⁻ᵀα*. A row for each hazard keeps the graph the same with or without shared effects."""

    def part(handles: np.ndarray, places: np.ndarray, inverse: Tensor) -> _Part:
        placed = (np.arange(design.n_parameters)[:, None] == places.ravel()) & (
            handles != ZERO
        ).ravel()
        return product(pool.take(handles), inverse), handles.shape, placed

    handles, places, parts = requests.stars.copy(), requests.star_places, []
    for marker in design.markers:
        own = marker.effects
        follows_others = design.correlated[own, : marker.first_effect].any()
        if follows_others and (handles[:, own] != ZERO).any():
            own_inverse = lower_inverse(own_factor(design, marker, factor))
            parts.append(part(handles[:, own], places[:, own], own_inverse))
            handles[:, own] = ZERO
    return [*parts, part(handles, places, inverse)]
