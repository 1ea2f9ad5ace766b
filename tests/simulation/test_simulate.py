import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pmjoint as pj
from tests.cases import SHARED

PLAIN = pj.JointSpec([], [pj.Hazard("a", pj.Exponential()), pj.Hazard("b", pj.Exponential())])
RATES = {"a_baseline": 0.1, "b_baseline": 0.3}


@pytest.mark.parametrize(
    ("baseline", "values", "cumulative"),
    [
        (pj.Weibull(), [0.3, 0.5], lambda t: 0.3 * t**0.5),
        (pj.Weibull(), [0.01, 3], lambda t: 0.01 * t**3),
        (pj.Gompertz(), [0.05, 0.4], lambda t: 0.125 * np.expm1(0.4 * t)),
        (
            pj.Piecewise(cuts=[1]),
            [0.5, 0.1],
            lambda t: 0.5 * np.minimum(t, 1) + 0.1 * np.maximum(t - 1, 0),
        ),
    ],
)
def test_event_times_have_the_stated_distribution(baseline, values, cumulative):
    spec = pj.JointSpec([], [pj.Hazard("a", baseline)])
    subjects = pj.simulate(
        spec, 20_000, {"a_baseline": values}, censoring=10, random_seed=1
    ).subjects
    ended, chance = subjects["event_time"][subjects["cause"] == "a"], -np.expm1(-cumulative(10))
    assert len(ended) / 20_000 == pytest.approx(chance, abs=0.01)
    assert stats.kstest(ended, lambda t: -np.expm1(-cumulative(t)) / chance).pvalue > 0.001


def test_the_current_value_drives_each_subjects_own_hazard():
    spec = pj.JointSpec(
        [pj.Marker("y", pj.Linear())], [pj.Hazard("a", pj.Exponential(), association=pj.Value("y"))]
    )
    truth = {
        "y_coef": [5, 1],
        "y_sigma": 0.3,
        "effect_sd": [1, 0.1],
        "a_association": 0.7,
        "a_baseline": 0.001,
    }
    drawn = pj.simulate(
        spec, 10_000, truth, visits=[0, 1], censoring=60, after_exit="keep", random_seed=1
    )
    start, slope = (drawn.effects + truth["y_coef"]).to_numpy().T
    spent = (
        0.001
        * np.exp(0.7 * start)
        * np.expm1(0.7 * slope * drawn.subjects["event_time"])
        / (0.7 * slope)
    )
    assert stats.kstest(spent, "expon").pvalue > 0.001
    errors = drawn.visits["y"].to_numpy().reshape(-1, 2) - np.c_[start, start + slope]
    assert stats.kstest(errors.ravel(), stats.norm(0, 0.3).cdf).pvalue > 0.001


def test_causes_censoring_and_masking_have_their_rates():
    subjects = pj.simulate(
        PLAIN, 40_000, RATES, censoring=stats.expon(scale=10), masking={"b": 0.5}, random_seed=1
    ).subjects
    shares = subjects["cause"].value_counts(normalize=True).to_dict()
    assert shares == pytest.approx({"a": 0.2, "b": 0.3, "unknown": 0.3, "censored": 0.2}, abs=0.01)
    assert set(subjects["true_cause"][subjects["cause"] == "unknown"]) == {"b"}


def test_a_seed_fixes_the_tables():
    first, second = (pj.datasets.sheikh(50, random_seed=3) for _ in range(2))
    pd.testing.assert_frame_equal(first.visits, second.visits)
    pd.testing.assert_frame_equal(first.subjects, second.subjects)


