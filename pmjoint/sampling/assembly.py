"""From a run's points to the DataTree that ``pm.sample`` would give."""

import json

import numpy as np
import nutpie
import pymc as pm
import xarray as xr
from arviz_base import dict_to_dataset, make_attrs
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations
from pytensor.graph import graph_replace
from pytensor.graph.traversal import ancestors

from pmjoint.design.record import RECORD, encode
from pmjoint.design.reporting import dimension, reported_terms
from pmjoint.model.built import Inventory
from pmjoint.model.graphs import evaluate_batched
from pmjoint.posterior.power_scaling import ADDED_LIKELIHOODS, ADDED_PRIORS
from pmjoint.sampling.nuts import Run
from pmjoint.sampling.space import Space


def assemble(space: Space, run: Run) -> xr.DataTree:
    inventory, values = space.target.public, space.variables(run.points.reshape(-1, space.n_stored))
    posterior = labelled_posterior(inventory, values, run.points.shape[:2])
    settings = json.loads(run.stats.attrs["inference_library_settings"])["settings"]
    attrs = {"sampling_time": run.seconds, "tuning_steps": settings["num_tune"]}
    posterior.attrs = make_attrs(attrs, inference_library=nutpie) | posterior.attrs
    idata = xr.DataTree.from_dict({"posterior": posterior, "sample_stats": run.stats})
    return with_data(idata, inventory)


def labelled_posterior(
    inventory: Inventory, values: dict[str, np.ndarray], shape: tuple[int, ...]
) -> xr.Dataset:
    """From each variable's ``values`` (chain × draw, ...). ``shape`` is (chains, draws)."""
    model, terms = inventory.model, reported_terms(inventory.design)
    named_dims = model.named_vars_to_dims | {n: [dimension(n)] for n in terms if terms[n]}
    coords = {"chain": np.arange(shape[0]), "draw": np.arange(shape[1])}
    posterior = xr.Dataset(coords=coords, attrs={"sample_dims": list(coords)})
    for name, array in values.items():
        dims = named_dims.get(name) or [None] * (array.ndim - 1)
        dims = [dim or f"{name}_dim_{j}" for j, dim in enumerate(dims)]
        posterior[name] = (("chain", "draw", *dims), array.reshape(*shape, *array.shape[1:]).copy())
        for dim, size in zip(dims, array.shape[1:], strict=True):
            posterior.coords[dim] = np.array(model.coords.get(dim) or range(size))
    return posterior


def with_data(idata: xr.DataTree, inventory: Inventory) -> xr.DataTree:
    """Add the model's data. Its own record dates from ``add_likelihood``, so that is made anew."""
    model = inventory.model
    coords, dims = coords_and_dims_for_inferencedata(model)
    constants = find_constants(model) | {RECORD: encode(inventory.record())}
    for group, arrays in ("constant_data", constants), ("observed_data", find_observations(model)):
        idata[group] = dict_to_dataset(arrays, coords=coords, dims=dims, sample_dims=[])
    return idata


def add_users_densities(idata: xr.DataTree, inventory: Inventory) -> None:
    """Keep the log densities that only the model can compute, for ``power_scaling``.

    A variable whose prior depends on other variables is a random effect, and is left out.
    """
    model = inventory.model
    free = [variable for variable in model.free_RVs if variable.name in idata["posterior"]]
    top = [
        v for v in inventory.own_free if set(model.free_RVs).isdisjoint(ancestors(v.owner.inputs))
    ]
    priors = {v.name: pm.logp(v, v, warn_rvs=False) for v in top}
    priors |= {potential.name: potential for potential in model.potentials}
    likelihoods = {
        v.name: pm.logp(v, model.rvs_to_values[v], warn_rvs=False)
        for v in model.observed_RVs
        if v.name not in inventory.likelihood_names
    }
    posterior = idata["posterior"].to_dataset()
    coords = {dim: posterior[dim].to_numpy() for dim in ("chain", "draw")}
    shape = [len(labels) for labels in coords.values()]
    for group, terms in (ADDED_PRIORS, priors), (ADDED_LIKELIHOODS, likelihoods):
        if not terms:
            continue
        draws = {v: posterior[v.name].to_numpy() for v in free}
        draws = {v: values.reshape(-1, *values.shape[2:]) for v, values in draws.items()}
        observed = {v: model.rvs_to_values[v] for v in model.observed_RVs}
        sums = graph_replace([term.sum() for term in terms.values()], observed, strict=False)
        totals = evaluate_batched(sums, draws)
        arrays = [(list(coords), total.reshape(shape).copy()) for total in totals]
        idata[group] = xr.Dataset(dict(zip(terms, arrays, strict=True)), coords)
