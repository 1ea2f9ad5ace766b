"""Blocks of coefficients with their priors, and what the priors of all parts share.

Default priors act on *free* coordinates, such as the level at the mean covariates, so that they do
not depend on units or origins. The coefficients are an exact linear map of those.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import linalg

from pmjoint.components.priors import Prior, Shrinkage, normal, pick
from pmjoint.data.outliers import fences, winsorised
from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.hazards import HazardDesign
from pmjoint.design.markers import MarkerDesign
from pmjoint.errors import SpecError
from pmjoint.priors.spreads import residual_sizes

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
    "shape". With ``effect`` set, the prior is on the α* of that random effect. A normal prior
    with a ``limit`` tapers to nothing at that distance from zero.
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
    limit: float = np.inf


@dataclass(frozen=True)
class Block:
    """``parameters[positions] = mixing @ free + fixed``."""

    name: str
    positions: np.ndarray
    free: list[Free]
    mixing: np.ndarray = field(repr=False)
    fixed: Any = 0.0

    @property
    def shapes_after_rates(self) -> list[int]:
        """The Weibull shapes whose rate has a prior of its own, in the coordinate before. The log
        hazard's first coefficient is then log(rate × shape)."""
        shapes = [j for j, free in enumerate(self.free) if free.link == "shape"]
        return [j for j in shapes if self.free[j - 1].is_given]


def column_units(marker: MarkerDesign, visits: Visits) -> np.ndarray:
    """The size of a change in each column of the state that moves the curve by about sd(y)."""
    basis = marker.curve.value(winsorised(visits.time))
    size = np.sqrt((basis**2).mean(axis=0))
    size[: marker.n_plain] = residual_sizes(basis[:, : marker.n_plain])
    size[marker.n_plain :] = np.sqrt((size[marker.n_plain :] ** 2).sum())
    if not size.all():
        raise SpecError(f"Every knot of the marker {marker.spec.name!r} is after its last visit.")
    return marker.spread / size


def with_given(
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


def refuse_key(priors: Mapping[str, Any], key: str, reason: str) -> None:
    if key in priors:
        raise SpecError(f"The prior {key!r} would have no effect: {reason}.")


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


def over_follow_up(hazard: HazardDesign, cohort: Cohort) -> np.ndarray:
    """Even times across the follow-up, short of any outlying entry or exit."""
    start, end = np.clip(hazard.span, *fences(np.r_[cohort.entry, cohort.exit]))
    return np.linspace(start, end, 101)[1:]
