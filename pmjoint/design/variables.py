"""Between the variables that users see and the vector that the likelihood takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pmjoint.design.hazards import HazardDesign
from pmjoint.design.model import Design


def variable_labels(design: Design) -> dict[str, list[str] | None]:
    """The variables that define a model, bar Γ, with their terms. None marks a single number."""
    labels: dict[str, list[str] | None] = {}
    for marker in design.markers:
        labels |= {f"{marker.slug}_coef": marker.labels, f"{marker.slug}_sigma": None}
    for hazard in design.hazards:
        labels[f"{hazard.slug}_coef"] = hazard.labels
        labels[f"{hazard.slug}_association"] = hazard.association_labels
        labels[f"{hazard.slug}_baseline"] = hazard.baseline_labels
    return {name: terms for name, terms in labels.items() if terms != []}


def _links(hazard: HazardDesign) -> tuple[np.ndarray, np.ndarray]:
    links = np.tile(hazard.spec.baseline.links(), max(len(hazard.strata), 1))
    return links == "rate", links == "shape"


def baseline_values(hazard: HazardDesign, coefficients: Any, xp: Any = np) -> Any:
    """The reported parameters, from the log hazard's coefficients. ``xp`` is NumPy or PyTensor."""
    rate, shape = _links(hazard)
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


def baseline_coefficients(hazard: HazardDesign, values: np.ndarray) -> np.ndarray:
    rate, shape = _links(hazard)
    if shape.any():
        values = values * np.where(rate, np.roll(values, -1, axis=-1), 1)
    return np.where(rate, np.log(np.where(rate, values, 1)), values - shape)


def defining_names(design: Design) -> list[str]:
    return [*variable_labels(design), *["effect_chol"] * bool(design.markers)]


def parameter_vector(design: Design, variables: Mapping[str, np.ndarray]) -> np.ndarray:
    """(..., parameter), from the defining variables with any leading dimensions."""
    parts = []
    for marker in design.markers:
        parts += [
            variables[f"{marker.slug}_coef"],
            np.log(variables[f"{marker.slug}_sigma"])[..., None],
        ]
    for hazard in design.hazards:
        names = [name for name in ("coef", "association") if len(design.at(hazard, name))]
        parts += [variables[f"{hazard.slug}_{name}"] for name in names]
        parts.append(baseline_coefficients(hazard, variables[f"{hazard.slug}_baseline"]))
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
    variables = {name: parameters[..., design.slices[name]] for name in variable_labels(design)}
    for marker in design.markers:
        variables[f"{marker.slug}_sigma"] = np.exp(variables[f"{marker.slug}_sigma"][..., 0])
    for hazard in design.hazards:
        name = f"{hazard.slug}_baseline"
        variables[name] = baseline_values(hazard, variables[name])
    return variables | (
        {"effect_chol": cholesky_factor(design, parameters)} if design.markers else {}
    )
