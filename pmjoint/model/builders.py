"""The builders that add the data and the likelihood, and ``build_model``, which calls them all."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pmjoint.data import JointData
from pmjoint.design.record import RECORD, cohort_arrays, encode
from pmjoint.errors import SpecError
from pmjoint.integration.planning import Method
from pmjoint.model.built import Built, Inventory
from pmjoint.model.graphs import Tensor, double_precision
from pmjoint.model.likelihood import (
    SURVIVAL,
    add_terms,
    add_variables,
    marker_variables,
    plan_likelihood,
)
from pmjoint.model.parameters import Parameters, add_dimensions, add_parameters
from pmjoint.parallel import using
from pmjoint.pilot.setup import Setup, prepare
from pmjoint.spec import JointSpec


def build_model(
    spec: JointSpec, data: JointData, effects: Method = "auto", *, cores: int | None = None
) -> pm.Model:
    """A plain PyMC model of ``data``.

    ``effects`` asks ``sample`` to sample each subject's random effects, or to integrate them out by
    quadrature. Both give the same posterior; ``"auto"`` takes the faster one that is accurate.
    By default it works on all the ``cores`` that the process may use.
    """
    with using(cores), pm.Model(model=None) as model:
        setup = add_data(spec, data)
        add_likelihood(setup, add_parameters(setup), effects)
    return model


@using(None)
def add_data(spec: JointSpec, data: JointData) -> Setup:
    """Put the data in the current model, and return what the other ``add_*`` builders take.

    It also adds the dims ``subject``, ``effect`` and ``{parameter}_term``, for your own variables.
    """
    return add_setup(prepare(spec, data))


def add_setup(setup: Setup) -> Setup:
    model = pm.modelcontext(None)
    if model.name:
        raise SpecError(
            "Build a joint model in a pm.Model with no name: a name renames its variables."
        )
    model.add_coord("subject", setup.ids.tolist())
    add_dimensions(setup)
    _add_constant("pmjoint_position", np.arange(len(setup.ids)), "subject")
    for name, array in cohort_arrays(setup.cohort).items():
        _add_constant(name, array)
    return setup


def _add_constant(name: str, values: np.ndarray, dims: str | None = None) -> Tensor:
    """Data that ``pm.set_data`` refuses to swap, since the likelihood would not notice."""
    constant = pt.constant(values, name, dtype=values.dtype)
    pm.modelcontext(None).register_data_var(constant, dims=dims)
    return constant


@using(None)
@double_precision()
def add_likelihood(
    setup: Setup,
    parameters: Parameters,
    effects: Method = "auto",
    *,
    marker_terms: Mapping[str, Tensor] | None = None,
    hazard_terms: Mapping[object, Tensor] | None = None,
) -> None:
    """Add ``effects``, an observed variable for each marker, and ``survival`` to the current model.

    ``marker_terms`` and ``hazard_terms`` add the user's own tensors to a marker's mean or a cause's
    log hazard: one value for each subject, in the order of ``setup.ids``.
    """
    model = pm.modelcontext(None)
    terms = add_terms(setup, marker_terms or {}, hazard_terms or {})
    planned = plan_likelihood(setup, effects, bool(terms))
    add_variables(setup, parameters, terms, planned.plan.accurate_orders)
    names = [*marker_variables(setup.design), SURVIVAL]
    observed = {name: model.rvs_to_values[model[name]].data for name in names}
    built = Built(setup, parameters, planned, list(terms), observed)
    _add_constant(RECORD, encode(Inventory(model, built).record())).tag.built = built
    model._repr_html_ = partial(_html, model)


def _html(model: pm.Model) -> str:
    return Inventory(model).describe()._repr_html_()
