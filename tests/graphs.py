"""Evaluate a model's graph in NumPy, since compiling one takes many seconds."""

import numpy as np
import pymc as pm
import pytensor
from pytensor.graph.traversal import graph_inputs

import pmjoint as pj
from pmjoint.kernel.likelihood import pointwise
from pmjoint.kernel.translate import SAMPLED
from pmjoint.model.builders import EFFECTS
from pmjoint.model.pool import PYTHON


def differences(function, x, step=1e-5):
    """The Jacobian, (output, input), by central differences."""
    steps = step * np.eye(len(x))
    return np.array([(function(x + h) - function(x - h)) / (2 * step) for h in steps]).T


class Graph:
    """A model as functions of one flat vector of its unconstrained values, bar the effects."""

    def __init__(self, spec, data, effects="auto", likelihood=True):
        with pm.Model() as self.model:
            self.setup = pj.add_data(spec, data)
            self.parameters = pj.add_parameters(self.setup)
            if likelihood:
                pj.add_likelihood(self.setup, self.parameters, effects)
        self.design = self.setup.design
        self.priors = [v for v in self.model.free_RVs if v.name != EFFECTS]
        self.ends = np.cumsum([len(v.tag.start[0]) for v in self.priors])
        self.start = np.concatenate([v.tag.start[0] for v in self.priors])
        self._functions = {}

    def point(self, seed=0):
        """About one posterior SD from the start."""
        return self.start + 0.7 * self.jitter * np.random.default_rng(seed).normal(
            size=self.ends[-1]
        )

    @property
    def jitter(self):
        return np.concatenate([np.full(len(v.tag.start[0]), v.tag.start[1]) for v in self.priors])

    def evaluate(self, key, make, x, effects=None):
        inputs = [self.model.rvs_to_values[v] for v in self.priors]
        inputs += [] if effects is None else [self.model.rvs_to_values[self.model[EFFECTS]]]
        if key not in self._functions:
            self._functions[key] = pytensor.function(
                inputs, make(), mode=PYTHON, on_unused_input="ignore"
            )
        extra = [] if effects is None else [effects]
        return self._functions[key](*np.split(x, self.ends[:-1]), *extra)

    def named(self, x):
        variables = [*self.model.deterministics, *self.priors]
        values = self.evaluate("named", lambda: self.model.replace_rvs_by_values(variables), x)
        return {variable.name: value for variable, value in zip(variables, values, strict=True)}

    def vector(self, x):
        outputs = [self.parameters.vector]
        return self.evaluate("vector", lambda: self.model.replace_rvs_by_values(outputs), x)[0]

    def log_prior(self, x):
        return self.evaluate("prior", lambda: self.model.logp(self.priors), x)

    def log_density(self, x, effects=None):
        return self.evaluate("density", self.model.logp, x, effects)

    def log_prior_of(self, coordinates, x):
        """The prior's density in other coordinates, which are a function of the named variables."""
        jacobian = differences(lambda x: np.hstack(coordinates(self.named(x))), x)
        return self.log_prior(x) - np.linalg.slogdet(jacobian)[1]

    @property
    def planned(self):
        tags = (variable.tag for variable in graph_inputs([self.model["survival"]]))
        return next(tag.planned for tag in tags if hasattr(tag, "planned"))

    def unwhiten(self, x, whitened):
        """Each subject's effects, and the log Jacobian of that affine map."""
        (likelihood, plan, _), vector = self.planned, self.vector(x)
        assert (plan.levels[: len(whitened)] == SAMPLED).all()
        program = likelihood.program(plan)

        def effects(e):
            return pointwise(program, likelihood.units.count, vector, e).effects

        b = effects(whitened)
        jacobian = np.stack([effects(whitened + e) - b for e in np.eye(b.shape[1])], axis=-1)
        return b, np.linalg.slogdet(jacobian)[1]
