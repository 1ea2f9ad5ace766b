"""What the builders put in a model, and what the user has done to it since."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from pymc.printing import str_for_dist, str_for_potential_or_deterministic
from pytensor.graph.traversal import ancestors

from pmjoint.components.base import to_record
from pmjoint.description import Description, describe_spec
from pmjoint.design.record import RECORD
from pmjoint.design.reporting import reported_terms
from pmjoint.errors import FitError
from pmjoint.integration.planning import method_of
from pmjoint.model.graphs import Tensor, reads_of, sources_of
from pmjoint.model.likelihood import EFFECTS, SURVIVAL, Planned, marker_variables
from pmjoint.model.parameters import Parameters
from pmjoint.model.quantities import NO_LIMIT
from pmjoint.model.variates import Variate
from pmjoint.pilot.setup import Setup


class Built(NamedTuple):
    """It rides on the model's record, and so survives ``copy`` and ``pm.do``."""

    setup: Setup
    parameters: Parameters
    planned: Planned
    added_terms: list[str]
    observed: dict[str, np.ndarray]


class Inventory:
    """A joint model's variables, as pmjoint's or the user's."""

    def __init__(self, model: pm.Model, built: Built | None = None) -> None:
        self.model, self.built = model, built or model[RECORD].tag.built
        self.design = self.built.setup.design
        self.table = self.built.parameters.requests.table
        self.likelihood_names = [*marker_variables(self.design), SURVIVAL]
        self.likelihood_names += [EFFECTS] if self.design.markers else []

    @cached_property
    def likelihood(self) -> list[Tensor]:
        """``effects``, the markers and ``survival``, as far as they are still random variables."""
        return [v for v in self.model.basic_RVs if v.name in self.likelihood_names]

    @cached_property
    def read(self) -> dict[str, Tensor]:
        """The tensors that the likelihood takes for each parameter and added term."""
        return reads_of(self.likelihood)

    @cached_property
    def variates(self) -> list[Variate]:
        """pmjoint's free variables that are still free."""
        free = {variable.name for variable in self.model.free_RVs}
        return [variate for variate in self.built.parameters.variates if variate.name in free]

    @cached_property
    def own(self) -> list[Tensor]:
        """The user's random variables, potentials and deterministics."""
        model, requests = self.model, self.built.parameters.requests
        ours = {*self.likelihood_names, *(variate.name for variate in self.variates)}
        derived = {*reported_terms(self.design), *requests.scales, *self.built.added_terms}
        deterministics = [v for v in model.deterministics if v.name not in ours | derived]
        return (
            [v for v in model.basic_RVs if v.name not in ours] + model.potentials + deterministics
        )

    @property
    def own_free(self) -> list[Tensor]:
        return [variable for variable in self.own if variable in self.model.free_RVs]

    @cached_property
    def _needed(self) -> set[Tensor]:
        return set(ancestors([*self.likelihood, *self.own]))

    @cached_property
    def in_use(self) -> list[Variate]:
        """The ``variates`` that something reads. ``pm.do`` cuts off those above its target."""
        return [variate for variate in self.variates if self.model[variate.name] in self._needed]

    @cached_property
    def fixed(self) -> list[str]:
        """The reported variables that are held at numbers."""
        names = [*reported_terms(self.design), *self.built.parameters.requests.scales]
        return [variable.name for variable in self.model.data_vars if variable.name in names]

    @cached_property
    def reads_effects(self) -> bool:
        """Whether anything of the user's depends on the effects."""
        observed = [v for v in self.model.observed_RVs if v.name in self.likelihood_names]
        return any(v.name == EFFECTS for v in ancestors(self.own, blockers=observed))

    @cached_property
    def changed(self) -> list[str]:
        """The parameters that the likelihood does not take as pmjoint's priors alone define them."""
        parameters = self.built.parameters
        ours = {variate.name for variate in self.variates} | {*reported_terms(self.design)}
        ours |= {*parameters.requests.scales}
        # An intervention that reads its own target leaves that in place, and adds "do_{target}".
        ours -= {*parameters.given, *(v.name.removeprefix("do_") for v in self.own)}
        return [
            name
            for name, original in parameters.read.items()
            if not sources_of(original) == sources_of(self.read[name]) <= ours - {*self.fixed}
        ]

    def check(self) -> None:
        """Refuse changes after which the fit would not describe what was fitted."""
        model = self.model
        for name, values in self.built.observed.items():
            found = getattr(model.rvs_to_values.get(model[name]), "data", ())
            if not np.array_equal(found, values):
                raise FitError(
                    f"The data of {name!r} were changed or removed. Build the model again."
                )
        if self.design.markers and model[EFFECTS] not in model.free_RVs:
            raise FitError("The effects were replaced, so pmjoint cannot sample. Use pm.sample.")
        common = self.built.parameters.requests.with_common
        if tied := [name for name in self.fixed if name.removesuffix("_star") in common]:
            raise FitError(
                f"{tied[0]!r} has a term that is common to the causes, so it cannot be held alone. "
                "Drop common= from the spec, and hold it in each cause."
            )
        likelihood = set(ancestors(self.likelihood))
        if idle := [name for name in self.fixed if model[name] not in likelihood]:
            raise FitError(
                f"{idle[0]!r} is held at a value, but the likelihood does not read it: it follows "
                "from other parameters. Hold those instead."
            )

    def describe(self) -> Description:
        handles = {handle for variate in self.in_use for handle in variate.handles}
        sections = describe_spec(self.design.spec, priors=False).sections
        for title, lines in self.built.parameters.requests.sections:
            if rows := [(line.label, line.text) for line in lines if line.handle in handles]:
                sections.append((title, rows))
        if rows := self._own_lines():
            sections.append(("Your own variables", rows))
        return Description(sections)

    def _own_lines(self) -> list[tuple[str, str]]:
        model, named, rows = self.model, set(self.model.named_vars.values()), []
        replaced = [model[name] for name in (*self.built.parameters.given, *self.built.added_terms)]
        for variable in dict.fromkeys([*self.own, *replaced, *map(model.__getitem__, self.fixed)]):
            if variable in model.data_vars:
                text = f"is held at {np.array2string(variable.eval(), precision=4)}"
            elif variable in model.basic_RVs:
                text = str_for_dist(variable, named_vars=named)
                text += ", observed" if variable in model.observed_RVs else ""
            else:
                kind = "Potential" if variable in model.potentials else "Deterministic"
                text = str_for_potential_or_deterministic(
                    variable, dist_name=kind, named_vars=named
                )
            rows.append((variable.name, text.removeprefix(f"{variable.name} ")))
        return rows

    def record(self) -> dict[str, Any]:
        """What a fit needs in order to describe itself."""
        plan, priors, limits = self.built.planned.plan, [], []
        for variate in self.in_use:
            for index, handle in enumerate(variate.handles):
                row = self.table.rows[handle]
                # Power scaling leaves out a term whose scale is estimated, like a random effect.
                if row.shrinking is None:
                    stated = to_record(row.stated or row.prior)
                    priors.append([row.group, stated, variate.name, index, 0.0, 1.0, 1.0])
                if row.limit < NO_LIMIT:
                    limits.append([f"{row.group}[{row.label}]", variate.name, index, row.limit])
        return {
            "design": self.design.to_record(),
            "effects": method_of(plan),
            "added_terms": self.built.added_terms,
            "orders": plan.accurate_orders,
            "description": self.describe().sections,
            "priors": priors,
            "limits": limits,
            "auxiliary": [v.name for v in self.built.parameters.variates if not v.is_reported],
        }
