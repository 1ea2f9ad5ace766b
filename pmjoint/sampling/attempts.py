"""Sample quickly first, and in other ways only if the checks say so."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pmjoint.numerics.planning import MAX_BIAS, MAX_INTEGRATED_EFFECTS
from pmjoint.sampling.checks import MAX_RHAT, MIN_ESS, note_interrupt
from pmjoint.sampling.nuts import OutOfTime
from pmjoint.sampling.runner import Request, Runner

_MOST_REPLANS = 2
_MOST_DRAWS = 4_000  # in a chain, unless the user asks for more
_LOST_RHAT = 1.5
_DEAREST_SWITCH = 25.0  # times the cost of a gradient
_MANY_EVENTS = 1_000
# All later runs together may take about a minute on two cores, or for a large model this many
# times the gradients of a first run that goes well.
_RETRY_CYCLES, _RETRY_GRADIENTS = 4e11, 200_000
_RECORDED = ("effects", "divergences", "max_r_hat", "min_ess_bulk", "min_ess_tail", "problems")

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
    "slow": {"draws": 500, "tune": 300, "target_accept": 0.99, **_QUARTER_TURN},
    "plain": {"draws": 1_000, "tune": 500, "target_accept": 0.9},
    "careful": {"draws": 1_000, "tune": 500, "target_accept": 0.99},
}
# What to start over with. Smaller steps cure divergences, and longer trajectories slow mixing.
_IF_DIVERGENT = {
    "bold": "steady",
    "quick": "steady",
    "steady": "slow",
    "slow": "careful",
    "plain": "careful",
}
_IF_SLOW = {"bold": "steady", "quick": "steady", "steady": "plain", "slow": "careful"}


@dataclass
class _Attempts:
    """``fits`` holds each finished run that a later one did not extend."""

    runner: Runner
    settings: str
    fits: list[xr.DataTree] = field(default_factory=list)
    runs: int = 0
    replans: int = 0
    has_switched: bool = False
    most_cycles: float = np.inf

    def run(self, extend: bool = False) -> None:
        # An extension's cost is known, and it is tried only if it should pass.
        left = np.inf if extend else self.most_cycles - self.runner.cycles
        fit = self.runner.run(_SETTINGS[self.settings], extend, left)
        self.runs += 1
        if extend and not fit["posterior"].attrs["partial"]:
            self.fits.pop()
        self.fits.append(fit)

    def retry(self) -> bool:
        """Apply every remedy that the last run calls for, and run again, if any is left."""
        runner, fit = self.runner, self.fits[-1]
        attrs, request = fit["posterior"].attrs, runner.request
        is_coarse = not attrs["quadrature_bias"] <= MAX_BIAS
        is_slow = _mixing(attrs) < 1 and not request.draws
        if is_slow and not (is_coarse or attrs["divergences"]) and _more_would_do(fit):
            self.run(extend=True)
            return True
        if (
            attrs["max_r_hat"] > _LOST_RHAT
            and runner.method == "integrated"
            and attrs["divergences"]
        ):
            # Chains that strayed say nothing about the nodes or the posterior's shape.
            return not request.nuts and self._change_steps(True, True) and self._rerun()
        # Coarse nodes make chains diverge too, so finer ones get their chance before the least steps.
        keeps_steps = is_coarse and self.replans < _MOST_REPLANS and self.runs > 1
        has_new_steps = not (request.nuts or keeps_steps) and self._change_steps(
            bool(attrs["divergences"]), is_slow
        )
        if self._should_switch(is_coarse, is_slow, has_new_steps) and self._switch(fit):
            self.settings = "steady" if runner.method == "integrated" else "plain"
        elif is_coarse and self.replans < _MOST_REPLANS:
            self.replans += 1
            runner.adopt(runner.plan_for(fit, runner.method, 5.0**self.replans))
        elif not has_new_steps:
            return False
        runner.learn_from_last_run()
        return self._rerun()

    def _switch(self, fit: xr.DataTree) -> bool:
        """Treat the effects in the other way, unless that costs more than longer chains would."""
        runner, self.has_switched = self.runner, True
        plan = runner.plan_for(fit, "integrated" if runner.method == "sampled" else "sampled", 1.0)
        if runner.cost_ratio(plan) > _DEAREST_SWITCH:
            return False
        runner.adopt(plan)
        return True

    def _rerun(self) -> bool:
        self.run()
        return True

    def _change_steps(self, is_divergent: bool, is_slow: bool) -> bool:
        remedies = _IF_DIVERGENT if is_divergent else _IF_SLOW if is_slow else {}
        has_remedy = self.settings in remedies
        self.settings = remedies.get(self.settings, self.settings)
        return has_remedy

    def _should_switch(self, is_coarse: bool, is_slow: bool, has_new_steps: bool) -> bool:
        """Sampled effects are what usually slows chains. Integrated ones are a last resort's fault."""
        runner = self.runner
        can_integrate = 0 < runner.planned.likelihood.design.n_effects <= MAX_INTEGRATED_EFFECTS
        is_free = runner.planned.may_switch and runner.request.backend == "numba"
        if self.has_switched or not (can_integrate and is_free):
            return False
        if runner.method == "sampled":
            return is_slow and not runner.request.nuts
        return (
            self.replans == _MOST_REPLANS
            if is_coarse
            else not (has_new_steps or runner.request.nuts or runner.request.draws)
        )

    def best(self) -> xr.DataTree:
        """The soundest run, with a record of the others."""
        chosen = max(self.fits, key=_soundness)
        others = [fit["posterior"].attrs for fit in self.fits if fit is not chosen]
        discarded = [{name: np.asarray(run[name]).item() for name in _RECORDED} for run in others]
        chosen["posterior"].attrs.update(runs=self.runs, discarded=json.dumps(discarded))
        return chosen


