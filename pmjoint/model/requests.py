"""Every prior of a model, and the linear map from its quantities to the likelihood's vector."""

from typing import NamedTuple

import numpy as np

from pmjoint.model.coefficients import Line, Requested, request_block
from pmjoint.model.common import CommonTerms
from pmjoint.model.covariance import CovarianceRequest
from pmjoint.model.quantities import ZERO, Quantities
from pmjoint.pilot.setup import Setup

Sections = list[tuple[str, list[Line]]]


class Requests(NamedTuple):
    """The vector is ``plain @ quantities + logged @ log(quantities) + constant``, bar Γ⁻¹ and each α
    whose prior is on α*. ``stars`` (cause, effect) has the handles of those, and ``star_places``
    their positions in the vector."""

    table: Quantities
    plain: np.ndarray
    logged: np.ndarray
    constant: np.ndarray
    stars: np.ndarray
    star_places: np.ndarray
    covariance: CovarianceRequest | None
    scales: dict[str, int]
    sections: Sections
    with_common: set[str]
    """The variables that have a term in common with another cause's."""


def request_all(setup: Setup) -> Requests:
    design, table, common = setup.design, Quantities(), CommonTerms(setup.design)
    blocks = {name: request_block(table, setup, b, common) for name, b in setup.blocks.items()}
    common.check()
    covariance = CovarianceRequest(table, setup) if design.markers else None
    sections = _sections(setup, blocks)
    if covariance:
        sections.append(("Priors of the random effects", covariance.lines))
    scales = {name: handle for block in blocks.values() for name, handle in block.scales.items()}
    linear_map = _linear_map(setup, blocks, len(table.rows))
    stars = _stars(setup, blocks)
    return Requests(table, *linear_map, *stars, covariance, scales, sections, common.variables)


def _linear_map(
    setup: Setup, blocks: dict[str, Requested], size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    plain, logged = np.zeros((2, setup.design.n_parameters, size))
    constant = np.zeros(setup.design.n_parameters)
    for name, block in setup.blocks.items():
        handles = blocks[name].handles
        constant[block.positions] = block.fixed
        for free, handle, column in zip(block.free, handles, block.mixing.T, strict=True):
            if free.effect is None:
                (logged if free.link == "rate" else plain)[block.positions, handle] += column
            if free.link == "shape":  # the coefficient of log t is the shape less one
                constant[block.positions] -= column
        for j in block.shapes_after_rates:
            logged[block.positions[j - 1], handles[j]] = 1
    return plain, logged, constant


def _stars(setup: Setup, blocks: dict[str, Requested]) -> tuple[np.ndarray, np.ndarray]:
    design = setup.design
    handles, places = np.full((2, len(design.hazards), design.n_effects), ZERO)
    for cause, hazard in enumerate(design.hazards):
        if block := setup.blocks.get(f"{hazard.slug}_coef"):
            rows = zip(block.free, blocks[block.name].handles, block.positions, strict=True)
            for free, handle, position in rows:
                if free.effect is not None:
                    handles[cause, free.effect], places[cause, free.effect] = handle, position
    return handles, places


def _sections(setup: Setup, blocks: dict[str, Requested]) -> Sections:
    design, sections = setup.design, []
    for marker in design.markers:
        names = [f"{marker.slug}_{kind}" for kind in ("coef", *marker.extras)]
        lines = [line for name in names for line in blocks[name].lines]
        sections.append((f"Priors of the marker {marker.spec.name}", lines))
    if design.spec.masking:
        sections.append(("Priors of the masking", blocks["masking_odds"].lines))
    for hazard in design.hazards:
        coef, baseline = blocks.get(f"{hazard.slug}_coef"), blocks[f"{hazard.slug}_baseline"]
        lines = [line._replace(label=f"baseline {line.label}") for line in baseline.lines]
        sections.append(
            (
                f"Priors of the hazard of {hazard.spec.cause}",
                [*(coef.lines if coef else ()), *lines],
            )
        )
    return sections
