"""Sample quickly first, and more carefully only if the checks say so."""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import xarray as xr

from pmjoint.build.model import Planned, program_inputs
from pmjoint.numerics.planning import MAX_BIAS, quadrature_bias, refine_plan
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
_MOST_DRAWS = 2_000  # in a chain, unless the user asks for more
_MANY_EVENTS = 1_000

# The whitened posterior is nearly standard normal. nutpie can integrate that part exactly, which
# allows long steps, and then a quarter turn around the mode already gives an independent draw.
_QUARTER_TURN = {
    "exact_normal_trajectory": True,
    "max_step_size": 1.5,
    "mindepth": 1,
    "maxdepth": 6,
    "target_integration_time": 2.4,
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "bold": {"draws": 500, "tune": 100, "target_accept": 0.7, **_QUARTER_TURN},
    "quick": {"draws": 500, "tune": 100, "target_accept": 0.8, **_QUARTER_TURN},
    "steady": {"draws": 500, "tune": 200, "target_accept": 0.95, **_QUARTER_TURN},
    "plain": {"draws": 1_000, "tune": 500, "target_accept": 0.9},
    "careful": {"draws": 1_000, "tune": 500, "target_accept": 0.99},
}
# What to start over with. Smaller steps cure divergences, and longer trajectories slow mixing.
_IF_DIVERGENT = {"bold": "steady", "quick": "steady", "steady": "careful", "plain": "careful"}
_IF_SLOW = {"bold": "plain", "quick": "plain", "steady": "plain"}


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
        self.buffers = [density.shared.index(variable) for variable in program_inputs(model)]
        self.planned: Planned = program_inputs(model)[0].tag.planned
        self.space = Space(model, density, initvals, free_rates(self.planned.likelihood.design))
        self.last: Any = None
        self.seconds = 0.0

    def run(self, name: str, extend: bool = False) -> xr.DataTree:
        """With ``extend``, double the last run's draws by an independent run of as many."""
        request, space = self.request, self.space
        given = {"draws": self.last[0].shape[1] if extend else request.draws, "tune": request.tune}
        settings = (
            _SETTINGS[name] | {k: value for k, value in given.items() if value} | request.nuts
        )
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
            # Split R-hat then compares the two runs as well.
            z = np.concatenate([self.last[0], z], axis=1)
            stats = xr.concat([self.last[1], stats], "draw").assign_coords(
                draw=np.arange(z.shape[1])
            )
        self.last = z, stats
        idata = assemble(self.model, space, z, stats, self.seconds)
        fit, (likelihood, plan) = Fit(idata), self.planned
        self.planned = Planned(likelihood._replace(offsets=fit.typical_offsets), plan)
        program = Program(*(space.data[j] for j in self.buffers))
        bias = quadrature_bias(*self.planned, program, fit.spread(_CHECKED_DRAWS))
        idata["posterior"].attrs.update(
            quadrature_bias=bias, time_orders=list(plan.orders), runs=self.runs
        )
        diagnose(idata, partial=fit.n_draws < request.chains * draws)
        return idata

    def replan(self, idata: xr.DataTree, strict: float) -> None:
        """The posterior reaches further than the pilot fit did: choose nodes from its draws."""
        fit, (likelihood, plan) = Fit(idata), self.planned
        plan = refine_plan(likelihood, plan, fit.centre, fit.spread(_CHECKED_DRAWS), strict)
        self.planned, self.last = Planned(likelihood, plan), None
        for j, buffer in zip(self.buffers, likelihood.program(plan), strict=True):
            self.space.data[j] = buffer

    def first_settings(self) -> str:
        # The user's own variables are not whitened, and their own options may not suit long steps.
        if self.space.n_whitened < self.space.n_kept or set(self.request.nuts) - {"target_accept"}:
            return "plain"
        # With many events the posterior has no steep walls, and longer steps are safe.
        events = self.planned.likelihood.cohort.possible.any(axis=1).sum()
        return "bold" if events >= _MANY_EVENTS else "quick"


def sample_until_sound(
    model: pm.Model, request: Request, initvals: Any, rng: np.random.Generator
) -> xr.DataTree:
    runner = _Runner(model, request, initvals, rng)
    name, replans = runner.first_settings(), 0
    idata = runner.run(name)
    while (attrs := idata["posterior"].attrs)["problems"] and not attrs["partial"]:
        if not attrs["quadrature_bias"] <= MAX_BIAS and replans < _MOST_REPLANS:
            replans += 1
            runner.replan(idata, 10.0**replans)
            idata = runner.run(name)
            continue
        unmixed = attrs["max_r_hat"] > MAX_RHAT or not attrs["min_ess_bulk"] >= MIN_ESS
        slow = unmixed and not (attrs["divergences"] or request.draws)
        if slow and _more_would_do(idata):
            idata = runner.run(name, extend=True)
            continue
        remedies = _IF_DIVERGENT if attrs["divergences"] else _IF_SLOW if slow else {}
        if request.nuts or name not in remedies:
            break
        name = remedies[name]
        idata = runner.run(name)
    return idata


def _more_would_do(idata: xr.DataTree) -> bool:
    """Whether the chains should pass before they reach ``_MOST_DRAWS``, as they are going."""
    attrs, growth = idata["posterior"].attrs, _MOST_DRAWS / idata["posterior"].sizes["draw"]
    promising = attrs["min_ess_bulk"] * growth >= MIN_ESS
    return growth >= 2 and promising and not attrs["max_r_hat"] - 1 > 1.5 * growth * (MAX_RHAT - 1)
