"""Run many fits, here or on an executor, with the same results either way."""

import signal
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, MutableMapping
from concurrent.futures import Executor, as_completed
from contextlib import closing, contextmanager
from contextvars import copy_context
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import cloudpickle
import pymc as pm
import xarray as xr
from pymc.util import RandomState, get_random_generator
from rich.progress import track

from pmjoint import parallel
from pmjoint.arguments import require_kind
from pmjoint.data import JointData, some
from pmjoint.errors import ConvergenceWarning, PmjointWarning
from pmjoint.model.builders import build_model
from pmjoint.sampling.sample import WARN, sample
from pmjoint.spec import JointSpec


class Results(NamedTuple):
    """What each finished job returned, and why each other failed, both in the order given."""

    finished: dict[Any, Any]
    failed: dict[Any, str]


def fit_quietly(
    seed: int, spec: JointSpec, data: JointData, options: Mapping[str, Any]
) -> xr.DataTree:
    options = dict(options)
    return sample_quietly(seed, build_model(spec, data, options.pop("effects", "auto")), options)


def sample_quietly(seed: int, model: pm.Model, options: Mapping[str, Any]) -> xr.DataTree:
    """Warnings do not travel back from workers, so callers read ``diagnostics`` instead."""
    options = {"progressbar": False, **options}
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


def _run(function: Callable, arguments: tuple, cores: int | None) -> Any:
    with parallel.using(cores, progressbar=False):  # the one bar counts the jobs
        return function(*arguments)


def _call(payload: bytes) -> bytes:
    # cloudpickle carries component classes that were defined in a notebook.
    return cloudpickle.dumps(cloudpickle.loads(payload)())


def seeded(jobs: Mapping[Any, tuple], random_seed: RandomState) -> dict[Any, tuple]:
    """Each job's arguments with a seed of its own before them."""
    seeds = get_random_generator(random_seed).integers(2**31, size=len(jobs)).tolist()
    return {key: (seed, *jobs[key]) for key, seed in zip(jobs, seeds, strict=True)}


def _outcomes(
    function: Callable, jobs: Mapping[Any, tuple], executor: Executor | None, cores: int | None
) -> Generator[tuple[Any, Callable]]:
    """Each key as its job ends, with a function that gives the result or raises the job's error."""
    if executor is not None and cores is None:
        cores = 1  # its workers already fill the machine
    calls = {key: partial(_run, function, arguments, cores) for key, arguments in jobs.items()}
    if executor is None:
        yield from calls.items()
        return
    require_kind("executor", executor, Executor, "ProcessPoolExecutor() or client.get_executor()")
    futures = {executor.submit(_call, cloudpickle.dumps(call)): key for key, call in calls.items()}
    try:
        for future in as_completed(futures):
            yield futures[future], lambda future=future: cloudpickle.loads(future.result())
    finally:
        for future in futures:  # after an interrupt, the queue must not run on
            future.cancel()


@contextmanager
def _interrupts() -> Iterator[list[KeyboardInterrupt]]:
    """A list of the Ctrl-Cs so far. Python drops one that lands in a finaliser or a callback."""
    seen: list[KeyboardInterrupt] = []
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield seen
        return

    def noting(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except KeyboardInterrupt as interrupt:
            seen.append(interrupt)
            raise

    signal.signal(signal.SIGINT, noting)
    try:
        yield seen
    finally:
        signal.signal(signal.SIGINT, handler)


def run_all(
    function: Callable,
    jobs: Mapping[Any, tuple],
    executor: Executor | None,
    progressbar: bool,
    finished: MutableMapping[Any, Any] | None = None,
    cores: int | None = None,
) -> Results:
    """Call ``function(*arguments)`` for each job. One that fails does not stop the others.

    Jobs that are already in ``finished`` are skipped, and each new result goes there at once.
    Each job works on ``cores``: by default all, or one on an executor.
    """
    parallel.require_cores(cores)
    finished, errors = {} if finished is None else finished, {}
    waiting = {key: arguments for key, arguments in jobs.items() if key not in finished}
    outcomes = _outcomes(function, waiting, executor, cores)
    with closing(outcomes), _interrupts() as interrupts:
        for key, outcome in track(outcomes, "Fitting", len(waiting), disable=not progressbar):
            try:
                result = outcome()
            except Exception as error:
                errors[key] = error
            else:
                finished[key] = result
            if interrupts:
                raise KeyboardInterrupt
    if len(errors) == len(jobs):
        raise errors[next(iter(jobs))]
    failed = {key: f"{type(errors[key]).__name__}: {errors[key]}" for key in jobs if key in errors}
    if failed:
        warnings.warn(
            f"{len(failed)} of {len(jobs)} fits failed, and the others are kept: "
            + some(f"{key}: {reason}" for key, reason in failed.items()),
            PmjointWarning,
            stacklevel=3,
        )
    return Results({key: finished[key] for key in jobs if key not in errors}, failed)


def warn_unconverged(converged: Mapping[Any, bool]) -> None:
    if doubtful := [key for key, fine in converged.items() if not fine]:
        warnings.warn(
            f"These fits did not pass the convergence checks: {some(doubtful)}. See their "
            "diagnostics in the table, and raise draws= or target_accept=.",
            ConvergenceWarning,
            stacklevel=3,
        )
