"""The whole log density of the PyMC model, and its gradient."""

from functools import cache

import numpy as np
import pymc as pm
import pytest
from pytensor.graph.traversal import ancestors
from scipy import stats

import pmjoint as pj
from pmjoint import Prior
from pmjoint.kernel.calls import NONE
from pmjoint.model.graphs import PYTHON
from pmjoint.sampling.ops import JointLikelihood
from pmjoint.sampling.target import Target
from tests.graphs import Graph
from tests.oracle import Oracle
from tests.study import CUTS, study

N = 24
NORMAL, RATE = Prior("Normal", mu=0.2, sigma=3), Prior("Gamma", alpha=0.5, beta=2)
LINKS = {"a": pj.SharedEffects("y"), "b": pj.Value("y"), "c": pj.Slope("y")}
BASELINES = {"a": pj.Piecewise(cuts=CUTS), "b": pj.Exponential(), "c": pj.Exponential()}
SPEC = pj.JointSpec(
    [pj.Marker("y", pj.Linear(), "age", priors={"coef": NORMAL, "sigma": RATE})],
    [
        pj.Hazard(c, BASELINES[c], "age", link, priors={"coef": NORMAL, "association": NORMAL})
        for c, link in LINKS.items()
    ],
    pj.LKJ(3, priors={"sd": Prior("HalfNormal", sigma=2)}),
)
for cause, baseline in BASELINES.items():
    SPEC = SPEC.with_hazard(cause, baseline=baseline.replace(priors={"rate": RATE}))
ENTRIES = ["none", "conditional", "from_entry"]


def coordinates(named):
    real = [named["y_coef"], *(named[f"{c}_{n}"] for c in LINKS for n in ("coef", "association"))]
    positive = [named["y_sigma"], *(named[f"{c}_baseline"] for c in LINKS)]
    return np.hstack(real), np.hstack(positive), named["effect_sd"], named["effect_corr"][1, 0]


def log_prior(named):
    real, positive, sds, corr = coordinates(named)
    return (
        stats.norm(0.2, 3).logpdf(real).sum()
        + stats.gamma(0.5, scale=1 / 2).logpdf(positive).sum()
        + stats.halfnorm(scale=2).logpdf(sds).sum()
        + stats.beta(3, 3, loc=-1, scale=2).logpdf(corr)
    )


@cache
def case(effects, entry):
    tables = study(delayed=entry != "none", n=N)
    spec = SPEC if entry == "none" else SPEC.replace(entry=entry)
    whitened = np.random.default_rng(1).normal(size=(N, 2)) if effects == "sampled" else None
    return Graph(spec, tables.data(), effects), tables, whitened


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("effects", ["sampled", "integrated"])
def test_the_log_density_matches_the_oracle(effects, entry):
    graph, tables, whitened = case(effects, entry)
    x = graph.point()
    truth = Oracle(graph.design.spec, tables, graph.named(x))
    if whitened is None:
        expected = sum(map(truth.joint, range(N)))
    else:
        b, jacobian = graph.unwhiten(x, whitened)
        expected = sum(truth.complete(i, b[[i]]).item() - truth.log_entry(i) for i in range(N))
        expected += jacobian.sum()
    log_jacobian = graph.log_prior(x) - graph.log_prior_of(coordinates, x)
    expected += log_prior(graph.named(x)) + log_jacobian
    # Each integral over a subject's effects aims at an error of 3e-4.
    each = 1e-6 if effects == "sampled" and entry != "conditional" else 3e-4
    assert graph.log_density(x, whitened) == pytest.approx(expected, abs=N * each)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("effects", ["sampled", "integrated"])
def test_the_gradient_matches_finite_differences(effects, entry):
    graph, _, whitened = case(effects, entry)
    x, rng = graph.point(), np.random.default_rng(2)
    gradient = graph.gradient(x, whitened)

    def density(change):
        moved = None if whitened is None else whitened + change[len(x) :].reshape(N, 2)
        return graph.log_density(x + change[: len(x)], moved)

    steps = list(np.eye(len(gradient))[: len(x)] * graph.jitter[:, None])
    steps += [rng.normal(size=len(gradient)) / 10]
    expected = [(density(1e-4 * step) - density(-1e-4 * step)) / 2e-4 for step in steps]
    # An integrated gradient is a quadrature of the score, not the derivative of a quadrature.
    exact = effects == "sampled" and entry != "conditional"
    np.testing.assert_allclose(steps @ gradient, expected, 0, 1e-6 if exact else N * 3e-4)


@pytest.mark.parametrize("entry", ["none", "conditional"])
def test_added_terms_act_like_covariates(entry):
    tables = study(delayed=entry != "none", n=N)
    age = tables.subjects["age"].to_numpy()
    with pm.Model() as model:
        setup = pj.add_data(SPEC, tables.data())
        parameters, shift = pj.add_parameters(setup), pm.Flat("shift", shape=2)
        terms = {
            "marker_terms": {"y": shift[0] * age},
            "hazard_terms": {"b": shift[1] * (age - age.mean())},
        }
        pj.add_likelihood(setup, parameters, "integrated", **terms)
    target = Target(model)
    point, at = setup.pilot.parameters, setup.design.slices
    moved = point.copy()
    moved[[at["y_coef"][-1], at["b_coef"][0]]] += [0.003, -0.02]
    (node,) = (n for n in applys(target.logp) if isinstance(n.op, JointLikelihood))

    def at_values(point, shift):
        density = node.op(point, NONE, *node.inputs[2:])[0]
        return density.eval({target.coordinates[-1].value: shift}, mode=PYTHON)

    assert at_values(point, [0.003, -0.02]) == pytest.approx(at_values(moved, [0, 0]), abs=1e-8)
    assert abs(at_values(moved, [0, 0]) - at_values(point, [0, 0])) > 1e-3


def applys(output):
    return {variable.owner for variable in ancestors([output]) if variable.owner}


def test_too_many_effects_cannot_be_integrated():
    with pytest.raises(pj.SpecError, match="up to 3 random effects"):
        spec = SPEC.with_marker("y", trajectory=pj.Polynomial(3))
        pj.build_model(spec, study().data(), "integrated")
