"""Every variable that a fit reports, with its dimension and terms, from the likelihood's vector."""

import numpy as np

from pmjoint.design.arrays import Array, namespace
from pmjoint.design.hazards import HazardDesign
from pmjoint.design.markers import MarkerDesign
from pmjoint.design.model import Design
from pmjoint.design.variables import named_variables, variable_labels

TRIANGLES = {"effect_corr": -1, "effect_chol": 0}
"""The matrices, with the highest diagonal of each that is neither constant nor a repeat."""


def free_entries(design: Design, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of a matrix that a fit stores. ArviZ cannot diagnose a constant."""
    rows, columns = np.nonzero(np.tril(design.correlated, TRIANGLES[name]))
    return rows, columns


def as_matrix(design: Design, name: str, entries: Array) -> Array:
    """(..., effect, effect) from the ``free_entries``."""
    rows, columns = free_entries(design, name)
    identity = np.eye(design.n_effects)
    cells = identity[rows, :, None] * identity[columns, None]
    if name == "effect_chol":
        return (entries[..., None, None] * cells).sum(axis=-3)
    return (entries[..., None, None] * (cells + cells.swapaxes(1, 2))).sum(axis=-3) + identity


def reported_terms(design: Design) -> dict[str, list[str] | None]:
    """In the order of a summary. None marks a single number."""
    shared = {f"{hazard.slug}_association": hazard.shared for hazard in design.hazards}
    terms: dict[str, list[str] | None] = {}
    for name, labels in variable_labels(design).items():
        terms[name] = labels
        terms[f"{name}_star"] = [label for link in shared.get(name, ()) for label in link.labels]
    terms["effect_sd"] = effects = design.effect_labels
    for name in TRIANGLES:
        pairs = zip(*free_entries(design, name), strict=True)
        terms[name] = [f"{effects[row]}, {effects[column]}" for row, column in pairs]
    return {name: labels for name, labels in terms.items() if labels != []}


def dimension(name: str) -> str:
    return "effect" if name == "effect_sd" else f"{name}_term"


def own_factor(design: Design, marker: MarkerDesign, factor: Array) -> Array:
    """The Cholesky factor of one marker's own covariance, which turns its α into α*."""
    own = slice(marker.first_effect, marker.first_effect + len(marker.effects))
    if not design.correlated[own, : marker.first_effect].any():
        return factor[..., own, own]
    rows = factor[..., own, :]
    return namespace(factor).linalg.cholesky(rows @ rows.swapaxes(-1, -2))


def stars(design: Design, hazard: HazardDesign, association: Array, factor: Array) -> Array:
    """α* of every shared effect."""
    parts = [
        (association[..., link.terms, None] * own_factor(design, link.marker, factor)).sum(axis=-2)
        for link in hazard.shared
    ]
    return namespace(*parts).concatenate(parts, axis=-1)


def sds_and_correlations(root: Array) -> tuple[Array, Array]:
    """Of the covariance ``root @ root.T``."""
    sds = namespace(root).sqrt((root**2).sum(axis=-1))
    rows = root / sds[..., None]
    return sds, rows @ rows.swapaxes(-1, -2)


def reported_variables(design: Design, parameters: np.ndarray) -> dict[str, np.ndarray]:
    """The values behind ``reported_terms``, from ``parameters`` (..., parameter)."""
    values = named_variables(design, parameters)
    if design.markers:
        factor = values["effect_chol"]
        values["effect_sd"], values["effect_corr"] = sds_and_correlations(factor)
        for name in TRIANGLES:
            values[name] = values[name][..., *free_entries(design, name)]
    for hazard in design.hazards:
        if hazard.shared:
            name = f"{hazard.slug}_association"
            values[f"{name}_star"] = stars(design, hazard, values[name], factor)
    return {name: values[name] for name in reported_terms(design)}
