"""A quick approximate fit. It supplies starting values and sites, and tests the quadrature.

Nothing in the posterior depends on it: it only chooses coordinates and nodes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg

from pmjoint.components.priors import Prior
from pmjoint.design.effects import EffectStructure
from pmjoint.design.priors import WEAK, Block, Free, Scale
from pmjoint.design.variables import cholesky_factor
from pmjoint.errors import FitError
from pmjoint.numerics.likelihood import Likelihood, gradient
from pmjoint.numerics.modes import heavy_markers
from pmjoint.numerics.optimise import climb, covariance_root
from pmjoint.numerics.program import Program
from pmjoint.numerics.tails import adapted_plan
from pmjoint.numerics.translate import BARE

_ORDER = 4


class Pilot(NamedTuple):
    """``free`` and ``information`` are by block: each coordinate's estimate, and the precision that
    the data alone give it. ``points`` are parameters scattered as widely as the posterior."""

    parameters: np.ndarray
    free: dict[str, np.ndarray]
    information: dict[str, np.ndarray]
    pull: dict[str, np.ndarray]
    points: np.ndarray
    root: np.ndarray
    """(parameter, direction): a square root of the posterior covariance."""


def _gaussian(free: Free) -> tuple[float, float]:
    """A normal stand-in for a coordinate's prior."""
    prior = free.prior
    if isinstance(prior, Scale):
        typical = prior.prior.typical_size() if isinstance(prior.prior, Prior) else 1.0
        return 0.0, typical * free.unit
    if prior.distribution == "Normal" and free.link == "identity":
        return prior.parameters.get("mu", 0.0), prior.parameters.get("sigma", 1.0)
    return free.start, (WEAK if free.link == "shape" else 4 * WEAK) * free.unit


