import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

import pmjoint as pj
from tests.fabricate import fit_at

VISITS, SUBJECTS = pj.datasets.pbc()
SPEC = pj.JointSpec(
    [pj.Marker("y", pj.Linear(), "x")],
    [
        pj.Hazard("a", pj.Weibull(), "x", pj.Value("y")),
        pj.Hazard("b", pj.Piecewise(cuts=[3]), "", pj.SharedEffects("y")),
    ],
)
TRUTH = {
    "y_coef": [0.2, 0.1, 0.3], "y_sigma": 0.5, "effect_sd": [1, 0.3], "effect_corr": 0.3,
    "a_coef": 0.4, "a_association": 0.9, "a_baseline": [0.08, 0.7],
    "b_association": [-0.5, 2.0], "b_baseline": [0.05, 0.15],
}  # fmt: skip
HISTORY = pd.DataFrame({"id": 1, "time": [0, 1.0], "y": [0.9, 1.4], "x": 0.5})


@pytest.fixture(scope="module")
def known():
    subjects = pd.DataFrame({"x": np.linspace(-1, 1, 150)})
    data = pj.simulate(SPEC, subjects, TRUTH, visits=range(8), censoring=8, random_seed=1).data
    return fit_at(SPEC, data, TRUTH, draws=6_000)


@pytest.fixture(scope="module")
def crowd():
    """Very many people with this patient's covariate, and how likely each makes the history."""
    people = pj.simulate(
        SPEC,
        pd.DataFrame({"x": np.full(200_000, 0.5)}),
        TRUTH,
        visits=[0],
        censoring=8,
        random_seed=2,
    )
    lines = people.effects.to_numpy() + np.array([0.35, 0.1])
    likelihood = stats.norm.pdf(
        HISTORY["y"], lines[:, :1] + lines[:, 1:] * HISTORY["time"].to_numpy(), 0.5
    ).prod(axis=1)
    return people.subjects, lines, likelihood


def patients(ids):
    return VISITS[VISITS["id"].isin(ids)], SUBJECTS.set_index("id").loc[
        ids, ["drug", "age"]
    ].reset_index()


def predict(fit, tables, landmark=3, times=(5, 8), **options):
    return pj.predict_incidence(
        fit, *tables, landmark=landmark, times=times, draws=40, random_seed=1, **options
    )


def test_risks_match_brute_force_simulation(known, crowd):
    subjects, lines, likelihood = crowd
    weights, times = likelihood * (subjects["event_time"] > 2), [2.5, 4, 7]
    risks = pj.predict_incidence(
        known, HISTORY, landmark=2, times=times, draws=6_000, average=True, random_seed=1
    )
    for cause in "ab":
        ended = [(subjects["cause"] == cause) & (subjects["event_time"] <= time) for time in times]
        np.testing.assert_allclose(
            risks.sel(cause=cause, subject=1), np.average(ended, 1, weights), atol=0.012
        )
    curve = pj.predict_marker(known, HISTORY, landmark=2, times=[4], draws=6_000, random_seed=1)
    value = lines @ [1, 4]
    mean = np.average(value, weights=weights)
    sd = np.sqrt(np.average((value - mean) ** 2, weights=weights))
    assert (float(curve.mean()), float(curve.std())) == pytest.approx((mean, sd), abs=0.04)
    measured = pj.predict_marker(
        known, HISTORY, landmark=2, times=[4], draws=6_000, measurement=True, random_seed=1
    )
    assert float((measured - curve).std()) == pytest.approx(0.5, abs=0.02)


def test_population_curves_and_a_patient_with_no_visits_match_simulation(known, crowd):
    subjects, times = crowd[0], [0.3, 3, 7]
    expected = [
        [((subjects["cause"] == c) & (subjects["event_time"] <= t)).mean() for t in times]
        for c in "ab"
    ]
    population = pj.population_incidence(known, {"x": 0.5}, times=times, draws=1)
    np.testing.assert_allclose(population.squeeze(), expected, atol=0.004)
    new = pj.predict_incidence(
        known,
        None,
        HISTORY[["id", "x"]][:1],
        landmark=0,
        times=times,
        draws=6_000,
        average=True,
        random_seed=1,
    )
    np.testing.assert_allclose(new.squeeze(), expected, atol=0.012)
    curves = pj.population_marker(
        known, pd.DataFrame({"x": [1, 0]}, ["high", "low"]), times=[2], draws=1
    )
    assert curves.squeeze().to_series().to_dict() == pytest.approx({"high": 0.7, "low": 0.4})


