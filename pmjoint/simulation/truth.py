"""The parameters behind a simulation: given by name, or drawn from the priors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pmjoint.arguments import choose
from pmjoint.design.labels import labelled
from pmjoint.design.model import Design
from pmjoint.design.reporting import (
    as_matrix,
    free_entries,
    own_factor,
    reported_terms,
    reported_variables,
)
from pmjoint.design.variables import parameter_vector, variable_labels
from pmjoint.errors import SpecError
from pmjoint.model.graphs import PYTHON
from pmjoint.model.parameters import add_dimensions, add_parameters
from pmjoint.pilot.setup import Setup


def given_parameters(design: Design, given: Mapping[str, Any]) -> np.ndarray:
    """From values under the posterior's names. Each is a list, or a dict by term."""
    labels = variable_labels(design)
    stars = {
        f"{h.slug}_association_star": h
        for h in design.hazards
        if h.links and len(h.shared) == len(h.links)
    }
    # Which causes are hidden is simulate's own argument, so the odds are not needed.
    given = (
        {"masking_odds": np.ones(len(design.hazards)), **given} if design.spec.masking else given
    )
    covariance = ["effect_sd", "effect_corr", "effect_chol"] * bool(design.markers)
    for name in given:
        choose("parameter", name, [*labels, *stars, *covariance])
    values = {"effect_chol": _factor(design, given)} if design.markers else {}
    for name, terms in labels.items():
        if (star := f"{name}_star") in given and name not in given:
            values[name] = _array(star, given[star], terms)
            for link in stars[star].links:
                own = own_factor(design, link.marker, values["effect_chol"])
                values[name][link.terms] @= np.linalg.inv(own)
        elif name not in given:
            raise SpecError(
                f"parameters has no {name!r}" + (f", with the terms {terms}." if terms else ".")
            )
        else:
            values[name] = _array(name, given[name], terms)
    with np.errstate(all="ignore"):
        vector = parameter_vector(design, values)
    for name, at in design.slices.items():
        if not np.isfinite(vector[at]).all():
            raise SpecError(
                f"In {name!r}, values must be finite, and rates, shapes and SDs above 0."
            )
    return vector


def true_values(design: Design, variables: Mapping[str, np.ndarray]) -> pd.Series:
    """The defining ``variables``, and those that follow from them, under the labels of ``summary``."""
    found = reported_variables(design, parameter_vector(design, variables))
    values: dict[str, np.ndarray] = {}
    stars_last = sorted(reported_terms(design).items(), key=lambda item: item[0].endswith("_star"))
    for name, terms in stars_last:
        values |= labelled(design, name, found[name], [terms] if terms else [])
    return pd.Series(values, dtype=float, name="truth").rename_axis("parameter")


def _array(name: str, value: Any, terms: list[str] | None) -> np.ndarray:
    if hasattr(value, "keys") and terms:
        for term in value.keys():  # noqa: SIM118 (a Series iterates over its values)
            choose(f"term of {name}", term, terms)
        value = [value[term] for term in terms if term in value]
    array = np.array(value, float).ravel()
    if len(array) != len(terms or [name]):
        raise SpecError(
            f"{name!r} needs " + (f"one value for each of {terms}." if terms else "one number.")
        )
    return array if terms else array.reshape(())


def _square(design: Design, name: str, value: Any) -> np.ndarray:
    """A matrix may also be given by its free entries, as a fit holds it."""
    array = np.array(value, float)
    is_packed = array.shape == free_entries(design, name)[0].shape
    return as_matrix(design, name, array) if is_packed else array


def _factor(design: Design, given: Mapping[str, Any]) -> np.ndarray:
    q = design.n_effects
    if ("effect_chol" in given) == ("effect_sd" in given):
        raise SpecError('Give either "effect_chol", or "effect_sd" with an optional "effect_corr".')
    if "effect_chol" in given:
        factor = np.atleast_2d(_square(design, "effect_chol", given["effect_chol"]))
        if factor.shape != (q, q) or np.triu(factor, 1).any() or not (factor.diagonal() > 0).all():
            raise SpecError(
                f'"effect_chol" must be {q} × {q}, lower triangular, with a positive diagonal.'
            )
        return factor
    sds = _array("effect_sd", given["effect_sd"], design.effect_labels)
    corr = _square(design, "effect_corr", given.get("effect_corr", 0.0))
    corr = np.where(np.eye(q), 1.0, corr) if corr.ndim == 0 else corr
    is_valid = (
        corr.shape == (q, q) and np.allclose(corr, corr.T) and np.allclose(corr.diagonal(), 1)
    )
    if not (is_valid and (sds > 0).all() and np.linalg.eigvalsh(corr).min() > 0):
        raise SpecError(
            f'"effect_sd" must be above 0, and "effect_corr" a valid {q} × {q} correlation.'
        )
    return sds[:, None] * np.linalg.cholesky(corr)


def prior_draw(setup: Setup, rng: np.random.Generator) -> np.ndarray:
    with pm.Model(model=None):
        add_dimensions(setup)
        variables = add_parameters(setup).read
    try:
        values = pm.draw(list(variables.values()), random_seed=rng, mode=PYTHON)
    except NotImplementedError:
        raise SpecError(
            "A flat prior cannot be drawn from. Give parameters, or proper priors."
        ) from None
    return parameter_vector(setup.design, dict(zip(variables, values, strict=True)))