@dataclass
class _Coordinates:
    """The blocks' free coordinates, then the entries of the precision's factor."""

    likelihood: Likelihood
    blocks: list[Block]
    structure: EffectStructure
    program: Program

    def __post_init__(self) -> None:
        design, cohort, structure = self.likelihood.design, self.likelihood.cohort, self.structure
        q = design.n_effects
        self.free = [free for block in self.blocks for free in block.free]
        rows, columns = np.nonzero(np.tril(structure.correlated, -1))
        ties = np.eye(q)[:, np.unique(structure.same_sd)][structure.same_sd]
        self.mixing = linalg.block_diag(
            *(block.mixing for block in self.blocks), ties, np.eye(len(rows))
        )
        entries = design.slices["precision"].reshape(q, q)
        self.positions = np.concatenate([
            *(block.positions for block in self.blocks),
            entries.diagonal(), entries[rows, columns],
        ])  # fmt: skip
        self.diagonal = entries.diagonal()
        self.shapes = [j for j, free in enumerate(self.free) if free.link == "shape"]
        logs = -np.log(structure.units / 2)[np.unique(structure.same_sd)]
        lower = 1 / structure.units[columns]
        means, sds = np.array([_gaussian(free) for free in self.free]).T
        self.mean = np.r_[means, logs, 0 * lower]
        self.sd = np.r_[sds, 1.5 + 0 * logs, 10 * lower]
        self.start = np.r_[[free.start for free in self.free], self.mean[len(means) :]]
        units = np.r_[[free.unit for free in self.free], 1 + 0 * logs, 2 * lower]
        self.scale = np.minimum(units / np.sqrt(cohort.possible.any(axis=1).sum()), self.sd)
        self.star = [(j, f.effect, sds[j]) for j, f in enumerate(self.free) if f.effect is not None]
        self.restandardise(self.start)
        for j, *_ in self.star:
            self.scale[j] *= self.sd[j] / sds[j]

    def restandardise(self, point: np.ndarray) -> None:
        """The pilot works with α, so a prior on α* is rescaled as the effects' SDs are learnt."""
        sds = np.linalg.norm(
            cholesky_factor(self.likelihood.design, self.parameters(point)), axis=1
        )
        for j, effect, sd in self.star:
            self.mean[j], self.sd[j] = 0.0, max(sd, 1.0) / sds[effect]

    def parameters(self, point: np.ndarray) -> np.ndarray:
        parameters = np.zeros(self.likelihood.design.n_parameters)
        parameters[self.positions] = self.mixing @ point
        for block in self.blocks:
            parameters[block.positions] += block.fixed
        parameters[self.diagonal] = np.exp(np.clip(parameters[self.diagonal], -200, 200))
        return parameters

    def density(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        parameters, standard = self.parameters(point), (point - self.mean) / self.sd
        if (point[self.shapes] <= -1).any():  # a Weibull hazard that cannot be integrated
            return -np.inf, np.zeros(len(point))
        value, change, *_ = gradient(self.program, parameters)
        with np.errstate(all="ignore"):
            change[self.diagonal] *= parameters[self.diagonal]
            return value - standard @ standard / 2, change[
                self.positions
            ] @ self.mixing - standard / self.sd


def pilot_fit(likelihood: Likelihood, blocks: list[Block], structure: EffectStructure) -> Pilot:
    orders = tuple(1 if hazard.is_stepped else _ORDER for hazard in likelihood.design.hazards)
    bare = likelihood.program(likelihood.plan(orders, BARE))
    space = _Coordinates(likelihood, blocks, structure, bare)
    point, root = space.start, np.diag(space.scale)
    if not np.isfinite(space.density(point)[0]):
        raise FitError(
            "The likelihood cannot be computed at the first guess. Look for a custom basis that is "
            "not finite, or for values of very different sizes in one marker."
        )
    gaussian = all(marker.is_gaussian for marker in likelihood.design.markers)
    # Other families need their sites from the start, and new ones as the parameters move.
    for turn in range(3 if gaussian else 8):
        if turn or not gaussian:
            if heavy_markers(likelihood.design):
                # A lone node at each mode would reward a sigma of zero without limit.
                plan = adapted_plan(likelihood, orders, space.parameters(point), 1)
            else:
                plan = likelihood.plan(orders, 0, likelihood.sites(bare, space.parameters(point)))
            space.program = likelihood.program(plan)
        if turn < 1 + 2 * (not gaussian):
            point = climb(space.density, point, root, 30 if gaussian else 12)
            continue
        space.restandardise(point)
        root = covariance_root(space.density, point, root, 0.03)
        previous, point = point, climb(space.density, point, root, 60)
        if np.abs(np.linalg.solve(root, point - previous)).max() < 3:
            break

    inverse = np.linalg.inv(root)
    information = np.maximum((inverse**2).sum(axis=0) - space.sd**-2, 0)
    # The data's log likelihood in one coordinate x is about pull × x − information × x² / 2.
    pull = information * point + (point - space.mean) / space.sd**2
    noise = np.random.default_rng(0).standard_normal(len(point))
    ends = np.cumsum([len(block.free) for block in blocks])

    def by_block(values: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip([block.name for block in blocks], np.split(values, ends), strict=False))

    centre = space.parameters(point)
    spread = (
        np.array([space.parameters(point + 1e-3 * column) - centre for column in root.T]).T / 1e-3
    )
    # Quadrature is hardest where associations are strongest, so one point has them all 2 SDs out.
    at = np.concatenate([likelihood.design.at(h, "association") for h in likelihood.design.hazards])
    outward = np.linalg.lstsq(
        spread[at], 2 * np.sign(centre[at]) * np.linalg.norm(spread[at], axis=1)
    )[0]
    outward *= min(1, 5 / max(np.linalg.norm(outward), 1))
    points = np.array([space.parameters(point + root @ z) for z in [noise, -noise, outward]])
    return Pilot(centre, by_block(point), by_block(information), by_block(pull), points, spread)
