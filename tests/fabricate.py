"""Fits whose draws are known values, made without sampling or compiling."""

import warnings

import numpy as np
import xarray as xr
from pymc.backends.arviz import find_constants, find_observations

import pmjoint as pj
from pmjoint.design.model import Design
from pmjoint.design.record import RECORD, decode
from pmjoint.design.reporting import reported_variables
from pmjoint.design.variables import move_baselines
from pmjoint.simulation.truth import given_parameters


def design_of(model):
    return Design.from_record(decode(model[RECORD].data)["design"])


def planned_of(model):
    return model[RECORD].tag.built.planned


def fit_at(spec, data, parameters, chains=1, draws=4):
    """A fit whose every draw is ``parameters``: the posterior's names, with baselines at zero.

    A list of such dicts is cycled through, draw by draw. There are no log-likelihood groups.
    """
    with warnings.catch_warnings():  # here the errors' size is known
        warnings.filterwarnings("ignore", "The visits cannot tell", pj.DataWarning)
        model = pj.build_model(spec, data)
    design = design_of(model)
    points = parameters if isinstance(parameters, list) else [parameters]
    vectors = np.array([move_baselines(design, given_parameters(design, p), 1) for p in points])
    return fit_of(model, np.resize(vectors, (chains, draws, design.n_parameters)))


def fit_of(model, vectors):
    """A fit of ``model`` with the likelihood's own parameters (chain, draw, parameter) as draws."""
    design = design_of(model)
    values = reported_variables(design, vectors)

    def dataset(arrays, **leading):
        named = {}
        for name, array in arrays.items():
            own = [f"{name}_dim_{j}" for j in range(np.ndim(array) - len(leading))]
            named[name] = ((*leading, *model.named_vars_to_dims.get(name, own)), array)
        used = {dim for dims, _ in named.values() for dim in dims}
        coords = {dim: np.array(labels) for dim, labels in model.coords.items() if dim in used}
        return xr.Dataset(named, leading | coords)

    shape = {"chain": np.arange(vectors.shape[0]), "draw": np.arange(vectors.shape[1])}
    groups = {
        "posterior": dataset(values, **shape).assign_attrs(sample_dims=["chain", "draw"]),
        "sample_stats": dataset({"diverging": np.zeros(vectors.shape[:2], bool)}, **shape),
        "constant_data": dataset(find_constants(model)),
        "observed_data": dataset(find_observations(model)),
    }
    return xr.DataTree.from_dict(groups)
