"""Sample quickly first, and in other ways only if the checks say so."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from pmjoint.design.causes import confusable_pairs
from pmjoint.integration.planning import MAX_BIAS
from pmjoint.quadrature.effects import MOST_GRIDDED
from pmjoint.sampling import reweighting
from pmjoint.sampling.checks import (
    MAX_RHAT,
    MIN_ESS,
    SWAP_ADVICE,
    SWAPS,
    add_problem,
    note_interrupt,
)
from pmjoint.sampling.nuts import OutOfTime
from pmjoint.sampling.runner import Request, Runner
from pmjoint.sampling.starts import Initvals
from pmjoint.sampling.target import Target

_MOST_REPLANS = 2
_MOST_DRAWS = 4_000  # in a chain, unless the user asks for more
_LOST_RHAT = 1.5
_DEAREST_SWITCH, _DEAREST_REPLAN = 25.0, 8.0  # times the cost of a gradient
_MOST_LAST_DRAWS = 16_000  # when nothing else is left to try
_MANY_EVENTS = 1_000
# All later runs together may take about a minute on two cores, and longer if the cohort is large
# or each gradient slow.
_RETRY_CYCLES, _RETRY_CYCLES_A_SUBJECT, _RETRY_GRADIENTS = 4e11, 2e8, 50_000
_CLOSE, _PATIENCE = 0.25, 3  # a run that mixes this well earns so many times that allowance
_NEARLY, _AMPLE_ESS = 0.8, 1.5 * MIN_ESS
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


class _Faults(NamedTuple):
    """What is wrong with a run, of the things that another run could mend."""

    is_slow: bool = False
    is_divergent: bool = False
    is_coarse: bool = False
    is_lost: bool = False
    """The chains strayed so far apart that their draws say nothing about the posterior."""

    @classmethod
    def of(cls, fit: xr.DataTree, request: Request, most_bias: float) -> Self:
        attrs = fit["posterior"].attrs
        return cls(
            is_slow=_mixing(attrs) < 1 and not request.draws,
            is_divergent=bool(attrs["divergences"]),
            is_coarse=not attrs["quadrature_bias"] <= most_bias,
            is_lost=bool(attrs["max_r_hat"] > _LOST_RHAT),
        )


@dataclass
class _Attempts:
    """``fits`` holds each finished run that a later one did not extend."""

    runner: Runner
    settings: str
    fits: list[xr.DataTree] = field(default_factory=list)
    runs: int = 0
    replans: int = 0
    has_tried_switching: bool = False
    has_failed_reweighting: bool = False
    first_cycles: float = 0.0
    allowance: float = 0.0

    def run(self, extend: bool = False) -> None:
        share = 0.0
        if extend:
            share = 0.5 if _misses_by_chance(self.fits[-1]["posterior"].attrs) else 1.0
        fit = self.runner.run(_SETTINGS[self.settings], share, self._cycles_left(extend))
        self.runs += 1
        if extend and not fit["posterior"].attrs["partial"]:
            self.fits.pop()
        self.fits.append(fit)

    def _cycles_left(self, extend: bool) -> float:
        """A model that is nearly there may take longer. An extension's cost is known beforehand."""
        if extend or not self.fits:
            return np.inf
        is_close = _mixing(self.fits[-1]["posterior"].attrs) >= _CLOSE
        return self.allowance * (_PATIENCE if is_close else 1) - self._spent

    @property
    def _spent(self) -> float:
        return self.runner.cycles - self.first_cycles

    def retry(self) -> bool:
        """Run again in the way that the last run calls for. Returns whether any way was left."""
        fit = self.fits[-1]
        may_reweight = self.runner.can_reweight and not self.has_failed_reweighting
        most_bias = reweighting.MOST_BIAS if may_reweight else MAX_BIAS
        faults = _Faults.of(fit, self.runner.request, most_bias)
        is_mendable = MAX_BIAS < fit["posterior"].attrs["quadrature_bias"] <= most_bias
        if is_mendable and not any(faults):
            self._reweight()
            return True
        is_only_slow = faults == _Faults(is_slow=True)
        space = self.runner.space
        if is_only_slow and self.runs == 1 and space.n_whitened < space.n_flowed:
            self.runner.learn_from_last_run()
            self.run()
        elif is_only_slow and _more_would_do(fit):
            self.run(extend=True)
        elif self._remedy(fit, faults):
            if not faults.is_lost:
                self.runner.learn_from_last_run()
            self.run()
        elif is_only_slow and self._can_afford_more(fit):
            self.run(extend=True)
        elif is_mendable and not faults.is_lost:
            self._reweight()
        else:
            return False
        return True

    def _reweight(self) -> None:
        fit = self.runner.reweighted(self.fits[-1])
        if fit is not None and fit["posterior"].attrs["quadrature_bias"] <= MAX_BIAS:
            self.fits[-1] = fit
        else:
            self.has_failed_reweighting = True

    def _can_afford_more(self, fit: xr.DataTree) -> bool:
        """Whether chains that go on as they are would pass within the longest allowance."""
        runner, posterior = self.runner, fit["posterior"]
        assert runner.last is not None
        growth = 2 ** np.ceil(-np.log2(max(_mixing(posterior.attrs), 1e-6)))
        cost = (growth - 1) * runner.last.gradients * runner.gradient_cycles
        left = _PATIENCE * self.allowance - self._spent
        return cost <= left and growth * posterior.sizes["draw"] <= _MOST_LAST_DRAWS

    def _remedy(self, fit: xr.DataTree, faults: _Faults) -> bool:
        runner = self.runner
        if self.runs == 1 and _mixing(fit["posterior"].attrs) < _CLOSE and self._scout():
            return True
        # Finer rules for many effects cost more than sampling them does.
        has_many = runner.planned.likelihood.design.n_effects > MOST_GRIDDED
        if faults.is_coarse and has_many and self._switch(fit, "steady"):
            return True
        if faults.is_coarse and runner.has_kernel and self.replans < _MOST_REPLANS:
            # Coarse nodes make chains diverge too, so only the first run's steps are blamed as well.
            if self.runs == 1:
                self._change_steps(faults)
            self.replans += 1
            # A tilt is fitted again to the draws, but only once.
            is_spent = self.replans > 1 and runner.planned.plan.tilt is not None
            plans = []
            if not (faults.is_lost or is_spent):
                plans.append(runner.plan_for(fit, runner.method, 5.0**self.replans))
            if not plans or runner.cost_ratio(plans[0]) > _DEAREST_REPLAN:
                plans.append(runner.finer_plan())
            runner.adopt(min(plans, key=runner.cost_ratio))
            self.has_failed_reweighting = False
            return True
        # Sampled effects are what usually slows chains. Integrated ones are given up last.
        if runner.method == "sampled":
            return (faults.is_slow and self._switch(fit)) or self._change_steps(faults)
        if faults.is_coarse:
            return self._switch(fit)
        is_unsound = faults.is_slow or faults.is_divergent
        return self._change_steps(faults) or (
            is_unsound and not runner.request.nuts and self._switch(fit)
        )

    def _scout(self) -> bool:
        """Explore cheaply, since a run that hardly mixed cannot show what the next one needs."""
        runner = self.runner
        is_whitened = _first_settings(runner) != "plain"
        if runner.request.draws or runner.request.nuts or not is_whitened:
            return False
        plan = runner.scouting_plan()
        if plan is None or runner.cost_ratio(plan) > _DEAREST_SWITCH:
            return False
        runner.adopt(plan)
        self.settings = "steady"
        return True

    def _change_steps(self, faults: _Faults) -> bool:
        remedies = _IF_DIVERGENT if faults.is_divergent else _IF_SLOW if faults.is_slow else {}
        if self.runner.request.nuts or self.settings not in remedies:
            return False
        self.settings = remedies[self.settings]
        return True

    def _switch(self, fit: xr.DataTree, if_sampled: str = "plain") -> bool:
        """Treat the effects in the other way, unless that costs more than longer chains would.

        Sampled effects are most often the last resort, and then get the safest settings.
        """
        runner = self.runner
        n_effects = runner.planned.likelihood.design.n_effects
        has_other = n_effects > 0 and (n_effects <= MOST_GRIDDED or runner.method == "integrated")
        if self.has_tried_switching or not (has_other and runner.planned.may_switch):
            return False
        self.has_tried_switching = True
        plan = runner.plan_for(fit, "integrated" if runner.method == "sampled" else "sampled", 1.0)
        if runner.cost_ratio(plan) > _DEAREST_SWITCH:
            return False
        runner.adopt(plan)
        if _first_settings(runner) != "plain":
            self.settings = "steady" if runner.method == "integrated" else if_sampled
        return True

    def best(self) -> xr.DataTree:
        """The soundest run, with a record of the others."""
        chosen = max(self.fits, key=_soundness)
        others = [fit["posterior"].attrs for fit in self.fits if fit is not chosen]
        discarded = [{name: np.asarray(run[name]).item() for name in _RECORDED} for run in others]
        chosen["posterior"].attrs.update(runs=self.runs, discarded=json.dumps(discarded))
        # Chains that settled apart have found modes, and a later run may agree on one by chance.
        settled_apart = any(
            run["max_r_hat"] > _LOST_RHAT and not run["divergences"] for run in others
        )
        unvisited = chosen["posterior"].attrs["modes"] == 1
        if settled_apart and unvisited and confusable_pairs(self.runner.planned.likelihood.cohort):
            add_problem(chosen, f"{SWAPS}, and an earlier run's chains disagreed. {SWAP_ADVICE}")
        return chosen


