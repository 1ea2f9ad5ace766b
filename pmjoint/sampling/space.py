"""The space that NUTS explores: the model's variables end to end, whitened around their modes."""

import numpy as np

from pmjoint.design.model import Design
from pmjoint.errors import FitError
from pmjoint.kernel.program import Program
from pmjoint.parallel import each
from pmjoint.pilot import optimise
from pmjoint.sampling.bend import Bend, profile, straighten
from pmjoint.sampling.density import Density
from pmjoint.sampling.flow import Flow, fit_flow
from pmjoint.sampling.fold import Fold, Mode
from pmjoint.sampling.starts import Initvals, starting_point, unpacked
from pmjoint.sampling.target import MOST_WHITENED, Target

Data = list[tuple[slice, list[np.ndarray]]]
"""For each part of a program, its rows of the effects and the compiled density's other inputs."""

_MOST_FLOWED = 150
_SEED = 7_340_591_826  # not one that users simulate with, or the effects would equal a covariate
_LOOSE = 0.1  # the posterior SD of a log scale beyond which its skew may matter
_DEEPEST_START = 3.0  # in log density for each dimension; a normal posterior's starts are 0.75 down
_MOST_DRIFT = 10.0  # in log density: a bend that moves the mode's by more has gone wrong


class Space:
    """A point is (the whitened coordinates, the target's other coordinates, the effects).

    The first two are kept in the fit. ``rates`` are the positions, in the likelihood's vector, of
    the log rates to bend.
    """

    def __init__(
        self, target: Target, density: Density, initvals: Initvals | None, rates: np.ndarray
    ) -> None:
        self.target, self.density = target, density
        self.data = self.data_for(target.program)
        self.effects_shape = (0, 0)
        sizes = [own.start.size for own in target.coordinates]
        self._views = [
            (slice(end - own.start.size, end), own.start.shape)
            for own, end in zip(target.coordinates, np.cumsum(sizes).tolist(), strict=True)
        ]
        self.start = starting_point(target, None)
        self.given = starting_point(target, initvals) if initvals else None
        self.n_whitened, self.n_kept = sum(sizes[: target.n_whitened]), len(self.start)

        scales = np.repeat([own.scale for own in target.coordinates], sizes)[: self.n_whitened]
        constrained = np.repeat([own.is_constrained for own in target.coordinates], sizes)
        self._constrained = constrained[: self.n_whitened]
        self.fold = Fold([Mode(self.start[: self.n_whitened].copy(), np.diag(scales))])
        if self.given is not None:
            self.start[self.n_whitened :] = self.given[self.n_whitened :]
        self.bend = self._find_bend(rates)
        self.flow: Flow | None = None

    @property
    def size(self) -> int:
        return self.n_kept + self.effects_shape[0] * self.effects_shape[1]

    @property
    def n_stored(self) -> int:
        """A fit keeps the effects too if the user's own variables read them."""
        return self.size if self.target.keeps_effects else self.n_kept

    def data_for(self, program: Program) -> Data:
        """The general route has no program, and counts as one part."""
        values = dict(zip(self.density.shared, self.density.data(), strict=True))
        share = np.array(1 / max(len(program), 1))
        data = []
        for units, buffers in program:
            own = dict(zip(self.target.part_inputs, [*buffers, share], strict=True))
            data.append((units, list((values | own).values())))
        return data or [(slice(None), list(values.values()))]

    def _find_bend(self, rates: np.ndarray) -> Bend:
        """The log rates are linear in the population coordinates, so differences give the map."""
        p = self.n_whitened
        none = Bend.of_rates(self.start[:p], np.empty((0, p)))
        if not len(rates) or p > MOST_WHITENED or self.given is not None:
            return none
        rows = self._slopes()[rates]
        independent = np.linalg.matrix_rank(rows) == len(rows)
        return Bend.of_rates(self.start[:p], rows) if independent else none

    def _slopes(self) -> np.ndarray:
        """How the likelihood's vector moves for a unit step in each population coordinate."""
        vectors = self._parameters(self.start + np.eye(self.n_whitened + 1, self.n_kept, -1))
        return (vectors[1:] - vectors[0]).T

    def evaluate(self, point: np.ndarray, data: Data | None = None) -> tuple[float, np.ndarray]:
        """The log density and gradient before whitening, with the model's data or others."""
        if not len(self.bend.rows):
            return self._evaluate(point, data or self.data)
        p, bent = self.n_whitened, point.copy()
        bent[:p], slope, curve = self.bend.apply(point[:p])
        value, gradient = self._evaluate(bent, data or self.data)
        gradient[:p] = self.bend.pull_back(gradient[:p], slope, curve)
        return value + float(np.log(slope).sum()), gradient

    def _evaluate(self, point: np.ndarray, data: Data) -> tuple[float, np.ndarray]:
        values = [
            point[at] if len(shape) == 1 else point[at].reshape(shape) for at, shape in self._views
        ]
        effects = point[self.n_kept :].reshape(self.effects_shape)
        function = self.density.function
        if len(data) == 1:
            value, *slopes = function(*values, effects, *data[0][1])
            return float(value), np.concatenate(slopes, axis=None)
        results = each(lambda part: function(*values, effects[part[0]], *part[1]), data)
        parts, *slopes, d_effects = zip(*results, strict=True)
        return float(sum(parts)), np.concatenate([*map(sum, slopes), *d_effects], axis=None)

    def _typical_rest(self) -> np.ndarray:
        """The part of a point that is not whitened: the user's starts, and typical effects."""
        effects = np.random.default_rng(_SEED).standard_normal(self.size - self.n_kept)
        return np.r_[self.start[self.n_whitened :], effects]

    def population_density(self, data: Data | None = None) -> optimise.Density:
        """The density of the whitened part alone, with the rest held at typical values."""
        rest = self._typical_rest()

        def density(population: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self.evaluate(np.concatenate([population, rest]), data)
            return value, gradient[: self.n_whitened]

        return density

    @property
    def can_whiten(self) -> bool:
        return 0 < self.n_whitened <= MOST_WHITENED

    def whiten(self) -> None:
        """Find the mode nearest the start, and the curvature there."""
        mode = self.fold.modes[0]
        self._require_finite(np.r_[mode.centre, self._typical_rest()])
        if not self.can_whiten:
            return
        mode = self._climbed(mode)
        self.fold = Fold([self._straightened(mode) if self.given is None else mode])

    def _require_finite(self, point: np.ndarray) -> None:
        value, gradient = self.evaluate(point)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            raise FitError(
                "The log density is not finite at the start. Check any terms that you added, and "
                "that the priors allow values near the data's, or pass initvals=."
            )

    def _climbed(self, guess: Mode) -> Mode:
        density = self.population_density()
        centre, root = optimise.find_mode(density, guess.centre, guess.root, 50)
        return Mode(centre, root, density(centre)[0])

    def _straightened(self, mode: Mode) -> Mode:
        """Bend the scales and correlations that the data leave loose, and find the mode again."""
        density, plain = self.population_density(), self.bend
        centre, root, sds = mode.centre.copy(), mode.root.copy(), np.linalg.norm(mode.root, axis=1)
        loose = np.flatnonzero(
            self._constrained & (sds > _LOOSE) & ~plain.rows.any(axis=0)
        ).tolist()
        tables = {j: profile(density, mode.centre, mode.root, j) for j in loose}
        found = {j: best for j, table in tables.items() if (best := straighten(*table))}
        if not found:
            return mode
        for j, (shape, mean, sd) in found.items():
            self.bend = self.bend.with_coordinate(j, *shape)
            centre[j], root[j] = mean, root[j] * sd / sds[j]
        bent = self._climbed(Mode(centre, root))
        if abs(bent.height - mode.height) < _MOST_DRIFT:
            return bent
        self.bend = plain
        return mode

    @property
    def n_flowed(self) -> int:
        """Draws can straighten the user's own scales too, which have no mode to whiten at."""
        return self.n_kept if self.n_kept <= _MOST_FLOWED else self.n_whitened

    def learn_from(self, points: np.ndarray, design: Design) -> None:
        """Whiten by draws (draw, kept dimension), which know the posterior better than its mode does."""
        population = points[:, : self.n_flowed]
        n_distinct = len(np.unique(population, axis=0))
        if len(self.fold.modes) == 1 and 0 < self.n_flowed <= min(_MOST_FLOWED, n_distinct / 10):
            self.flow = fit_flow(population, self._drivers_first(design))

    def _drivers_first(self, design: Design) -> np.ndarray:
        """The coordinates by the first part of the model that each moves: the effects' covariance,
        associations, markers, hazards' coefficients, baselines. Bare smoothing scales lead."""
        rank = np.full(design.n_parameters, 3)
        rank[design.slices["precision"]] = 1
        for hazard in design.hazards:
            for part, place in ("association", 2), ("coef", 4), ("baseline", 5):
                rank[design.at(hazard, part)] = place
        moves = np.abs(self._slopes()) > 1e-12
        first = np.where(moves, rank[:, None], rank.max() + 1).min(axis=0)
        # Of the coordinates that move nothing, pmjoint's are scales and the user's are their terms.
        is_ours = np.arange(self.n_whitened) < sum(
            own.start.size for own in self.target.pool.coordinates
        )
        ranks = np.where(moves.any(axis=0), first, np.where(is_ours, 0, rank.max() + 1))
        return np.argsort(np.r_[ranks, np.full(self.n_flowed - self.n_whitened, -1)], kind="stable")

    def log_density(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        return (self.flow or self.fold).log_density(self.evaluate, z)

    def kept_point(self, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return (self.flow or self.fold).unfold(self.evaluate, z, rng)[: self.n_stored]

    def initial_point(self, seed: int | None) -> np.ndarray:
        """Chains start further apart than the posterior is wide, so that R-hat means something.

        nutpie first scales each coordinate by its gradient, so none starts near its mode.
        """
        p, kept, rng = self.n_whitened, self.n_kept, np.random.default_rng(seed)
        z = rng.integers(2, size=self.size) * 2.0 - 1
        z[:kept] *= rng.uniform(0.8, 1.6, kept)
        if self.flow is None or self.n_flowed < kept:
            z[p:kept] = self.start[p:] + z[p:kept] / 2
        if self.given is not None and self.flow is None:
            centre, root, _ = self.fold.modes[0]
            z[:p] = np.linalg.solve(root, self.given[:p] - centre) + z[:p] / 100
            z[p:kept] = self.given[p:] + (z[p:kept] - self.start[p:]) / 100
        elif self.can_whiten:
            z[:p] *= self._share_within_reach(z)
        return z

    def _share_within_reach(self, z: np.ndarray) -> float:
        """How much of a start's distance to keep. A chain never climbs out of an absurd one."""
        p = self.n_whitened

        def height(share: float) -> float:
            return self.log_density(np.r_[share * z[:p], z[p:]])[0]

        lowest = height(0.0) - _DEEPEST_START * p
        return next((share for share in 0.7 ** np.arange(8) if height(share) > lowest), 0.05)

    def variables(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """The posterior's variables at points (draw, stored dimension)."""
        bent = self.bend.apply(points[:, : self.n_whitened])[0]
        rows = np.hstack([bent, points[:, self.n_whitened :]])
        return self.target.variables(unpacked(self.target, rows))

    def parameters_at(self, mode: Mode) -> np.ndarray:
        """The likelihood's vector there."""
        bent = self.bend.apply(mode.centre)[0]
        return self._parameters(np.r_[bent, self.start[self.n_whitened :]][None])[0]

    def starting_parameters(self) -> np.ndarray:
        return self._parameters(self.start[None])[0]

    def _parameters(self, points: np.ndarray) -> np.ndarray:
        return self.target.parameters(unpacked(self.target, points))
