"""From a run's points to the DataTree that ``pm.sample`` would give."""

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import patch_nutpie_idata
from pytensor.graph.traversal import ancestors

from pmjoint.model.builders import EFFECTS
from pmjoint.posterior.power_scaling import ADDED_LIKELIHOODS, ADDED_PRIORS
from pmjoint.sampling.density import evaluate_batched, evaluate_variables
from pmjoint.sampling.nuts import Run
from pmjoint.sampling.space import Space


def assemble(model: pm.Model, space: Space, run: Run) -> xr.DataTree:
    variables = [v for v in [*model.deterministics, *model.free_RVs] if v.name != EFFECTS]
    shape, points = run.points.shape[:2], run.points.reshape(-1, space.n_kept)
    values = evaluate_variables(model, variables, space.values(points))
    posterior = xr.Dataset(coords={dim: run.stats[dim] for dim in ("chain", "draw")})
    for name, array in zip([variable.name for variable in variables], values, strict=True):
        dims = model.named_vars_to_dims.get(name) or [None] * (array.ndim - 1)
        dims = [dim or f"{name}_dim_{j}" for j, dim in enumerate(dims)]
        posterior[name] = (("chain", "draw", *dims), array.reshape(*shape, *array.shape[1:]).copy())
        for dim, size in zip(dims, array.shape[1:], strict=True):
            posterior.coords[dim] = np.array(model.coords.get(dim) or range(size))
    posterior.attrs["sample_dims"] = ["chain", "draw"]
    idata = xr.DataTree.from_dict({"posterior": posterior, "sample_stats": run.stats})
    patch_nutpie_idata(idata, model, sampling_time=run.seconds)
    return idata


def users_variables(model: pm.Model) -> list[str]:
    """The free variables that the user added."""
    return [v.name for v in model.free_RVs if not hasattr(v.tag, "start") and v.name != EFFECTS]


def add_users_densities(idata: xr.DataTree, model: pm.Model) -> None:
    """Keep the log densities that only the model can compute, for ``power_scaling``.

    A variable whose prior depends on other variables is a random effect, and is left out.
    """
    free = [variable for variable in model.free_RVs if variable.name != EFFECTS]
    own = [model[name] for name in users_variables(model)]
    top = [v for v in own if not set(ancestors(v.owner.inputs)) & set(free)]
    priors = {v.name: pm.logp(v, v, warn_rvs=False) for v in top}
    priors |= {potential.name: potential for potential in model.potentials}
    likelihoods = {
        v.name: pm.logp(v, model.rvs_to_values[v], warn_rvs=False)
        for v in model.observed_RVs
        if v.name != "survival"
    }
    posterior = idata["posterior"].to_dataset()
    coords = {dim: posterior[dim].to_numpy() for dim in ("chain", "draw")}
    shape = [len(labels) for labels in coords.values()]
    for group, terms in (ADDED_PRIORS, priors), (ADDED_LIKELIHOODS, likelihoods):
        if not terms:
            continue
        draws = {v: posterior[v.name].to_numpy() for v in free}
        draws = {v: values.reshape(-1, *values.shape[2:]) for v, values in draws.items()}
        totals = evaluate_batched([term.sum() for term in terms.values()], draws)
        arrays = [(list(coords), total.reshape(shape).copy()) for total in totals]
        idata[group] = xr.Dataset(dict(zip(terms, arrays, strict=True)), coords)
