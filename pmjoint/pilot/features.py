"""The spread of each association's feature between the subjects at risk, which scales its prior.

A feature is a weighted sum of a subject's curve, so its spread comes from a fit of the curves.
"""

from typing import NamedTuple

import numpy as np

from pmjoint.components.associations import Association
from pmjoint.design.cohort import Cohort
from pmjoint.design.hazards import HazardDesign
from pmjoint.design.model import Design
from pmjoint.errors import SpecError
from pmjoint.integration.modes import whitening
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import SAMPLED
from pmjoint.kernel.units import from_entry
from pmjoint.priors.effects import lower_factor
from pmjoint.priors.spreads import at_risk, covariates_at, event_times, given_others, within_strata

Spreads = list[np.ndarray]
"""For each hazard, a number for each of its ``Association``s, in order."""

_MOST_SUBJECTS = 2_000
_ROUNDING = 0.04  # relative


def _even_sample(cohort: Cohort) -> Cohort:
    """Enough subjects for a rough figure, evenly spaced in the order of their exits."""
    ranks = np.linspace(0, len(cohort) - 1, min(len(cohort), _MOST_SUBJECTS)).round().astype(int)
    return cohort.take(np.sort(np.argsort(cohort.exit, kind="stable")[ranks]))


def _weights(design: Design, hazard: HazardDesign, time: float) -> np.ndarray:
    """(association, state column)."""
    links = [link for link in hazard.links if isinstance(link.link, Association)]
    weights = np.zeros((len(links), len(design.effect_of)))
    for row, (link, marker, columns, *_) in zip(weights, links, strict=True):
        assert isinstance(link, Association)
        features = link.lagged_features(marker.curve, np.array([time]))[0]
        row[columns[: len(features)]] = features
    return weights


def spreads_in_population(design: Design, cohort: Cohort, factor: np.ndarray) -> Spreads:
    """Before any fit: the spreads if the effects' covariance has that Cholesky ``factor``."""
    found = []
    for hazard in design.hazards:
        times = np.quantile(cohort.exit, np.linspace(0.05, 1, 20), method="lower")
        roots = np.array([_weights(design, hazard, t) @ design.placing @ factor for t in times])
        found.append(np.sqrt((roots**2).sum(axis=2).mean(axis=0)))
        if not found[-1].all():
            raise SpecError(
                f"An association of {hazard.spec.cause!r} is the same for every subject throughout "
                "the follow-up. Check its lag, and the unit of time."
            )
    return found


class Curves(NamedTuple):
    """Some subjects' fitted states (subject, column), and square roots of their effects' covariance."""

    cohort: Cohort
    states: np.ndarray
    roots: np.ndarray


def fitted_curves(
    design: Design, cohort: Cohort, parameters: np.ndarray, orders: tuple[int, ...]
) -> Curves:
    some = _even_sample(cohort)
    likelihood = Likelihood(design, some, from_entry(design, some))
    program = likelihood.program(likelihood.sited(orders, parameters, SAMPLED))
    means, roots = whitening(likelihood, program, parameters)
    return Curves(some, design.states(some, parameters, means), roots)


def _unseen(loadings: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """The covariance that their records leave in terms (term, effect), averaged over subjects."""
    scaled = loadings @ roots
    return (scaled @ scaled.swapaxes(1, 2)).mean(axis=0)


def unseen_spreads(
    design: Design, cause: int, cohort: Cohort, curves: Curves, factor: np.ndarray
) -> np.ndarray:
    """For each association's main term, its SD given a subject's record and the other terms.

    Other terms get zero. Shared effects are standardised by Γ, the ``factor``, as they are for α*.
    """
    hazard, spreads = design.hazards[cause], np.zeros(len(design.hazards[cause].association_labels))
    terms = [link.terms[0] for link in hazard.links if isinstance(link.link, Association)]
    standardised = []
    for link in hazard.shared:
        rows = factor[link.marker.effects]
        terms += list(link.terms)
        standardised.append(np.linalg.solve(lower_factor(rows), design.placing[link.columns]))
    covariances = [
        _unseen(
            np.vstack([_weights(design, hazard, time) @ design.placing, *standardised]),
            curves.roots[subjects],
        )
        for time in event_times(cause, cohort)
        if len(subjects := at_risk(hazard, curves.cohort, time))
    ]
    if terms and covariances:
        covariance = np.mean(covariances, axis=0)
        # Two terms may read one effect in the same way, and one may read none.
        spreads[terms] = given_others(covariance + np.diag(1e-9 * covariance.diagonal() + 1e-200))
    return spreads


def spreads_at_risk(design: Design, cohort: Cohort, curves: Curves, rough: Spreads) -> Spreads:
    """Given the hazard's other terms, and averaged over the times of the cause's events.

    None falls below a hundredth of its ``rough`` value, where a feature is constant at those times.
    """
    some, states, roots = curves
    found = []
    for k, (hazard, least) in enumerate(zip(design.hazards, rough, strict=True)):
        times, size = event_times(k, cohort), len(least)
        # Covariates that no subject at risk varies in must not make the matrix singular.
        ridge = 1e-9 * cohort.distinct_rows(hazard.formula)[1].var(axis=0)
        covariance = np.diag(np.r_[(least / 100) ** 2, ridge])
        for time in times:
            if not len(subjects := at_risk(hazard, some, time)):
                continue
            weights = _weights(design, hazard, time)
            rows = np.c_[states[subjects] @ weights.T, covariates_at(hazard, some, subjects, time)]
            covariance += within_strata(rows, hazard.stratum(some)[subjects]) / len(times)
            # What the visits leave unknown about each subject is part of the spread too.
            unseen = _unseen(weights @ design.placing, roots[subjects])
            covariance[:size, :size] += unseen / len(times)
        # Rounding keeps the last digits of the fit, which vary between machines, out of the prior.
        steps = np.round(np.log(given_others(covariance)[:size] / least) / _ROUNDING)
        found.append(least * np.exp(steps * _ROUNDING))
    return found
