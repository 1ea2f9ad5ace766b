"""Give every coefficient its prior: the user's, or a default scaled to the data.

Default priors act on *free* coordinates, such as the level at the mean covariates, so that they do
not depend on units or origins. The coefficients are an exact linear map of those.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import linalg

from pmjoint.components.associations import Association
from pmjoint.components.priors import Prior, Shrinkage, normal, pick
from pmjoint.components.splines import difference_penalty
from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.hazards import HazardDesign, LinkDesign
from pmjoint.design.learning import least_squares
from pmjoint.design.markers import MarkerDesign
from pmjoint.design.model import Design
from pmjoint.errors import SpecError

WEAK = 2.5  # default prior SD of a standardised coefficient
LEVEL_SD = 5.0


@dataclass(frozen=True)
class Scale:
    """A prior Normal(0, τ × unit) whose τ, called ``name``, is estimated."""

    name: str
    prior: Prior | Shrinkage


@dataclass(frozen=True)
class Free:
    """One free coordinate. ``unit`` is its natural size, and ``start`` a first guess.

    The prior is on ``exp`` of the coordinate if ``link`` is "rate", and on one more than it if
    "shape". With ``effect`` set, the prior is on the α* of that random effect.
    """

    label: str
    prior: Prior | Scale
    unit: float
    start: float = 0.0
    link: str = "identity"
    effect: int | None = None
    stated: str = ""  # the prior in words, where several coordinates make it up together
    is_given: bool = False
    power: int = 1  # the prior of a "rate" is on this power of it


@dataclass(frozen=True)
class Block:
    """``parameters[positions] = mixing @ free + fixed``."""

    name: str
    positions: np.ndarray
    free: list[Free]
    mixing: np.ndarray = field(repr=False)
    fixed: Any = 0.0


def spreads(matrix: np.ndarray) -> np.ndarray:
    """The SD of each column given the others, which keeps priors weak on collinear powers."""
    scale = matrix.std(axis=0)
    standard = (matrix - matrix.mean(axis=0)) / scale
    return scale / np.sqrt(np.diag(np.linalg.inv(standard.T @ standard / len(matrix))))


def column_units(marker: MarkerDesign, visits: Visits) -> np.ndarray:
    """The size of a change in each column of the state that moves the curve by about sd(y)."""
    basis = marker.curve.value(visits.time)
    size = np.sqrt((basis**2).mean(axis=0))
    plain = basis[:, : marker.n_plain] / size[: marker.n_plain]
    size[: marker.n_plain] /= np.sqrt(np.diag(np.linalg.inv(plain.T @ plain / len(plain))))
    size[marker.n_plain :] = np.sqrt((size[marker.n_plain :] ** 2).sum())
    if not size.all():
        raise SpecError(f"Every knot of the marker {marker.spec.name!r} is after its last visit.")
    return marker.spread / size


def _override(
    name: str, free: list[Free], centring: np.ndarray, labels: list[str], given: list[Any]
) -> tuple[list[Free], np.ndarray]:
    """Put each of the user's priors on the coefficient itself. ``free = centring @ coefficients``."""
    free, rows = list(free), centring.copy()
    starts = np.linalg.solve(centring, [item.start for item in free]) if free else np.empty(0)
    for j, prior in enumerate(given):
        if isinstance(prior, Shrinkage):
            scale = Scale(f"{name}_{type(prior).__name__.lower()}", prior)
            free[j] = replace(free[j], prior=scale)
        elif prior is not None:
            free[j], rows[j] = (
                Free(labels[j], prior, free[j].unit, starts[j], is_given=True),
                np.eye(len(free))[j],
            )
    return free, np.linalg.inv(rows)


def only_prior(priors: Mapping[str, Any], name: str, default: Prior) -> Prior:
    """A prior on one number, which cannot be shrinkage."""
    (prior,) = pick(priors, name, [""])
    if isinstance(prior, Shrinkage):
        raise SpecError(f"{prior!r} is for coefficients and associations, not {name!r}.")
    return prior or default


def _refuse_key(priors: Mapping[str, Any], key: str, reason: str) -> None:
    if key in priors:
        raise SpecError(f"The prior {key!r} would have no effect: {reason}.")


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
        _refuse_key(priors, f"coef[{labels[j]}]", "it is penalised. Use 'population_smoothing'")
        given[j] = None
    if isinstance(given[0], Shrinkage):
        _refuse_key(marker.spec.priors, f"coef[{labels[0]}]", "an intercept is never shrunken")
        if len(plain) == 0:
            _refuse_key(marker.spec.priors, "coef", "an intercept is never shrunken")
        given[0] = None
    name = f"{marker.slug}_coef"
    return Block(name, design.at(marker, "coef"), *_override(name, free, centring, labels, given))


