"""Draws of each subject's effects, given the parameters, their visits and their outcome so far."""

import zlib
from collections.abc import Iterator

import numba
import numpy as np

from pmjoint.integration.tails import adapted_plan
from pmjoint.kernel.calls import NONE, Pointwise, pointwise
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import SAMPLED

_BURN_IN = 20
_LEAST_WEIGHT = 0.02  # of a mixture's components, since draws differ in which mode they favour


@numba.njit(cache=True, nogil=True)
def _normal_odds(width: float, proposal: np.ndarray, current: np.ndarray) -> np.ndarray:
    """The log density of N(0, width²) at ``current``, less that at ``proposal``."""
    odds = np.zeros(len(current))
    for unit in range(len(current)):
        for j in range(current.shape[1]):
            odds[unit] += (proposal[unit, j] ** 2 - current[unit, j] ** 2) / (2 * width**2)
    return odds


@numba.njit(cache=True, nogil=True)
def _accept(
    odds: np.ndarray, thresholds: np.ndarray,
    proposal: np.ndarray, new_density: np.ndarray, new_score: np.ndarray, new_effects: np.ndarray,
    current: np.ndarray, density: np.ndarray, score: np.ndarray, effects: np.ndarray,
) -> None:  # fmt: skip
    """Metropolis's rule, in place, with the proposal's log ``odds`` of the way back."""
    for unit in range(len(current)):
        ratio = new_density[unit] - density[unit] + odds[unit]
        if ratio > -thresholds[unit] or np.isnan(density[unit]):
            density[unit], score[unit] = new_density[unit], new_score[unit]
            for j in range(current.shape[1]):
                current[unit, j], effects[unit, j] = proposal[unit, j], new_effects[unit, j]


class EffectSampler:
    """A Metropolis chain for each unit, carried from one posterior draw to the next.

    It proposes from the whitened Gaussian, which is nearly the target, so a few steps make the
    effects a fresh draw. Every other proposal is wider, to reach a heavier tail. Under
    ``StudentT`` it proposes from each unit's mixture instead, which covers every mode.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        orders: tuple[int, ...],
        centre: np.ndarray,
    ) -> None:
        self.likelihood, self.count = likelihood, likelihood.units.count
        plan = adapted_plan(likelihood, orders, centre, SAMPLED)
        self.mixtures = None if plan.mixtures is None else plan.mixtures.floored(_LEAST_WEIGHT)
        self.program, self.exact = likelihood.program(plan), plan.sites is None
        self.steps = 2 if likelihood.design.n_effects <= 3 else 4

    def n_normals(self, n_draws: int) -> int:
        """How many arrays (unit, effects + 1) ``draws`` reads."""
        return 1 + _BURN_IN + n_draws * self.steps

    def draws(
        self, parameters: np.ndarray, noise: Iterator[np.ndarray], offsets: np.ndarray | None = None
    ) -> Iterator[Pointwise]:
        """For each row of ``parameters``, the effects and the score given them.

        ``noise`` yields arrays (unit, effects + 1) of standard normals and one standard exponential.
        """
        current = next(noise)[:, :-1].copy()
        for index, point in enumerate(parameters):
            offset = NONE if offsets is None else self.likelihood.unit_offsets(offsets[index])
            if self.exact:
                yield pointwise(self.program, self.count, point, next(noise)[:, :-1], offset)
                continue
            state = pointwise(self.program, self.count, point, current, offset)
            for step in range(self.steps + _BURN_IN * (index == 0)):
                values = next(noise)
                proposal, odds = self._propose(step, values, current)
                trial = pointwise(self.program, self.count, point, proposal, offset)
                _accept(odds, values[:, -1].copy(), proposal, *trial, current, *state)
            yield state

    def _propose(
        self, step: int, noise: np.ndarray, current: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.mixtures is None:
            width = 1.0 if step % 2 else 1 + 1 / (1 + current.shape[1])
            proposal = width * noise[:, :-1]
            return proposal, _normal_odds(width, proposal, current)
        # The exponential's late digits are uniform, and say nothing of its size.
        uniforms = noise[:, -1] * 2**24 % 1
        return self.mixtures.propose(uniforms, noise[:, :-1], current)


def common_noise(rng: np.random.Generator, count: int, q: int) -> Iterator[np.ndarray]:
    while True:
        yield np.column_stack([rng.standard_normal((count, q)), rng.standard_exponential(count)])


def personal_stream(seed: int, *keys: object) -> np.random.Generator:
    return np.random.default_rng([seed, *(zlib.crc32(str(key).encode()) for key in keys)])


def personal_noise(seed: int, ids: np.ndarray, length: int, q: int) -> Iterator[np.ndarray]:
    """A stream for each id, so that a patient's numbers do not depend on who else is in the batch."""
    noise = np.empty((len(ids), length, q + 1))
    for row, subject in zip(noise, ids, strict=True):
        rng = personal_stream(seed, subject)
        row[:, :q], row[:, q] = rng.standard_normal((length, q)), rng.standard_exponential(length)
    return iter(noise.swapaxes(0, 1))
