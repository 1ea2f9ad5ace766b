"""The user's ``initvals``, as values of the sampler's coordinates."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from pmjoint.arguments import choose
from pmjoint.errors import SpecError
from pmjoint.sampling.target import Point, Target

Initvals = Mapping[object, ArrayLike]
_MOST_STEPS = 30
_STEP = 1e-5


def starting_point(target: Target, initvals: Initvals | None) -> np.ndarray:
    """The coordinates end to end: the pilot's start, moved as little as meets any ``initvals``."""
    start = np.concatenate([own.start.ravel() for own in target.coordinates])
    wanted = {str(key): value for key, value in (initvals or {}).items()}
    return _solve(target, start, wanted) if wanted else start


def unpacked(target: Target, rows: np.ndarray) -> Point:
    """From points (draw, coordinate). Any columns beyond the coordinates are whitened effects."""
    ends = np.cumsum([own.start.size for own in target.coordinates])
    *parts, effects = np.split(rows, ends, axis=1)
    point = {
        own.value.name: part.reshape(len(rows), *own.start.shape)
        for own, part in zip(target.coordinates, parts, strict=True)
    }
    if effects.size:
        point[target.effects.name] = effects.reshape(len(rows), -1, target.design.n_effects)
    return point


def free_initvals(target: Target, initvals: Initvals | None) -> dict[str, np.ndarray]:
    """For ``pm.sample``, which takes starts only for free variables."""
    found = target.variables(unpacked(target, starting_point(target, initvals)[None]))
    names = [variable.name for variable in target.public.model.free_RVs]
    return {name: found[name][0] for name in names if name in found}


def _solve(target: Target, point: np.ndarray, named: Mapping[str, ArrayLike]) -> np.ndarray:
    """The nearest point at which variables have those values, by Newton's method."""

    def misses(rows: np.ndarray) -> np.ndarray:
        found, gaps = target.variables(unpacked(target, rows)), []
        for name, wanted in named.items():
            choose("name in initvals", name, found)
            if np.shape(wanted) not in ((), shape := found[name].shape[1:]):
                raise SpecError(f"initvals for {name!r} must have the shape {shape}.")
            gaps.append((found[name] - np.asarray(wanted, float)).reshape(len(rows), -1))
        return np.hstack(gaps)

    for _ in range(_MOST_STEPS):
        miss, *moved = misses(point + _STEP * np.eye(len(point) + 1, len(point), -1))
        slopes = (np.array(moved) - miss).T / _STEP
        sizes = np.linalg.norm(slopes, axis=1) + 1e-9
        if np.abs(miss / sizes).max() < 1e-4:
            return point
        step = np.linalg.lstsq(slopes / sizes[:, None], -miss / sizes, rcond=1e-6)[0]
        # A whole step may overshoot on the scale of a logarithm.
        trials = point + step * 0.5 ** np.arange(12)[:, None]
        with np.errstate(all="ignore"):
            point = trials[np.nanargmin(np.linalg.norm(misses(trials) / sizes, axis=1))]
    raise SpecError(f"The model cannot take the initvals given for {', '.join(named)}.")
