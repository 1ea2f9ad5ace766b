"""The priors of a marker's population coefficients."""

from dataclasses import replace

import numpy as np

from pmjoint.components.priors import Shrinkage, normal, pick
from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.learning import least_squares
from pmjoint.design.markers import MarkerDesign
from pmjoint.design.model import Design
from pmjoint.priors.blocks import (
    WEAK,
    Block,
    Free,
    Scale,
    only_prior,
    refuse_key,
    smoothing_prior,
    with_given,
)
from pmjoint.priors.spreads import spreads


def marker_block(design: Design, marker: MarkerDesign, cohort: Cohort, visits: Visits) -> Block:
    matrix, labels, spread = marker.matrix(cohort, visits), marker.labels, marker.spread
    plain = np.flatnonzero(marker.column_of < marker.n_plain)[1:]
    penalised = np.flatnonzero(marker.column_of >= marker.n_plain)
    units, starts = np.full(len(labels), spread), np.zeros(len(labels))
    starts[np.r_[0, plain]] = least_squares(matrix[:, plain], marker.working(cohort, visits))

    # Each time term's prior refers to its value at the mean of the by= covariates.
    centring, typical = np.eye(len(labels)), marker.covariates(cohort).mean(axis=0)
    for j in range(1, marker.n_plain):
        centring[j] = (marker.column_of == j) * typical
    centring[0] = matrix.mean(axis=0)
    at_mean = centring[1 : marker.n_plain]
    centred = matrix @ np.linalg.inv(centring) if marker.spec.trajectory.by else matrix
    units[plain] = spread / spreads(centred[:, plain])
    if len(penalised):
        units[plain], units[penalised] = _beside_knots(centred, plain, penalised, spread, units)
    free = [
        Free(label, normal(0, WEAK * unit), unit, start)
        for label, unit, start in zip(labels, units, centring @ starts, strict=True)
    ]
    for j, row in enumerate(at_mean, 1):
        free[j] = replace(
            free[j], label=labels[j] + " at mean covariates" * int((row != 0).sum() > 1)
        )
    free[0] = Free("mean level", normal(marker.centre, WEAK * spread), spread, marker.centre)
    priors = {**marker.spec.trajectory.priors, **marker.spec.priors}
    given = pick(marker.spec.priors, "coef", labels)
    timed = np.flatnonzero(marker.column_of > 0).tolist()
    for j, prior in zip(
        timed, pick(marker.spec.trajectory.priors, "coef", np.array(labels)[timed]), strict=True
    ):
        given[j] = marker.spec.priors.get(f"coef[{labels[j]}]", prior or given[j])
    for j in penalised.tolist():
        prior = only_prior(priors, "population_smoothing", smoothing_prior(2 * WEAK * units[j]))
        free[j] = Free(labels[j], Scale(f"{marker.slug}_population_smoothing", prior), 1.0)
        refuse_key(priors, f"coef[{labels[j]}]", "it is penalised. Use 'population_smoothing'")
        given[j] = None
    if isinstance(given[0], Shrinkage):
        refuse_key(marker.spec.priors, f"coef[{labels[0]}]", "an intercept is never shrunken")
        if len(plain) == 0:
            refuse_key(marker.spec.priors, "coef", "an intercept is never shrunken")
        given[0] = None
    name = f"{marker.slug}_coef"
    return Block(name, design.at(marker, "coef"), *with_given(name, free, centring, labels, given))


def _beside_knots(
    matrix: np.ndarray, plain: np.ndarray, penalised: np.ndarray, spread: float, units: np.ndarray
) -> tuple[np.ndarray, float]:
    """The units of the plain terms, and of the knots' terms, which largely cancel each other."""
    centred = matrix - matrix.mean(axis=0)
    terms, knots = centred[:, plain] * units[plain], centred[:, penalised]
    bends = knots - terms @ np.linalg.lstsq(terms, knots)[0]
    knot_unit = spread / np.sqrt((bends**2).mean(axis=0).sum())
    # A plain term must be free to undo the part of the knots' terms that it explains.
    undone = np.linalg.norm(np.linalg.lstsq(terms, knots * knot_unit)[0], axis=1)
    return units[plain] * np.hypot(1, undone), knot_unit
