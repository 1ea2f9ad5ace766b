"""Sample quickly first, and in other ways only if the checks say so."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pmjoint.numerics.planning import MAX_BIAS, MAX_INTEGRATED_EFFECTS, Method
from pmjoint.sampling.checks import MAX_RHAT, MIN_ESS, note_interrupt
from pmjoint.sampling.nuts import OutOfTime
from pmjoint.sampling.runner import Request, Runner

_MOST_REPLANS = 2
_MOST_DRAWS = 4_000  # in a chain, unless the user asks for more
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
    "plain": {"draws": 1_000, "tune": 500, "target_accept": 0.9},
    "careful": {"draws": 1_000, "tune": 500, "target_accept": 0.99},
}
# What to start over with. Smaller steps cure divergences, and longer trajectories slow mixing.
_IF_DIVERGENT = {"bold": "steady", "quick": "steady", "steady": "careful", "plain": "careful"}
_IF_SLOW = {"bold": "plain", "quick": "plain", "steady": "plain"}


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
        left = self.most_cycles - self.runner.cycles
        fit = self.runner.run(_SETTINGS[self.settings], extend, left)
        self.runs += 1
        if extend and not fit["posterior"].attrs["partial"]:
            self.fits.pop()
        self.fits.append(fit)

    def retry(self) -> bool:
        """Try the likeliest remedy for the last run. Returns whether there was one."""
        runner, fit = self.runner, self.fits[-1]
        attrs, request = fit["posterior"].attrs, runner.request
        if not attrs["quadrature_bias"] <= MAX_BIAS:
            if self.replans and runner.method == "integrated" and self._can_switch():
                return self._switch()
            if self.replans < _MOST_REPLANS:
                self.replans += 1
                runner.replan(fit, runner.method, 10.0**self.replans)
                self.run()
                return True
        is_slow = _mixing(attrs) < 1 and not request.draws
        if is_slow and not attrs["divergences"] and _more_would_do(fit):
            self.run(extend=True)
            return True
        remedies = _IF_DIVERGENT if attrs["divergences"] else _IF_SLOW if is_slow else {}
        if request.nuts or not remedies:
            return False
        # Sampled effects are what usually slows chains, and rough nodes may make them diverge.
        is_to_blame = (
            is_slow if runner.method == "sampled" else self.settings in ("steady", "plain")
        )
        if (is_to_blame or self.settings not in remedies) and self._can_switch():
            return self._switch()
        if self.settings not in remedies:
            return False
        self.settings = remedies[self.settings]
        runner.learn_from_last_run()
        self.run()
        return True

    def _can_switch(self) -> bool:
        planned, is_numba = self.runner.planned, self.runner.request.backend == "numba"
        can_integrate = 0 < planned.likelihood.design.n_effects <= MAX_INTEGRATED_EFFECTS
        return planned.may_switch and is_numba and can_integrate and not self.has_switched

    def _switch(self) -> bool:
        other: Method = "integrated" if self.runner.method == "sampled" else "sampled"
        self.runner.replan(self.fits[-1], other, 1.0)
        self.has_switched = True
        if self.settings != "plain" or other == "sampled":
            self.settings = "steady" if other == "integrated" else "plain"
        self.run()
        return True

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
