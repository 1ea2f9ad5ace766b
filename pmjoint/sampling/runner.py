"""Run one model several times, keeping its compiled density, whitening and nodes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pmjoint.design.causes import confusable_pairs
from pmjoint.errors import PmjointError
from pmjoint.integration import loose
from pmjoint.integration.planning import (
    MAX_BIAS,
    Method,
    gradient_cycles,
    make_plan,
    method_of,
    root_of,
)
from pmjoint.integration.refining import much_finer_plan, quadrature_bias
from pmjoint.kernel.cost import work
from pmjoint.kernel.plan import Plan
from pmjoint.pilot import optimise
from pmjoint.posterior.fit import Fit
from pmjoint.quadrature.effects import MOST_GRIDDED
from pmjoint.sampling import modes, reweighting
from pmjoint.sampling.assembly import assemble
from pmjoint.sampling.bend import free_rates
from pmjoint.sampling.checks import diagnose
from pmjoint.sampling.density import compile_density, compile_jax_density
from pmjoint.sampling.fold import Fold, Mode
from pmjoint.sampling.general import as_sampled, entry_bias
from pmjoint.sampling.memory import refuse_too_large
from pmjoint.sampling.nuts import Run, failure, run_nuts
from pmjoint.sampling.space import Space
from pmjoint.sampling.starts import Initvals
from pmjoint.sampling.target import Target

_CHECKED_DRAWS, _TRIED_DRAWS, _LOOSE_DRAWS = 12, 60, 30
_REWEIGHTING_STRICTNESS = 25.0
_GENERAL_SLOWNESS = 4  # of a gradient of the model's own graph, beside the kernel's


class Request(NamedTuple):
    draws: int | None
    tune: int | None
    chains: int
    progressbar: bool
    nuts: dict[str, Any]
    log_likelihood: bool
    backend: str


class Runner:
    """``cycles`` estimates the work of all runs so far."""

    def __init__(
        self, target: Target, request: Request, initvals: Initvals | None, rng: np.random.Generator
    ) -> None:
        self.target, self.request, self.rng = target, request, rng
        density = (compile_jax_density if request.backend == "jax" else compile_density)(target)
        self.planned = target.built.planned
        self.has_kernel = target.route == "kernel"
        if not self.has_kernel:
            self.planned = as_sampled(self.planned)
        # The general route's time grids are the kernel's, so the kernel can check them.
        self.program = target.program or self.planned.likelihood.program(self.planned.plan)
        self.space = Space(target, density, initvals, free_rates(target.design))
        self._size_effects()
        self.last: Run | None = None
        # Of the last run and those that it extends: each estimate of the quadrature's bias, and any
        # accurate plan with the draws' log weights under it.
        self._biases: list[float] = []
        self._weighed: tuple[Plan, np.ndarray] | None = None
        self.cycles = self._seconds = self._mass_left_out = 0.0

    @property
    def method(self) -> Method:
        return method_of(self.planned.plan)

    @property
    def gradient_cycles(self) -> float:
        sampled = self.space.size - self.space.n_kept
        slowness = 1 if self.has_kernel else _GENERAL_SLOWNESS
        return slowness * gradient_cycles(self.program, sampled) * len(self.space.fold.modes)

    def _size_effects(self) -> None:
        design, cohort = self.planned.likelihood[:2]
        is_sampled = self.method == "sampled" and design.n_effects
        self.space.effects_shape = (len(cohort), design.n_effects) if is_sampled else (0, 0)

    def run(
        self, settings: dict[str, Any], extend: float = 0, most_cycles: float = np.inf
    ) -> xr.DataTree:
        """``extend`` adds that share of the last run's draws to it, by an independent run."""
        request, space, earlier = self.request, self.space, self.last if extend else None
        given = {
            "draws": round(extend * earlier.points.shape[1]) if earlier else request.draws,
            "tune": request.tune,
        }
        settings = settings | {name: value for name, value in given.items() if value} | request.nuts
        refuse_too_large(
            self.target.public.model, space.n_stored, space.size, request.chains,
            settings["draws"] + (earlier.points.shape[1] if earlier else 0), settings["tune"],
            request.log_likelihood,
        )  # fmt: skip
        if self.last is None:
            self._whiten()
        if not earlier:
            self._biases, self._weighed = [], None
            if (tilt := self.planned.plan.tilt) and tilt.bias > MAX_BIAS:
                self._biases.append(tilt.bias)  # left on purpose, so no lucky check is to excuse it
        run = run_nuts(
            space, most_gradients=most_cycles / self.gradient_cycles, chains=request.chains,
            progress_bar=request.progressbar,
            seed=int(self.rng.integers(2**31)), **settings,
        )  # fmt: skip
        self.cycles += run.gradients * self.gradient_cycles
        self._seconds += run.seconds
        if earlier and not run.interrupted:
            points = np.concatenate([earlier.points, run.points], axis=1)
            stats = xr.concat([earlier.stats, run.stats], "draw")
            run = run._replace(
                gradients=earlier.gradients + run.gradients,
                points=points,
                stats=stats.assign_coords(draw=range(points.shape[1])),
            )
        self.last = run._replace(seconds=self._seconds)
        return self._checked(self.last, self.planned.plan)

    @property
    def can_reweight(self) -> bool:
        return (
            self.has_kernel
            and self.method == "integrated"
            and not self.planned.likelihood.offsets.size
        )

    def reweighted(self, idata: xr.DataTree) -> xr.DataTree | None:
        """The last run, whose fit is ``idata``, as it would have been under accurate rules."""
        assert self.last is not None
        likelihood, used, _ = self.planned
        points = Fit(idata).parameters
        if self._weighed is None:
            accurate = self.plan_for(idata, "integrated", _REWEIGHTING_STRICTNESS)
            if accurate.tilt is None and likelihood.design.n_effects > MOST_GRIDDED:
                return None  # sampling the effects costs less than such rules
            self._weighed = accurate, np.empty((len(points), 0))
        accurate, known = self._weighed
        added = reweighting.log_weights(likelihood, used, accurate, points[:, known.shape[1] :])
        self._weighed = accurate, np.hstack([known, added])
        self.cycles += added.size * work(likelihood.program(accurate)) / 2
        run = reweighting.resampled(self.last, self._weighed[1], self.rng)
        return None if run is None else self._checked(run, accurate)

    def _checked(self, run: Run, plan: Plan) -> xr.DataTree:
        idata, is_reweighted = assemble(self.space, run), plan is not self.planned.plan
        fit = Fit(idata)
        likelihood = self.planned.likelihood._replace(offsets=fit.typical_offsets)
        self.planned = self.planned._replace(likelihood=likelihood)
        program = likelihood.program(plan) if is_reweighted else self.program
        positions = fit.thinned(_CHECKED_DRAWS)
        draws = fit.draws(positions)
        bias = quadrature_bias(likelihood, plan, program, draws, fit.offsets(positions))
        if not self.has_kernel:
            bias += entry_bias(self.target.public, fit, draws)
        if not is_reweighted:
            # A few draws may miss a rare large error, so no earlier estimate is forgotten.
            self._biases.append(bias)
            bias = float(np.sqrt(np.mean(np.square(self._biases))))
        idata["posterior"].attrs.update(
            effects=self.method,
            route=self.target.route,
            quadrature_bias=bias,
            reweighted=int(is_reweighted),
            time_orders=list(plan.accurate_orders),
            modes=len(self.space.fold.modes),
            mass_left_out=self._mass_left_out + self._neglect(),
        )
        # The search holds the user's own terms still, so it cannot swap those.
        has_searched = self.has_kernel and self.space.can_whiten and not fit.record["added_terms"]
        diagnose(
            idata, [v.name for v in self.target.public.own_free], run.interrupted, has_searched
        )
        return idata

    def _neglect(self) -> float:
        assert self.last is not None
        points, fold = self.last.points.reshape(-1, self.space.n_stored), self.space.fold
        return fold.neglect(points) if len(fold.modes) > 1 else 0.0

    def _whiten(self) -> None:
        try:
            self.space.whiten()
            can_search = self.has_kernel and self.space.can_whiten
            if can_search and confusable_pairs(self.planned.likelihood.cohort):
                self._fold_modes()
        except PmjointError:
            raise
        except Exception as error:  # from a term of the user's
            raise failure(error) from error

    def _fold_modes(self) -> None:
        space, (likelihood, plan, _) = self.space, self.planned
        first = space.fold.modes[0]

        def density_given(possible: np.ndarray) -> optimise.Density:
            program = modes.with_causes(likelihood, possible).program(plan)
            return space.population_density(space.data_for(program))

        def relabellings(mode: Mode) -> Iterator[np.ndarray]:
            parameters = space.parameters_at(mode)
            return modes.relabellings(likelihood, plan.orders, parameters, mode is first)

        found = modes.search(first, space.population_density(), density_given, relabellings)
        masses = np.exp([mode.log_mass - found[0].log_mass for mode in found])
        self._mass_left_out = float(masses[modes.MOST_MODES :].sum() / masses.sum())
        space.fold = Fold(found[: modes.MOST_MODES])

    def plan_for(self, idata: xr.DataTree, method: Method, strict: float) -> Plan:
        """Sites and nodes chosen from a run's draws, which reach further than the pilot fit did."""
        fit, likelihood = Fit(idata), self.planned.likelihood
        hardest = likelihood.by_difficulty(self.planned.plan.orders, fit.spread(_TRIED_DRAWS))[:2]
        # Given no covariance, "auto" samples all but the subjects whose modes are far apart.
        method = "auto" if method == "sampled" and self.planned.may_switch else method
        root = root_of(fit.spread(fit.n_draws)) if method == "integrated" else None
        points = np.r_[hardest, fit.spread(8)]
        plan = make_plan(likelihood, fit.centre, points, method, strict, root)
        if method != "integrated" or plan.tilt is not None or not loose.suits(likelihood):
            return plan
        draws, bias = fit.spread(_LOOSE_DRAWS), MAX_BIAS / 2 / max(strict / 10, 1)
        other = loose.loose_plan(likelihood, plan.accurate_orders, fit.centre, draws, bias)
        return other or plan

    def cost_ratio(self, plan: Plan) -> float:
        """Of a gradient under that plan, to one under the present plan."""
        return work(self.planned.likelihood.program(plan)) / self.gradient_cycles

    def adopt(self, plan: Plan) -> None:
        self.planned = self.planned._replace(plan=plan)
        self.program = self.planned.likelihood.program(plan)
        self.space.data = self.space.data_for(self.program)
        self._size_effects()

    def scouting_plan(self) -> Plan | None:
        """Cheap rules that hold over a wide posterior, if the model has any."""
        likelihood, plan, may_switch = self.planned
        may_integrate = self.has_kernel and (self.method == "integrated" or may_switch)
        if not (may_integrate and loose.suits(likelihood)):
            return None
        rough = loose.rough_plan(likelihood, plan.orders, self.space.starting_parameters())
        return rough._replace(coarsened_from=plan.accurate_orders)

    def finer_plan(self) -> Plan:
        return much_finer_plan(self.planned.plan, self.planned.likelihood.design.n_effects)

    def learn_from_last_run(self) -> None:
        assert self.last is not None
        points = self.last.points.reshape(-1, self.space.n_stored)
        self.space.learn_from(points, self.planned.likelihood.design)
