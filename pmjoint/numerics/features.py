"""The spread of each association's feature between the subjects at risk, which scales its prior.

A feature is a weighted sum of a subject's curve, so its spread comes from a fit of the curves.
"""

import numpy as np

from pmjoint.components.associations import Association
from pmjoint.design.cohort import Cohort
from pmjoint.design.hazards import HazardDesign
from pmjoint.design.model import Design
from pmjoint.design.spreads import at_risk, covariates_at, event_times, given_others, within_strata
from pmjoint.errors import SpecError
from pmjoint.numerics.likelihood import Likelihood
from pmjoint.numerics.modes import whitening
from pmjoint.numerics.translate import SAMPLED
from pmjoint.numerics.units import from_entry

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


def spreads_at_risk(
    design: Design, cohort: Cohort, parameters: np.ndarray, orders: tuple[int, ...], rough: Spreads
) -> Spreads:
    """Given the hazard's other terms, and averaged over the times of the cause's events.

    None falls below a hundredth of its ``rough`` value, where a feature is constant at those times.
    """
    if not any(map(len, rough)):
        return rough
    some = _even_sample(cohort)
    likelihood = Likelihood(design, some, from_entry(design, some))
    program = likelihood.program(likelihood.sited(orders, parameters, SAMPLED))
    means, roots = whitening(likelihood, program, parameters)
    states = design.states(some, parameters, means)
    found = []
    for k, (hazard, least) in enumerate(zip(design.hazards, rough, strict=True)):
        times, size = event_times(k, cohort), len(least)
        # Covariates that no subject at risk varies in must not make the matrix singular.
        ridge = 1e-9 * cohort.distinct_rows(hazard.formula)[1].var(axis=0)
        covariance = np.diag(np.r_[(least / 100) ** 2, ridge])
        for time in times:
            if not len(subjects := at_risk(some, time)):
                continue
            weights = _weights(design, hazard, time)
            rows = np.c_[states[subjects] @ weights.T, covariates_at(hazard, some, subjects, time)]
            covariance += within_strata(rows, hazard.stratum(some)[subjects]) / len(times)
            # What the visits leave unknown about each subject is part of the spread too.
            unknown = weights @ design.placing @ roots[subjects]
            variances = (unknown @ unknown.swapaxes(1, 2)).mean(axis=0)
            covariance[:size, :size] += variances / len(times)
        # Rounding keeps the last digits of the fit, which vary between machines, out of the prior.
        steps = np.round(np.log(given_others(covariance)[:size] / least) / _ROUNDING)
        found.append(least * np.exp(steps * _ROUNDING))
    return found
