"""``add_parameters``: the priors, and the population parameters under their names."""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pmjoint.design.markers import MarkerDesign
from pmjoint.design.variables import reported, variable_labels
from pmjoint.model.coefficients import Lines, Requested, request_block
from pmjoint.model.common import CommonTerms
from pmjoint.model.covariance import CovarianceRequest
from pmjoint.model.ops import lower_inverse, product
from pmjoint.model.pool import ONE, ZERO, Pool, datum, double_precision, joined
from pmjoint.pilot.setup import Setup
from pmjoint.priors.blocks import Block


class Parameters(NamedTuple):
    """What ``add_parameters`` returns: the likelihood's vector, the variables that report it,
    and the priors for the record."""

    vector: Any
    named: list[Any]
    sections: list[tuple[str, Lines]]
    stated_priors: list[list[Any]]
    limits: list[list[Any]]


@double_precision()
def add_parameters(setup: Setup) -> Parameters:
    """Add the priors to the current model, and the parameters as named deterministics.

    They are ``{marker}_coef`` and ``_sigma``; ``effect_sd``, ``effect_corr`` and ``effect_chol``
    (Γ); and ``{cause}_coef``, ``_association``, ``_association_star`` (α*) and ``_baseline``.
    """
    design, pool = setup.design, Pool()
    requests, common = {}, CommonTerms(design)
    for name, block in setup.blocks.items():
        requests[name] = request_block(pool, setup, block, common)
    common.check()
    sections = []
    for marker in design.markers:
        lines = [
            line
            for kind in ("coef", *marker.extras)
            for line in requests[f"{marker.slug}_{kind}"].lines
        ]
        sections.append((f"Priors of the marker {marker.spec.name}", lines))
    if design.spec.masking:
        sections.append(("Priors of the masking", requests["masking_odds"].lines))
    for hazard in design.hazards:
        lines = requests[name].lines if (name := f"{hazard.slug}_coef") in requests else []
        lines += [
            (f"baseline {label}", text) for label, text in requests[f"{hazard.slug}_baseline"].lines
        ]
        sections.append((f"Priors of the hazard of {hazard.spec.cause}", lines))
    covariance = CovarianceRequest(pool, setup) if design.markers else None
    pool.emit()

    # The vector is one matrix times the pool's values, Γ⁻¹, and each α found from its α*.
    matrix, factor = np.zeros((design.n_parameters, pool.size)), None
    sources: list[tuple[Any, Any]] = [(pool.values, pool.size)]
    for name, block in setup.blocks.items():
        matrix[block.positions] = block.mixing @ _coordinates(pool, block, requests[name])
        matrix[block.positions, pool.at(ONE)] += block.fixed
        for j in block.shapes_after_rates:
            matrix[block.positions[j - 1], pool.log_at(requests[name].handles[j])] = 1
    if covariance:
        sections.append(("Priors of the random effects", covariance.lines))
        factor, inverse = covariance.factors()
        alphas, placed = _from_stars(setup, pool, requests, factor, inverse)
        sources += [(inverse, (design.n_effects,) * 2), *alphas]
        matrix = np.hstack(
            [matrix, np.eye(design.n_parameters)[:, design.slices["precision"]], *placed]
        )
    vector = product(datum(matrix), joined([], sources)[:, None]).squeeze(1)

    model = pm.modelcontext(None)
    n_earlier = len(model.deterministics)
    _name_variables(setup, vector, factor)
    for request in requests.values():
        for name, handle in request.scales.items():
            pm.Deterministic(name, pool.values[int(pool.at(handle))])
    named = model.deterministics[n_earlier:]
    return Parameters(vector, named, sections, pool.stated_priors(), pool.limits())


def _coordinates(pool: Pool, block: Block, request: Requested) -> np.ndarray:
    """The block's free coordinates as a matrix on the pool's values. Those of α* are left at zero."""
    rows = np.zeros((len(block.free), pool.size))
    for row, free, handle in zip(rows, block.free, request.handles, strict=True):
        if free.effect is None:
            row[pool.log_at(handle) if free.link == "rate" else pool.at(handle)] = 1
            row[pool.at(ONE)] = -(free.link == "shape")
    return rows


def _depends_on_earlier(setup: Setup, marker: MarkerDesign) -> bool:
    return bool(setup.structure.correlated[marker.effects, : marker.first_effect].any())


def _own_factor(setup: Setup, marker: MarkerDesign, factor: Any) -> Any:
    """The Cholesky factor of one marker's own covariance, which standardises its effects."""
    own = slice(marker.first_effect, marker.first_effect + len(marker.effects))
    if _depends_on_earlier(setup, marker):
        return pt.linalg.cholesky(factor[own] @ factor[own].T)
    return factor[own, own]


def _from_stars(
    setup: Setup, pool: Pool, requests: dict[str, Requested], factor: Any, inverse: Any
) -> tuple[list[Any], list[np.ndarray]]:
    """α = Γ⁻ᵀα* for every hazard, as (tensor, shape), and the matrices that put them in the vector."""
    design = setup.design
    # A row for each hazard, even if empty, keeps the graph the same with or without shared effects.
    handles = np.full((len(design.hazards), design.n_effects), ZERO)
    placed = np.zeros((design.n_parameters, *handles.shape))
    for k, hazard in enumerate(design.hazards):
        if block := setup.blocks.get(f"{hazard.slug}_coef"):
            for free, handle, position in zip(
                block.free, requests[block.name].handles, block.positions, strict=True
            ):
                if free.effect is not None:
                    handles[k, free.effect], placed[position, k, free.effect] = handle, 1
    alphas, matrices = [], []
    for marker in design.markers:
        if _depends_on_earlier(setup, marker) and (handles[:, marker.effects] != ZERO).any():
            stars = pool.values[datum(pool.at(handles[:, marker.effects]), int)]
            own = lower_inverse(_own_factor(setup, marker, factor))
            alphas.append((product(stars, own), (len(handles), len(marker.effects))))
            matrices.append(placed[:, :, marker.effects].reshape(design.n_parameters, -1))
            handles[:, marker.effects], placed[:, :, marker.effects] = ZERO, 0
    alphas.append((product(pool.values[datum(pool.at(handles), int)], inverse), handles.shape))
    return alphas, [*matrices, placed.reshape(design.n_parameters, -1)]


def _name_variables(setup: Setup, vector: Any, factor: Any) -> None:
    design, model = setup.design, pm.modelcontext(None)
    hazards = {f"{hazard.slug}_association": hazard for hazard in design.hazards}

    def report(name: str, values: Any, terms: Any) -> None:
        if terms:
            model.add_coord(f"{name}_term", terms)
        pm.Deterministic(name, values, dims=f"{name}_term" if terms else None)

    for name, terms in variable_labels(design).items():
        part = vector[int(design.slices[name][0]) : int(design.slices[name][-1]) + 1]
        report(name, reported(design, name, part, pt), terms)
        if shared := name in hazards and hazards[name].shared:
            stars = [part[s.terms] @ _own_factor(setup, s.marker, factor) for s in shared]
            report(f"{name}_star", pt.concatenate(stars), [t for s in shared for t in s.labels])
    if design.markers:
        model.add_coords({"effect": design.effect_labels, "effect_bis": design.effect_labels})
        sds = pm.Deterministic("effect_sd", pt.sqrt((factor**2).sum(axis=1)), dims="effect")
        rows = factor / sds[:, None]
        pm.Deterministic("effect_corr", rows @ rows.T, dims=("effect", "effect_bis"))
        pm.Deterministic("effect_chol", factor, dims=("effect", "effect_bis"))
