"""Which random effects are correlated or share an SD, and the natural size of each."""

from typing import NamedTuple

import numpy as np

from pmjoint.components.covariances import Diagonal
from pmjoint.design.cohort import Cohort
from pmjoint.design.model import Design
from pmjoint.design.priors import column_units


class EffectStructure(NamedTuple):
    """``smoothed`` marks a penalised spline's knot effects, which the covariance does not cover.

    ``same_sd`` gives the first effect whose SD each one shares.
    """

    units: np.ndarray
    correlated: np.ndarray
    smoothed: np.ndarray
    same_sd: np.ndarray


def effect_structure(design: Design, cohort: Cohort) -> EffectStructure:
    q, covariance = design.n_effects, design.spec.covariance
    units, group, smoothed, same_sd = np.zeros(q), np.zeros(q), np.zeros(q, bool), np.arange(q)
    for m, (marker, visits) in enumerate(zip(design.markers, cohort.visits, strict=True)):
        units[marker.effects] = column_units(marker, visits)[marker.random]
        group[marker.effects] = m * covariance.by_marker
        knots = marker.effects[marker.random >= marker.n_plain]
        variance = getattr(marker.spec.trajectory, "variance", "correlated")
        smoothed[knots] = variance != "correlated"
        if variance == "shared":
            same_sd[knots] = knots[:1]
    alone = smoothed | isinstance(covariance, Diagonal)
    group = np.where(alone, -1 - np.arange(q), group)
    return EffectStructure(units, group[:, None] == group, smoothed, same_sd)
