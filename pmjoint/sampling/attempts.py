"""Sample quickly first, and more carefully only if the checks say so."""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import xarray as xr

from pmjoint.build.model import Planned
from pmjoint.numerics.planning import MAX_BIAS, make_plan, method_of, quadrature_bias
from pmjoint.numerics.program import Program
from pmjoint.posterior.fit import Fit
from pmjoint.sampling.bend import free_rates
from pmjoint.sampling.checks import MAX_RHAT, MIN_ESS, diagnose
from pmjoint.sampling.density import compile_density, compile_jax_density
from pmjoint.sampling.memory import refuse_too_large
from pmjoint.sampling.nuts import assemble, run_nuts
from pmjoint.sampling.space import Space

_CHECKED_DRAWS = 12
_MOST_REPLANS = 2
_MANY_EVENTS = 1_000

# The whitened posterior is nearly standard normal. nutpie can integrate that part exactly, which
# allows long steps, and then a quarter turn around the mode already gives an independent draw.
_QUARTER_TURN = {
    "exact_normal_trajectory": True,
    "max_step_size": 1.5,
    "mindepth": 1,
    "target_integration_time": 2.4,
}
_QUICK = {"draws": 500, "tune": 100, "target_accept": 0.8, **_QUARTER_TURN}
_STEADY = {"draws": 500, "tune": 200, "target_accept": 0.95, **_QUARTER_TURN}
_PLAIN = {"draws": 1_000, "tune": 500, "target_accept": 0.9}
_CAREFUL = _PLAIN | {"target_accept": 0.99}


class Request(NamedTuple):
    draws: int | None
    tune: int | None
    chains: int
    cores: int
    progressbar: bool
    nuts: dict[str, Any]
    log_likelihood: bool
    backend: str


class _Runner:
    """Runs one model several times, keeping its compiled density, whitening and nodes."""

    def __init__(
        self, model: pm.Model, request: Request, initvals: Any, rng: np.random.Generator
    ) -> None:
        self.model, self.request, self.rng, self.runs = model, request, rng, 0
        density = (compile_jax_density if request.backend == "jax" else compile_density)(model)
        self.reals = next(j for j, v in enumerate(density.shared) if hasattr(v.tag, "planned"))
        self.integers = next(j for j, v in enumerate(density.shared) if v.dtype == "uint32")
        self.planned: Planned = density.shared[self.reals].tag.planned
        self.space = Space(model, density, initvals, free_rates(self.planned.likelihood.design))
        self.last: Any = None
        self.seconds = 0.0

    def run(self, settings: dict[str, Any], extend: bool = False) -> xr.DataTree:
        request, space = self.request, self.space
        given = {"draws": request.draws, "tune": request.tune}
        settings = settings | {name: value for name, value in given.items() if value} | request.nuts
        draws = settings["draws"] * (1 + extend)
        refuse_too_large(
            self.model,
            space.n_kept,
            request.chains,
            draws,
            settings["tune"],
            request.log_likelihood,
        )
        if self.last is None:
            space.whiten()
        z, stats, seconds = run_nuts(
            space, chains=request.chains, cores=request.cores, progress_bar=request.progressbar,
            seed=int(self.rng.integers(2**31)), **settings,
        )  # fmt: skip
        self.runs, self.seconds = self.runs + 1, self.seconds + seconds
        if extend and z.shape == self.last[0].shape:
            # A second, independent run: split R-hat then compares the two as well.
            z = np.concatenate([self.last[0], z], axis=1)
            stats = xr.concat([self.last[1], stats], "draw").assign_coords(
                draw=np.arange(z.shape[1])
            )
        self.last = z, stats
        idata = assemble(self.model, space, z, stats, self.seconds)
        fit, (likelihood, plan) = Fit(idata), self.planned
        self.planned = Planned(likelihood._replace(offsets=fit.typical_offsets), plan)
        program = Program(space.data[self.reals], space.data[self.integers])
        bias = quadrature_bias(*self.planned, program, fit.spread(_CHECKED_DRAWS))
        idata["posterior"].attrs.update(
            quadrature_bias=bias, time_orders=list(plan.orders), runs=self.runs
        )
        diagnose(idata, partial=fit.n_draws < request.chains * draws)
        return idata

    def replan(self, idata: xr.DataTree, strict: float) -> None:
        """The posterior reaches further than the pilot fit did: choose nodes from its draws."""
        fit, (likelihood, plan) = Fit(idata), self.planned
        plan = make_plan(
            likelihood, fit.centre, fit.spread(_CHECKED_DRAWS), method_of(plan), strict
        )
        self.planned, self.last = Planned(likelihood, plan), None
        self.space.data[self.reals], self.space.data[self.integers] = likelihood.program(plan)


def sample_until_sound(
    model: pm.Model, request: Request, initvals: Any, rng: np.random.Generator
) -> xr.DataTree:
    runner = _Runner(model, request, initvals, rng)
    # With many events the posterior has no steep walls, and longer steps are safe.
    many = runner.planned.likelihood.cohort.possible.any(axis=1).sum() >= _MANY_EVENTS
    ladder = [_QUICK | {"target_accept": 0.7} if many else _QUICK, _STEADY, _CAREFUL]
    if runner.space.n_whitened < runner.space.n_kept:  # the user's own variables are not whitened
        ladder = [_PLAIN, _CAREFUL]
    if request.nuts:
        ladder = ladder[:1] if set(request.nuts) == {"target_accept"} else [_PLAIN]
    idata, replans, extended = runner.run(ladder[0]), 0, False
    while (attrs := idata["posterior"].attrs)["problems"] and not attrs["partial"]:
        unmixed = attrs["max_r_hat"] > MAX_RHAT or not attrs["min_ess_bulk"] >= MIN_ESS
        close = attrs["min_ess_bulk"] >= MIN_ESS / 2 and not attrs["max_r_hat"] > 1.03
        if not attrs["quadrature_bias"] <= MAX_BIAS and replans < _MOST_REPLANS:
            replans += 1
            runner.replan(idata, 10.0**replans)
            idata, extended = runner.run(ladder[0]), False
        elif unmixed and close and not (attrs["divergences"] or extended or request.draws):
            idata, extended = runner.run(ladder[0], extend=True), True
        elif len(ladder) > 1 and (attrs["divergences"] or (unmixed and not request.draws)):
            ladder = (
                ladder[1:] if attrs["divergences"] or ladder[0] is _PLAIN else [_PLAIN, _CAREFUL]
            )
            if ladder[0] is _CAREFUL and not attrs["divergences"]:
                break  # smaller steps cure divergences, not slow mixing
            idata, extended = runner.run(ladder[0]), False
        else:
            break
    return idata
