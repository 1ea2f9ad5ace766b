"""What NUTS samples: the model's posterior, rewritten for speed.

pmjoint's own free variables are replaced by the pool. On the *kernel* route ``effects``, the markers
and ``survival`` are then replaced by the kernel. On the *general* route they stay as they are, and
the effects are whitened. All that the user added stays as it is on both.
"""

from functools import cached_property
from typing import Literal

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_fn
from pymc.model.transform.conditioning import remove_value_transforms
from pytensor.graph import graph_replace
from pytensor.graph.traversal import ancestors

from pmjoint.design.reporting import reported_variables
from pmjoint.design.variables import vector_part
from pmjoint.errors import FitError
from pmjoint.kernel.calls import NONE
from pmjoint.kernel.program import Program
from pmjoint.model.built import Inventory
from pmjoint.model.graphs import Tensor, evaluate_batched
from pmjoint.model.likelihood import EFFECTS, offsets_of
from pmjoint.model.variates import Variate
from pmjoint.sampling.general import effects_from
from pmjoint.sampling.ops import JointLikelihood, lower_inverse
from pmjoint.sampling.pool import Coordinates, Pool, datum
from pmjoint.sampling.vector import pooled_vector

Route = Literal["kernel", "general"]
Point = dict[str, np.ndarray]
"""Values (draw, ...) of the coordinates, by name."""

MOST_WHITENED = 1_500