def test_incidence_matches_scipy_when_no_hazard_reads_the_marker(known):
    posterior = known.posterior.to_dataset()
    posterior = posterior.assign(
        {name: 0 * posterior[name] for name in ("a_association", "b_association", "a_coef")}
    )
    fit = known.copy()
    fit["posterior"] = posterior
    (rate, shape), (early, late) = (
        posterior[f"{cause}_baseline"][0, 0].to_numpy() for cause in "ab"
    )

    def density(t):
        return (
            rate
            * shape
            * t ** (shape - 1)
            * np.exp(-rate * t**shape - early * min(t, 3) - late * max(t - 3, 0))
        )

    risks = (
        pj.predict_incidence(fit, HISTORY, landmark=0, times=[0.01, 5], draws=1)
        .sel(cause="a")
        .squeeze()
    )
    np.testing.assert_allclose(
        risks,
        [
            integrate.quad(density, 0, t, points=[min(t / 2, 3), 3][: 1 + (t > 3)])[0]
            for t in (0.01, 5)
        ],
        rtol=1e-5,
    )
    hazards = pj.baseline_hazard(fit, [2, 5], cumulative=True, draws=1).squeeze()
    np.testing.assert_allclose(
        hazards, [rate * np.array([2, 5]) ** shape, [2 * early, 3 * early + 2 * late]], rtol=1e-6
    )


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(1, 312), st.floats(0, 8), st.lists(st.floats(0, 6), min_size=2, max_size=6))
def test_incidences_and_survival_sum_to_one_and_are_monotone(fits, subject, landmark, horizons):
    fit, options = (
        fits("value_competing"),
        {"landmark": landmark, "times": sorted(horizons), "relative": True},
    )
    risks = predict(fit, patients([subject]), **options)
    survival = pj.predict_survival(fit, *patients([subject]), **options, draws=40, random_seed=1)
    np.testing.assert_allclose(risks.sum("cause") + survival, 1, atol=1e-12)
    assert risks.min() >= 0 and np.diff(risks).min() > -1e-6 and np.diff(survival).max() < 1e-9


@pytest.mark.parametrize("name", ["masked", "value_competing"])
def test_a_patient_is_the_same_alone_in_a_batch_or_reversed(fits, name):
    fit, ids = fits(name), list(range(1, 41))
    batch = predict(fit, patients(ids))
    assert batch.dims == ("chain", "draw", "subject", "cause", "time")
    assert batch["subject"].to_numpy().tolist() == ids
    xr.testing.assert_allclose(
        predict(fit, [table[::-1] for table in patients(ids)]), batch, atol=1e-9
    )
    xr.testing.assert_allclose(predict(fit, patients([7])), batch.sel(subject=[7]), atol=1e-7)
    xr.testing.assert_allclose(
        predict(fit, patients([7]), times=[8]), batch.sel(subject=[7], time=[8]), atol=1e-7
    )
    xr.testing.assert_allclose(predict(fit, [None, None]).sel(subject=ids), batch, atol=1e-7)


def test_visits_after_the_landmark_change_nothing(fits):
    visits, subjects = patients([2])
    early = predict(fits("masked"), [visits[visits["year"] <= 3], subjects])
    xr.testing.assert_allclose(predict(fits("masked"), [visits, subjects]), early, atol=1e-12)


def test_at_the_landmark_nothing_has_happened(fits):
    assert (predict(fits("masked"), patients([2, 3]), times=[3]) == 0).all()
    assert (
        pj.predict_survival(fits("masked"), *patients([2]), landmark=3, times=3, draws=8) == 1
    ).all()


def test_each_patient_may_have_their_own_landmark(fits):
    fit = fits("masked")
    own = predict(
        fit, patients([2, 4]), landmark=pd.Series({"4": 1.0, "2": 4.0}), times=[2], relative=True
    )
    np.testing.assert_allclose(own.sel(subject=[2]), predict(fit, patients([2]), 4, [6]), atol=1e-7)
    np.testing.assert_allclose(own.sel(subject=[4]), predict(fit, patients([4]), 1, [3]), atol=1e-7)
    assert pj.tidy(own).columns.tolist() == [
        "subject",
        "cause",
        "time",
        "landmark",
        "mean",
        "lower",
        "upper",
    ]


