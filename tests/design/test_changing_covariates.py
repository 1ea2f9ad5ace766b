"""Covariates that change: a marker's between visits, and a hazard's between periods."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import pmjoint as pj
from tests.fabricate import fit_at

N = 24
RNG = np.random.default_rng(1)
VISITS = pd.DataFrame(
    {
        "id": np.repeat(np.arange(N) + 1, 4),
        "time": (np.arange(4) + RNG.uniform(0, 0.6, (N, 4)) * [0, 1, 1, 1]).ravel(),
    }
)
VISITS["dose"] = RNG.normal(size=len(VISITS))
SWITCH = RNG.uniform(0.2, 4, N)
PERIODS = pd.DataFrame({
    "id": np.repeat(np.arange(N) + 1, 2), "start": np.c_[0 * SWITCH, SWITCH].ravel(),
    "stop": np.c_[SWITCH, 5 + 0 * SWITCH].ravel(), "treated": np.tile(["no", "yes"], N),
})  # fmt: skip
SPEC = pj.JointSpec(
    [pj.Marker("y", pj.Intercept(), "dose")],
    [
        pj.Hazard("a", pj.Weibull(), "treated", pj.Value("y", lag=0.3)),
        pj.Hazard("b", pj.Piecewise(cuts=[2]), association=pj.Area("y", window=1.0)),
    ],
)
TRUTH = {
    "y_coef": [0.3, 0.8], "y_sigma": 0.4, "effect_sd": 0.7, "a_coef": -1.2, "a_association": 0.6,
    "a_baseline": [0.2, 1.3], "b_association": 0.5, "b_baseline": [0.1, 0.2],
}  # fmt: skip
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(80)
EFFECTS, WEIGHTS = 0.7 * NODES, WEIGHTS / WEIGHTS.sum()
COLUMNS = {
    "id": "id",
    "time": "time",
    "event_time": "event_time",
    "cause": "cause",
    "censored": "censored",
    "unknown": "unknown",
}


@pytest.fixture(scope="module")
def drawn():
    return pj.simulate(
        SPEC, N, TRUTH, visits=VISITS, periods=PERIODS, censoring=5, masking=0.3, random_seed=1
    )


def hazards(t, visits):
    """(cause, effect)."""
    time, dose = visits["time"].to_numpy(), visits["dose"].to_numpy()
    value = 0.3 + EFFECTS + 0.8 * dose[np.searchsorted(time, max(t - 0.3, 0), "right") - 1]
    spans = np.diff(np.clip(np.r_[time, np.inf], max(t - 1, 0), t))
    area = (0.3 + EFFECTS) * spans.sum() + 0.8 * spans @ dose
    treated = t > SWITCH[visits["id"].iloc[0] - 1]
    return np.array(
        [
            0.26 * t**0.3 * np.exp(0.6 * value - 1.2 * treated),
            (0.1 + 0.1 * (t > 2)) * np.exp(0.5 * area),
        ]
    )


def survival_and_visits(visits, until):
    rough = np.r_[
        np.add.outer(visits["time"].to_numpy(), [0, 0.3, 1]).ravel(),
        2,
        SWITCH[visits["id"].iloc[0] - 1],
    ]
    spent = integrate.quad_vec(
        lambda t: hazards(t, visits).sum(axis=0), 0, until, points=rough, epsrel=1e-7
    )[0]
    errors = (visits["y"] - 0.3 - 0.8 * visits["dose"]).to_numpy() - EFFECTS[:, None]
    return WEIGHTS * np.exp(-spent) * stats.norm.pdf(errors, 0, 0.4).prod(axis=1)


def joint(data):
    return pj.add_log_likelihood(fit_at(SPEC, data, TRUTH), "joint")["log_likelihood_joint"][
        "joint"
    ][0, 0]


def test_the_likelihood_matches_scipy(drawn):
    expected = []
    for row in drawn.subjects.itertuples():
        visits = drawn.visits[drawn.visits["id"] == row.id]
        a, b = hazards(row.event_time, visits)
        event = {"a": a, "b": b, "unknown": a + b, "censored": 1}[row.cause]
        expected.append(np.log((survival_and_visits(visits, row.event_time) * event).sum()))
    np.testing.assert_allclose(joint(drawn.data), expected, atol=2e-3)


def test_splitting_or_shuffling_periods_changes_nothing(drawn):
    periods = drawn.periods
    middle = (periods["start"] + periods["stop"]) / 2
    halves = pd.concat([periods.assign(stop=middle), periods.assign(start=middle)]).sample(
        frac=1, random_state=1
    )
    np.testing.assert_array_equal(
        joint(pj.JointData(drawn.visits, drawn.subjects, periods=halves, **COLUMNS)),
        joint(drawn.data),
    )


def test_prediction_uses_planned_periods_and_carries_the_marker_covariate(drawn, tmp_path):
    pj.save(fit_at(SPEC, drawn.data, TRUTH, draws=3_000), tmp_path / "fit.nc")
    fit, visits = (
        pj.load(tmp_path / "fit.nc"),
        VISITS[VISITS["id"] == 1].assign(y=[0.5, 1.0, 9.0, 9.0]),
    )
    options = {"periods": PERIODS[:2], "landmark": 1.9, "draws": 3_000, "random_seed": 1}
    survival = pj.predict_survival(fit, visits, times=4.5, **options)
    after, before = (survival_and_visits(visits[:2], t).sum() for t in (4.5, 1.9))
    assert float(survival.mean()) == pytest.approx(after / before, abs=0.006)
    curve = pj.predict_marker(fit, visits, times=[0.5, 4], **options).squeeze()
    np.testing.assert_allclose(curve.diff("time"), 0.8 * np.diff(visits["dose"])[0])
    assert pj.dic(pj.add_log_likelihood(fit, "conditional", draws=200, random_seed=1))["p_d"] > 0


def test_simulated_events_follow_the_periods():
    n = 6_000
    periods = pd.DataFrame(
        {
            "id": np.repeat(np.arange(n) + 1, 2),
            "start": [0, 1] * n,
            "stop": [1, 2] * n,
            "on": [0, 1] * n,
        }
    )
    spec = pj.JointSpec([], [pj.Hazard("a", pj.Exponential(), "on")])
    times = pj.simulate(
        spec,
        n,
        {"a_coef": np.log(5), "a_baseline": 0.2},
        periods=periods,
        censoring=50,
        random_seed=1,
    ).subjects["event_time"]
    assert (
        stats.kstest(0.2 * np.minimum(times, 1) + np.maximum(times - 1, 0), "expon").pvalue > 0.001
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p.assign(start=p["start"] * 1.01), "leave gaps"),
        (lambda p: p.assign(start=p["start"] * 0.99), "overlap"),
        (lambda p: p.assign(stop=p["stop"].replace(5, 4.5)), "do not cover"),
        (lambda p: p[2:], "no rows for id 1"),
        (lambda p: p.drop(columns="stop"), "no column 'stop'"),
    ],
)
def test_faulty_periods_are_named(drawn, change, message):
    with pytest.raises(pj.DataError, match=message):
        pj.JointData(drawn.visits, drawn.subjects, periods=change(PERIODS), **COLUMNS)


def test_periods_that_start_at_entry_need_the_hazard_from_entry():
    subjects = pd.DataFrame(
        {"id": [1, 2, 3], "entry": [0, 1, 2], "event_time": [3, 4, 5], "cause": "a"}
    )
    periods = pd.DataFrame(
        {"id": [1, 1, 2, 3], "start": [0, 1, 1, 2], "stop": [1, 3, 4, 5], "x": [0.1, 1.0, 0.5, 0.0]}
    )
    data = pj.JointData(None, subjects, periods=periods, entry_time="entry", **COLUMNS)
    spec = pj.JointSpec([], [pj.Hazard("a", pj.Exponential(), "x")])
    with pytest.raises(pj.DataError, match=r"id 2.*from_entry"):
        pj.build_model(spec, data)
    fit = pj.add_log_likelihood(
        fit_at(spec.replace(entry="from_entry"), data, {"a_coef": 1, "a_baseline": 1})
    )
    expected = [1 - np.exp(0.1) - 2 * np.e, 0.5 - 3 * np.exp(0.5), -3]
    np.testing.assert_allclose(fit["log_likelihood"]["survival"][0, 0], expected)


def test_a_hazard_covariate_that_varies_between_visits_is_refused(drawn):
    with pytest.raises(pj.DataError, match="dose"):
        pj.build_model(SPEC.with_hazard("b", covariates="dose"), drawn.data)
