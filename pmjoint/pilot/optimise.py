"""The mode of a smooth log density and the curvature there, from its gradient alone."""

from collections.abc import Callable

import numpy as np
from scipy import optimize

from pmjoint.parallel import each

Density = Callable[[np.ndarray], tuple[float, np.ndarray]]
_MOST_TURNS = 8
_FLOOR = 0.02


def climb(
    density: Density, start: np.ndarray, root: np.ndarray, iterations: int, reach: float = np.inf
) -> np.ndarray:
    """Go uphill from ``start``, by at most ``reach`` along each column of ``root``.

    ``root @ root.T`` is a guess at the covariance.
    """

    def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = density(start + root @ z)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            # A bowl around the start sends the line search back from where the density fails.
            return 1e3 * (1 + z @ z), 2e3 * z
        return first - value, -root.T @ gradient

    first = density(start)[0]
    options = {"maxiter": iterations, "gtol": 0.02, "ftol": 1e-12, "maxcor": 30}
    bounds = optimize.Bounds(-reach, reach)
    result = optimize.minimize(
        objective, np.zeros(len(start)), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return start + root @ result.x


def covariance_root(density: Density, point: np.ndarray, root: np.ndarray) -> np.ndarray:
    """A better ``root``, from differences of the gradient along the columns of the present one.

    No direction's SD grows by more than ``1 / _FLOOR``, whatever the curvature away from a mode.
    """
    step, centre = 1e-3, density(point)[1]
    change = np.array(each(lambda column: density(point + step * column)[1] - centre, root.T))
    curvature = np.nan_to_num(-change @ root / step, nan=0, posinf=0, neginf=0)
    values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
    # The symmetric root keeps each new coordinate close to an old one.
    return root @ (vectors / np.maximum(np.sqrt(np.abs(values)), _FLOOR)) @ vectors.T


def find_mode(
    density: Density, start: np.ndarray, root: np.ndarray, iterations: int
) -> tuple[np.ndarray, np.ndarray]:
    """The mode, and a root of the covariance there, by turns of climbing and measuring curvature."""
    for _ in range(_MOST_TURNS):
        guess, root = root, covariance_root(density, start, root)
        previous, start = start, climb(density, start, root, iterations)
        if np.abs(np.linalg.solve(root, start - previous)).max() < 1 and is_settled(guess, root):
            break
    return start, root


def is_settled(guess: np.ndarray, root: np.ndarray) -> bool:
    """Whether no direction grew so much that the floor may have held it back, as happens along
    collinear terms."""
    return not len(root) or bool(np.linalg.norm(np.linalg.solve(guess, root), 2) < 0.5 / _FLOOR)
