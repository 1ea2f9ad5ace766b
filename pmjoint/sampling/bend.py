"""Take the skew out of piecewise log rates, so that NUTS can cross them in one step.

A rate with few events has a gamma posterior, whose cube root is nearly normal (Wilson and
Hilferty 1931). The bend is that transform near the mode, eased so that it stays one-to-one.
"""

from typing import NamedTuple, Self

import numpy as np

from pmjoint.design.model import Design


class Bend(NamedTuple):
    """``rates @ (point - centre)`` are the log rates' distances from their estimates."""

    centre: np.ndarray
    rates: np.ndarray
    inverse: np.ndarray

    @classmethod
    def of(cls, centre: np.ndarray, rates: np.ndarray) -> Self:
        return cls(centre.copy(), rates, np.linalg.pinv(rates))

    def apply(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The bent point (..., dimension), and each rate's first and second derivative."""
        distance = (point - self.centre) @ self.rates.T
        ease = np.sqrt(1 + distance**2 / 4)
        moved = point - 4 / 3 * (ease - 1) @ self.inverse.T
        return moved, 1 - distance / (3 * ease), -1 / (3 * ease**3)

    def pull_back(self, gradient: np.ndarray, slope: np.ndarray, curve: np.ndarray) -> np.ndarray:
        """The gradient before the bend, with that of the log Jacobian ``log(slope).sum()``."""
        return gradient + ((slope - 1) * (gradient @ self.inverse) + curve / slope) @ self.rates


def free_rates(design: Design) -> np.ndarray:
    """The positions of the log rates of piecewise baselines that are not smoothed."""
    stepped = [
        design.at(hazard, "baseline")
        for hazard in design.hazards
        if hazard.spec.baseline.links()[1:2] == ["rate"] and hazard.spec.baseline.penalty() is None
    ]
    return np.concatenate([np.empty(0, int), *stepped])
