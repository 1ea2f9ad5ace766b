"""Hazards that share a pass over the nodes, and lattices whose errors cancel."""

import copy

import numpy as np
import pytest
from scipy import integrate, stats

import pmjoint as pj
from pmjoint.kernel.calls import gradient, pointwise
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.program import read
from pmjoint.kernel.units import likelihood_units
from pmjoint.pilot.setup import prepare
from pmjoint.quadrature.effects import effect_rule, staggered_rule
from tests.study import spec_of, study


@pytest.mark.parametrize(
    ("trajectory", "association"),
    [
        (pj.Linear(random=0), pj.Value("y", by="dose")),
        (pj.Polynomial(2, random=1), pj.Slope("y")),
        (pj.Spline(2, random=0), pj.Value("y", lag=1)),
    ],
    ids=repr,
)
def test_sharing_a_pass_changes_no_value_and_no_gradient(trajectory, association):
    setup = prepare(spec_of(trajectory, pj.Weibull(), association), study(delayed=True).data())
    likelihood = Likelihood(
        setup.design, setup.cohort, likelihood_units(setup.design, setup.cohort)
    )
    point, count = setup.pilot.points[0], likelihood.units.count
    shared = likelihood.program(likelihood.sited((6, 6, 1), setup.pilot.parameters, 2))
    apart = copy.deepcopy(shared)
    follows = read(apart[0].buffers).terms["follows"]
    assert follows.mean() > 0.3
    follows[:] = 0
    for part in 0, 1:
        ours, plain = (pointwise(program, count, point)[part] for program in (shared, apart))
        np.testing.assert_allclose(ours, plain, 1e-9, 1e-9)
    np.testing.assert_allclose(gradient(shared, point)[1], gradient(apart, point)[1], 1e-8, 1e-8)


@pytest.mark.parametrize("q", [1, 2, 3])
def test_staggered_errors_cancel_where_one_rules_add_up(q):
    direction = np.arange(1, q + 1) / np.linalg.norm(np.arange(1, q + 1))

    def survival(x):
        return np.exp(-np.exp(6 * x - 2))

    def error(rule):
        return np.exp(rule[:, -1]) @ survival(rule[:, :-1] @ direction) - exact

    exact = integrate.quad(lambda x: stats.norm.pdf(x) * survival(x), -9, 3)[0]
    staggered = np.mean([error(staggered_rule(q, 0, turn)) for turn in range(64)])
    assert abs(staggered) < min(0.002, abs(error(effect_rule(q, 1))))
