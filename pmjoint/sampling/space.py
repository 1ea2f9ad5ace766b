"""The space that NUTS explores: the model's variables end to end, whitened around their mode."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
from pymc.initial_point import make_initial_point_fn

from pmjoint.build.model import EFFECTS, likelihood_input
from pmjoint.errors import FitError
from pmjoint.numerics import optimise
from pmjoint.sampling.bend import Bend, profile, straighten
from pmjoint.sampling.density import Density, evaluate_variables

_MOST_WHITENED = 1_500
_LOOSE = 0.1  # the posterior SD of a log scale beyond which its skew may matter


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
        self.constrained = np.zeros(len(self.start), bool)
        for variable, value in model.rvs_to_values.items():
            if value.name in ours and model.rvs_to_transforms[variable] is not None:
                self.constrained[self.slices[value.name]] = True
        self._views = [(self.slices[name], self.shapes[name]) for name in self.names]
        self.bend = self._find_bend()

    def _find_bend(self) -> Bend:
        """The log rates are linear in the population coordinates, so differences give the map."""
        p = self.n_whitened
        none = Bend.of_rates(self.start[:p], np.empty((0, p)))
        if not len(self.rates) or p > _MOST_WHITENED or self.initvals:
            return none
        points = self.start[: self.n_kept] + np.eye(p + 1, self.n_kept, -1)
        (vectors,) = evaluate_variables(
            self.model, [likelihood_input(self.model)], self._named(points)
        )
        rates = (vectors[1:] - vectors[0]).T[self.rates]
        independent = np.linalg.matrix_rank(rates) == len(rates)
        return Bend.of_rates(self.start[:p], rates) if independent else none

    def evaluate(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density and gradient before whitening."""
        if not len(self.bend.rows):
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

        self._centre(density)
        if not self.initvals and self._straighten(density):
            self._centre(density)

    def _centre(self, density: optimise.Density) -> None:
        p = self.n_whitened
        self.start[:p], self.root = optimise.find_mode(density, self.start[:p], self.root, 50)

    def _straighten(self, density: optimise.Density) -> bool:
        """Bend the scales and correlations that the data leave loose. Returns whether any were."""
        p, sds = self.n_whitened, np.linalg.norm(self.root, axis=1)
        loose = self.constrained[:p] & (sds > _LOOSE) & ~self.bend.rows.any(axis=0)
        chosen = np.flatnonzero(loose).tolist()
        tables = {j: profile(density, self.start[:p], self.root, j) for j in chosen}
        found = {j: best for j, table in tables.items() if (best := straighten(*table))}
        for j, (shape, mean, sd) in found.items():
            self.bend = self.bend.with_coordinate(j, *shape)
            self.start[j], self.root[j] = mean, self.root[j] * sd / sds[j]
        return bool(found)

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
        """Chains start further apart than the posterior is wide, so that R-hat means something.

        nutpie first scales each coordinate by its gradient, so none starts near its mode.
        """
        p, rng = self.n_whitened, np.random.default_rng(seed)
        z = rng.integers(2, size=len(self.start)) * 2.0 - 1
        z[: self.n_kept] *= rng.uniform(0.8, 1.6, self.n_kept)
        z[p : self.n_kept] = self.start[p : self.n_kept] + z[p : self.n_kept] / 2
        point = self.position(z)
        for name, values in self.given.items():
            point[self.slices[name]] = np.ravel(values)
        point[:p] = np.linalg.solve(self.root, point[:p] - self.start[:p])
        return point

    def values(self, z: np.ndarray) -> dict[str, np.ndarray]:
        """The value variables of draws (draw, kept dimension)."""
        points = self.position(z)
        points[:, : self.n_whitened] = self.bend.apply(points[:, : self.n_whitened])[0]
        return self._named(points)

    def _named(self, points: np.ndarray) -> dict[str, np.ndarray]:
        return {
            name: points[:, at].reshape(len(points), *self.shapes[name])
            for name, at in self.slices.items()
            if name != EFFECTS
        }
