"""Effects with heavy tails and several modes, against grids and Monte Carlo written with scipy."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.special import logsumexp, ndtri, softmax

import pmjoint as pj
from pmjoint.design.variables import move_baselines
from pmjoint.integration.planning import MAX_BIAS, make_plan
from pmjoint.integration.refining import quadrature_bias
from pmjoint.kernel.calls import gradient
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import SAMPLED
from pmjoint.kernel.units import likelihood_units
from pmjoint.posterior.fit import Fit
from pmjoint.simulation.truth import given_parameters
from tests.fabricate import design_of, fit_at, fit_of

# A subject's visits, at times 0, 1, ..., their exit, and whether it was an event.
SUBJECTS = [
    ([-1.5, 1.5], 4.0, False),
    ([-1.5, 1.5], 1.5, True),
    ([0.2, 2.6, 0.1], 6.0, False),
    ([2.0], 0.7, True),
    ([-1.0, -1.1, 1.2, 1.3], 3.5, True),
    ([0.3, 0.4, 0.2, 0.5, 0.4], 8.0, False),
    ([1.8, -1.2, 0.4], 9.0, True),
    ([0.0, 9.0], 3.0, False),
]
# The effects of the StudentT marker y, and of a normal marker z beside it.
CASES = {"1": (1, 0), "2": (2, 0), "3": (3, 0), "1 + 1": (1, 1), "2 + 2": (2, 2)}
N_DRAWS = 40


class Case(NamedTuple):
    model: pm.Model
    visits: pd.DataFrame
    subjects: pd.DataFrame
    draws: list[dict]
    n_y: int
    n_z: int

    def fit(self, n_draws=N_DRAWS, distinct=N_DRAWS):
        design = design_of(self.model)
        vectors = [
            move_baselines(design, given_parameters(design, d), 1) for d in self.draws[:distinct]
        ]
        return fit_of(self.model, np.resize(vectors, (1, n_draws, design.n_parameters)))


@cache
def case_of(name):
    n_y, n_z = CASES[name]
    rng = np.random.default_rng(0)
    rows = [(i, float(t), y) for i, (ys, *_) in enumerate(SUBJECTS) for t, y in enumerate(ys)]
    visits = pd.DataFrame(rows, columns=["id", "t", "y"]).assign(z=rng.normal(size=len(rows)))
    subjects = pd.DataFrame([row[1:] for row in SUBJECTS], columns=["exit", "dead"])
    subjects = subjects.reset_index(names="id")
    data = pj.JointData(visits, subjects, id="id", time="t", event_time="exit", event="dead")
    markers = [pj.Marker("y", pj.Polynomial(2, random=n_y - 1), family=pj.StudentT())]
    markers += [pj.Marker("z", pj.Linear(random=n_z - 1))] if n_z else []
    links = [pj.SharedEffects(marker.name) for marker in markers]
    spec = pj.JointSpec(markers, [pj.Hazard("event", pj.Exponential(), association=links)])

    def near(values, spread):
        return np.multiply(values, np.exp(spread * rng.normal(size=np.shape(values))))

    def draw():
        values = {
            "y_coef": [0.05, 0.02, 0.002] * rng.normal(size=3),
            "y_sigma": near(0.25, 0.05),
            "y_nu": near(3.0, 0.1),
            "effect_sd": near([1, 0.4, 0.1][:n_y] + [1, 0.3][:n_z], 0.05),
            "event_association": near([0.8, 1, 1][:n_y] + [0.3, 0.5][:n_z], 0.1),
            "event_baseline": near(0.08, 0.1),
        }
        values |= {"effect_corr": 0.3} if n_y + n_z > 1 else {}
        return values | ({"z_coef": [0, 0], "z_sigma": near(1.0, 0.05)} if n_z else {})

    model = pj.build_model(spec, data, "sampled")
    return Case(model, visits, subjects, [draw() for _ in range(N_DRAWS)], n_y, n_z)


@cache
def standard_nodes(q):
    if q > 2:
        return ndtri(stats.qmc.Sobol(q, rng=0).random(2**17)), np.full(2**17, -17 * np.log(2))
    axes = np.meshgrid(*[np.linspace(-10, 10, 401)] * q)
    nodes = np.column_stack([axis.ravel() for axis in axes])
    return nodes, np.log(softmax(-(nodes**2).sum(axis=1) / 2))


def brute_force(case, values, subject):
    """Effects at the nodes, their hazards, and their log weights after each visit."""
    q, sds = case.n_y + case.n_z, values["effect_sd"]
    nodes, logs = standard_nodes(q)
    prior = stats.multivariate_normal(np.zeros(q), np.outer(sds, sds) * (0.3 + 0.7 * np.eye(q)))
    b = nodes @ np.linalg.cholesky(prior.cov).T
    if q > 2:  # importance sampling, half from the prior and half from around the posterior
        weights = softmax(weigh(case, values, subject, b[: 2**15], logs[: 2**15])[-1])
        mean, covariance = weights @ b[: 2**15], 1.5 * np.cov(b[: 2**15].T, aweights=weights)
        b = np.vstack([b, mean + nodes @ np.linalg.cholesky(covariance).T])
        around = stats.multivariate_normal(mean, covariance)
        logs = np.tile(logs, 2) - np.logaddexp(0, around.logpdf(b) - prior.logpdf(b))
    rate = values["event_baseline"] * np.exp(b @ values["event_association"])
    return b, rate, weigh(case, values, subject, b, logs)


def weigh(case, values, subject, b, logs):
    seen = []
    for _, t, y, z in case.visits[case.visits["id"] == subject].to_numpy():
        powers = t ** np.arange(3)
        curve = values["y_coef"] @ powers + b[:, : case.n_y] @ powers[: case.n_y]
        logs = logs + stats.t.logpdf(y, values["y_nu"], curve, values["y_sigma"])
        if case.n_z:
            curve = b[:, case.n_y :] @ powers[: case.n_z]
            logs = logs + stats.norm.logpdf(z, curve, values["z_sigma"])
        seen.append(logs)
    return seen


def exact_scores(case, values, subject):
    _, rate, seen = brute_force(case, values, subject)
    _, stop, dead = SUBJECTS[subject]
    ends = [logs - rate * (t + 1) for t, logs in enumerate(seen[:-1])]
    ends.append(seen[-1] - rate * stop + dead * np.log(rate))
    starts = [logs - rate * t for t, logs in enumerate(seen)]
    return logsumexp(ends[-1]), sum(map(logsumexp, ends)) - sum(map(logsumexp, starts))


@pytest.mark.parametrize("name", CASES)
def test_the_joint_and_sequential_scores(name):
    case = case_of(name)
    fit = case.fit()
    fit = pj.add_log_likelihood(fit, ["joint", "sequential"])
    tolerance = 0.002 if case.n_y + case.n_z <= 3 else 0.01
    draw = 7
    joint, sequential = np.transpose(
        [exact_scores(case, case.draws[draw], i) for i in range(len(SUBJECTS))]
    )
    np.testing.assert_allclose(fit["log_likelihood_joint"]["joint"][0, draw], joint, 0, tolerance)
    np.testing.assert_allclose(fit["log_likelihood"]["survival"][0, draw], sequential, 0, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_predictions_and_subjects_effects(name):
    case, n_draws = case_of(name), 4_000
    # The proposal is fitted between the two draws, and so suits neither exactly.
    fit = case.fit(2 * n_draws, distinct=2)
    options = {"draws": 2 * n_draws, "random_seed": 1}
    survival = pj.predict_survival(fit, case.visits, case.subjects, landmark=2, times=6, **options)
    effects = pj.subject_effects(fit, **options)
    for i, (_, stop, dead) in enumerate(SUBJECTS):
        b, rate, seen = brute_force(case, case.draws[0], i)
        for drawn, logs, exact in (
            (survival[0, ::2, i], seen[:3][-1] - 2 * rate, np.exp(-4 * rate)[:, None]),
            (effects[0, ::2, i], seen[-1] - stop * rate + dead * np.log(rate), b),
        ):
            weights = softmax(logs)
            mean = weights @ exact
            error = np.sqrt(weights @ (exact - mean) ** 2 / n_draws)
            assert (np.abs(drawn.mean("draw").to_numpy() - mean) < 4 * error).all(), i


@pytest.mark.parametrize("name", ["2", "2 + 2"])
def test_a_prediction_does_not_depend_on_the_batch(name):
    case = case_of(name)
    fit = case.fit(200)

    def predict(ids):
        tables = (table[table["id"].isin(ids)] for table in (case.visits, case.subjects))
        return pj.predict_survival(fit, *tables, landmark=3, times=6, random_seed=1)

    together = predict(range(len(SUBJECTS)))
    for i in 0, 4, 6:
        np.testing.assert_allclose(predict([i]), together.sel(subject=[i]), 1e-7)


def likelihood_of(case):
    fit = Fit(case.fit())
    return fit, Likelihood(fit.design, fit.cohort, likelihood_units(fit.design, fit.cohort))


@pytest.mark.parametrize("name", ["1", "2", "1 + 1"])
def test_the_fits_integrated_likelihood(name):
    case = case_of(name)
    fit, likelihood = likelihood_of(case)
    plan = make_plan(likelihood, fit.centre, fit.spread(12), "integrated")
    program, draws = likelihood.program(plan), range(1, 7)
    exact = [
        sum(exact_scores(case, case.draws[d], i)[0] for i in range(len(SUBJECTS))) for d in draws
    ]
    actual = [gradient(program, fit.parameters[0, d])[0] for d in draws]
    np.testing.assert_allclose(actual, exact, 0, MAX_BIAS)
    assert quadrature_bias(likelihood, plan, program, fit.spread(12)) <= MAX_BIAS


@pytest.mark.parametrize("name", ["1", "2 + 2"])
def test_auto_integrates_the_subjects_with_far_modes_and_has_an_exact_gradient(name):
    fit, likelihood = likelihood_of(case_of(name))
    plan = make_plan(likelihood, fit.centre, fit.spread(12), "auto")
    sampled = plan.levels == SAMPLED
    assert not sampled[[0, 1]].any() and sampled[5]

    program, point = likelihood.program(plan), fit.parameters[0, 3]
    rng = np.random.default_rng(0)
    effects, move = rng.normal(size=(2, len(SUBJECTS), fit.design.n_effects))
    _, d_point, d_effects, _ = gradient(program, point, effects)

    def slope(step, move):
        up, down = (
            gradient(program, point + h * step, effects + h * move)[0] for h in (1e-5, -1e-5)
        )
        return (up - down) / 2e-5

    np.testing.assert_allclose(d_point, [slope(step, 0) for step in np.eye(len(point))], 1e-5, 1e-5)
    assert (d_effects * move).sum() == pytest.approx(slope(0, move), rel=1e-5)
    # The integrated subjects' rows are left standard normal.
    np.testing.assert_array_equal(d_effects[~sampled], -effects[~sampled])


def test_sampled_effects_stay_sampled():
    fit, likelihood = likelihood_of(case_of("1"))
    assert (make_plan(likelihood, fit.centre, fit.spread(12), "sampled").levels == SAMPLED).all()


def test_two_heavy_markers_under_delayed_entry():
    """Each marker's visits disagree, so there are four modes, and entry divides by an integral."""
    visits = pd.DataFrame({"id": [0, 0, 1, 1], "t": [1.0, 2, 1, 2]})
    visits = visits.assign(y=[-1.5, 1.5, 0, 0.2], z=[1.0, -1.6, 2, -1])
    subjects = pd.DataFrame(
        {"id": [0, 1], "entry": [0.0, 1], "exit": [4.0, 3], "dead": [False, True]}
    )
    data = pj.JointData(
        visits, subjects, id="id", time="t", event_time="exit", event="dead", entry_time="entry"
    )
    markers = [pj.Marker(name, pj.Linear(random=0), family=pj.StudentT()) for name in "yz"]
    hazard = pj.Hazard("event", pj.Exponential(), association=[pj.Value("y"), pj.Value("z")])
    values = {"effect_sd": [1, 1], "effect_corr": 0.0, "event_association": [0.8, -0.5]}
    for name in "yz":
        values |= {f"{name}_coef": [0, 0], f"{name}_sigma": 0.25, f"{name}_nu": 3}
    fit = fit_at(pj.JointSpec(markers, [hazard]), data, values | {"event_baseline": 0.1})
    b, logs = standard_nodes(2)
    rate, exact = 0.1 * np.exp(b @ [0.8, -0.5]), []
    for i, entry, stop, dead in subjects.itertuples(index=False):
        seen = visits.loc[visits["id"] == i, ["y", "z"]].to_numpy()[:, None]
        measured = stats.t.logpdf(seen, 3, b, 0.25).sum(axis=(0, 2))
        outcome = dead * np.log(rate) - rate * stop
        exact.append(logsumexp(logs + measured + outcome) - logsumexp(logs - rate * entry))
    joint = pj.add_log_likelihood(fit, "joint")["log_likelihood_joint"]["joint"]
    np.testing.assert_allclose(joint[0, 0], exact, 0, 0.002)
