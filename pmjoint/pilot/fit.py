"""A quick approximate fit. It supplies starting values and sites, and tests the quadrature.

It chooses coordinates and nodes. The posterior depends on it only through the width of the
associations' default priors.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg

from pmjoint.components.priors import Prior
from pmjoint.curves.survivors import selecting_causes
from pmjoint.design.model import Design
from pmjoint.errors import FitError
from pmjoint.integration.modes import heavy_markers
from pmjoint.integration.tails import adapted_plan
from pmjoint.kernel.calls import gradient
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import BARE, LATTICE
from pmjoint.kernel.program import Program
from pmjoint.kernel.units import likelihood_units
from pmjoint.pilot.optimise import climb, covariance_root, is_settled
from pmjoint.priors.blocks import WEAK, Block, Free, Scale
from pmjoint.priors.effects import EffectStructure

_ORDER = 3
_MOST_TURNS, _MOST_SKEW_TURNS, _MOST_ENTRY_TURNS = 6, 3, 20
_QUASI_RANDOM_LEVEL = 2
_REACH, _FAR = 4.0, 2.0  # SDs
_N_FAR = 8


class Pilot(NamedTuple):
    """``free`` and ``information`` are by block: each coordinate's estimate, and the precision that
    the data alone give it. ``points`` are parameters scattered as widely as the posterior."""

    parameters: np.ndarray
    free: dict[str, np.ndarray]
    information: dict[str, np.ndarray]
    pull: dict[str, np.ndarray]
    centre: np.ndarray
    """The mode under finer rules, to place nodes at. A loose association can run far out under
    those, so the priors keep to ``parameters``."""
    points: np.ndarray
    far_points: np.ndarray
    """Parameters scattered further than chains should go."""
    root: np.ndarray
    """(parameter, direction): a square root of the posterior covariance."""
    coordinates: tuple[np.ndarray, np.ndarray]
    """The optimiser's own point and root, for another pilot to start from."""


def stand_in(free: Free) -> tuple[float, float]:
    """A normal stand-in for a coordinate's prior."""
    prior = free.prior
    if isinstance(prior, Scale):
        typical = prior.prior.typical_size() if isinstance(prior.prior, Prior) else 1.0
        return 0.0, typical * free.unit
    if prior.distribution == "Normal" and free.link == "identity":
        return prior.parameters.get("mu", 0.0), prior.parameters.get("sigma", 1.0)
    return free.start, (WEAK if free.link == "shape" else 4 * WEAK) * free.unit


def rough_orders(design: Design) -> tuple[int, ...]:
    return tuple(1 if hazard.is_stepped else _ORDER for hazard in design.hazards)