def sample_until_sound(
    target: Target, request: Request, initvals: Initvals | None, rng: np.random.Generator
) -> xr.DataTree:
    runner = Runner(target, request, initvals, rng)
    attempts = _Attempts(runner, _first_settings(runner))
    attempts.run()
    attempts.first_cycles, attempts.allowance = runner.cycles, retry_allowance(runner)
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
    except Exception as error:  # a finished run is worth more than the traceback of a later one
        return add_problem(attempts.best(), f"A further run failed: {error}")
    return attempts.best()


def retry_allowance(runner: Runner) -> float:
    """In processor cycles, as estimated from the program, so that a seed still fixes the result."""
    by_size = _RETRY_CYCLES_A_SUBJECT * len(runner.planned.likelihood.cohort)
    return max(_RETRY_CYCLES, by_size, _RETRY_GRADIENTS * runner.gradient_cycles)


def _first_settings(runner: Runner) -> str:
    # Long steps need a whitened posterior, and may not suit the user's own options.
    space, options = runner.space, runner.request.nuts
    if space.n_flowed < space.n_kept or set(options) - {"target_accept"} or space.given is not None:
        return "plain"
    # With many events the posterior has no steep walls, and longer steps are safe.
    events = runner.planned.likelihood.cohort.possible.any(axis=1).sum()
    return "bold" if events >= _MANY_EVENTS else "quick"


def _mixing(attrs: Mapping[Any, Any]) -> float:
    """At least 1 if the chains have mixed well enough, and near 0 if they have not at all."""
    ess = np.min([attrs["min_ess_bulk"], attrs["min_ess_tail"]]) / MIN_ESS
    agreement = (MAX_RHAT - 1) / (attrs["max_r_hat"] - 1) if attrs["max_r_hat"] > MAX_RHAT else 1
    return float(np.nan_to_num(np.min([ess, agreement])))


def _misses_by_chance(attrs: Mapping[Any, Any]) -> bool:
    """As the worst of many R-hats often does. Half as many draws again then mend it."""
    has_ample = min(attrs["min_ess_bulk"], attrs["min_ess_tail"]) >= _AMPLE_ESS
    return has_ample and _mixing(attrs) >= _NEARLY


def _soundness(fit: xr.DataTree) -> tuple[bool, bool, bool, float, int]:
    attrs = fit["posterior"].attrs
    is_accurate = bool(attrs["quadrature_bias"] <= reweighting.MOST_BIAS)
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
    return growth >= 2 and _mixing(fit["posterior"].attrs) >= max(_CLOSE, 1 / growth)
