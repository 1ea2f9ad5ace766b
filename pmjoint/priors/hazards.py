"""The priors of a hazard's coefficients and associations."""

from dataclasses import replace
from typing import Any

import numpy as np

from pmjoint.components.associations import Association
from pmjoint.components.priors import Prior, Shrinkage, normal, pick
from pmjoint.components.splines import difference_penalty
from pmjoint.design.cohort import Cohort
from pmjoint.design.hazards import HazardDesign, LinkDesign
from pmjoint.design.model import Design
from pmjoint.errors import SpecError
from pmjoint.priors.blocks import (
    WEAK,
    Block,
    Free,
    Scale,
    column_units,
    only_prior,
    over_follow_up,
    refuse_key,
    smooth_coordinates,
    smooth_free,
    smoothing_prior,
    with_given,
)
from pmjoint.priors.spreads import covariate_spreads, event_times, spreads

MOST_FRAILTY = 2.0
"""An SD of log hazards, at which subjects with the same visits differ 2,500-fold (95% range)."""


def hazard_block(design: Design, cause: int, cohort: Cohort, feature_spreads: np.ndarray) -> Block:
    """The covariates' coefficients, then the associations.

    ``feature_spreads`` has the spread of each ``Association``'s feature, in order.
    """
    hazard, remaining = design.hazards[cause], iter(feature_spreads)
    n_coef, overall = len(hazard.labels), spreads(cohort.distinct_rows(hazard.formula)[1])
    at_risk = covariate_spreads(hazard, event_times(cause, cohort), cohort)
    free = [
        Free(label, normal(0, WEAK / at_risk[j]), 1 / overall[j])
        for j, label in enumerate(hazard.labels)
    ]
    given = pick(hazard.spec.priors, "coef", hazard.labels)
    given += pick(hazard.spec.priors, "association", hazard.association_labels)
    if all("coef" in link.priors for link in hazard.spec.links):
        refuse_key(hazard.spec.priors, "association", "every association has its own 'coef'")
    centring = np.eye(len(given))
    for link, reference in zip(hazard.links, hazard.references, strict=True):
        at = n_coef + link.terms
        for j, prior in zip(at, pick(link.link.priors, "coef", link.labels), strict=True):
            key = f"association[{hazard.association_labels[j - n_coef]}]"
            given[j] = hazard.spec.priors.get(key, prior or given[j])
        if not isinstance(link.link, Association):
            visits = cohort.visits[list(hazard.markers).index(link.marker.spec.name)]
            free += _shared_free(link, column_units(link.marker, visits), [given[j] for j in at])
            continue
        unit = 1 / float(next(remaining))
        own, centring[np.ix_(at, at)] = _curve_free(hazard, link, unit, cohort, given[at[0]])
        free += own
        # A varying coefficient's prior is on its average, which is the first coordinate.
        for j, label in zip(at[: link.link.n_knots()], link.labels, strict=False):
            reason = "a varying coefficient takes one prior, on its average over time"
            refuse_key(hazard.spec.priors, f"association[{label}]", reason)
            refuse_key(link.link.priors, f"coef[{label}]", reason)
            given[j] = given[j] if j == at[0] and isinstance(given[j], Shrinkage) else None
        # A main effect's prior refers to the reference marker value, not to a marker of zero.
        for j, name in zip(at[::-1], design.codings[str(link.link.by)].names[::-1], strict=False):
            if name in hazard.labels:
                centring[hazard.labels.index(name), j] = reference
    positions = np.r_[design.at(hazard, "coef"), design.at(hazard, "association")]
    labels = hazard.labels + hazard.association_labels
    return Block(
        f"{hazard.slug}_coef", positions, *with_given(hazard.slug, free, centring, labels, given)
    )


def with_limits(block: Block, unseen: np.ndarray) -> Block:
    """Limit each default prior of an association, given the ``unseen`` spread of its term.

    The part of a feature that visits cannot show acts as a frailty. Data hardly tell a huge frailty
    from a modest one, if all other coefficients grow with it. Those then range so widely that
    without a limit it would take most of the posterior.
    """
    free = list(block.free)
    for j, spread in enumerate(unseen, len(free) - len(unseen)):
        if spread and not free[j].is_given:
            free[j] = replace(free[j], limit=MOST_FRAILTY / spread)
    return replace(block, free=free)


def _shared_free(link: LinkDesign, units: np.ndarray, given: list[Any]) -> list[Free]:
    star = pick(link.link.priors, "star", link.labels)
    if any(own and isinstance(prior, Shrinkage) for own, prior in zip(star, given, strict=True)):
        raise SpecError(f"{link.link!r} takes shrinkage or a prior on α*, not both.")
    if any(isinstance(prior, Prior) for prior in given):
        if any(star):
            raise SpecError(f"{link.link!r} takes priors on α or on α*, not on both.")
        scales = 1 / units[link.marker.random]
        return [
            Free(n, normal(0, 4 * WEAK * s), s) for n, s in zip(link.labels, scales, strict=True)
        ]
    if any(isinstance(prior, Shrinkage) for prior in star):
        raise SpecError('Give shrinkage for SharedEffects as its "coef" prior; it acts on α*.')
    return [
        Free(f"α* of {label}", prior or normal(0, WEAK), 1.0, effect=effect, is_given=bool(prior))
        for label, prior, effect in zip(link.labels, star, link.marker.effects, strict=True)
    ]


def _curve_free(
    hazard: HazardDesign, link: LinkDesign, unit: float, cohort: Cohort, given: Any
) -> tuple[list[Free], np.ndarray]:
    association: Any = link.link
    main = Free(association.label(), normal(0, WEAK * unit), unit)
    free, centring = [main], np.eye(len(link.labels))
    if association.varying:
        basis = hazard.varying_basis(association, cohort.episodes.stop[cohort.episodes.has_event()])
        size = basis.shape[1]
        directions, sds = smooth_coordinates(basis, difference_penalty(size, 2))
        prior = only_prior(association.priors, "smoothing", smoothing_prior(unit))
        scale = Scale(f"{hazard.slug}_association_{link.terms[0]}_smoothing", prior)
        main = replace(main, label=f"{main.label} on average")
        main = replace(main, prior=given, is_given=True) if isinstance(given, Prior) else main
        curves = hazard.varying_basis(association, over_follow_up(hazard, cohort)) @ directions
        free = smooth_free(f"{association.label()} ", main, curves, sds, scale, unit)
        centring[:size, :size] = np.linalg.inv(directions)
    by = cohort.covariates[str(association.by)]
    centring[0, len(free) :] = hazard.means[str(association.by)]
    for label, spread in zip(link.labels[len(free) :], spreads(by), strict=True):
        free.append(Free(label, normal(0, WEAK * unit / spread), unit / spread))
    return free, centring
