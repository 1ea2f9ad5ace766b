"""Whether an association is linear in the curve, as the likelihood takes every one to be."""

import numpy as np

from pmjoint.components.associations import Association
from pmjoint.components.trajectories import Curve, Trajectory
from pmjoint.errors import SpecError

# A threshold or a saturating function is linear on some scales, but not on all of these.
_SCALES = (1e-6, 1.0, 1e6, -1e6)
_TOLERANCE = 1e-6


class _MixedCurve(Curve):
    """A curve whose columns are combinations of a trajectory's, with weights ``mixing``."""

    def __init__(self, trajectory: Trajectory, mixing: np.ndarray) -> None:
        super().__init__(trajectory)
        self._mixing = mixing

    def value(self, time: np.ndarray) -> np.ndarray:
        return super().value(time) @ self._mixing

    def slope(self, time: np.ndarray) -> np.ndarray:
        return super().slope(time) @ self._mixing

    def area(self, time: np.ndarray) -> np.ndarray:
        return super().area(time) @ self._mixing


def require_linear(link: Association, trajectory: Trajectory, time: np.ndarray) -> None:
    """Raise SpecError unless the features of a sum of curves are the sum of their features."""

    def features(mixing: np.ndarray) -> np.ndarray:
        return np.asarray(link.features(_MixedCurve(trajectory, mixing), time), float)

    size = 1 + trajectory.size()
    # Any weights of no special form will do, provided that both signs occur.
    mixing = np.sin(1 + np.arange(size**2) ** 2).reshape(size, size)
    with np.errstate(all="ignore"):
        plain, mixed = features(np.eye(size)), features(mixing)
        linear = all(
            _agree(features(scale * (mixing - 3 * np.eye(size))) / scale, mixed - 3 * plain)
            for scale in _SCALES
        )
    if not linear:
        raise SpecError(
            f"The features of {link!r} are not linear in the curve. curve.value, curve.slope and "
            "curve.area return weights on the curve's coefficients, not the marker's values, so "
            "squaring them, say, does not square the marker. Return a sum of them, each times a "
            "number or a function of time, with no constant added. For another scale, transform "
            "the marker's column."
        )


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    error = np.abs(found - expected).max()
    return bool(np.isfinite(error) and error <= _TOLERANCE * np.abs(expected).max())