def test_past_follow_up_the_last_piece_carries_on_with_a_warning(fits):
    fit = fits("masked_null")
    with pytest.warns(pj.ExtrapolationWarning, match="past the last follow-up"):
        survival = pj.predict_survival(
            fit, *patients([2]), landmark=0, times=[12, 14, 20, 22], draws=8
        )
    logs = np.log(survival.to_numpy())
    np.testing.assert_allclose(logs[..., 3] - logs[..., 2], logs[..., 1] - logs[..., 0], rtol=1e-9)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"landmark": [1, 2]}, pj.SpecError, "by id"),
        ({"landmark": {2: 1.0}}, pj.DataError, "no time for id 3"),
        ({"landmark": np.nan}, pj.SpecError, "finite"),
        ({"landmark": -1}, pj.SpecError, "before the fit's follow-up"),
        ({"times": [1]}, pj.SpecError, "relative=True"),
        ({"times": ["soon"]}, pj.SpecError, "finite numbers"),
        ({"times": [3650]}, pj.SpecError, "Check its unit"),
        ({"times": np.full(2_000_000, 5.0)}, pj.SpecError, "limit"),
    ],
)
def test_impossible_requests_are_refused(fits, options, error, message):
    with pytest.raises(error, match=message):
        predict(fits("masked"), patients([2, 3]), **options)


def test_an_unseen_level_is_named(fits):
    visits, subjects = patients([2])
    with pytest.raises(pj.DataError, match="aspirin"):
        predict(fits("masked"), [visits, subjects.assign(drug="aspirin")])


def test_one_patient_reuses_the_training_knots_and_their_own_stratum(pbc):
    hazards = [
        pj.Hazard(cause, pj.Exponential(), "cr(age, df=3)", strata="sex") for cause in pbc.causes
    ]
    truth = {
        f"{c}_{name}": v
        for c in pbc.causes
        for name, v in {"coef": [0.3, -0.2, 0.5], "baseline": [0.1, 0.01]}.items()
    }
    fit = fit_at(pj.JointSpec([], hazards), pbc, truth)
    everyone = pj.predict_survival(fit, landmark=0, times=[4], average=True)
    woman = SUBJECTS[SUBJECTS["id"] == 5]
    alone, as_man = (
        pj.predict_survival(fit, None, one, landmark=0, times=[4], average=True).item()
        for one in (woman, woman.assign(sex="male"))
    )
    assert alone == pytest.approx(everyone.sel(subject=5).item())
    assert as_man == pytest.approx(alone**10)
    assert pj.baseline_hazard(fit, [1], baseline_at="zero").sel(
        stratum="female"
    ).to_numpy() == pytest.approx(0.01)


def test_on_the_age_scale_grids_follow_the_ages_at_risk():
    subjects = SUBJECTS.assign(
        exit=SUBJECTS["age"] + SUBJECTS["years"], ended=SUBJECTS["status"] != "alive"
    )
    data = pj.JointData(None, subjects, id="id", event_time="exit", entry_time="age", event="ended")
    fit = fit_at(
        pj.JointSpec([], [pj.Hazard("event", pj.Gompertz())]),
        data,
        {"event_baseline": [0.01, 0.04]},
    )
    ages = pj.baseline_hazard(fit)["time"]
    assert subjects["age"].min() < ages.min() < 27 and ages.max() == subjects["exit"].max()
    survival = pj.predict_survival(fit, None, subjects[:1], landmark=50, times=[60], average=True)
    assert survival.item() == pytest.approx(np.exp(-0.25 * (np.exp(2.4) - np.exp(2))))


def test_fitted_effects_and_curves_follow_the_subjects_own_visits(fits):
    fit, own = fits("masked"), VISITS[VISITS["id"] == 2]
    curve = pj.fitted_marker(fit, own["year"], ids=[2], random_seed=1)
    assert np.abs(curve.mean(["chain", "draw"]).squeeze() - own["log_bili"]).max() < 0.5
    effects = pj.subject_effects(fit, ids=[2], random_seed=1).squeeze("subject")
    coef = fit.posterior["log_bili_coef"].sel(draw=effects["draw"])
    np.testing.assert_allclose(curve.sel(time=0).squeeze("subject"), effects[..., 0] + coef[..., 0])
