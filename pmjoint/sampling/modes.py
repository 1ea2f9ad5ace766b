"""Find the modes in which causes have swapped roles, as they can when few causes are known.

Each search pretends that the unknown causes are known in some other way, climbs to the mode of that
easy problem, and from there climbs the real posterior.
"""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import special

from pmjoint.curves.hazards import log_hazards
from pmjoint.design.causes import confusable_pairs
from pmjoint.design.cohort import Cohort
from pmjoint.integration.effects import EffectSampler, common_noise
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.units import whole
from pmjoint.pilot import optimise
from pmjoint.sampling.fold import Mode

MOST_MODES = 8
_MOST_SWAP_COST = 25.0  # in log likelihood of the known events
_RANDOM_SPLITS = 4
_SEED = 5_118_274_093  # not one that users simulate with
_SAME_MODE = 1.0  # SDs
_NEGLIGIBLE = 8.0  # how far a mode's log mass may be below the greatest


def search(
    first: Mode,
    density: optimise.Density,
    density_given: Callable[[np.ndarray], optimise.Density],
    relabellings: Callable[[Mode], Iterator[np.ndarray]],
) -> list[Mode]:
    """The modes that matter, heaviest first. Each one found is searched from in turn.

    ``density_given`` is the density if the subjects' possible causes were other ones.
    """
    modes, searched = [first], 0
    while searched < min(len(modes), MOST_MODES):
        origin, searched = modes[searched], searched + 1
        for possible in relabellings(origin):
            start = optimise.climb(density_given(possible), origin.centre, origin.root, 40)
            start = optimise.climb(density, start, origin.root, 100)
            if any(mode.distance(start) < _SAME_MODE for mode in modes):
                continue
            centre, root = optimise.find_mode(density, start, origin.root, 50)
            found = Mode(centre, root, density(centre)[0])
            is_new = all(mode.distance(centre) >= _SAME_MODE for mode in modes)
            if is_new and found.log_mass > max(mode.log_mass for mode in modes) - _NEGLIGIBLE:
                modes.append(found)
    modes.sort(key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - _NEGLIGIBLE]


def relabellings(
    likelihood: Likelihood, orders: tuple[int, ...], parameters: np.ndarray, at_random: bool
) -> Iterator[np.ndarray]:
    """Guesses at every unknown cause, each (subject, cause), that may lead to another mode.

    Two causes swap their hazards at ``parameters``, or with ``at_random`` also share their events
    along random directions in the covariates, effects and time.
    """
    cohort, rng = likelihood.cohort, np.random.default_rng(_SEED)
    logs, effects, times = _at_exit(likelihood, orders, parameters)
    ended = cohort.possible.any(axis=1)
    traits = np.column_stack([*cohort.covariates.values(), effects, times])
    traits = (traits - traits.mean(axis=0)) / (traits.std(axis=0) + 1e-300)

    def drawn(log_chances: np.ndarray) -> np.ndarray:
        scores = np.where(cohort.possible, log_chances + rng.gumbel(size=logs.shape), -np.inf)
        return (scores.argmax(axis=1)[:, None] == np.arange(logs.shape[1])) & ended[:, None]

    for a, b in _swappable(cohort, logs):
        yield drawn(_swapped(logs, a, b))
        for _ in range(_RANDOM_SPLITS * at_random):
            direction, split = rng.standard_normal(traits.shape[1]), logs.copy()
            contrast = traits @ direction / np.linalg.norm(direction)
            both = np.logaddexp(logs[:, a], logs[:, b])
            split[:, a], split[:, b] = both + contrast, both - contrast
            yield drawn(split)


def may_swap(likelihood: Likelihood, orders: tuple[int, ...], parameters: np.ndarray) -> bool:
    """Whether the known events are too few to rule out that two causes have each other's hazards."""
    if not confusable_pairs(likelihood.cohort):
        return False
    return bool(_swappable(likelihood.cohort, _at_exit(likelihood, orders, parameters)[0]))


def _at_exit(
    likelihood: Likelihood, orders: tuple[int, ...], parameters: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The log hazards (subject, cause), the draw of the effects behind them, and their times."""
    design, cohort, offsets = likelihood.design, likelihood.cohort, likelihood.offsets
    added = offsets[None] if offsets.size else None
    sampler = EffectSampler(likelihood._replace(units=whole(design, cohort)), orders, parameters)
    noise = common_noise(np.random.default_rng(_SEED), len(cohort), design.n_effects)
    effects = next(sampler.draws(parameters[None], noise, added)).effects
    times = np.where(cohort.possible.any(axis=1), cohort.exit, design.span[1])
    logs = log_hazards(design, cohort, times, parameters[None], effects[None], added)[0]
    return logs, effects, times


def _swappable(cohort: Cohort, logs: np.ndarray) -> list[tuple[int, int]]:
    least = _fit_of(logs, cohort.possible) - _MOST_SWAP_COST
    pairs = confusable_pairs(cohort)
    return [pair for pair in pairs if _fit_of(_swapped(logs, *pair), cohort.possible) >= least]


def _swapped(logs: np.ndarray, a: int, b: int) -> np.ndarray:
    swapped = logs.copy()
    swapped[:, [a, b]] = logs[:, [b, a]]
    return swapped


def _fit_of(logs: np.ndarray, possible: np.ndarray) -> float:
    """The part of the log likelihood that depends on which cause has which hazard."""
    ended = possible.any(axis=1)
    return float(special.logsumexp(logs[ended], b=possible[ended], axis=1).sum())


def with_causes(likelihood: Likelihood, possible: np.ndarray) -> Likelihood:
    units = likelihood.units
    return likelihood._replace(
        cohort=likelihood.cohort.with_possible(possible),
        units=units._replace(possible=possible[units.subject] & units.possible),
    )
