"""Standardised residuals keep their size however far out they are."""

import numpy as np
import pytest
from scipy import special, stats

import pmjoint as pj
from pmjoint.checks.normal_scores import normal_scores
from tests.accuracy.known import TRUTH, spec, study
from tests.fabricate import fit_at


def score(family, value, curve, trials=1, **extras):
    arrays = {name: np.atleast_1d(number) for name, number in extras.items()}
    value, curve, trials, share = np.array([[value], [curve], [trials], [0.25]], float)
    return normal_scores(family, value, curve, arrays, trials, share).item()


def test_a_residual_of_20_is_20():
    # Effects so small that the outliers cannot move their subjects' curves.
    truth = TRUTH | {"effect_sd": [1e-4, 1e-4]}
    drawn = study(60, 1, changes=truth)
    visits = drawn.visits.copy()
    visits.loc[:2, "y"] = 1 + 0.3 * visits["time"][:3] + 0.4 * np.array([20, -20, 500])
    data = pj.JointData(
        visits, drawn.subjects, id="id", time="time", event_time="event_time", cause="true_cause",
        censored="censored",
    )  # fmt: skip
    table = pj.marker_residuals(fit_at(spec(), data, truth))
    np.testing.assert_allclose(table["standardised"][:3], [20, -20, 500], atol=0.01)


@pytest.mark.parametrize(
    ("family", "curve", "extras", "exact", "values", "last"),
    [
        (pj.Poisson(), np.log(2), {}, stats.poisson(2), [3, 75, 999], 3_000),
        (pj.Poisson(), np.log(2e3), {}, stats.poisson(2e3), [0, 100, 1_200], 9_000),
        (pj.NegativeBinomial(), 0, {"shape": 3}, stats.nbinom(3, 0.75), [0, 150, 999], 3_000),
        (pj.Bernoulli(), -3, {"trials": 900}, stats.binom(900, special.expit(-3)), [230, 900], 900),
        (pj.Bernoulli(), 3, {"trials": 900}, stats.binom(900, special.expit(3)), [0, 670], 900),
    ],
)
def test_counts_match_sums_of_their_probabilities(family, curve, extras, exact, values, last):
    logs = exact.logpmf(np.arange(last + 1))
    for value in values:
        below = special.logsumexp([*logs[:value], logs[value] + np.log(0.25)])
        above = special.logsumexp([*logs[value + 1 :], logs[value] + np.log(0.75)])
        expected = special.ndtri_exp(below) if below < above else -special.ndtri_exp(above)
        assert score(family, value, curve, **extras) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "value", "curve", "extras", "side", "log_tail"),
    [
        (pj.Gamma(), 200, 0, {"shape": 1}, 1, -200),
        (pj.Gamma(), 5_000, 0, {"shape": 2}, 1, np.log(10_001) - 10_000),
        (pj.Gamma(), 1e-90, 0, {"shape": 1}, -1, np.log(1e-90)),
        (pj.Beta(), 0.2, special.logit(1e-3), {"precision": 1_000}, 1, 999 * np.log(0.8)),
        (pj.Beta(), 0.9, special.logit(1e-3), {"precision": 1_000}, 1, 999 * np.log(0.1)),
        (pj.Beta(), 0.1, special.logit(0.999), {"precision": 1_000}, -1, 999 * np.log(0.1)),
        (pj.StudentT(), 1e45, 0, {"sigma": 1, "nu": 2}, 1, np.log(0.5e-90)),
        (pj.Normal(upper=20), 25, 0, {"sigma": 1}, 1, special.log_ndtr(-20) + np.log(0.75)),
        (pj.Normal(lower=-50), -50, 0, {"sigma": 1}, -1, special.log_ndtr(-50) + np.log(0.25)),
        (pj.Bernoulli(), 0, 200, {}, -1, np.log(0.25) - 200),
        (pj.Bernoulli(), 1, -200, {}, 1, np.log(0.75) - 200),
        (pj.Ordinal([1, 2, 3]), 3, -198, {"gaps": [2]}, 1, np.log(0.75) - 200),
        (pj.Ordinal([1, 2, 3]), 1, 900, {"gaps": [2]}, -1, np.log(0.25) - 900),
    ],
)
def test_far_tails_match_closed_forms(family, value, curve, extras, side, log_tail):
    expected = -side * special.ndtri_exp(log_tail)
    assert score(family, value, curve, **extras) == pytest.approx(expected, abs=1e-4)