@dataclass
class _Coordinates:
    """The blocks' free coordinates, then the entries of V, where Γ⁻¹ = V × the guess at Γ⁻¹.

    V is lower triangular and starts as the identity, whatever the trajectory's basis.
    """

    likelihood: Likelihood
    blocks: list[Block]
    structure: EffectStructure
    program: Program

    def __post_init__(self) -> None:
        design, cohort, structure = self.likelihood.design, self.likelihood.cohort, self.structure
        q = design.n_effects
        self.free = [free for block in self.blocks for free in block.free]
        rows, columns = np.nonzero(np.tril(design.correlated, -1))
        ties = np.eye(q)[:, np.unique(structure.same_sd)][structure.same_sd]
        self.mixing = linalg.block_diag(
            *(block.mixing for block in self.blocks), ties, np.eye(len(rows))
        )
        self.entries = design.slices["precision"].reshape(q, q)
        self.positions = np.concatenate([
            *(block.positions for block in self.blocks),
            self.entries.diagonal(), self.entries[rows, columns],
        ])  # fmt: skip
        self.guess = np.tril(np.linalg.inv(structure.guess))
        self.shapes = [j for j, free in enumerate(self.free) if free.link == "shape"]
        means, sds = np.array([stand_in(free) for free in self.free]).T
        factor_sds = np.r_[np.full(ties.shape[1], 1.5), np.full(len(rows), 5.0)]
        self.mean, self.sd = np.r_[means, 0 * factor_sds], np.r_[sds, factor_sds]
        self.start = np.r_[[free.start for free in self.free], 0 * factor_sds]
        units = np.r_[[free.unit for free in self.free], np.ones(len(factor_sds))]
        self.scale = np.minimum(units / np.sqrt(cohort.possible.any(axis=1).sum()), self.sd)
        self.star = [(j, f.effect, sds[j]) for j, f in enumerate(self.free) if f.effect is not None]
        self.restandardise(self.start)
        for j, *_ in self.star:
            self.scale[j] *= self.sd[j] / sds[j]

    def restandardise(self, point: np.ndarray) -> None:
        """The pilot works with α, so a prior on α* is rescaled as the effects' SDs are learnt."""
        inverse_sds = np.linalg.norm(self.parameters(point)[self.entries], axis=0)
        for j, effect, sd in self.star:
            self.mean[j], self.sd[j] = 0.0, max(sd, 1.0) * inverse_sds[effect]

    def place_nodes(
        self,
        likelihood: Likelihood,
        bare: Program,
        orders: tuple[int, ...],
        point: np.ndarray,
        levels: np.ndarray,
    ) -> None:
        """Integrate from now on around each unit's effects at ``point``. ``bare`` has no sites."""
        if heavy_markers(likelihood.design):
            # A lone node at each mode would reward a sigma of zero without limit.
            plan = adapted_plan(likelihood, orders, self.parameters(point), 0)
            levels = levels + (levels < LATTICE)
        else:
            plan = likelihood.plan(orders, 0, likelihood.sites(bare, self.parameters(point)))
        self.program = likelihood.program(plan._replace(levels=levels))

    def parameters(self, point: np.ndarray) -> np.ndarray:
        return self._expanded(point)[0]

    def _expanded(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The parameters, and V's diagonal."""
        parameters = np.zeros(self.likelihood.design.n_parameters)
        parameters[self.positions] = self.mixing @ point
        for block in self.blocks:
            parameters[block.positions] += block.fixed
        diagonal = np.exp(np.clip(parameters[self.entries.diagonal()], -200, 200))
        parameters[self.entries.diagonal()] = diagonal
        parameters[self.entries] = parameters[self.entries] @ self.guess
        return parameters, diagonal

    def density(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        (parameters, diagonal), standard = self._expanded(point), (point - self.mean) / self.sd
        if ((shapes := point[self.shapes] + 1) <= 0).any():  # no Weibull hazard has such a shape
            return -np.inf, np.zeros(len(point))
        value, change, *_ = gradient(self.program, parameters)
        with np.errstate(all="ignore"):
            change[self.entries] = change[self.entries] @ self.guess.T
            change[self.entries.diagonal()] *= diagonal
            slope = change[self.positions] @ self.mixing - standard / self.sd
            # On the age scale the data may favour a shape below zero. This keeps the mode off that wall.
            slope[self.shapes] += 1 / shapes
            return value - standard @ standard / 2 + np.log(shapes).sum(), slope


def _allow_for_skew(
    space: _Coordinates, bare: Program, point: np.ndarray, root: np.ndarray
) -> np.ndarray:
    """Go on under finer rules. With binary visits, the coarsest can miss the mode by several SDs."""
    likelihood, design = space.likelihood, space.likelihood.design
    is_normal = design.is_gaussian
    # Heavy tails and the chances of reaching entry have had finer rules already.
    if is_normal or heavy_markers(design) or selecting_causes(design, likelihood.cohort):
        return point
    level = {1: LATTICE + 2, 2: LATTICE + 2, 3: LATTICE}.get(design.n_effects, _QUASI_RANDOM_LEVEL)
    levels = np.full(len(likelihood.cohort), level)
    for _ in range(_MOST_SKEW_TURNS):
        space.place_nodes(likelihood, bare, rough_orders(design), point, levels)
        previous, point = point, climb(space.density, point, root, 4, _REACH)
        if np.abs(np.linalg.solve(root, point - previous)).max() < _FAR:
            break
    return point


def _allow_for_entry(
    space: _Coordinates, point: np.ndarray, root: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Go on to the mode of the likelihood that is conditioned on surviving to entry.

    It divides by an integral, whose error an optimiser would climb without end. So each turn moves
    only a few SDs from where its nodes were placed.
    """
    design, cohort, *_ = space.likelihood
    real = Likelihood(design, cohort, likelihood_units(design, cohort))
    if real.units.count == len(cohort) or not any(len(h.columns) for h in design.hazards):
        return point, root
    orders, q = tuple(2 * order - 1 for order in rough_orders(design)), design.n_effects
    bare = real.program(real.plan(orders, BARE))
    levels = np.where(real.units.sign < 0, LATTICE + 2 * (q <= 2), int(q <= 2))
    for turn in range(_MOST_ENTRY_TURNS):
        space.place_nodes(real, bare, orders, point, levels)
        if not np.abs(space.density(point)[1] @ root).max() > 1:
            break
        if turn:
            root = covariance_root(space.density, point, root)
        point = climb(space.density, point, root, 20, _REACH)
    return point, root


def pilot_fit(
    likelihood: Likelihood,
    blocks: list[Block],
    structure: EffectStructure,
    earlier: Pilot | None = None,
) -> Pilot:
    """``earlier`` is a pilot of the same model under other priors, to go on from."""
    orders = rough_orders(likelihood.design)
    bare = likelihood.program(likelihood.plan(orders, BARE))
    space = _Coordinates(likelihood, blocks, structure, bare)
    point, root = earlier.coordinates if earlier else (space.start, np.diag(space.scale))
    if not np.isfinite(space.density(point)[0]):
        raise FitError(
            "The likelihood cannot be computed at the first guess. Look for a custom basis that is "
            "not finite, or for values of very different sizes in one marker."
        )
    gaussian = likelihood.design.is_gaussian
    # Other families need their sites from the start, and new ones as the parameters move.
    first_turns = 0 if earlier else 1 if gaussian else 3
    for turn in range(first_turns + _MOST_TURNS):
        if turn or earlier or not gaussian:
            space.place_nodes(
                likelihood, bare, orders, point, np.zeros(len(likelihood.cohort), int)
            )
        if turn < first_turns:
            point = climb(space.density, point, root, 30 if gaussian else 12)
            continue
        space.restandardise(point)
        guess, root = root, covariance_root(space.density, point, root)
        previous, point = point, climb(space.density, point, root, 60)
        if np.abs(np.linalg.solve(root, point - previous)).max() < 3 and is_settled(guess, root):
            break

    point, root = _allow_for_entry(space, point, root)
    middle = _allow_for_skew(space, bare, point, root)

    inverse = np.linalg.inv(root)
    information = np.maximum((inverse**2).sum(axis=0) - space.sd**-2, 0)
    # The data's log likelihood in one coordinate x is about pull × x − information × x² / 2.
    pull = information * point + (point - space.mean) / space.sd**2
    noise = np.random.default_rng(0).standard_normal(len(point))
    ends = np.cumsum([len(block.free) for block in blocks])

    def by_block(values: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip([block.name for block in blocks], np.split(values, ends), strict=False))

    centre = space.parameters(middle)
    spread = (
        np.array([space.parameters(middle + 1e-3 * column) - centre for column in root.T]).T / 1e-3
    )
    # Quadrature is hardest where associations are strongest, so one point has them all 2 SDs out.
    at = np.concatenate([likelihood.design.at(h, "association") for h in likelihood.design.hazards])
    outward = np.linalg.lstsq(
        spread[at], 2 * np.sign(centre[at]) * np.linalg.norm(spread[at], axis=1)
    )[0]
    outward *= min(1, 5 / max(np.linalg.norm(outward), 1))
    points = np.array([space.parameters(middle + root @ z) for z in [noise, -noise, outward]])
    steps = _FAR * np.random.default_rng(1).standard_normal((_N_FAR, len(point)))
    far_points = np.array([space.parameters(middle + root @ z) for z in steps])
    return Pilot(
        space.parameters(point),
        by_block(point),
        by_block(information),
        by_block(pull),
        centre,
        points,
        far_points,
        spread,
        (point, root),
    )
