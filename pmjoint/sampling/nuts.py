"""Run nutpie in a whitened space."""

import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import nutpie
import xarray as xr

from pmjoint.errors import FitError, SpecError
from pmjoint.internals import from_pyfunc
from pmjoint.parallel import n_cores, using
from pmjoint.sampling.space import Space

_POLL = 0.2  # seconds
_TETHER = 4.5  # SDs


class Run(NamedTuple):
    """``points`` is (chain, draw, kept dimension), before any bend."""

    points: np.ndarray
    stats: xr.Dataset
    seconds: float
    gradients: int
    interrupted: bool


class OutOfTime(Exception):
    """A run needed more gradients than it was allowed."""


@dataclass
class _Guard:
    """Counts gradients, and keeps exceptions out of nutpie's threads, where they would panic."""

    space: Space
    n_tethered: int
    """The gradients at the start of each chain's warm-up for which it must stay near the mode.

    nutpie's first steps can be wild. Far from their nodes the integrals are so wrong that the
    density may seem higher than at the mode, and a chain that lands there never returns.
    """
    cores_a_chain: int
    error: Exception | None = None

    def __post_init__(self) -> None:
        self._counts: list[list[int]] = []

    @property
    def gradients(self) -> int:
        return sum(count for (count,) in self._counts)

    def density_for_a_chain(self) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        count = [0]
        self._counts.append(count)
        context = self._context()

        def log_density(z: np.ndarray) -> tuple[float, np.ndarray]:
            count[0] += 1
            if count[0] <= self.n_tethered and np.abs(z[: self.space.n_whitened]).max() > _TETHER:
                return -np.inf, np.ones(len(z))
            try:
                return context.run(self.space.log_density, z)
            except Exception as error:
                self.error = self.error or error
                return -np.inf, np.ones(len(z))

        return log_density

    def store_for_a_chain(self, *seeds: int) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        rng, context = np.random.default_rng(seeds), self._context()
        return lambda z: {"point": context.run(self.space.kept_point, z, rng)}

    def initial_point(self, seed: int | None) -> np.ndarray:
        return self._context().run(self.space.initial_point, seed)

    def _context(self) -> Context:
        """nutpie's threads do not inherit the caller's number of cores."""
        with using(self.cores_a_chain):
            return copy_context()

    def check(self, most_gradients: float) -> None:
        if self.error is not None:
            raise failure(self.error) from self.error
        if self.gradients > most_gradients:
            raise OutOfTime


def failure(error: Exception) -> FitError:
    return FitError(f"The model's log density raised {type(error).__name__}: {error}")


def run_nuts(space: Space, draws: int, most_gradients: float, **options: Any) -> Run:
    """Whether a run is out of time depends on its seed alone, since gradients are counted."""
    is_near_mode = space.can_whiten and space.given is None
    at_once = min(n_cores(), options["chains"])
    guard = _Guard(space, options["tune"] if is_near_mode else 0, n_cores() // at_once)
    started = time.perf_counter()
    compiled = from_pyfunc(
        space.size,
        guard.density_for_a_chain,
        guard.store_for_a_chain,
        [np.dtype(float)],
        [(space.n_stored,)],
        ["point"],
        make_initial_point_fn=guard.initial_point,
    )
    try:
        sampler = nutpie.sample(
            compiled, draws=draws, cores=at_once, save_warmup=False, blocking=False, **options
        )
    except (AttributeError, TypeError, ValueError) as error:
        raise SpecError(f"nutpie refuses the options in nuts=: {error}") from None
    try:
        trace, interrupted = _wait(sampler, guard, most_gradients)
    except RuntimeError as error:
        guard.check(np.inf)
        raise FitError(
            f"The sampler could not run: {str(error).splitlines()[0]} Check any priors or terms that "
            "you added, or pass initvals=."
        ) from None
    if (
        "posterior" not in trace
        or "point" not in trace.posterior
        or not trace.posterior.sizes["draw"]
    ):
        raise KeyboardInterrupt  # there is nothing to return yet
    points, stats = _rectangle(trace.posterior["point"].to_numpy(), trace.sample_stats.to_dataset())
    return Run(points, stats, time.perf_counter() - started, guard.gradients, interrupted)


def _wait(sampler: Any, guard: _Guard, most_gradients: float) -> tuple[xr.DataTree, bool]:
    """The trace, and whether the user interrupted it."""
    try:
        while True:
            with suppress(TimeoutError):
                trace = sampler.wait(timeout=_POLL)
                break
            guard.check(most_gradients)
    except KeyboardInterrupt as interrupt:
        try:
            return sampler.abort(), True
        except (RuntimeError, ValueError):  # it came while the finished trace was being read
            raise interrupt from None
    except (FitError, OutOfTime):
        with suppress(RuntimeError):  # as when no chain could start
            sampler.cancel()
        raise
    guard.check(most_gradients)
    return trace, False


def _rectangle(points: np.ndarray, stats: xr.Dataset) -> tuple[np.ndarray, xr.Dataset]:
    """After an interrupt chains differ in length. Keep the rectangle with the most draws."""
    lengths = np.isfinite(points).all(axis=2).sum(axis=1)
    length = max(lengths, key=lambda length: length * (lengths >= length).sum())
    chains = np.flatnonzero(lengths >= length)
    stats = stats.isel(chain=chains, draw=slice(length)).assign_coords(chain=np.arange(len(chains)))
    # Text statistics hold None, which netCDF cannot.
    stats = stats.drop_vars([name for name, values in stats.items() if values.dtype == object])
    return points[chains, :length], stats
