"""Beyond three effects, quasi-random nodes and the effect sampler against plain Monte Carlo."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logsumexp

import pmjoint as pj
from tests.fabricate import fit_at

SPEC = pj.JointSpec(
    [pj.Marker("y", pj.Linear()), pj.Marker("z", pj.Linear(), family=pj.Bernoulli())],
    [pj.Hazard("a", pj.Exponential(), association=[pj.SharedEffects("y"), pj.SharedEffects("z")])],
)
SDS, ALPHA = np.array([1, 0.2, 3, 0.5]), np.array([0.8, 2, 0.2, 0.5])
TRUTH = {
    "y_coef": [0, 0.1], "y_sigma": 1.0, "z_coef": [0, 0.3], "effect_sd": SDS, "effect_corr": 0.3,
    "a_association": ALPHA, "a_baseline": 0.1,
}  # fmt: skip


@pytest.fixture(scope="module")
def case():
    drawn = pj.simulate(SPEC, 30, TRUTH, visits=[0, 1, 2], censoring=4, random_seed=1)
    covariance = np.outer(SDS, SDS) * (0.3 + 0.7 * np.eye(4))
    b = np.random.default_rng(1).multivariate_normal(np.zeros(4), covariance, 200_000)
    seen = {}
    for subject, rows in drawn.visits.groupby("id"):
        time, y, z = rows[["time", "y", "z"]].to_numpy().T
        chance = expit((2 * z - 1) * (b[:, [2]] + (0.3 + b[:, [3]]) * time))
        seen[subject] = (
            stats.norm.logpdf(y, b[:, [0]] + (0.1 + b[:, [1]]) * time) + np.log(chance)
        ).sum(axis=1)
    return drawn, 0.1 * np.exp(b @ ALPHA), seen


def test_the_joint_score(case):
    drawn, rate, seen = case
    expected = [
        logsumexp(seen[row.id] + (row.cause == "a") * np.log(rate) - rate * row.event_time)
        - np.log(len(rate))
        for row in drawn.subjects.itertuples()
    ]
    fit = pj.add_log_likelihood(fit_at(SPEC, drawn.data, TRUTH), "joint")
    np.testing.assert_allclose(fit["log_likelihood_joint"]["joint"][0, 0], expected, atol=0.06)


def test_predictions(case):
    drawn, rate, seen = case
    expected = [
        np.exp(logsumexp(logs - 4 * rate) - logsumexp(logs - 2 * rate)) for logs in seen.values()
    ]
    fit = fit_at(SPEC, drawn.data, TRUTH, draws=4_000)
    survival = pj.predict_survival(
        fit, landmark=2, times=4, draws=4_000, average=True, random_seed=1
    )
    np.testing.assert_allclose(survival.squeeze(), expected, atol=0.02)


def test_the_sequential_score_across_a_long_gap():
    """Two early visits leave the effects loose, so the outcome moves them a long way."""
    truth = TRUTH | {"a_association": 2 * ALPHA}
    drawn = pj.simulate(SPEC, 60, truth, visits=[0, 0.1], censoring=15, random_seed=1)
    covariance = np.outer(SDS, SDS) * (0.3 + 0.7 * np.eye(4))
    b = np.random.default_rng(1).multivariate_normal(np.zeros(4), covariance, 200_000)
    rate, expected = 0.1 * np.exp(b @ (2 * ALPHA)), []
    for row in drawn.subjects.itertuples():
        time, y, z = drawn.visits.query("id == @row.id")[["time", "y", "z"]].to_numpy().T
        seen, score = 0.0, 0.0
        for t, y_t, z_t, stop in zip(time, y, z, [*time[1:], row.event_time], strict=True):
            seen += stats.norm.logpdf(y_t, b[:, 0] + (0.1 + b[:, 1]) * t)
            seen += np.log(expit((2 * z_t - 1) * (b[:, 2] + (0.3 + b[:, 3]) * t)))
            event = (row.cause == "a" and stop == row.event_time) * np.log(rate)
            score += logsumexp(seen + event - rate * stop) - logsumexp(seen - rate * t)
        expected.append(score)
    fit = pj.add_log_likelihood(fit_at(SPEC, drawn.data, truth), "sequential")
    errors = fit["log_likelihood"]["survival"][0, 0].to_numpy() - expected
    assert np.abs(errors).max() < 0.06 and abs(errors.sum()) < 0.5
