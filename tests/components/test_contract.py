"""What every trajectory, baseline, association and covariance must do, a user's own included."""

import json
from functools import cache
from itertools import zip_longest

import numpy as np
import pytest
from scipy import integrate

import pmjoint as pj
from pmjoint.components.associations import Link
from pmjoint.components.base import REGISTRY, from_record, to_record
from pmjoint.components.covariances import Covariance
from pmjoint.components.trajectories import Curve
from pmjoint.design.variables import move_baselines, named_variables
from pmjoint.posterior.fit import Fit
from tests import oracle
from tests.components.examples import ASSOCIATIONS, BASELINES, COVARIANCES, TRAJECTORIES
from tests.fabricate import fit_of
from tests.graphs import Graph
from tests.study import spec_of, study

# One model holds an example of each kind, since building models takes most of the time.
SPECS = [
    spec_of(trajectory, baseline, link, markers=[pj.Marker("w", pj.Intercept())], covariance=c)
    if c
    else spec_of(trajectory, baseline, link)
    for trajectory, baseline, link, c in zip_longest(
        TRAJECTORIES, BASELINES, ASSOCIATIONS, COVARIANCES
    )
]


def parts(spec):
    hazard = spec.hazards[0]
    return spec.markers[0].trajectory, hazard.baseline, *hazard.links, spec.covariance


every_example = pytest.mark.parametrize(
    "spec", SPECS, ids=lambda spec: "-".join(map(oracle.kind, parts(spec)))
)


@cache
def graph_of(spec):
    return Graph(spec, study().data(), "sampled")


def test_every_built_in_component_has_an_example():
    bases = (pj.Trajectory, pj.Baseline, pj.Association, Link, Covariance)
    concrete = {
        kind
        for name, kind in REGISTRY.items()
        if issubclass(kind, bases) and kind not in bases and not name.startswith(("_", "user."))
    }
    assert len(concrete) >= 18
    assert concrete <= {type(part) for spec in SPECS for part in parts(spec)}


@pytest.mark.parametrize("trajectory", TRAJECTORIES, ids=repr)
def test_slopes_and_areas_are_exact(trajectory):
    shape = trajectory.resolve(np.linspace(0.2, 4, 30))
    curve, t = Curve(shape), np.array([0.01, 0.77, 2.1, 3.9, 9.0])
    forms = {oracle.VALUE: curve.value, oracle.SLOPE: curve.slope, oracle.AREA: curve.area}
    for order, form in forms.items():
        np.testing.assert_allclose(form(t), oracle.curve(shape, t, order), 1e-10, 1e-11)
    slope = (curve.value(t + 1e-5) - curve.value(t - 1e-5)) / 2e-5
    np.testing.assert_allclose(curve.slope(t), slope, 1e-7, 1e-7)
    area = integrate.quad_vec(lambda t: curve.value(np.array([t])), 0, 9, points=shape.breaks())[0]
    np.testing.assert_allclose(curve.area(t[-1:]), area, 1e-10)
    assert len(set(shape.names("time"))) == shape.size()


@every_example
def test_the_record_round_trips(spec):
    assert from_record(json.loads(json.dumps(to_record(spec)))) == spec


@every_example
def test_the_likelihood_matches_the_oracle(spec):
    graph = graph_of(spec)
    x, n = graph.point(), len(graph.setup.ids)
    whitened = np.random.default_rng(1).normal(size=(n, graph.design.n_effects))
    b, jacobian = graph.unwhiten(x, whitened)
    truth = oracle.Oracle(graph.design.spec, study(), graph.named(x))
    expected = sum(truth.complete(i, b[[i]]).item() for i in range(n)) + jacobian.sum()
    # The cumulative hazards add up to about n, and each may be out by 1e-6 of itself.
    actual = graph.log_density(x, whitened) - graph.log_prior(x)
    assert actual == pytest.approx(expected, abs=1e-6 * n)


@every_example
def test_simulated_data_follow_the_oracle(spec):
    graph, subjects = graph_of(spec), study().subjects
    design, n = graph.design, len(subjects)
    vector = move_baselines(design, graph.vector(graph.start), -1)
    values = named_variables(design, vector)
    fit = fit_of(graph.model, graph.vector(graph.start)[None, None])
    people = subjects.loc[np.tile(subjects.index, 4), ["age", "dose"]].reset_index(drop=True)
    drawn = pj.simulate(fit, people, visits=[0, 1, 3], censoring=5.0, random_seed=1)
    for name, value in values.items():
        np.testing.assert_allclose(drawn.parameters[name], value, 1e-9, 1e-12)

    # Events less cumulative hazards are a martingale, whose variance is the expected count.
    truth, b = oracle.Oracle(design.spec, study(), values, at_zero=True), drawn.effects.to_numpy()
    exits = enumerate(drawn.subjects["exit"])
    expected = sum(truth.cumulative(i % n, 0, b[[i]], 0, exit).item() for i, exit in exits)
    assert abs((drawn.subjects["cause"] == "a").sum() - expected) < 4 * np.sqrt(expected)
    shape, first = design.spec.markers[0].trajectory, drawn.visits.groupby("id").tail(1)
    residuals = [
        y - (truth.state("y", i % n, b[[i]]) @ oracle.curve(shape, np.array([t])).T).item()
        for i, t, y in zip(first["id"] - 1, first["time"], first["y"], strict=True)
    ]
    assert np.mean(np.square(residuals)) / values["y_sigma"] ** 2 == pytest.approx(
        1, abs=4 * np.sqrt(2 / len(residuals))
    )


@every_example
def test_criteria_survive_save_and_load(spec, tmp_path):
    graph = graph_of(spec)
    vectors = np.array([[graph.vector(graph.point(seed)) for seed in range(6)]])
    fit = pj.add_log_likelihood(fit_of(graph.model, vectors), random_seed=1)
    pj.save(fit, tmp_path / "fit.nc")
    loaded = pj.load(tmp_path / "fit.nc")
    assert Fit(loaded).design.spec == graph.design.spec
    again = pj.add_log_likelihood(loaded, "conditional", random_seed=1)
    assert np.isfinite([*pj.dic(fit), *pj.waic(fit, score="sequential")]).all()
    np.testing.assert_allclose(pj.dic(again), pj.dic(fit), 1e-12)


@every_example
def test_the_oracles_dense_rule_matches_adaptive_quadrature(spec):
    graph = graph_of(spec)
    values, b = graph.named(graph.point()), np.full(graph.design.n_effects, 0.1)
    if isinstance(spec.hazards[0].baseline, pj.Weibull):
        values["a_baseline"] = np.array([0.1, 0.5])
    truth = oracle.Oracle(graph.design.spec, study(), values)
    assert truth.cumulative(0, 0, b[None], 0, 5) == pytest.approx(truth.quad(0, 0, b, 0, 5), 1e-9)
