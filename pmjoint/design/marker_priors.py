"""The priors of a marker's population coefficients."""

from dataclasses import replace

import numpy as np

from pmjoint.components.priors import Shrinkage, normal, pick
from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.learning import least_squares
from pmjoint.design.markers import MarkerDesign
from pmjoint.design.model import Design
from pmjoint.design.priors import (
    WEAK,
    Block,
    Free,
    Scale,
    column_units,
    only_prior,
    refuse_key,
    smoothing_prior,
    spreads,
    with_given,
)


def marker_block(design: Design, marker: MarkerDesign, cohort: Cohort, visits: Visits) -> Block:
    matrix, labels, spread = marker.matrix(cohort, visits), marker.labels, marker.spread
    plain = np.flatnonzero(marker.column_of < marker.n_plain)[1:]
    units, starts = np.full(len(labels), column_units(marker, visits)[-1]), np.zeros(len(labels))
    units[0], units[plain] = spread, spread / spreads(matrix[:, plain])
    starts[np.r_[0, plain]] = least_squares(matrix[:, plain], marker.working(cohort, visits))

    # Each time term's prior refers to its value at the mean of the by= covariates.
    centring, typical = np.eye(len(labels)), marker.covariates(cohort).mean(axis=0)
    for j in range(1, marker.n_plain):
        centring[j] = (marker.column_of == j) * typical
    centring[0] = matrix.mean(axis=0)
    at_mean = centring[1 : marker.n_plain]
    if marker.spec.trajectory.by:
        units[plain] = spread / spreads((matrix @ np.linalg.inv(centring))[:, plain])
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
    for j in np.flatnonzero(marker.column_of >= marker.n_plain).tolist():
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
