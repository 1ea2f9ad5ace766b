"""``sample``: from a model to a checked fit."""

import inspect
import warnings
from contextvars import ContextVar
from typing import Any, Literal

import pymc as pm
import xarray as xr
from pymc.util import RandomState, get_random_generator

from pmjoint.arguments import choose, require_count, require_kind
from pmjoint.design.record import RECORD
from pmjoint.errors import ConvergenceWarning, DataWarning, FitError, SpecError
from pmjoint.model.graphs import COMPILING, double_precision, uncollected
from pmjoint.parallel import n_cores, using
from pmjoint.posterior.fit import Fit
from pmjoint.posterior.scores import add_log_likelihood
from pmjoint.sampling.assembly import add_users_densities, with_data
from pmjoint.sampling.attempts import sample_until_sound
from pmjoint.sampling.checks import add_problem, diagnose, note_interrupt
from pmjoint.sampling.runner import Request
from pmjoint.sampling.starts import free_initvals
from pmjoint.sampling.target import Target

WARN = ContextVar("WARN", default=True)
"""Off inside jobs of many fits, which report all of their problems together."""
# pm.sample's keywords that would leave the checks without a DataTree, or that are not keywords.
_UNUSABLE = {"model", "trace", "return_inferencedata", "kwargs", "pm_sample_kwargs"}
_NUTPIE_NAMES = {"max_treedepth": "maxdepth"}


@double_precision()
def sample(
    model: pm.Model,
    draws: int | None = None,
    *,
    tune: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    random_seed: RandomState = None,
    progressbar: bool = True,
    target_accept: float | None = None,
    initvals: dict[Any, Any] | None = None,
    log_likelihood: bool = True,
    nuts: dict[str, Any] | None = None,
    backend: Literal["numba", "jax"] = "numba",
    **pm_sample_kwargs: Any,
) -> xr.DataTree:
    """Sample a joint model with nutpie, check the draws, and add the pointwise log-likelihoods.

    The keywords mean what they do in ``pm.sample``. NUTS starts near the mode, in coordinates
    whitened by the curvature there, so by default it takes 100 warm-up steps and 500 draws a chain.
    If the checks fail it draws more, or starts over with other steps or the other treatment of the
    effects; give ``draws`` or
    ``target_accept`` to fix them. Any other keyword of ``pm.sample``, such as ``nuts_sampler="pymc"``,
    hands the run to that function. ``backend="jax"`` runs the model's own graph through JAX.

    ``cores`` governs the chains and all other work, and defaults to every core that the process may
    use. A seed gives the same fit on any number of them.

    Warns with ``ConvergenceWarning`` if R-hat, the effective sample size, divergences or quadrature
    error make the fit doubtful. After an interrupt it returns the best draws so far, marked ``partial``.
    """
    require_kind("model", model, pm.Model, "build_model(spec, data)")
    if RECORD not in model.named_vars:
        raise FitError(
            "This is not a joint model. Make one with build_model or the add_* builders, "
            "and do not pass prune_vars to pm.do."
        )
    for name, value, low in ("draws", draws, 4), ("tune", tune, 1), ("chains", chains, 1):
        require_count(name, low if value is None else value, low, 10**8)
    known = {**inspect.signature(sample).parameters, **inspect.signature(pm.sample).parameters}
    for keyword in pm_sample_kwargs:
        choose("keyword of sample", keyword, [name for name in known if name not in _UNUSABLE])
    choose("backend", backend, ["numba"] if pm_sample_kwargs else ["numba", "jax"])
    rng = get_random_generator(random_seed)
    nuts = (nuts or {}) | ({} if target_accept is None else {"target_accept": target_accept})
    if not (isinstance(accept := nuts.get("target_accept", 0.8), float) and 0 < accept < 1):
        raise SpecError(f"target_accept must lie between 0 and 1, such as 0.95, not {accept!r}.")
    with using(cores, progressbar):
        with COMPILING, uncollected():
            target = Target(model, "general" if backend == "jax" else None)
        if pm_sample_kwargs:
            draws = draws or 1_000
            idata = pm.sample(
                draws, tune=tune, chains=chains, cores=min(chains, n_cores()), random_seed=rng,
                model=model, progressbar=progressbar, initvals=free_initvals(target, initvals),
                nuts=nuts, **pm_sample_kwargs,
            )  # fmt: skip
            with_data(idata, target.public)
            idata["posterior"].attrs.update(route="pymc", effects="sampled")
            is_partial = Fit(idata).n_draws < chains * draws
            diagnose(
                idata, [v.name for v in target.public.own_free], is_partial, has_searched=False
            )
        else:
            if discrete := model.discrete_value_vars:
                raise FitError(
                    f"nutpie cannot sample the discrete variable {discrete[0].name!r}. Sum it out, "
                    'or pass nuts_sampler="pymc".'
                )
            nuts = {_NUTPIE_NAMES.get(name, name): value for name, value in nuts.items()}
            request = Request(draws, tune, chains, progressbar, nuts, log_likelihood, backend)
            idata = sample_until_sound(target, request, initvals, rng)
        try:
            add_users_densities(idata, target.public)
            if log_likelihood and not idata["posterior"].attrs["partial"]:
                idata = add_log_likelihood(idata, random_seed=rng)
        except KeyboardInterrupt:
            note_interrupt(idata)
        except FitError as error:  # the draws are worth having, and their problems may explain it
            add_problem(idata, str(error))
    if (problems := idata["posterior"].attrs["problems"]) and WARN.get():
        warnings.warn(problems, ConvergenceWarning, stacklevel=3)
    if (unbounded := idata["posterior"].attrs["unbounded"]) and WARN.get():
        warnings.warn(
            f"The data do not bound {unbounded}: the interval ends where the default prior does, and "
            "the hazard's other coefficients grow with it. The visits say too little about what it "
            "reads. Use a simpler association, or give it a prior that you can defend.",
            DataWarning,
            stacklevel=3,
        )
    return idata
