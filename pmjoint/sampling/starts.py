"""The user's ``initvals``, as values of the model's free variables."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
from pymc.initial_point import make_initial_point_fn

from pmjoint.arguments import choose
from pmjoint.errors import SpecError
from pmjoint.model.builders import EFFECTS
from pmjoint.sampling.density import evaluate_variables

Point = dict[str, np.ndarray]
_MOST_STEPS = 30
_STEP = 1e-5


def starting_point(model: pm.Model, initvals: Mapping[Any, Any] | None) -> Point:
    """Every value variable but the effects: the pilot's start, PyMC's own, or the user's."""
    wanted = {str(key): value for key, value in (initvals or {}).items()}
    free = {v.name: v for v in model.free_RVs if v.name != EFFECTS}
    for name in wanted:
        choose("name in initvals", name, [*(v.name for v in model.deterministics), *free])
    direct = {name: value for name, value in wanted.items() if name in free}
    point = {}
    if direct or not all(hasattr(variable.tag, "start") for variable in free.values()):
        point = make_initial_point_fn(model=model, overrides=direct, jitter_rvs=set())(0)
    starts = {}
    for name, variable in free.items():
        key = model.rvs_to_values[variable].name
        is_piloted = hasattr(variable.tag, "start") and name not in direct
        starts[key] = np.array(variable.tag.start[0] if is_piloted else point[key], float)
    named = {name: value for name, value in wanted.items() if name not in free}
    return _solve(model, starts, named) if named else starts


def free_initvals(model: pm.Model, initvals: Any) -> Any:
    """For ``pm.sample``, which takes starts only for free variables."""
    names = {variable.name for variable in model.deterministics}
    if isinstance(initvals, Mapping) and names & set(map(str, initvals)):
        return starting_point(model, initvals)
    return initvals


def _solve(model: pm.Model, start: Point, named: Mapping[str, Any]) -> Point:
    """The nearest point at which deterministics have those values, by Newton's method."""
    ends = np.cumsum([value.size for value in start.values()])

    def unpacked(rows: np.ndarray) -> Point:
        parts = np.split(rows, ends[:-1], axis=1)
        return {n: p.reshape(len(rows), *start[n].shape) for n, p in zip(start, parts, strict=True)}

    def misses(rows: np.ndarray) -> np.ndarray:
        found, gaps = evaluate_variables(model, [model[name] for name in named], unpacked(rows)), []
        for (name, wanted), values in zip(named.items(), found, strict=True):
            if np.shape(wanted) not in ((), values.shape[1:]):
                raise SpecError(f"initvals for {name!r} must have the shape {values.shape[1:]}.")
            gaps.append((values - np.asarray(wanted, float)).reshape(len(rows), -1))
        return np.hstack(gaps)

    point = np.concatenate([value.ravel() for value in start.values()])
    for _ in range(_MOST_STEPS):
        miss, *moved = misses(point + _STEP * np.eye(len(point) + 1, len(point), -1))
        slopes = (np.array(moved) - miss).T / _STEP
        sizes = np.linalg.norm(slopes, axis=1) + 1e-9
        if np.abs(miss / sizes).max() < 1e-4:
            return {name: values[0] for name, values in unpacked(point[None]).items()}
        step = np.linalg.lstsq(slopes / sizes[:, None], -miss / sizes, rcond=1e-6)[0]
        # A whole step may overshoot on the scale of a logarithm.
        trials = point + step * 0.5 ** np.arange(12)[:, None]
        with np.errstate(all="ignore"):
            point = trials[np.nanargmin(np.linalg.norm(misses(trials) / sizes, axis=1))]
    raise SpecError(f"The model cannot take the initvals given for {', '.join(named)}.")