def smooth_coordinates(basis: np.ndarray, penalty: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Directions of unit size on ``basis``'s rows, and the prior SD of each under ``penalty``.

    The first direction is the level, and unpenalised ones have an SD of infinity. All are orthogonal
    on those rows, so that the data inform each nearly on its own.
    """
    size = basis.shape[1]
    gram = (basis.T @ basis + 1e-3 * np.eye(size)) / len(basis)
    roughness, directions = linalg.eigh(penalty, gram)
    flat = (
        int((np.linalg.eigvalsh(penalty) < 1e-11 * np.abs(penalty).max()).sum())
        if penalty.any()
        else size
    )
    if np.abs(penalty @ np.ones(size)).max() > 1e-9 * np.abs(penalty).max():
        raise SpecError("A penalty must leave the level free: its rows must sum to zero.")
    level = directions[:, :flat].T @ gram @ np.ones(size)
    others = directions[:, :flat] @ linalg.null_space(level[None])
    directions[:, :flat] = np.column_stack([np.ones(size), others])
    # Eigenvectors come with either sign; fixing it keeps fits repeatable across machines.
    directions *= np.sign(np.sqrt(np.arange(1, size + 1)) @ directions + 1e-300)
    return directions, np.r_[np.full(flat, np.inf), roughness[flat:] ** -0.5]


def smoothing_prior(unit: float) -> Prior:
    """Mean ``unit`` / 2. Its density vanishes at zero, which spares NUTS a long flat tail in log τ."""
    return Prior("Gamma", alpha=2, beta=4 / float(unit))


def smooth_free(
    label: str, level: Free, curves: np.ndarray, sds: np.ndarray, scale: Scale, unit: float
) -> list[Free]:
    """Coordinates for ``smooth_coordinates``, whose directions over follow-up are ``curves``.

    τ is the RMS over follow-up of the curve's distance from its unpenalised part.
    """
    sizes, rough = np.sqrt((curves**2).mean(axis=0)), np.isfinite(sds)
    trends = [
        Free(f"{label}trend", normal(0, WEAK * unit / s), unit / s) for s in sizes[~rough][1:]
    ]
    total = np.linalg.norm(sds[rough] * sizes[rough])
    return [level, *trends, *(Free(f"{label}wiggles", scale, sd / total) for sd in sds[rough])]


def over_follow_up(hazard: HazardDesign) -> np.ndarray:
    return np.linspace(*hazard.span, 101)[1:]


def hazard_block(design: Design, hazard: HazardDesign, cohort: Cohort) -> Block:
    """The covariates' coefficients, then the associations."""
    matrix, n_coef = cohort.distinct_rows(hazard.formula)[1], len(hazard.labels)
    free = [
        Free(label, normal(0, WEAK / spread), 1 / spread)
        for label, spread in zip(hazard.labels, spreads(matrix), strict=True)
    ]
    given = pick(hazard.spec.priors, "coef", hazard.labels)
    given += pick(hazard.spec.priors, "association", hazard.association_labels)
    if all("coef" in link.priors for link in hazard.spec.links):
        _refuse_key(hazard.spec.priors, "association", "every association has its own 'coef'")
    centring = np.eye(len(given))
    for link, reference in zip(hazard.links, hazard.references, strict=True):
        at = n_coef + link.terms
        for j, prior in zip(at, pick(link.link.priors, "coef", link.labels), strict=True):
            key = f"association[{hazard.association_labels[j - n_coef]}]"
            given[j] = hazard.spec.priors.get(key, prior or given[j])
        visits = cohort.visits[list(hazard.markers).index(link.marker.spec.name)]
        units = column_units(link.marker, visits)
        if not isinstance(link.link, Association):
            free += _shared_free(link, units, [given[j] for j in at])
            continue
        own, centring[np.ix_(at, at)] = _curve_free(hazard, link, units, cohort, given[at[0]])
        free += own
        # A varying coefficient's prior is on its average, which is the first coordinate.
        for j, label in zip(at[: link.link.n_knots()], link.labels, strict=False):
            reason = "a varying coefficient takes one prior, on its average over time"
            _refuse_key(hazard.spec.priors, f"association[{label}]", reason)
            _refuse_key(link.link.priors, f"coef[{label}]", reason)
            given[j] = given[j] if j == at[0] and isinstance(given[j], Shrinkage) else None
        # A main effect's prior refers to the reference marker value, not to a marker of zero.
        for j, name in zip(at[::-1], design.codings[str(link.link.by)].names[::-1], strict=False):
            if name in hazard.labels:
                centring[hazard.labels.index(name), j] = reference
    positions = np.r_[design.at(hazard, "coef"), design.at(hazard, "association")]
    labels = hazard.labels + hazard.association_labels
    return Block(
        f"{hazard.slug}_coef", positions, *_override(hazard.slug, free, centring, labels, given)
    )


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
    hazard: HazardDesign, link: LinkDesign, units: np.ndarray, cohort: Cohort, given: Any
) -> tuple[list[Free], np.ndarray]:
    association: Any = link.link
    times = np.quantile(cohort.exit, np.linspace(0.02, 0.98, 49))
    weights = association.lagged_features(link.marker.curve, times) * units
    # The largest term sets the scale; the smallest would make the prior needlessly vague.
    unit = 1 / np.sqrt((weights[:, : link.marker.n_plain] ** 2).mean(axis=0)).max()
    main = Free(association.label(), normal(0, WEAK * unit), unit)
    free, centring = [main], np.eye(len(link.labels))
    if association.varying:
        basis = hazard.varying_basis(association, cohort.exit[cohort.possible.any(axis=1)])
        size = basis.shape[1]
        directions, sds = smooth_coordinates(basis, difference_penalty(size, 2))
        prior = only_prior(association.priors, "smoothing", smoothing_prior(unit))
        scale = Scale(f"{hazard.slug}_association_{link.terms[0]}_smoothing", prior)
        main = replace(main, label=f"{main.label} on average")
        main = replace(main, prior=given) if isinstance(given, Prior) else main
        curves = hazard.varying_basis(association, over_follow_up(hazard)) @ directions
        free = smooth_free(f"{association.label()} ", main, curves, sds, scale, unit)
        centring[:size, :size] = np.linalg.inv(directions)
    by = cohort.covariates[str(association.by)]
    centring[0, len(free) :] = by.mean(axis=0)
    for label, spread in zip(link.labels[len(free) :], spreads(by), strict=True):
        free.append(Free(label, normal(0, WEAK * unit / spread), unit / spread))
    return free, centring
