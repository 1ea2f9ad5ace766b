"""Draws of each subject's effects, given the parameters, their visits and their outcome so far."""

import zlib
from collections.abc import Iterator

import numpy as np

from pmjoint.numerics.likelihood import NONE, Likelihood, Pointwise, pointwise
from pmjoint.numerics.translate import SAMPLED

_BURN_IN = 20


class EffectSampler:
    """A Metropolis chain for each unit, carried from one posterior draw to the next.

    It proposes from the whitened Gaussian, which is nearly the target, so a few steps make the
    effects a fresh draw. Every other proposal is wider, to reach a heavier tail.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        orders: tuple[int, ...],
        centre: np.ndarray,
    ) -> None:
        self.likelihood, self.count = likelihood, likelihood.units.count
        plan = likelihood.sited(orders, centre, SAMPLED)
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
                width, values = 1 if step % 2 else 1 + 1 / (1 + current.shape[1]), next(noise)
                proposal = width * values[:, :-1]
                trial = pointwise(self.program, self.count, point, proposal, offset)
                squares = np.einsum("ij,ij->i", proposal - current, proposal + current)
                ratio = trial.density - state.density + squares / (2 * width**2)
                accept = (ratio > -values[:, -1]) | np.isnan(state.density)
                current = np.where(accept[:, None], proposal, current)
                state = Pointwise(
                    np.where(accept, trial.density, state.density),
                    np.where(accept, trial.score, state.score),
                    np.where(accept[:, None], trial.effects, state.effects),
                )
            yield state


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
