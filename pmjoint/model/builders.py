"""The data and the likelihood, and ``build_model``, which calls every builder in turn."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise

from pmjoint.arguments import choose
from pmjoint.data import JointData
from pmjoint.description import Description, describe_spec
from pmjoint.design.record import RECORD, cohort_arrays, encode
from pmjoint.errors import FitError, SpecError
from pmjoint.integration.planning import Method, make_plan, method_of
from pmjoint.kernel.likelihood import NONE, Likelihood
from pmjoint.kernel.translate import Plan
from pmjoint.kernel.units import likelihood_units
from pmjoint.model.ops import JointLikelihood
from pmjoint.model.parameters import Parameters, add_parameters
from pmjoint.model.pool import datum, double_precision
from pmjoint.pilot.setup import Setup, prepare
from pmjoint.spec import JointSpec

EFFECTS = "effects_raw"


class Planned(NamedTuple):
    """What made a model's program. It rides on the program's variable, for ``sample`` to check."""

    likelihood: Likelihood
    plan: Plan
    may_switch: bool
    """Whether the user left it to the sampler how to treat the effects."""


def build_model(spec: JointSpec, data: JointData, effects: Method = "auto") -> pm.Model:
    """A plain PyMC model of ``data``.

    ``effects`` says whether NUTS samples each subject's random effects, or quadrature integrates
    them out. Both give the same posterior; ``"auto"`` takes the faster one that is accurate.
    """
    with pm.Model(model=None) as model:
        setup = add_data(spec, data)
        add_likelihood(setup, add_parameters(setup), effects)
    return model


def add_data(spec: JointSpec, data: JointData) -> Setup:
    """Put the data in the current model, and return what the other ``add_*`` builders take."""
    return add_setup(prepare(spec, data))


def add_setup(setup: Setup) -> Setup:
    model = pm.modelcontext(None)
    if model.name:
        raise SpecError(
            "Build a joint model in a pm.Model with no name: a name renames its variables."
        )
    model.add_coord("subject", setup.ids.tolist())
    _add_constant("pmjoint_position", np.arange(len(setup.ids)), "subject")
    for name, array in cohort_arrays(setup.cohort).items():
        _add_constant(name, array)
    return setup


def _add_constant(name: str, values: np.ndarray, dims: str | None = None) -> None:
    """Data that ``pm.set_data`` refuses to swap, since the likelihood would not notice."""
    pm.modelcontext(None).register_data_var(
        pt.constant(values, name, dtype=values.dtype), dims=dims
    )


@double_precision()
def add_likelihood(
    setup: Setup,
    parameters: Parameters,
    effects: Method = "auto",
    *,
    marker_terms: Mapping[str, Any] | None = None,
    hazard_terms: Mapping[Any, Any] | None = None,
) -> None:
    """Add the likelihood, ``survival``, to the current model.

    ``marker_terms`` and ``hazard_terms`` add the user's own tensors to a marker's mean or a cause's
    log hazard: one value for each subject, in the order of ``setup.ids``.
    """
    choose("effects", effects, ["auto", "sampled", "integrated"])
    design, cohort, model = setup.design, setup.cohort, pm.modelcontext(None)
    added, offsets = _offsets(setup, marker_terms or {}, hazard_terms or {})
    typical = np.zeros((len(cohort), len(design.slugs))) if added else NONE
    likelihood = Likelihood(design, cohort, likelihood_units(design, cohort), typical)
    pilot = setup.pilot
    plan = make_plan(
        likelihood, pilot.parameters, pilot.points, effects, 1, pilot.root, pilot.far_points
    )
    reals, integers = (pytensor.shared(array, borrow=True) for array in likelihood.program(plan))
    reals.tag.planned = Planned(likelihood, plan, effects == "auto")

    whitened = datum(NONE)
    if method_of(plan) == "sampled" and design.n_effects:
        # Their density is part of the likelihood, because the whitening depends on the data.
        whitened = pm.CustomDist(
            EFFECTS, logp=pt.zeros_like, random=_refuse_to_draw, dims=("subject", "effect"),
            support_point=lambda variable, size: pt.zeros(size),
        )  # fmt: skip
    if added and likelihood.units.count > len(cohort):
        offsets = offsets[likelihood.units.subject]
    outcome = cohort.possible @ 2 ** np.arange(len(design.hazards))
    shapes = [",".join(f"d{j}_{k}" for k in range(v.ndim)) for j, v in enumerate(parameters.named)]
    pm.CustomDist(
        "survival", parameters.vector, whitened, offsets, reals, integers, datum(outcome, np.int32),
        *parameters.named, logp=_log_likelihood, random=_refuse_to_draw, dtype="int32",
        signature=f"(p),(i,q),(u,k),(r),(s),(n),({'),('.join(shapes)})->(n)",
        observed=pm.Data("outcome", outcome, dims="subject"), dims="subject",
    )  # fmt: skip

    sections = [*describe_spec(design.spec, priors=False).sections, *parameters.sections]
    record: dict[str, Any] = {
        "design": design.to_record(),
        "effects": method_of(plan),
        "added_terms": added,
    }
    record["orders"] = plan.accurate_orders
    record |= {"description": sections, "priors": parameters.stated_priors}
    record["limits"] = parameters.limits
    _add_constant(RECORD, encode(record))
    description = Description(sections)
    model.str_repr = lambda *args, **kwargs: repr(description)
    model._repr_html_ = description._repr_html_


def likelihood_input(model: pm.Model) -> Any:
    """The vector of parameters that the model's likelihood reads."""
    node = model["survival"].owner
    return node.op.dist_params(node)[0]


