"""Lay several modes on top of each other, so that NUTS sees only one.

A whitened point z stands for one point near each mode. Each of those counts by the share of the
posterior there that belongs to its mode, and the shares sum to one everywhere. So drawing z from
the sum, and then one of its points by their terms, draws from the posterior exactly, however
roughly the modes are known. This is the Warp-U transformation of Wang, Jones and Meng.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pmjoint.pilot.optimise import Density


class Mode(NamedTuple):
    """``root @ root.T`` is the covariance around ``centre``, and ``height`` the log density there."""

    centre: np.ndarray
    root: np.ndarray
    height: float = 0.0

    @property
    def log_mass(self) -> float:
        """By Laplace's approximation, up to a constant."""
        return self.height + float(np.linalg.slogdet(self.root)[1])

    def distance(self, point: np.ndarray) -> float:
        """In SDs."""
        return float(np.linalg.norm(np.linalg.solve(self.root, point - self.centre)))


class Fold:
    """The modes cover the first coordinates of a point, and the rest are left as they are."""

    def __init__(self, modes: Sequence[Mode]) -> None:
        self.modes, self.size = list(modes), len(modes[0].centre)
        self._centres = np.array([mode.centre for mode in modes])
        self._heights = np.array([mode.height for mode in modes])
        self._inverses = np.array([np.linalg.inv(mode.root) for mode in modes])
        self._volumes = np.array([mode.log_mass for mode in modes]) - self._heights

    def point(self, index: int, z: np.ndarray) -> np.ndarray:
        point, (centre, root, _) = z.copy(), self.modes[index]
        point[: self.size] = centre + root @ z[: self.size]
        return point

    def log_density(self, evaluate: Density, z: np.ndarray) -> tuple[float, np.ndarray]:
        if len(self.modes) == 1:
            value, gradient = evaluate(self.point(0, z))
            gradient[: self.size] = gradient[: self.size] @ self.modes[0].root
            return value, gradient
        values, gradients = self._terms(evaluate, z)
        if not np.isfinite(total := np.logaddexp.reduce(values)):
            return -np.inf, gradients[0]
        return float(total), np.exp(values - total) @ gradients

    def unfold(self, evaluate: Density, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One of the points that ``z`` stands for, drawn by its weight."""
        if len(self.modes) == 1:
            return self.point(0, z)
        values = self._terms(evaluate, z)[0]
        return self.point(int(np.argmax(values + rng.gumbel(size=len(values)))), z)

    def neglect(self, points: np.ndarray) -> float:
        """The mass, by Laplace's approximation, of the modes that those draws hardly visit."""
        masses = np.exp(self._heights + self._volumes - (self._heights + self._volumes).max())
        masses /= masses.sum()
        whitened = np.einsum(
            "mij,dmj->dmi", self._inverses, points[:, None, : self.size] - self._centres
        )
        nearest = (self._heights - (whitened**2).sum(axis=2) / 2).argmax(axis=1)
        shares = np.bincount(nearest, minlength=len(masses)) / len(points)
        return float(masses[shares < masses / 20].sum())

    def _terms(self, evaluate: Density, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each mode's log term, and its gradient in ``z``."""
        values, gradients = np.full(len(self.modes), -np.inf), np.zeros((len(self.modes), len(z)))
        for index, mode in enumerate(self.modes):
            point = self.point(index, z)
            value, gradient = evaluate(point)
            if np.isfinite(value) and np.isfinite(gradient).all():
                log_share, slope = self._share(index, point[: self.size])
                gradient[: self.size] = (gradient[: self.size] + slope) @ mode.root
                values[index], gradients[index] = value + log_share + self._volumes[index], gradient
        return values, gradients

    def _share(self, index: int, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The log of one mode's share among the normal approximations, and its gradient."""
        whitened = np.einsum("mij,mj->mi", self._inverses, point - self._centres)
        logs = self._heights - (whitened**2).sum(axis=1) / 2
        logs -= np.logaddexp.reduce(logs)
        slopes = -np.einsum("mi,mij->mj", whitened, self._inverses)
        return float(logs[index]), slopes[index] - np.exp(logs) @ slopes