def test_the_papers_design_is_recovered():
    drawn = pj.datasets.sheikh(1_500, random_seed=1)
    assert len(drawn.visits) == 30_000
    assert (drawn.subjects["cause"] == "censored").mean() == pytest.approx(0.2, abs=0.03)
    spec = pj.datasets.sheikh_spec().replace(covariance=pj.LKJ())
    fit = pj.sample(
        pj.build_model(spec, drawn.data), random_seed=1, progressbar=False, log_likelihood=False
    )
    table = pj.summary(fit, baseline_at="zero").filter(
        regex="coef|sigma|star|baseline|chol", axis=0
    )
    truth = [
        0.5,
        1,
        0.15,
        0.3,
        0.5**0.5,
        0.5,
        0.6,
        0.2,
        0.8,
        0.1,
        0.2,
        -0.5,
        0.5,
        1,
        0.08,
        1,
        0.5,
        0.8,
    ]
    assert (np.abs(table["mean"] - truth) / table["sd"]).max() < 3.5


def test_prior_and_posterior_predictive_data_imitate_a_cohort(fits, pbc):
    priors = [pj.simulate(SHARED, pbc, random_seed=seed) for seed in range(3)]
    assert len({float(drawn.parameters["log_bili_sigma"]) for drawn in priors}) == 3
    replicate = pj.simulate(fits("masked"), pbc, random_seed=1)
    assert replicate.data.is_event.sum() == pytest.approx(169, abs=30)
    assert len(replicate.visits) == pytest.approx(1_945, rel=0.15)
    np.testing.assert_array_equal(replicate.subjects["age"], pbc.subjects["age"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"parameters": {"a_baseline": 0.1}}, "no 'b_baseline'"),
        ({"parameters": RATES | {"c_baseline": 1}}, "'a_baseline', 'b_baseline'"),
        ({"parameters": RATES | {"a_baseline": -1}}, "above 0"),
        ({"parameters": None}, "needs a JointData"),
        ({"censoring": None}, "censoring="),
        ({"censoring": [1, 2]}, "each of the 10"),
        ({"masking": 25}, "probability"),
        ({"subjects": 10**9}, "5,000,000"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(pj.SpecError, match=message):
        pj.simulate(PLAIN, **{"subjects": 10, "parameters": RATES, "censoring": 5} | arguments)


def test_causes_can_be_hidden_up_to_a_subset():
    spec = PLAIN.replace(hazards=[*PLAIN.hazards, pj.Hazard("c", pj.Exponential())])
    drawn = pj.simulate(
        spec,
        300,
        RATES | {"c_baseline": 0.2},
        censoring=9,
        masking=0.5,
        unknown={"a or b": ["a", "b"]},
        random_seed=1,
    )
    hidden = drawn.subjects[drawn.subjects["cause"] != drawn.subjects["true_cause"]]
    assert set(zip(hidden["cause"], hidden["true_cause"], strict=True)) == {
        ("a or b", "a"),
        ("a or b", "b"),
        ("unknown", "c"),
    }
    possible = drawn.data.possible(spec.causes)[drawn.subjects["cause"] == "a or b"]
    assert (possible == [True, True, False]).all()


def test_covariates_that_the_true_model_ignores_are_there_for_a_larger_one():
    people = pd.DataFrame({"site": list("uv") * 50, "cause": "old"}, index=np.arange(100)[::-1])
    drawn = pj.simulate(PLAIN, people, RATES, censoring=5, random_seed=1)
    assert list(drawn.subjects["site"]) == list(people["site"])
    assert set(drawn.subjects["cause"]) == {"a", "b", "censored"}
    assert "a_coef" in pj.build_model(PLAIN.with_hazard("a", covariates="site"), drawn.data)


def test_imitated_data_hold_none_of_the_real_outcomes():
    real = pd.DataFrame({"id": range(40), "years": np.arange(1.0, 41), "status": list("abc-") * 10})
    real = real[real["status"] != "c"]
    data = pj.JointData(None, real, id="id", event_time="years", cause="status", censored="-")
    drawn = pj.simulate(PLAIN, data, RATES, random_seed=1)
    assert list(drawn.subjects) == ["id", "years", "cause", "true_cause"]