def effects_input(model: pm.Model) -> Any:
    """The whitened effects that the model's likelihood reads."""
    node = model["survival"].owner
    return node.op.dist_params(node)[1]


def program_inputs(model: pm.Model) -> list[Any]:
    """The shared variables that hold the likelihood's program: its reals, then its integers."""
    node = model["survival"].owner
    return list(node.op.dist_params(node)[3:5])


def _offsets(setup: Setup, marker_terms: Mapping, hazard_terms: Mapping) -> tuple[list[str], Any]:
    """The names of the added terms, and all of them as (subject, marker or cause)."""
    design, names = setup.design, [marker.name for marker in setup.design.spec.markers]
    for name in marker_terms:
        choose("marker", name, names)
    terms = {names.index(name): term for name, term in marker_terms.items()}
    terms |= {len(names) + design.spec.cause_index(c): term for c, term in hazard_terms.items()}
    if not terms:
        return [], datum(NONE)
    columns = [pt.zeros(len(setup.ids))] * len(design.slugs)
    for j, term in terms.items():
        term = pt.specify_shape(pt.as_tensor_variable(term).astype(float), len(setup.ids))
        columns[j] = pm.Deterministic(f"{design.slugs[j]}_added", term, dims="subject")
    return [f"{design.slugs[j]}_added" for j in terms], pt.stack(columns, axis=1)


_unchanged = CheckAndRaise(
    ValueError, "A joint model's outcomes cannot be swapped: build it again."
)


def _log_likelihood(value: Any, *inputs: Any) -> Any:
    """The named parameters come last, only so that it can tell when one was replaced."""
    used, outcome, named = inputs[:5], inputs[5], inputs[6:]
    sources = {v for v in ancestors([used[0]]) if not isinstance(v, Constant)}
    if any(sources.isdisjoint(ancestors([variable])) for variable in named):
        raise FitError(
            "A named parameter was replaced, as by pm.do, and the likelihood does not read its name. "
            "To hold a parameter at a value, give it a narrow prior."
        )
    return _unchanged(JointLikelihood()(*used)[0], pt.all(pt.eq(value, outcome)))


def _refuse_to_draw(*args: Any, **kwargs: Any) -> None:
    raise FitError(
        "PyMC cannot draw from a joint model's likelihood, because its graph conditions on the "
        "observed visits. Use pmjoint.simulate for prior and posterior predictive data."
    )
