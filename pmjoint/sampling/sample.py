"""``sample``: from a model to a checked fit."""

import os
import warnings
from contextvars import ContextVar
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.util import RandomState, get_random_generator
from threadpoolctl import threadpool_limits

from pmjoint.build.model import Planned
from pmjoint.components.base import choose, require_count, require_kind
from pmjoint.design.record import RECORD
from pmjoint.errors import ConvergenceWarning, FitError
from pmjoint.numerics.planning import MAX_BIAS, make_plan, method_of, quadrature_bias
from pmjoint.numerics.program import Program
from pmjoint.posterior.fit import Fit
from pmjoint.posterior.scores import add_log_likelihood
from pmjoint.sampling.checks import diagnose
from pmjoint.sampling.density import compile_density
from pmjoint.sampling.memory import refuse_too_large
from pmjoint.sampling.nuts import assemble, run_nuts
from pmjoint.sampling.space import Space

WARN = ContextVar("WARN", default=True)
"""Off inside jobs of many fits, which report all of their problems together."""
_CHECKED_DRAWS = 12
_KEYWORDS = [
    "draws", "tune", "chains", "cores", "random_seed", "progressbar", "target_accept", "initvals",
    "log_likelihood", "nuts", "backend", "nuts_sampler", "step", "init", "n_init", "callback",
    "quiet", "progressbar_theme", "jitter_max_retries", "discard_tuned_samples", "idata_kwargs",
    "compute_convergence_checks", "keep_warning_stat", "mp_ctx", "blas_cores", "compile_kwargs",
    "var_names",
]  # fmt: skip


def sample(
    model: pm.Model,
    draws: int = 600,
    *,
    tune: int = 200,
    chains: int = 4,
    cores: int | None = None,
    random_seed: RandomState = None,
    progressbar: bool = True,
    target_accept: float = 0.8,
    initvals: dict[Any, Any] | None = None,
    log_likelihood: bool = True,
    nuts: dict[str, Any] | None = None,
    **pm_sample_kwargs: Any,
) -> xr.DataTree:
    """Sample a joint model with nutpie, check the draws, and add the pointwise log-likelihoods.

    The keywords mean what they do in ``pm.sample``. NUTS starts near the mode, in coordinates
    whitened by the curvature there, which is why it needs little warm-up. Any other keyword of
    ``pm.sample``, such as ``backend="jax"`` or ``nuts_sampler=``, hands the run to that function.

    Warns with ``ConvergenceWarning`` if R-hat, the effective sample size, divergences or quadrature
    error make the fit doubtful. An interrupted run returns its draws, marked ``partial``.
    """
    require_kind("model", model, pm.Model, "build_model(spec, data)")
    if RECORD not in model.named_vars:
        raise FitError("This is not a joint model. Make one with build_model or the add_* builders.")
    for name, value, low in ("draws", draws, 4), ("tune", tune, 1), ("chains", chains, 1):
        require_count(name, value, low, 10**8)
    for keyword in pm_sample_kwargs:
        choose("keyword of sample", keyword, _KEYWORDS)
    rng = get_random_generator(random_seed)
    options = {"tune": tune, "chains": chains, "cores": cores or min(chains, os.cpu_count() or 1)}
    nuts = {"target_accept": target_accept} | (nuts or {})
    # BLAS threads only spin on matrices this small.
    with threadpool_limits(1, "blas"):
        if pm_sample_kwargs:
            options |= {"tune": max(tune, 500), "progressbar": progressbar, "initvals": initvals}
            idata = pm.sample(draws, model=model, random_seed=rng, nuts=nuts, **options, **pm_sample_kwargs)
        else:
            options |= {"progress_bar": progressbar, "seed": int(rng.integers(2**31)), **nuts}
            idata = _sample_whitened(model, draws, initvals, log_likelihood, options)
        fit, attrs = Fit(idata), idata["posterior"].attrs
        attrs.update(effects=fit.record["effects"], partial=int(fit.n_draws < chains * draws))
        diagnose(idata)
        if attrs["problems"] and WARN.get():
            warnings.warn(attrs["problems"], ConvergenceWarning, stacklevel=2)
        if log_likelihood and not attrs["partial"]:
            idata = add_log_likelihood(idata, random_seed=rng)
    return idata


def _sample_whitened(
    model: pm.Model, draws: int, initvals: Any, log_likelihood: bool, options: dict[str, Any]
) -> xr.DataTree:
    density = compile_density(model)
    space = Space(model, density, initvals)
    reals = next(j for j, variable in enumerate(density.shared) if hasattr(variable.tag, "planned"))
    integers = next(j for j, values in enumerate(space.data) if values.dtype == np.uint32)
    planned: Planned = density.shared[reals].tag.planned
    likelihood, plan = planned.likelihood, planned.plan
    refuse_too_large(model, space.n_kept, options["chains"], draws, options["tune"], log_likelihood)
    for strict in 10, 100, None:
        space.whiten()
        idata = assemble(model, space, *run_nuts(space, draws, **options))
        fit = Fit(idata)
        points = fit.spread(_CHECKED_DRAWS)
        likelihood = likelihood._replace(offsets=fit.typical_offsets)
        bias = quadrature_bias(likelihood, plan, Program(space.data[reals], space.data[integers]), points)
        idata["posterior"].attrs.update(quadrature_bias=bias, time_orders=list(plan.orders))
        if bias <= MAX_BIAS or fit.n_draws < options["chains"] * draws or strict is None:
            break
        # The posterior reaches further than the pilot fit did: plan again from its draws.
        plan = make_plan(likelihood, fit.centre, points, method_of(plan), strict)
        space.data[reals], space.data[integers] = likelihood.program(plan)
    return idata
