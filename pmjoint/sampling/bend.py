"""Take the skew out of log rates and loosely known scales, so that NUTS crosses them in one step.

Each is bent along a hyperbola, which is one-to-one, so the posterior is the same whatever the bend.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import integrate, interpolate, special

from pmjoint.design.model import Design
from pmjoint.pilot.optimise import Density, climb

_STRONGEST = 0.93  # of a bend; at 1 it would stop being one-to-one
_WIDTH = 1.6  # in SDs: it makes the log of a half-normal variable nearly normal
_DEPTH, _MOST_STEPS = 9.0, 12  # how far a profile falls, and in how many steps on each side
_CLIMBS = 3  # back to the ridge, after each step
_CLOSED = 4.0  # how far it must fall on both sides to show the shape of the tails


class Bend(NamedTuple):
    """Bends each of ``rows @ point`` around its ``centre``, stretching its lower tail."""

    rows: np.ndarray
    inverse: np.ndarray
    centre: np.ndarray
    strength: np.ndarray
    width: np.ndarray

    @classmethod
    def of_rates(cls, estimate: np.ndarray, rows: np.ndarray) -> Self:
        """A rate with few events has a gamma posterior, whose cube root is nearly normal (Wilson
        and Hilferty 1931). This is that transform, near the estimate."""
        ones = np.ones(len(rows))
        return cls(rows, np.linalg.pinv(rows).T, rows @ estimate, 2 / 3 * ones, 2 * ones)

    def with_coordinate(self, index: int, *shape: float) -> Self:
        """Also bend a coordinate that no row reads, by that (centre, strength, width)."""
        row = np.eye(1, self.rows.shape[1], index)
        added = [row, row, *np.array(shape)[:, None]]
        return type(self)(*map(np.concatenate, zip(self, added, strict=True)))

    def apply(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The bent point (..., dimension), and each row's first and second derivative."""
        distance = point @ self.rows.T - self.centre
        radius = np.hypot(distance, self.width)
        moved = point - (self.strength * (radius - self.width)) @ self.inverse
        pull = self.strength / radius
        return moved, 1 - pull * distance, -pull * (self.width / radius) ** 2

    def pull_back(self, gradient: np.ndarray, slope: np.ndarray, curve: np.ndarray) -> np.ndarray:
        """The gradient before the bend, with that of the log Jacobian ``log(slope).sum()``."""
        return gradient + ((slope - 1) * (self.inverse @ gradient) + curve / slope) @ self.rows


class Straightened(NamedTuple):
    """A coordinate's bend, and the mean and SD of the nearly normal variable behind it."""

    shape: tuple[float, float, float]
    mean: float
    sd: float


def straighten(values: np.ndarray, log_density: np.ndarray) -> Straightened | None:
    """The hyperbola of a normal variable that best matches the quantiles of a tabulated density.

    A table that stops short gives none: its end would pass for a wall, and a long tail be squeezed.
    """
    if log_density[[0, -1]].max() > log_density.max() - _CLOSED:
        return None
    fine = np.linspace(values[0], values[-1], 2_000)
    density = np.exp(interpolate.PchipInterpolator(values, log_density - log_density.max())(fine))
    mass, z = integrate.cumulative_trapezoid(density, initial=0), np.linspace(-3, 3, 25)
    quantiles = np.interp(special.ndtr(z), mass / mass[-1], fine)
    weights, fits = 1 / np.gradient(quantiles), []  # so that errors are in SDs
    for knee in np.arange(-2.5, 3, 0.5):
        basis = np.column_stack([z**0, z - knee, _WIDTH - np.hypot(z - knee, _WIDTH)])
        found, error, *_ = np.linalg.lstsq(basis * weights[:, None], quantiles * weights)
        fits.append((error.sum(), knee, *found))
    _, knee, centre, sd, bend = min(fits)
    sd = max(sd, abs(bend) / _STRONGEST)
    return Straightened((centre, bend / sd, _WIDTH * sd), centre - knee * sd, sd)


def profile(
    density: Density, mode: np.ndarray, root: np.ndarray, index: int
) -> tuple[np.ndarray, np.ndarray]:
    """One coordinate's log density, with the others following their ridge."""
    sd, top = np.linalg.norm(root[index]), density(mode)[0]
    along, table = root[index] / sd, {mode[index]: top}
    across = root - np.outer(root @ along, along)  # moves all but that coordinate
    for step in -0.6 * sd, 0.6 * sd:
        point, heading, last = mode, root @ along / sd, top
        for _ in range(_MOST_STEPS):
            previous, point = point, climb(density, point + step * heading, across, _CLIMBS)
            value, heading = density(point)[0], (point - previous) / step
            # Far from the mode, coarse nodes can make the density seem to rise without end.
            if not np.isfinite(value) or value > top + _CLOSED:
                break
            table[point[index]] = value
            if value < top - _DEPTH:
                break
            step, last = step * (1.4 if last - value < 1 else 1), value
    return np.array(sorted(table)), np.array([table[value] for value in sorted(table)])


def free_rates(design: Design) -> np.ndarray:
    """The positions of the log rates of piecewise baselines that are not smoothed."""
    stepped = [
        design.at(hazard, "baseline")
        for hazard in design.hazards
        if hazard.spec.baseline.links()[1:2] == ["rate"] and hazard.spec.baseline.penalty() is None
    ]
    return np.concatenate([np.empty(0, int), *stepped])
