"""Which random effects share an SD, and the natural size of each."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from pmjoint.components.covariances import Diagonal
from pmjoint.data.outliers import winsorised
from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.markers import MarkerDesign
from pmjoint.design.model import Design
from pmjoint.priors.blocks import column_units
from pmjoint.priors.spreads import residual_sizes


class EffectStructure(NamedTuple):
    """``same_sd`` gives the first effect whose SD each one shares.

    The effects are ``basis`` times the *standard* effects: the curve's level at a typical first
    visit, then its changes from there along time terms made orthogonal over the visits. Those do
    not depend on where time zero lies, and are not correlated just because their terms are.
    """

    units: np.ndarray
    same_sd: np.ndarray
    basis: np.ndarray
    standard_units: np.ndarray
    guess: np.ndarray
    """A first guess at Γ."""


def effect_structure(design: Design, cohort: Cohort) -> EffectStructure:
    q, covariance = design.n_effects, design.spec.covariance
    # An effect that no marker owns is on a log scale, where 1 is a natural size.
    units, same_sd = np.ones(q), np.arange(q)
    basis, standard_units, guessed_sds = np.eye(q), np.ones(q), np.full(q, 0.5)
    for marker, visits in zip(design.markers, cohort.visits, strict=True):
        units[marker.effects] = column_units(marker, visits)[marker.random]
        knots = marker.effects[marker.random >= marker.n_plain]
        if getattr(marker.spec.trajectory, "variance", "") == "shared":
            same_sd[knots] = knots[:1]

        standard_units[marker.effects] = units[marker.effects]
        guessed_sds[knots] = units[knots] / 2
        plain = marker.effects[marker.random < marker.n_plain]
        columns = marker.random[marker.random < marker.n_plain]
        if not isinstance(covariance, Diagonal):
            basis[np.ix_(plain, plain)] = _standard_basis(marker, visits, columns)
        terms = (
            marker.curve.value(winsorised(visits.time))[:, columns] @ basis[np.ix_(plain, plain)]
        )
        standard_units[plain] = marker.spread / residual_sizes(terms)
        guessed_sds[plain] = marker.spread / 2 / np.sqrt((terms**2).mean(axis=0))
    guess = lower_factor(basis * guessed_sds)
    return EffectStructure(units, same_sd, basis, standard_units, guess)


def _standard_basis(marker: MarkerDesign, visits: Visits, columns: np.ndarray) -> np.ndarray:
    """Upper triangular, with a diagonal of ones."""
    firsts = visits.time[np.diff(visits.subject, prepend=-1) != 0]
    at_first = marker.curve.value(np.median(firsts)[None])[0, columns[1:]]
    changes = marker.curve.value(winsorised(visits.time))[:, columns[1:]] - at_first
    upper = np.linalg.qr(changes, mode="r")
    basis = np.eye(len(columns))
    basis[1:, 1:] = linalg.solve_triangular(upper, np.diag(upper.diagonal()))
    basis[0, 1:] = -at_first @ basis[1:, 1:]
    return basis


def lower_factor(root: np.ndarray) -> np.ndarray:
    """The Cholesky factor of ``root @ root.T``, without the rounding error of that product."""
    lower = np.linalg.qr(root.T, mode="r").T
    return lower * np.sign(lower.diagonal())
