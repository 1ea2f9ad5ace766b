"""The space that NUTS explores: the model's variables end to end, whitened around their mode."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
from pymc.initial_point import make_initial_point_fn

from pmjoint.build.model import EFFECTS, likelihood_input
from pmjoint.errors import FitError
from pmjoint.numerics.optimise import climb, covariance_root
from pmjoint.sampling.bend import Bend
from pmjoint.sampling.density import Density, evaluate_variables

_MOST_WHITENED = 1_500


@dataclass
class Space:
    """A point is (pmjoint's population parameters, the user's own variables, the effects).

    Only the first part is whitened: the mode of a user's hierarchical term may not exist.
    """

    model: pm.Model
    density: Density
    initvals: dict[Any, Any] | None
    rates: np.ndarray  # the positions, in the likelihood's vector, of the log rates to bend
    data: list[np.ndarray] = field(init=False)

    def __post_init__(self) -> None:
        model, self.data = self.model, self.density.data()
        self.names = [value.name for value in model.value_vars]
        starts, ours = {}, {}
        for variable in model.free_RVs:
            name = model.rvs_to_values[variable].name
            if variable.name == EFFECTS:
                starts[name] = np.zeros([len(model.coords[dim]) for dim in ("subject", "effect")])
            elif hasattr(variable.tag, "start"):
                starts[name], ours[name] = np.broadcast_arrays(*variable.tag.start)
        self.given = {}
        if self.initvals or len(starts) < len(self.names):
            point = make_initial_point_fn(model=model, overrides=self.initvals, jitter_rvs=set())(0)
            chosen = {model.rvs_to_values[model[str(key)]].name for key in self.initvals or ()}
            self.given = {name: point[name] for name in chosen}
            starts = {name: starts.get(name, point[name]) for name in self.names}
        order = sorted(self.names, key=lambda name: (name not in ours, name == EFFECTS))
        ends = np.cumsum([starts[name].size for name in order])
        self.slices = {
            n: slice(int(e) - starts[n].size, int(e)) for n, e in zip(order, ends, strict=True)
        }
        self.shapes = {name: starts[name].shape for name in self.names}
        self.gradient_order = [1 + self.names.index(name) for name in order]
        self.start = np.concatenate([starts[name].ravel() for name in order]).astype(float)
        self.n_whitened = sum(starts[name].size for name in ours)
        self.n_kept = len(self.start) - starts.get(EFFECTS, np.empty(0)).size
        self.root = np.diag(np.concatenate([[], *ours.values()]))
        self._views = [(self.slices[name], self.shapes[name]) for name in self.names]
        self.bend = self._find_bend()

    def _find_bend(self) -> Bend | None:
        """The log rates are linear in the population coordinates, so differences give the map."""
        p = self.n_whitened
        if not len(self.rates) or p > _MOST_WHITENED or self.initvals:
            return None
        points = self.start[: self.n_kept] + np.eye(p + 1, self.n_kept, -1)
        (vectors,) = evaluate_variables(
            self.model, [likelihood_input(self.model)], self._named(points)
        )
        rates = (vectors[1:] - vectors[0]).T[self.rates]
        return (
            Bend.of(self.start[:p], rates) if np.linalg.matrix_rank(rates) == len(rates) else None
        )

    def evaluate(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density and gradient before whitening."""
        if self.bend is None:
            return self._evaluate(point)
        p, bent = self.n_whitened, point.copy()
        bent[:p], slope, curve = self.bend.apply(point[:p])
        value, gradient = self._evaluate(bent)
        gradient[:p] = self.bend.pull_back(gradient[:p], slope, curve)
        return value + float(np.log(slope).sum()), gradient

    def _evaluate(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        values = [
            point[at] if len(shape) == 1 else point[at].reshape(shape) for at, shape in self._views
        ]
        results = self.density.function(*values, *self.data)
        return float(results[0]), np.concatenate(
            [results[j] for j in self.gradient_order], axis=None
        )

    def whiten(self) -> None:
        """Find the mode and curvature of the population parameters, at typical effects."""
        p, point = self.n_whitened, self.start.copy()
        point[self.n_kept :] = np.random.default_rng(0).standard_normal(len(point) - self.n_kept)
        value, gradient = self.evaluate(point)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            bad = [name for name, at in self.slices.items() if not np.isfinite(gradient[at]).all()]
            where = ", ".join(bad) or "a prior or added term"
            raise FitError(
                f"The log density is not finite at the start, in {where}. "
                "Check that the priors allow values near the data's, or pass initvals=."
            )
        if not 0 < p <= _MOST_WHITENED:
            return

        def density(population: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self.evaluate(np.r_[population, point[p:]])
            return value, gradient[:p]

        centre = self.start[:p]
        for _ in range(4):
            self.root = covariance_root(density, centre, self.root, 0.02)
            previous, centre = centre, climb(density, centre, self.root, 50)
            if np.abs(np.linalg.solve(self.root, centre - previous)).max() < 1:
                break
        self.start[:p] = centre

    def position(self, z: np.ndarray) -> np.ndarray:
        """Undo the whitening of points (..., dimension)."""
        point, p = z.copy(), self.n_whitened
        point[..., :p] = self.start[:p] + z[..., :p] @ self.root.T
        return point

    def log_density(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.evaluate(self.position(z))
        gradient[: self.n_whitened] = gradient[: self.n_whitened] @ self.root
        return value, gradient

    def initial_point(self, seed: int | None) -> np.ndarray:
        """Chains start further apart than the posterior is wide, so that R-hat means something."""
        p, z = self.n_whitened, np.random.default_rng(seed).uniform(-2, 2, len(self.start))
        z[p : self.n_kept] = self.start[p : self.n_kept] + z[p : self.n_kept] / 2
        point = self.position(z)
        for name, values in self.given.items():
            point[self.slices[name]] = np.ravel(values)
        point[:p] = np.linalg.solve(self.root, point[:p] - self.start[:p])
        return point

    def values(self, z: np.ndarray) -> dict[str, np.ndarray]:
        """The value variables of draws (draw, kept dimension)."""
        points = self.position(z)
        if self.bend:
            points[:, : self.n_whitened] = self.bend.apply(points[:, : self.n_whitened])[0]
        return self._named(points)

    def _named(self, points: np.ndarray) -> dict[str, np.ndarray]:
        return {
            name: points[:, at].reshape(len(points), *self.shapes[name])
            for name, at in self.slices.items()
            if name != EFFECTS
        }