def sample_until_sound(
    model: pm.Model, request: Request, initvals: Any, rng: np.random.Generator
) -> xr.DataTree:
    runner = Runner(model, request, initvals, rng)
    attempts = _Attempts(runner, _first_settings(runner))
    attempts.run()
    allowed = max(_RETRY_CYCLES, _RETRY_GRADIENTS * runner.gradient_cycles)
    attempts.most_cycles = runner.cycles + allowed
    try:
        while (attrs := attempts.fits[-1]["posterior"].attrs)["problems"]:
            if attrs["partial"]:
                raise KeyboardInterrupt
            if not attempts.retry():
                break
    except OutOfTime:
        pass
    except KeyboardInterrupt:
        return note_interrupt(attempts.best())
    return attempts.best()


def _first_settings(runner: Runner) -> str:
    # The user's own variables are not whitened, and their own options may not suit long steps.
    space, options = runner.space, runner.request.nuts
    if (
        space.n_whitened < space.n_kept
        or set(options) - {"target_accept"}
        or space.given is not None
    ):
        return "plain"
    # With many events the posterior has no steep walls, and longer steps are safe.
    events = runner.planned.likelihood.cohort.possible.any(axis=1).sum()
    return "bold" if events >= _MANY_EVENTS else "quick"


def _mixing(attrs: Mapping[Any, Any]) -> float:
    """At least 1 if the chains have mixed well enough, and near 0 if they have not at all."""
    ess = np.min([attrs["min_ess_bulk"], attrs["min_ess_tail"]]) / MIN_ESS
    agreement = (MAX_RHAT - 1) / (attrs["max_r_hat"] - 1) if attrs["max_r_hat"] > MAX_RHAT else 1
    return float(np.nan_to_num(np.min([ess, agreement])))


def _soundness(fit: xr.DataTree) -> tuple[bool, bool, bool, float, int]:
    attrs = fit["posterior"].attrs
    is_accurate = bool(attrs["quadrature_bias"] <= MAX_BIAS)
    return (
        not attrs["partial"],
        not attrs["problems"],
        is_accurate,
        _mixing(attrs),
        -attrs["divergences"],
    )


def _more_would_do(fit: xr.DataTree) -> bool:
    """Whether the chains should pass before they reach ``_MOST_DRAWS``, as they are going."""
    growth = _MOST_DRAWS / fit["posterior"].sizes["draw"]
    return growth >= 2 and _mixing(fit["posterior"].attrs) * min(growth, 4) >= 1
