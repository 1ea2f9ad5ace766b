"""``add_likelihood``: the subjects' effects, their measurements and their outcomes."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pmjoint.arguments import choose
from pmjoint.components.associations import Association
from pmjoint.curves.survivors import selecting_causes
from pmjoint.design.model import Design
from pmjoint.design.reporting import reported_terms
from pmjoint.design.variables import vector_part
from pmjoint.errors import SpecError
from pmjoint.integration.modes import Whitening, whitening
from pmjoint.integration.planning import Method, make_plan
from pmjoint.integration.tails import adapted_plan
from pmjoint.kernel.calls import NONE
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import SAMPLED, Plan
from pmjoint.kernel.translate import site_columns
from pmjoint.kernel.units import likelihood_units, whole
from pmjoint.model.distributions import (
    EntrantEffects,
    Outcomes,
    Survival,
    outcomes_of,
    random_variable,
)
from pmjoint.model.entry import Selection
from pmjoint.model.graphs import Read, Tensor
from pmjoint.model.parameters import Parameters
from pmjoint.model.transforms import Whitened
from pmjoint.pilot.setup import Setup
from pmjoint.quadrature.effects import MOST_GRIDDED

EFFECTS, SURVIVAL = "effects", "survival"
_TAKEN = (EFFECTS, SURVIVAL, "chain", "draw", "subject", "outcome")


class _Needed(str):
    """PyMC looks each free variable's name up in a fit, and its KeyError shows that name's repr."""

    def __repr__(self) -> str:
        return f"{str(self)!r} (pmjoint.add_effects(fit) adds them to a fit)"


class Planned(NamedTuple):
    """How the kernel is to compute a model's likelihood."""

    likelihood: Likelihood
    plan: Plan
    may_switch: bool
    """Whether the user left it to the sampler how to treat the effects."""


def plan_likelihood(setup: Setup, effects: Method, has_terms: bool) -> Planned:
    choose("effects", effects, ["auto", "sampled", "integrated"])
    design, cohort, pilot = setup.design, setup.cohort, setup.pilot
    if effects == "integrated" and design.n_effects > MOST_GRIDDED and len(site_columns(design)):
        raise SpecError(
            f'effects="integrated" is for up to {MOST_GRIDDED} random effects, and this '
            f'model has {design.n_effects}. Use effects="auto".'
        )
    typical = np.zeros((len(cohort), len(design.slugs))) if has_terms else NONE
    likelihood = Likelihood(design, cohort, likelihood_units(design, cohort), typical)
    plan = make_plan(
        likelihood, pilot.centre, pilot.points, effects, 1, pilot.root, pilot.far_points
    )
    return Planned(likelihood, plan, effects == "auto")


def marker_variables(design: Design) -> list[str]:
    """The name of each marker's observed variable."""
    taken = {*_TAKEN, *reported_terms(design)}
    return [f"{m.slug}_observed" if m.slug in taken else m.slug for m in design.markers]


def add_terms(
    setup: Setup, marker_terms: Mapping[str, Tensor], hazard_terms: Mapping[object, Tensor]
) -> dict[str, Tensor]:
    """The user's own terms, as deterministics named ``{marker or cause}_added``."""
    design, names = setup.design, [marker.name for marker in setup.design.spec.markers]
    for name in marker_terms:
        choose("marker", name, names)
    terms = {names.index(name): term for name, term in marker_terms.items()}
    terms |= {len(names) + design.spec.cause_index(c): term for c, term in hazard_terms.items()}
    added = {}
    for index, term in terms.items():
        name = f"{design.slugs[index]}_added"
        is_misordered = hasattr(term, "keys") and list(term.keys()) != setup.ids.tolist()
        if is_misordered or pt.as_tensor_variable(term).ndim != 1:
            raise SpecError(
                f"The term {name!r} needs one value for each subject, in the order of setup.ids. For "
                "a Series by id, use series[setup.ids]."
            )
        term = pt.specify_shape(pt.as_tensor_variable(term).astype(float), len(setup.ids))
        added[name] = pm.Deterministic(name, term, dims="subject")
    return added


