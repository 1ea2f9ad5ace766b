"""Evaluate a model's graphs in NumPy, since compiling one takes many seconds."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.model.transform.conditioning import remove_value_transforms

import pmjoint as pj
from pmjoint.design.reporting import TRIANGLES, as_matrix, reported_variables
from pmjoint.kernel.calls import NONE, pointwise
from pmjoint.kernel.plan import SAMPLED
from pmjoint.model.graphs import PYTHON
from pmjoint.sampling.pool import Pool
from pmjoint.sampling.target import Target
from pmjoint.sampling.vector import pooled_vector


def differences(function, x, step=1e-5):
    """The Jacobian, (output, input), by central differences."""
    steps = step * np.eye(len(x))
    return np.array([(function(x + h) - function(x - h)) / (2 * step) for h in steps]).T


def evaluate_model(model, values, outputs):
    """``outputs(model)`` at untransformed ``values`` of the free variables."""
    plain = remove_value_transforms(model)
    function = pytensor.function(
        plain.value_vars, outputs(plain), mode=PYTHON, on_unused_input="ignore"
    )
    return function(*(values[variable.name] for variable in plain.value_vars))


class Graph:
    """What the sampler sees, as functions of one flat vector of its coordinates, bar the effects."""

    def __init__(self, spec, data, effects="auto", likelihood=True):
        with pm.Model() as self.model:
            self.setup = pj.add_data(spec, data)
            self.parameters = pj.add_parameters(self.setup)
            if likelihood:
                pj.add_likelihood(self.setup, self.parameters, effects)
        self.design, requests = self.setup.design, self.parameters.requests
        if likelihood:
            self.target = Target(self.model)
            self.pool, self.planned = self.target.pool, self.target.built.planned
        else:
            self.pool = Pool(requests.table.rows, set(range(len(requests.table.rows))))
        self._vector = pooled_vector(self.design, requests, self.pool)
        coordinates = self.pool.coordinates
        self.inputs = [own.value for own in coordinates]
        self.ends = np.cumsum([len(own.start) for own in coordinates])
        self.start = np.concatenate([own.start for own in coordinates])
        self.jitter = np.concatenate([np.full(len(own.start), own.scale) for own in coordinates])
        self._functions = {}

    def point(self, seed=0):
        """About one posterior SD from the start."""
        noise = np.random.default_rng(seed).normal(size=self.ends[-1])
        return self.start + 0.7 * self.jitter * noise

    def _evaluate(self, key, make, x, **extra):
        if key not in self._functions:
            inputs = [*self.inputs, *(getattr(self.target, name) for name in extra)]
            self._functions[key] = pytensor.function(
                inputs, make(), mode=PYTHON, on_unused_input="ignore"
            )
        return self._functions[key](*np.split(x, self.ends[:-1]), *extra.values())

    def vector(self, x):
        return self._evaluate("vector", lambda: self._vector, x)

    def variates(self, x):
        """The values of the model's own free variables."""
        values = self._evaluate("values", lambda: self.pool.values, x)
        return {
            variate.name: self.pool.variates(variate.handles, values)[... if variate.terms else 0]
            for variate in self.parameters.variates
        }

    def named(self, x):
        """The reported variables, with whole matrices."""
        named = reported_variables(self.design, self.vector(x))
        for name in TRIANGLES if self.design.markers else ():
            named[name] = as_matrix(self.design, name, named.get(name, np.empty(0)))
        values = self._evaluate("values", lambda: self.pool.values, x)
        local = {name: v for name, v in self.variates(x).items() if name.endswith("_local")}
        return (
            named
            | local
            | {n: values[self.pool.at(h)] for n, h in self.parameters.requests.scales.items()}
        )

    def log_prior(self, x):
        return self._evaluate("prior", lambda: self.pool.logp, x)

    def log_density(self, x, effects=None):
        effects = NONE if effects is None else effects
        return self._evaluate("density", lambda: self.target.logp, x, effects=effects)

    def gradient(self, x, effects=None):
        """In the coordinates, then in any effects."""

        def make():
            return pt.grad(self.target.logp, [*self.inputs, self.target.effects])

        parts = self._evaluate("gradient", make, x, effects=NONE if effects is None else effects)
        return np.concatenate(parts, axis=None)

    def log_prior_of(self, coordinates, x):
        """The prior's density in other coordinates, which are a function of the named variables."""
        jacobian = differences(lambda x: np.hstack(coordinates(self.named(x))), x)
        return self.log_prior(x) - np.linalg.slogdet(jacobian)[1]

    def prior_gap(self, x):
        """The model's own log prior less the pool's, once it has reported the same parameters."""
        variates, reported = self.variates(x), reported_variables(self.design, self.vector(x))

        def outputs(model):
            named = model.replace_rvs_by_values([model[name] for name in reported])
            return [model.logp([model[name] for name in variates]), *named]

        effects = {"effects": np.zeros((len(self.setup.ids), self.design.n_effects))}
        logp, *named = evaluate_model(self.model, variates | effects, outputs)
        for name, value in zip(reported, named, strict=True):
            np.testing.assert_allclose(value, reported[name], 1e-8, 1e-12, err_msg=name)
        jacobian = differences(lambda x: np.hstack(list(self.variates(x).values())), x)
        return logp + np.linalg.slogdet(jacobian)[1] - self.log_prior(x)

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