class Target:
    """``logp`` is a function of the ``coordinates``, the whitened ``effects`` and shared data.

    The first ``n_whitened`` coordinates have a mode. The rest are scales of the user's, and other
    variables that priors depend on, at whose mode a hierarchical model may collapse.
    On the kernel route it is the sum over the parts of ``program``, and ``part_inputs`` hold one
    part: its two buffers, and its share of the priors and all else. They start with the first.
    """

    def __init__(self, model: pm.Model, route: Route | None = None) -> None:
        self.public = inventory = Inventory(model)
        inventory.check()
        self.built, self.design = inventory.built, inventory.design
        self.route = route or ("general" if inventory.reads_effects else "kernel")
        self.keeps_effects = inventory.reads_effects
        self.pool = Pool(inventory.table.rows, self._handles_with_priors())
        self.effects = pt.matrix("whitened effects")
        self.vector = pooled_vector(self.design, self.built.parameters.requests, self.pool)
        self.coordinates, self.n_whitened = self.pool.coordinates, len(self.pool.coordinates)
        self.drawn_effects: Tensor | None = None
        self.program: Program = []
        self.part_inputs: list[Tensor] = []
        self._terms: dict[str, Tensor] = {}
        self._own: dict[str, Tensor] = {}
        self.logp = self.pool.logp
        if self.route == "general" or not self._is_as_built():
            self._add_graph()
        if inventory.fixed:
            self._refuse_impossible()
        if self.route == "kernel":
            self._add_kernel()

    def _handles_with_priors(self) -> set[int]:
        """A variable that ``pm.do`` has cut off keeps its prior, unless that is improper."""
        inventory = self.public
        return {
            handle
            for variate in inventory.variates
            for handle in variate.handles
            if variate in inventory.in_use
            or "Flat" not in inventory.table.rows[handle].prior.distribution
        }

    def _is_as_built(self) -> bool:
        return not (self.public.changed or self.public.own or self.built.added_terms)

    def _add_kernel(self) -> None:
        likelihood, plan, _ = self.built.planned
        self.program = likelihood.program(plan)
        buffers = [pytensor.shared(array, borrow=True) for array in self.program[0].buffers]
        share = datum(1 / len(self.program))
        self.part_inputs = [*buffers, share]
        offsets = datum(NONE)
        if self._terms:
            offsets = offsets_of(self.built.setup, self._terms)
            if likelihood.units.count > len(likelihood.cohort):
                offsets = offsets[likelihood.units.subject]
        density = JointLikelihood()(self.vector, self.effects, offsets, *buffers)[0]
        self.logp = share * self.logp + density

    @cached_property
    def _plain(self) -> Inventory:
        """A copy of the model in which pmjoint's variables have no transforms."""
        names = [variate.name for variate in self.public.variates]
        names += [EFFECTS] if self.design.markers else []
        model = self.public.model
        initial = model.rvs_to_initial_values
        # PyMC refuses to copy a model that has initial values.
        model.rvs_to_initial_values = dict.fromkeys(initial)
        try:
            return Inventory(remove_value_transforms(model, [model[name] for name in names]))
        finally:
            model.rvs_to_initial_values = initial

    def _variate(self, variate: Variate, values: Tensor | np.ndarray) -> Tensor | np.ndarray:
        variates = self.pool.variates(variate.handles, values)
        return variates if variate.terms else variates[..., 0]

    def _pooled(self, graphs: list[Tensor], effects: Tensor | None = None) -> list[Tensor]:
        """Graphs of ``_plain``'s value variables, as functions of the pool instead."""
        model = self._plain.model
        given = {
            variate.name: self._variate(variate, self.pool.values)
            for variate in self._plain.variates
        }
        given |= {} if effects is None else {EFFECTS: effects}
        values = {model.rvs_to_values[model[name]]: tensor for name, tensor in given.items()}
        fitted = {value: value.type.filter_variable(tensor) for value, tensor in values.items()}
        return graph_replace(graphs, fitted, strict=False)

    def _add_graph(self) -> None:
        inventory, model = self._plain, self._plain.model
        self._add_own_coordinates()
        values = model.replace_rvs_by_values(list(inventory.read.values()))
        read = dict(zip(inventory.read, self._pooled(values), strict=True))
        self._terms = {name: read[name] for name in self.built.added_terms}
        for name in self.public.changed:
            self.vector = self.vector[self._positions(name)].set(self._part(name, read[name]))

        effects, densities = None, [v for v in inventory.own if v not in model.deterministics]
        if self.route == "general":
            densities += inventory.likelihood
        if self.route == "general" and self.design.markers:
            setup, orders = self.built.setup, self.built.planned.plan.accurate_orders
            effects, log_jacobian = effects_from(
                self.effects, self.vector, self._terms, setup, orders
            )
            self.logp += log_jacobian
            self.drawn_effects = effects
        if densities:
            self.logp += self._pooled([model.logp(densities)], effects)[0]

        names = [v.name for v in inventory.own if v in model.free_RVs + model.deterministics]
        names += [
            v.name for v in model.deterministics if v.name in self.built.parameters.requests.scales
        ]
        names += [EFFECTS] if self.keeps_effects else []
        values = model.replace_rvs_by_values([model[name] for name in names])
        self._own = dict(zip(names, self._pooled(values, effects), strict=True)) | self._terms

    def _add_own_coordinates(self) -> None:
        model, free = self._plain.model, self._plain.own_free
        if not free:
            return
        starts = make_initial_point_fn(model=self.public.model, jitter_rvs=set())(0)
        parents = set(ancestors([i for variable in free for i in variable.owner.inputs]))
        whitened: list[Coordinates] = []
        held: list[Coordinates] = []
        for variable in free:
            value, is_constrained = model.rvs_to_values[variable], model.rvs_to_transforms[variable]
            own = Coordinates(value, np.array(starts[value.name], float), 0.1, bool(is_constrained))
            (held if is_constrained or variable in parents else whitened).append(own)
        if sum(own.start.size for own in [*self.coordinates, *whitened]) <= MOST_WHITENED:
            self.n_whitened += len(whitened)
        self.coordinates = [*self.coordinates, *whitened, *held]

    def _positions(self, name: str) -> np.ndarray:
        return self.design.slices["precision" if name == "effect_chol" else name]

    def _part(self, name: str, variable: Tensor) -> Tensor:
        if name == "effect_chol":
            return lower_inverse(variable).ravel()
        return vector_part(self.design, name, variable)

    def _refuse_impossible(self) -> None:
        """Held values that are no rate, SD or correlation do not come back from the vector."""
        start = {own.value.name: own.start[None] for own in self.coordinates}
        held = {name: self.public.model[name].eval() for name in self.public.fixed}
        try:
            with np.errstate(all="ignore"):
                found = reported_variables(self.design, self.parameters(start)[0])
        except np.linalg.LinAlgError:
            found = {name: np.array(np.nan) for name in held if name.startswith("effect_")}
        for name, value in held.items():
            if not np.allclose(found.get(name, value), value, 1e-5, 1e-12):
                raise FitError(
                    f"{name!r} cannot be held at {value}. Rates, shapes and SDs are above 0, and "
                    "correlations make a valid matrix."
                )

    def _evaluate(self, graphs: list[Tensor], point: Point) -> list[np.ndarray]:
        inputs = [*(own.value for own in self.coordinates), self.effects]
        return evaluate_batched(graphs, {v: point[v.name] for v in inputs if v.name in point})

    def parameters(self, point: Point) -> np.ndarray:
        """The likelihood's vector: (draw, parameter)."""
        return self._evaluate([self.vector], point)[0]

    def variables(self, point: Point) -> dict[str, np.ndarray]:
        """All that a fit's posterior holds, each (draw, ...).

        The reported variables come from the vector, so they are what the likelihood saw.
        """
        own = self._own
        if self.effects.name not in point:
            own = {name: v for name, v in own.items() if self.effects not in set(ancestors([v]))}
        vector, values, *theirs = self._evaluate(
            [self.vector, self.pool.values, *own.values()], point
        )
        found = reported_variables(self.design, vector)
        free = {variate.name: variate for variate in self.public.variates}
        for name, handle in self.built.parameters.requests.scales.items():
            if name in free:
                found[name] = values[:, self.pool.at(handle)]
        rest = {name: self._variate(variate, values) for name, variate in free.items()}
        rest |= dict(zip(own, theirs, strict=True))
        found |= {name: array for name, array in rest.items() if name not in found}
        return {name: array for name, array in found.items() if name not in self.public.fixed}
