"""Run many fits, here or on an executor, with the same results either way."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor, as_completed
from contextvars import copy_context
from typing import Any, NamedTuple

import cloudpickle
import xarray as xr
from pymc.util import RandomState, get_random_generator
from rich.progress import track

from pmjoint.build.model import build_model
from pmjoint.data import JointData, some
from pmjoint.errors import ConvergenceWarning, PmjointWarning
from pmjoint.sampling.sample import WARN, sample
from pmjoint.spec import JointSpec


class Results(NamedTuple):
    """What each finished job returned, and why each other failed, both in the order given."""

    finished: dict[Any, Any]
    failed: dict[Any, str]


def fit_quietly(
    spec: JointSpec, data: JointData, seed: int, options: Mapping[str, Any]
) -> xr.DataTree:
    """Warnings do not travel back from workers, so callers read ``diagnostics`` instead."""
    options = {"progressbar": False, **options}
    model = build_model(spec, data, options.pop("effects", "auto"))
    context = copy_context()
    context.run(WARN.set, False)
    idata = context.run(sample, model, random_seed=seed, **options)
    if idata["posterior"].attrs["partial"]:
        raise KeyboardInterrupt  # the sampler caught it, but it is meant for the whole job
    return idata


def diagnostics(idata: xr.DataTree) -> dict[str, Any]:
    attrs = idata["posterior"].attrs
    found = {name: attrs[name] for name in ("max_r_hat", "min_ess_bulk", "divergences")}
    return found | {"converged": not attrs["problems"]}


def _call(payload: bytes) -> bytes:
    # cloudpickle carries component classes that were defined in a notebook.
    function, arguments = cloudpickle.loads(payload)
    return cloudpickle.dumps(function(*arguments))


def run_all(
    function: Callable,
    jobs: Mapping[Hashable, tuple],
    *,
    executor: Executor | None,
    random_seed: RandomState,
    progressbar: bool,
) -> Results:
    """Call ``function(seed, *arguments)`` for each job. One that fails does not stop the others."""
    seeds = get_random_generator(random_seed).integers(2**31, size=len(jobs)).tolist()
    calls = {
        key: (seed, *arguments) for (key, arguments), seed in zip(jobs.items(), seeds, strict=True)
    }
    if executor is None:
        outcomes: Any = ((key, lambda key=key: function(*calls[key])) for key in calls)
    else:
        futures = {
            executor.submit(_call, cloudpickle.dumps((function, a))): key
            for key, a in calls.items()
        }
        outcomes = (
            (futures[f], lambda f=f: cloudpickle.loads(f.result())) for f in as_completed(futures)
        )
    finished, errors = {}, {}
    for key, result in track(outcomes, "Fitting", total=len(jobs), disable=not progressbar):
        try:
            finished[key] = result()
        except Exception as error:
            errors[key] = error
    if not finished:
        raise errors[next(iter(jobs))]
    failed = {key: f"{type(errors[key]).__name__}: {errors[key]}" for key in jobs if key in errors}
    if failed:
        warnings.warn(
            f"{len(failed)} of {len(jobs)} fits failed, and the others are kept: "
            + "; ".join(f"{key}: {reason}" for key, reason in failed.items()),
            PmjointWarning,
            stacklevel=3,
        )
    return Results({key: finished[key] for key in jobs if key in finished}, failed)


def warn_unconverged(converged: Mapping[Any, bool]) -> None:
    if doubtful := [key for key, fine in converged.items() if not fine]:
        warnings.warn(
            f"These fits did not pass the convergence checks: {some(doubtful)}. See their "
            "diagnostics in the table, and raise draws= or target_accept=.",
            ConvergenceWarning,
            stacklevel=3,
        )
