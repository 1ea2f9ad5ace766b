"""The population parameters of the markers and of the hazards."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pmjoint.build.ops import lower_inverse
from pmjoint.build.priors import block_lines, draw_block, draw_sds, mixed, sd_priors
from pmjoint.build.setup import Setup
from pmjoint.design.hazards import HazardDesign
from pmjoint.design.priors import WEAK, Block
from pmjoint.design.variables import baseline_values


def _report(name: str, values: Any, labels: list[str]) -> None:
    pm.modelcontext(None).add_coord(f"{name}_term", labels)
    pm.Deterministic(name, values, dims=f"{name}_term")


def _estimates(setup: Setup, block: Block) -> list[np.ndarray]:
    pilot = setup.pilot
    return [values[block.name].copy() for values in (pilot.free, pilot.information, pilot.pull)]


def add_markers(setup: Setup) -> None:
    """Add each marker's ``{marker}_coef`` and ``{marker}_sigma`` to the current model."""
    for marker, visits in zip(setup.design.markers, setup.cohort.visits, strict=True):
        block = setup.blocks[f"{marker.slug}_coef"]
        _report(block.name, mixed(block, draw_block(block, *_estimates(setup, block))), marker.labels)
        given, kinds = {**marker.spec.family.priors, **marker.spec.priors}, ("sigma", "variance")
        priors = sd_priors(given, kinds, [marker.spec.name], WEAK * visits.value.std())
        start = np.exp(setup.pilot.parameters[setup.design.at(marker, "sigma")])
        pm.Deterministic(f"{marker.slug}_sigma", draw_sds(f"{marker.slug}_sigma", priors, start)[0])
        lines = [*block_lines(block), (kinds[priors[0][1]], f"~ {priors[0][0]}")]
        setup.priors[f"Priors of the marker {marker.spec.name}"] = lines


def add_hazards(setup: Setup) -> None:
    """Add each cause's ``_coef``, ``_association`` and ``_baseline``. Call after ``add_covariance``."""
    for hazard in setup.design.hazards:
        lines = []
        if block := setup.blocks.get(f"{hazard.slug}_coef"):
            _add_coefficients(setup, hazard, block)
            lines = block_lines(block)
        block = setup.blocks[f"{hazard.slug}_baseline"]
        _report(block.name, _baseline(setup, hazard, block), hazard.baseline_labels)
        lines += [(f"baseline {label}", text) for label, text in block_lines(block)]
        setup.priors[f"Priors of the hazard of {hazard.spec.cause}"] = lines


def _baseline(setup: Setup, hazard: HazardDesign, block: Block) -> Any:
    estimates = _estimates(setup, block)
    shapes = [j for j, link in enumerate(hazard.spec.baseline.links() * max(len(hazard.strata), 1)) if link == "shape"]
    rates = np.array(shapes, int) - 1
    # The priors of a Weibull are on its rate, and its first coefficient is log(rate × shape).
    estimates[0][rates] -= np.log(np.maximum(estimates[0][shapes] + 1, 0.05))
    coefficients = mixed(block, draw_block(block, *estimates))
    if shapes:
        coefficients = coefficients[rates].inc(pt.log1p(coefficients[shapes]))
    return baseline_values(hazard, coefficients, pt)


def _own_factor(setup: Setup, effects: np.ndarray) -> Any:
    """The Cholesky factor of one marker's own covariance, which standardises its effects."""
    factor = pm.modelcontext(None)["effect_chol"]
    first, stop = int(effects[0]), int(effects[-1]) + 1
    if len(effects) == setup.design.n_effects:
        return factor
    if not setup.structure.correlated[effects, :first].any():
        return factor[first:stop, first:stop]
    return pt.linalg.cholesky(factor[first:stop] @ factor[first:stop].T)


def _add_coefficients(setup: Setup, hazard: HazardDesign, block: Block) -> None:
    starts, information, pull = _estimates(setup, block)
    n_coef = len(hazard.labels)
    on_star = [link for link in hazard.shared if block.free[n_coef + link.terms[0]].effect is not None]
    for link in on_star:
        rows, at = setup.pilot_cholesky[link.marker.effects], n_coef + link.terms
        factor = np.linalg.cholesky(rows @ rows.T)
        starts[at] = factor.T @ starts[at]
        information[at] /= factor.diagonal() ** 2
        pull[at] = information[at] * starts[at]
    values = mixed(block, draw_block(block, starts, information, pull))
    if n_coef:
        _report(f"{hazard.slug}_coef", values[:n_coef], hazard.labels)
    associations, stars = [], []
    for link in hazard.links:
        part = values[n_coef + int(link.terms[0]) : n_coef + int(link.terms[-1]) + 1]
        if any(link is other for other in on_star):
            stars.append(part)
            part = part @ lower_inverse(_own_factor(setup, link.marker.effects))
        elif any(link is other for other in hazard.shared):
            stars.append(part @ _own_factor(setup, link.marker.effects))
        associations.append(part)
    if associations:
        _report(f"{hazard.slug}_association", pt.concatenate(associations), hazard.association_labels)
    if stars:
        labels = [label for link in hazard.shared for label in link.labels]
        _report(f"{hazard.slug}_association_star", pt.concatenate(stars), labels)
