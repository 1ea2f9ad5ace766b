"""Masking that depends on the cause, and coefficients common to the causes."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import pmjoint as pj
from tests.fabricate import fit_at

SPEC = pj.JointSpec([], [pj.Hazard(cause, pj.Exponential(), "x") for cause in "ab"])
TRUTH = {"a_coef": 0.5, "a_baseline": 0.1, "b_coef": 0.5, "b_baseline": 0.2}
QUIET = {"random_seed": 1, "progressbar": False}


@pytest.fixture(scope="module")
def drawn():
    """Events of a have six times the odds of being masked."""
    subjects = pd.DataFrame({"x": np.random.default_rng(1).normal(size=1_500)})
    return pj.simulate(
        SPEC, subjects, TRUTH, censoring=6, masking={"a": 0.6, "b": 0.2}, random_seed=1
    )


def test_the_likelihood_and_cause_probabilities_weigh_each_cause_by_its_masking(drawn):
    fit = pj.add_log_likelihood(
        fit_at(SPEC.replace(masking={"a": 6}), drawn.data, TRUTH | {"masking_odds": [1.5, 0.25]})
    )
    subjects = drawn.subjects
    risk = np.exp(0.5 * subjects["x"])
    recorded = {"a": 0.1 * 0.4, "b": 0.2 * 0.8, "unknown": 0.1 * 0.6 + 0.2 * 0.2}
    expected = (
        np.log(subjects["cause"].map(recorded) * risk).fillna(0)
        - 0.3 * risk * subjects["event_time"]
    )
    for group in "log_likelihood", "log_likelihood_conditional":
        np.testing.assert_allclose(fit[group]["survival"][0, 0], expected, rtol=1e-9)
    assert pj.dic(fit)["p_d"] == pytest.approx(0, abs=1e-6)
    np.testing.assert_allclose(pj.cause_probabilities(fit)["a"], 0.6)
    with pytest.raises(pj.FitError, match="masking odds of 1"):
        pj.delta_dic(fit, pj.add_log_likelihood(fit_at(SPEC, drawn.data, TRUTH)))


def test_the_true_odds_remove_the_bias_of_ignoring_them(drawn):
    result = pj.masking_sensitivity(SPEC, drawn.data, "a", [6], **QUIET)
    rate = result.table[result.table["parameter"] == "a_baseline[rate]"].set_index("odds")
    errors = (rate["mean"] - 0.1 * np.exp(0.5 * drawn.subjects["x"].mean())) / rate["sd"]
    assert errors[1] < -5 and abs(errors[6]) < 3
    (ax,) = pj.plots.masking_sensitivity(result, "a_baseline[rate]")
    np.testing.assert_allclose(ax.lines[0].get_ydata(), rate["mean"])
    assert len(pj.plots.prior_sensitivity(result)) == 3
    plt.close("all")


def test_a_prior_on_the_odds_widens_the_intervals(drawn):
    def sd(odds):
        fit = pj.sample(pj.build_model(SPEC.replace(masking={"a": odds}), drawn.data), **QUIET)
        return pj.summary(fit).at["a_baseline[rate]", "sd"]

    assert sd(pj.Prior("Gamma", alpha=3, beta=0.5)) > 1.5 * sd(6)


def test_a_common_coefficient_is_that_of_all_events_together(drawn):
    fit = pj.sample(pj.build_model(SPEC.replace(common=["x"]), drawn.data), **QUIET)
    np.testing.assert_array_equal(fit.posterior["a_coef"], fit.posterior["b_coef"])
    x, time, ended = drawn.subjects["x"], drawn.subjects["event_time"], drawn.data.is_event
    best = optimize.brentq(
        lambda beta: x[ended].mean() - np.average(x, weights=time * np.exp(beta * x)), -3, 3
    )
    row = pj.summary(fit).loc["a_coef[x]"]
    assert row["mean"] == pytest.approx(best, abs=0.15 * row["sd"])
    assert pj.dic(fit)["p_d"] == pytest.approx(3, abs=0.5)


def test_impossible_requests_are_refused(drawn, pbc):
    with pytest.raises(pj.SpecError, match="'z', which is not a term"):
        pj.build_model(SPEC.replace(common="z"), drawn.data)
    with pytest.raises(pj.SpecError, match="first of them"):
        pj.build_model(
            SPEC.replace(common="x").with_hazard("b", priors={"coef": pj.Prior("Flat")}), drawn.data
        )
    with pytest.raises(pj.SpecError, match="leave one out"):
        SPEC.replace(masking={"a": 2, "b": 1})
    with pytest.raises(pj.DataError, match="no event in the data has an unknown cause"):
        pj.build_model(
            pj.JointSpec(
                [], [pj.Hazard(c, pj.Exponential()) for c in pbc.causes], masking={"death": 2}
            ),
            pbc,
        )
