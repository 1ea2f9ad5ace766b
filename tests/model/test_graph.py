"""The model's own graph, held to the scipy oracle and to the kernel. Nothing here compiles."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from scipy import stats

import pmjoint as pj
from pmjoint.model.graphs import PYTHON
from pmjoint.sampling.target import Target
from tests.components.test_families import FAMILIES, simulated
from tests.components.test_families import spec_of as family_spec
from tests.graphs import Graph, evaluate_model
from tests.oracle import Oracle
from tests.study import spec_of, study
from tests.test_combinations import combination

N = 24


def terms_of(graph, x, effects, names):
    """The model's pointwise log densities."""
    values = graph.variates(x) | {"effects": effects}
    return evaluate_model(graph.model, values, lambda m: m.logp([m[n] for n in names], sum=False))


@pytest.mark.parametrize("entry", ["none", "conditional", "from_entry"])
@pytest.mark.parametrize(
    "parts",
    [
        (pj.Linear(), pj.Weibull(), [pj.Value("y"), pj.Slope("y")]),
        (pj.Spline(2, random=1), pj.SplineHazard(5), pj.SharedEffects("y")),
    ],
    ids=["value and slope", "shared"],
)
def test_each_variable_has_the_oracles_density(parts, entry):
    tables = study(delayed=entry != "none", n=N)
    spec = spec_of(*parts, **({} if entry == "none" else {"entry": entry}))
    graph = Graph(spec, tables.data(), "sampled")
    x = graph.point()
    truth = Oracle(graph.design.spec, tables, graph.named(x))
    b = graph.unwhiten(x, np.random.default_rng(0).normal(size=(N, 2)))[0]
    effects, visits, outcomes = terms_of(graph, x, b, ["effects", "y", "survival"])
    own = [(i, b[[i]]) for i in range(N)]
    np.testing.assert_allclose(outcomes, np.hstack([truth.conditional(*at) for at in own]), 0, 1e-5)
    by_subject = np.bincount(graph.setup.cohort.visits[0].subject, visits, N)
    np.testing.assert_allclose(by_subject, np.hstack([truth.log_visits(*at) for at in own]), 1e-9)
    whole = np.hstack([truth.complete(*at) - truth.log_entry(at[0]) for at in own])
    atol = 1e-3 if entry == "conditional" else 1e-5
    np.testing.assert_allclose(effects + by_subject + outcomes, whole, 0, atol)


def assert_one_density(spec, data):
    """The kernel, the model's own graph and the general route, at the same effects."""
    graph = Graph(spec, data, "sampled")
    x, n, q = graph.point(), data.n_subjects, graph.design.n_effects
    noise = np.random.default_rng(0).normal(size=(n, q))
    likelihood, names = graph.planned.likelihood, graph.target.public.likelihood_names
    b, log_jacobian = graph.unwhiten(x, noise)
    kernel = graph.log_density(x, noise) - graph.log_prior(x) - log_jacobian.sum()
    own = sum(term.sum() for term in terms_of(graph, x, b, names))
    is_exact = likelihood.units.count == n
    assert own == pytest.approx(kernel, abs=n * (1e-6 if is_exact else 3e-4))
    assert graph.target.public.changed == []
    assert graph.prior_gap(x) == pytest.approx(0, abs=1e-5)

    general = Target(graph.model, "general")
    inputs = [*(own.value for own in general.coordinates), general.effects]
    outputs = [general.logp - general.pool.logp, general.drawn_effects]
    function = pytensor.function(inputs, outputs, mode=PYTHON)
    coordinates = np.split(x, graph.ends[:-1])
    logp, b = function(*coordinates, noise)
    jacobian = np.stack([function(*coordinates, noise + e)[1] - b for e in np.eye(q)], axis=-1)
    own = sum(term.sum() for term in terms_of(graph, x, b, names))
    assert logp - np.linalg.slogdet(jacobian)[1].sum() == pytest.approx(own, abs=1e-6)
    # The whitening is about as good as the kernel's own.
    assert np.linalg.slogdet(jacobian)[1].mean() == pytest.approx(log_jacobian.mean(), abs=0.2 * q)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_has_scipys_density_on_both_routes(name):
    (family, _, density), (truth, drawn) = FAMILIES[name], simulated(name, 40)
    assert_one_density(family_spec(family), drawn.data)

    held = {name: np.array(value, float) for name, value in truth.items() if name[:2] == "y_"}
    model = pm.do(pj.build_model(family_spec(family), drawn.data), held)
    b, visits = np.random.default_rng(0).normal(size=(40, 1)), drawn.visits
    (logp,) = evaluate_model(
        model, ones_but(model, effects=b), lambda m: m.logp([m["y"]], sum=False)
    )
    curve = 0.2 + 0.1 * visits["time"].to_numpy() + b[visits["id"] - 1, 0]
    trials = visits.get("n", 1 + 0 * visits["time"]).to_numpy()
    np.testing.assert_allclose(logp, density(visits["y"].to_numpy(float), curve, trials), 1e-8)


