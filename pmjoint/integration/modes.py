"""The modes of each unit's effects under ``StudentT``.

When visits disagree, a heavy tail lets either side be the outliers, and each choice is a mode. So
Newton's method is started from curves that pass through a few of the unit's visits.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pmjoint.components.families import StudentT
from pmjoint.design.drift import search
from pmjoint.design.markers import MarkerDesign
from pmjoint.design.model import Design
from pmjoint.design.variables import cholesky_factor
from pmjoint.kernel.calls import pointwise
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import SAMPLED
from pmjoint.kernel.program import Program
from pmjoint.kernel.translate import site_columns

MOST_MODES = 6
_LEAST_MASS = 1e-6
_SAME_MODE = 1.0  # squared distance, in SDs


class Whitening(NamedTuple):
    """Each unit's effects are ``mean + root @ e``."""

    mean: np.ndarray
    root: np.ndarray


class Modes(NamedTuple):
    """Arrays are (unit, mode, ...), the heaviest first. A mode with no mass is not in use.

    ``places`` and ``curvatures`` are in the coordinates that whiten the Gaussian part, ``plain``.
    The curvatures are those of the other terms, so a mode's precision is I + curvature.
    """

    masses: np.ndarray
    places: np.ndarray
    curvatures: np.ndarray
    plain: Whitening
    sites: np.ndarray
    """(unit, entry): at the heaviest mode."""


def heavy_markers(design: Design) -> list[MarkerDesign]:
    """The markers whose tails can give the effects several modes."""
    return [m for m in design.markers if isinstance(m.spec.family, StudentT) and len(m.random)]


def whitening(likelihood: Likelihood, program: Program, parameters: np.ndarray) -> Whitening:
    """That of a program whose effects are sampled."""
    count, q = likelihood.units.count, likelihood.design.n_effects
    offsets = likelihood.unit_offsets(likelihood.offsets)
    mean, *moved = (
        pointwise(program, count, parameters, np.tile(e, (count, 1)), offsets).effects
        for e in np.vstack([np.zeros(q), np.eye(q)])
    )
    root = np.stack(moved, axis=-1) - mean[..., None]
    # At absurd parameters a root is lost to rounding, and any that can be inverted will do.
    root[~(np.diagonal(root, axis1=1, axis2=2) > 0).all(axis=1)] = np.eye(q)
    return Whitening(mean, root)


def _starts(likelihood: Likelihood, parameters: np.ndarray) -> Iterator[np.ndarray]:
    """Zero, then effects (unit, effect) that fit as many of a marker's visits as it has effects."""
    from scipy.stats import qmc  # slow to import, and seldom needed

    design, cohort, units, offsets = likelihood
    markers, q = heavy_markers(design), design.n_effects
    n_picks = sum(len(marker.random) for marker in markers)
    n_starts = min(8 * 2 ** (n_picks - 1), 32)
    # Sobol's points cover the combinations of a few visits evenly.
    fractions = qmc.Sobol(n_picks, scramble=False).random(n_starts) + 0.5 / n_starts
    factor = cholesky_factor(design, parameters)
    states = design.states(cohort, parameters[None], np.zeros((1, len(cohort), q)), offsets[None])
    starts = np.zeros((n_starts, units.count, q))
    for marker in markers:
        size, visits = len(marker.random), cohort.visits[design.spec.markers.index(marker.spec)]
        picks, fractions = fractions[:, :size], fractions[:, size:]
        first = np.searchsorted(visits.subject, units.subject)
        counts = search(visits.subject, visits.time, units.subject, units.seen, "right") - first
        if not len(seen := np.flatnonzero(counts > 0)):
            continue
        residuals = visits.value - marker.curves(cohort, states, visits.subject, visits.time)[0]
        basis = marker.basis(cohort, visits.subject, visits.time)[:, marker.random]
        loadings = basis @ factor[marker.effects]
        variance = design.extras(marker, parameters)["sigma"] ** 2
        for start, pick in zip(starts, picks, strict=True):
            chosen = first[seen, None] + (counts[seen, None] * pick).astype(int)
            rows = loadings[chosen]
            shared = rows @ rows.swapaxes(1, 2)
            # The ridge is for a visit that is picked twice, when sigma is next to nothing.
            covariance = shared + np.eye(size) * (variance + 1e-10 * shared)
            pull = np.linalg.solve(covariance, residuals[chosen, None])
            start[np.ix_(seen, marker.effects)] = (pull * rows).sum(axis=1) @ factor[
                marker.effects
            ].T
    yield np.zeros((units.count, q))
    yield from starts


def find_modes(likelihood: Likelihood, orders: tuple[int, ...], parameters: np.ndarray) -> Modes:
    """Each unit's distinct modes, with their shares of its mass by Laplace's approximation."""
    design, count = likelihood.design, likelihood.units.count
    q, columns, everyone = design.n_effects, site_columns(design), np.arange(count)
    program = likelihood.program(likelihood.plan(orders, SAMPLED))
    plain = whitening(likelihood, program, parameters)
    inverse, reach = np.linalg.inv(plain.root), design.placing[columns] @ plain.root
    offsets = likelihood.unit_offsets(likelihood.offsets)

    log_masses = np.full((count, MOST_MODES), -np.inf)
    places, curvatures = np.zeros((count, MOST_MODES, q)), np.zeros((count, MOST_MODES, q, q))
    sites = np.zeros((count, MOST_MODES, len(columns) * (len(columns) + 1)))
    for effects in _starts(likelihood, parameters):
        site = likelihood.sites(program, parameters, effects)
        assert site is not None  # a heavy marker's effects reach its terms
        place = np.einsum("uij,uj->ui", inverse, effects - plain.mean)
        density = pointwise(program, count, parameters, place, offsets).density
        gaps = places - place[:, None]
        with np.errstate(all="ignore"):  # a search that starts from a wild value may overflow
            distances = (gaps * (gaps + np.einsum("umij,umj->umi", curvatures, gaps))).sum(axis=2)
        known = ((distances < _SAME_MODE) & np.isfinite(log_masses)).any(axis=1)
        new = everyone[~known & np.isfinite(density)]

        factor = site[new, : len(columns) ** 2].reshape(-1, len(columns), len(columns))
        half = factor.swapaxes(1, 2) @ reach[new]
        curvature = half.swapaxes(1, 2) @ half
        # Beside a huge curvature the identity is lost to rounding, but it still bounds the volume.
        log_mass = density[new] - np.fmax(np.linalg.slogdet(np.eye(q) + curvature)[1], 0) / 2
        lightest = log_masses[new].argmin(axis=1)
        heavier = log_mass > log_masses[new, lightest]
        at = new[heavier], lightest[heavier]
        log_masses[at], curvatures[at] = log_mass[heavier], curvature[heavier]
        places[at], sites[at] = place[at[0]], site[at[0]]

    # Where every search overflowed, the Gaussian part stands in.
    log_masses[~np.isfinite(log_masses).any(axis=1), 0] = 0
    order = everyone[:, None], np.argsort(-log_masses, axis=1, kind="stable")
    masses = np.exp(log_masses[order] - log_masses.max(axis=1, keepdims=True))
    masses *= masses > _LEAST_MASS
    masses /= masses.sum(axis=1, keepdims=True)
    return Modes(masses, places[order], curvatures[order], plain, sites[order][:, 0])
