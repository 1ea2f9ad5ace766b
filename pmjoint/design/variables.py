"""Between the variables that users see and the vector that the likelihood takes."""

from collections.abc import Mapping

import numpy as np

from pmjoint.design.arrays import Array, namespace
from pmjoint.design.hazards import HazardDesign
from pmjoint.design.model import Design


def variable_labels(design: Design) -> dict[str, list[str] | None]:
    """The variables that define a model, bar Γ, with their terms. None marks a single number."""
    labels: dict[str, list[str] | None] = {}
    for marker in design.markers:
        labels[f"{marker.slug}_coef"] = marker.labels
        labels |= {f"{marker.slug}_{name}": extra.labels for name, extra in marker.extras.items()}
    for hazard in design.hazards:
        labels[f"{hazard.slug}_coef"] = hazard.labels
        labels[f"{hazard.slug}_association"] = hazard.association_labels
        labels[f"{hazard.slug}_baseline"] = hazard.baseline_labels
    labels["masking_odds"] = list(design.spec.causes) * bool(design.spec.masking)
    return {name: terms for name, terms in labels.items() if terms != []}


def _logged(design: Design) -> list[str]:
    return ["masking_odds", *(f"{m.slug}_{name}" for m in design.markers for name in m.extras)]


def reported(design: Design, name: str, values: Array) -> Array:
    """A variable from its part of the vector."""
    for hazard in design.hazards:
        if name == f"{hazard.slug}_baseline":
            return baseline_values(hazard, values)
    values = values[..., 0] if variable_labels(design)[name] is None else values
    return namespace(values).exp(values) if name in _logged(design) else values


def vector_part(design: Design, name: str, values: Array) -> Array:
    """The inverse of ``reported``."""
    for hazard in design.hazards:
        if name == f"{hazard.slug}_baseline":
            return baseline_coefficients(hazard, values)
    values = values[..., None] if variable_labels(design)[name] is None else values
    return namespace(values).log(values) if name in _logged(design) else values


def _links(hazard: HazardDesign) -> tuple[np.ndarray, np.ndarray]:
    links = np.tile(hazard.spec.baseline.links(), max(len(hazard.strata), 1))
    return links == "rate", links == "shape"


def baseline_values(hazard: HazardDesign, coefficients: Array) -> Array:
    """The reported parameters, from the log hazard's coefficients."""
    (rate, shape), xp = _links(hazard), namespace(coefficients)
    if not rate.any():
        return coefficients
    if rate.all():
        return xp.exp(coefficients)
    values = xp.where(rate, xp.exp(coefficients * rate), coefficients + shape)
    # A Weibull's first coefficient is log(rate × shape).
    return (
        values / xp.where(rate, values[..., np.roll(np.arange(len(rate)), -1)], 1)
        if shape.any()
        else values
    )


def baseline_coefficients(hazard: HazardDesign, values: Array) -> Array:
    (rate, shape), xp = _links(hazard), namespace(values)
    if not rate.any():
        return values
    if shape.any():
        values = values * xp.where(rate, values[..., np.roll(np.arange(len(rate)), -1)], 1)
    return xp.where(rate, xp.log(xp.where(rate, values, 1)), values - shape)


def defining_names(design: Design) -> list[str]:
    return [*variable_labels(design), *["effect_chol"] * bool(design.markers)]


def parameter_vector(design: Design, variables: Mapping[str, np.ndarray]) -> np.ndarray:
    """(..., parameter), from the defining variables with any leading dimensions."""
    parts = [vector_part(design, n, np.asarray(variables[n])) for n in variable_labels(design)]
    if design.markers:
        inverse = np.tril(np.linalg.inv(variables["effect_chol"]))
        parts.append(inverse.reshape(*inverse.shape[:-2], -1))
    return np.concatenate(parts, axis=-1)


def cholesky_factor(design: Design, parameters: np.ndarray) -> np.ndarray:
    """Γ: (..., effect, effect)."""
    shape = (*parameters.shape[:-1], design.n_effects, design.n_effects)
    return np.tril(np.linalg.inv(parameters[..., design.slices["precision"]].reshape(shape)))


def move_baselines(design: Design, parameters: np.ndarray, sign: int) -> np.ndarray:
    """Refer the baselines to the reference subject (+1) or to covariates of zero (−1)."""
    moved = parameters.copy()
    for hazard in design.hazards:
        coef, association = (parameters[..., design.at(hazard, n)] for n in ("coef", "association"))
        shift = np.asarray(hazard.reference_shift(coef, association))
        moved[..., design.at(hazard, "baseline")] += sign * shift[..., None] * hazard.level
    return moved


def named_variables(design: Design, parameters: np.ndarray) -> dict[str, np.ndarray]:
    """The inverse of ``parameter_vector``."""
    variables = {
        n: reported(design, n, parameters[..., design.slices[n]]) for n in variable_labels(design)
    }
    return variables | (
        {"effect_chol": cholesky_factor(design, parameters)} if design.markers else {}
    )