def offsets_of(setup: Setup, variables: Mapping[str, Tensor]) -> Tensor:
    """All the user's terms among ``variables``: (subject, marker or cause)."""
    zeros = pt.zeros(len(setup.ids))
    return pt.stack([variables.get(f"{slug}_added", zeros) for slug in setup.design.slugs], axis=1)


def add_variables(
    setup: Setup, parameters: Parameters, terms: dict[str, Tensor], orders: tuple[int, ...]
) -> None:
    """Add ``effects``, each marker and ``survival`` to the current model."""
    design, cohort, model = setup.design, setup.cohort, pm.modelcontext(None)
    read = {name: Read(name)(variable) for name, variable in {**parameters.read, **terms}.items()}
    in_hazards = _read_by_hazards(design, read)
    vector, offsets = _vector(design, in_hazards), offsets_of(setup, in_hazards)

    effects = pt.zeros((len(cohort), 0))
    if design.markers:
        factor = read["effect_chol"]
        if selecting_causes(design, cohort):
            selection = Selection(design, cohort, orders, setup.pilot.points)
            effects = random_variable(EntrantEffects(selection), vector, factor, offsets)
        else:
            mean = np.zeros(design.n_effects)
            effects = pm.MvNormal.dist(mean, chol=factor, size=len(cohort))
        transform = Whitened(partial(pilot_whitening, setup, orders))
        model.register_rv(
            effects, _Needed(EFFECTS), dims=("subject", "effect"), default_transform=transform
        )

    names = marker_variables(design)
    for name, marker, visits in zip(names, design.markers, cohort.visits, strict=True):
        coef, added = read[f"{marker.slug}_coef"], read.get(f"{marker.slug}_added")
        at, family = (visits.subject, visits.time), marker.spec.family
        curves = marker.own_curves(cohort, marker.states(cohort, coef, effects, added), *at)
        extras = {key: read[f"{marker.slug}_{key}"] for key in marker.extras}
        measured = family.variable(curves, extras, marker.trials(cohort, *at))
        model.add_coord(f"{name}_visit", range(len(visits.time)))
        model.register_rv(
            measured, name, observed=family.observed(visits.value), dims=(f"{name}_visit",)
        )

    outcomes = outcomes_of(cohort)
    model.add_coord("outcome", ["(time)", *design.spec.causes])
    if not any(hazard.links for hazard in design.hazards):
        effects = pt.zeros((len(cohort), design.n_effects))
    survival = random_variable(
        Survival(Outcomes(design, cohort, orders)), vector, effects, offsets, outcomes
    )
    model.register_rv(survival, SURVIVAL, observed=outcomes, dims=("subject", "outcome"))


def _read_by_hazards(design: Design, read: dict[str, Tensor]) -> dict[str, Tensor]:
    """Only these are to have an arrow to ``survival`` in the model's graph."""
    links = [link for hazard in design.hazards for link in hazard.links]
    curves = [link.marker.slug for link in links if isinstance(link.link, Association)]
    names = {f"{slug}_{kind}" for slug in curves for kind in ("coef", "added")} | {"masking_odds"}
    for hazard in design.hazards:
        names |= {f"{hazard.slug}_{kind}" for kind in ("coef", "association", "baseline", "added")}
    return {name: variable for name, variable in read.items() if name in names}


def _vector(design: Design, variables: dict[str, Tensor]) -> Tensor:
    parts = [
        vector_part(design, name, variables[name]) if name in variables else np.zeros(len(at))
        for name, at in design.slices.items()
        if len(at)
    ]
    return pt.specify_shape(pt.concatenate(parts), design.n_parameters)


def pilot_likelihood(setup: Setup, orders: tuple[int, ...]) -> tuple[Likelihood, Plan]:
    """Each subject's whole record, with sites at the pilot's estimate."""
    likelihood = Likelihood(setup.design, setup.cohort, whole(setup.design, setup.cohort))
    plan = adapted_plan(likelihood, orders, setup.pilot.parameters, SAMPLED)
    return likelihood, plan._replace(mixtures=None, corrections=None)


def pilot_whitening(setup: Setup, orders: tuple[int, ...]) -> Whitening:
    likelihood, plan = pilot_likelihood(setup, orders)
    return whitening(likelihood, likelihood.program(plan), setup.pilot.parameters)