def ones_but(model, **values):
    return {v.name: np.ones(v.type.shape) for v in model.free_RVs if v.name not in values} | values


@pytest.mark.parametrize("seed", range(8))
def test_random_combinations_have_one_density(seed):
    assert_one_density(*combination(seed))


def drawn(model, names, count, **held):
    model = pm.do(model, {name: np.array(value, float) for name, value in held.items()})
    return pm.draw([model[name] for name in names], count, random_seed=1, mode=PYTHON)


def test_outcomes_are_drawn_with_their_causes_rates_and_censored_like_the_data():
    spec = pj.JointSpec([], [pj.Hazard(cause, pj.Exponential()) for cause in "abc"])
    tables = study()
    subjects = tables.subjects.copy()
    subjects.loc[subjects["exit"] < 5, "cause"] = np.resize(
        ["a", "b", "c"], (subjects["exit"] < 5).sum()
    )
    model = pj.build_model(spec, tables._replace(subjects=subjects).data())
    (rows,) = drawn(model, ["survival"], 100, a_baseline=[0.1], b_baseline=[0.2], c_baseline=[0.05])
    times, causes = rows[..., 0].ravel(), rows[..., 1:].reshape(-1, 3)
    assert (times[~causes.any(axis=1)] == 5).all()  # as is everyone who was censored
    expected = np.array([0.1, 0.2, 0.05]) / 0.35 * -np.expm1(-0.35 * 5)
    np.testing.assert_allclose(causes.mean(axis=0), expected, atol=0.02)
    assert (
        stats.kstest(times[times < 5], stats.truncexpon(0.35 * 5, 0, 1 / 0.35).cdf).pvalue > 0.001
    )


def test_entrants_effects_are_drawn_given_their_survival_so_far():
    hazards = [pj.Hazard(cause, pj.Exponential()) for cause in "abc"]
    hazards[0] = hazards[0].replace(association=pj.SharedEffects("y"))
    tables = study(delayed=True)
    spec = pj.JointSpec([pj.Marker("y", pj.Intercept())], hazards, origin=0)
    held = {"effect_sd": [1], "a_association": [1.5], "a_baseline": [2]}
    (effects,) = drawn(pj.build_model(spec, tables.data()), ["effects"], 60, **held)
    b, entry = np.linspace(-8, 8, 801), tables.subjects[["entry"]].to_numpy()
    weights = stats.norm.pdf(b) * np.exp(-2 * entry * np.exp(1.5 * b))
    expected = weights @ b / weights.sum(axis=1)
    assert expected.mean() < -0.4 and effects.mean() == pytest.approx(expected.mean(), abs=0.05)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_can_be_drawn_from_its_default_prior(name):
    family, data = FAMILIES[name][0], simulated(name, 40)[1].data
    model = pj.build_model(family_spec(family), data)
    values, outcomes = pm.draw([model["y"], model["survival"]], 20, random_seed=1, mode=PYTHON)
    assert values.shape == (20, len(model.coords["y_visit"])) and not np.isnan(values).any()
    assert np.isfinite(outcomes).all() and (outcomes[..., 1:].sum(axis=-1) <= 1).all()
