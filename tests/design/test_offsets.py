"""An offset is added to each measurement's linear predictor, and no hazard reads it."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logsumexp

import pmjoint as pj
from pmjoint.design.learning import learn
from tests.components.test_families import FAMILIES
from tests.fabricate import fit_at

N = 30
RNG = np.random.default_rng(0)
SUBJECTS = pd.DataFrame({"id": range(N), "x": RNG.normal(size=N), "size": RNG.uniform(-1, 1, N)})
VISITS = pd.DataFrame({"id": np.repeat(range(N), 3), "time": [0.0, 1.0, 2.0] * N})
VISITS = VISITS.assign(days=RNG.uniform(0.3, 4, 3 * N), n=RNG.integers(2, 9, 3 * N))
FORMULA = "offset(log(days)) + x + offset(size)"
TRUTH = {"y_coef": [0.2, 0.3], "effect_sd": 0.6, "a_association": 0.7, "a_baseline": 0.2}
COLUMNS = {"id": "id", "time": "time", "event_time": "event_time", "cause": "cause"}
EFFECTS = np.linspace(-6, 6, 1201)
NORMAL = (pj.Normal(), {"y_sigma": 0.6}, lambda y, m, n: stats.norm.logpdf(y, m, 0.6))
EVERY_FAMILY = FAMILIES | {"normal": NORMAL}


def spec_of(formula=FORMULA, family=None):
    marker = pj.Marker("y", pj.Intercept(), formula, family or pj.Poisson())
    return pj.JointSpec([marker], [pj.Hazard("a", pj.Exponential(), "", pj.Value("y"))])


def simulated(spec, truth):
    return pj.simulate(spec, SUBJECTS, truth, visits=VISITS, censoring=3, random_seed=1)


def data_of(visits, subjects=None):
    return pj.JointData(visits, subjects, **COLUMNS, censored="censored")


@pytest.fixture(scope="module")
def counts():
    return simulated(spec_of(), TRUTH)


@pytest.fixture(scope="module")
def fit(counts, tmp_path_factory):
    """With next to no random effect, so that every mean is known."""
    path = tmp_path_factory.mktemp("offset") / "fit.nc"
    pj.save(fit_at(spec_of(), counts.data, TRUTH | {"effect_sd": 1e-6}), path)
    return pj.load(path)


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_the_likelihood_matches_scipy(name):
    family, extras, log_density = EVERY_FAMILY[name]
    drawn = simulated(spec_of(family=family), TRUTH | extras)
    expected = []
    for subject in drawn.subjects.itertuples():
        curve = 0.2 + 0.3 * subject.x + EFFECTS
        hazard = 0.2 * np.exp(0.7 * curve)
        total = stats.norm.logpdf(EFFECTS, 0, 0.6) - hazard * subject.event_time
        total += (subject.cause == "a") * np.log(hazard)
        for visit in drawn.visits[drawn.visits["id"] == subject.id].itertuples():
            given = VISITS.set_index(["id", "time"]).loc[visit.id, visit.time]
            mean = curve + np.log(given["days"]) + SUBJECTS["size"][subject.id]
            total += log_density(np.float64(visit.y), mean, given["n"])
        expected.append(logsumexp(total) + np.log(EFFECTS[1] - EFFECTS[0]))
    fit = pj.add_log_likelihood(fit_at(spec_of(family=family), drawn.data, TRUTH | extras), "joint")
    np.testing.assert_allclose(fit["log_likelihood_joint"]["joint"][0, 0], expected, atol=2e-3)


def test_a_normal_offset_is_the_same_as_subtracting_it():
    drawn = simulated(spec_of(family=pj.Normal()), TRUTH | {"y_sigma": 0.6})
    net = drawn.visits.assign(y=lambda v: v["y"] - np.log(v["days"]) - v["size"])
    with_offset = pj.build_model(spec_of(family=pj.Normal()), drawn.data)
    subtracted = pj.build_model(spec_of("x", pj.Normal()), data_of(net, drawn.subjects))
    priors = [
        [row for _, rows in pj.describe(model).sections for row in rows if row[0] != "y(t)"]
        for model in (with_offset, subtracted)
    ]
    assert priors[0] == priors[1]
    assert "around m(t) + offset(log(days)) + offset(size)" in str(pj.describe(with_offset))


def test_simulated_values_have_the_offset():
    drawn = simulated(spec_of(family=pj.Normal()), TRUTH | {"y_sigma": 1e-9, "effect_sd": 1e-9})
    rows = drawn.visits[["id", "time", "y"]].merge(VISITS).merge(SUBJECTS)
    expected = 0.2 + 0.3 * rows["x"] + np.log(rows["days"]) + rows["size"]
    np.testing.assert_allclose(rows["y"], expected, atol=1e-7)


def test_predictions_carry_the_latest_offset_up_to_the_landmark(fit):
    patient = pd.DataFrame(
        {"id": 1, "time": [0, 1, 2], "days": [2, 5, 9], "y": 1, "x": 0, "size": 0}
    )
    means = pj.predict_marker(fit, patient, landmark=1.5, times=[0.5, 1, 2.5])[0, 0, 0]
    np.testing.assert_allclose(means, np.exp(0.2) * np.array([2, 5, 5]), rtol=1e-4)


def test_population_curves_take_the_offset_from_the_profile(fit):
    means = pj.population_marker(fit, {"x": 0, "size": 0, "days": [1, 7]}, times=1)[0, 0, :, 0]
    np.testing.assert_allclose(means, np.exp(0.2) * np.array([1, 7]))
    with pytest.raises(pj.DataError, match="offset of 'y' needs 'days', 'size'"):
        pj.population_marker(fit, {"x": 0}, times=1)


def test_risks_need_no_offset(fit):
    expected = 1 - np.exp(-0.2 * np.exp(0.7 * 0.2))
    patient = pd.DataFrame({"id": [1], "x": 0})
    np.testing.assert_allclose(pj.population_incidence(fit, {"x": 0}, times=1), expected, 1e-5)
    risk = pj.predict_incidence(fit, None, patient, landmark=0, times=1)
    np.testing.assert_allclose(risk, expected, 1e-5)


def test_fitted_values_and_residuals_have_each_visits_offset(fit, counts):
    rows = counts.visits.merge(SUBJECTS[["id", "x"]])
    expected = rows["days"] * np.exp(0.2 + 0.3 * rows["x"] + rows["size"])
    np.testing.assert_allclose(pj.marker_residuals(fit)["fitted"], expected, rtol=1e-4)
    at_start = pj.fitted_marker(fit, [0.5])[0, 0, :, 0]
    np.testing.assert_allclose(at_start, expected[rows["time"] == 0], rtol=1e-4)


@pytest.mark.parametrize(("days", "message"), [(np.nan, "'days' is blank"), (0, "undefined")])
def test_only_a_measurement_needs_its_offset(counts, days, message):
    visits = counts.visits.copy()
    visits.loc[visits["id"] == 4, "days"] = days
    first_of_three = visits.index[(visits["time"] == 2) & (visits["id"] > 4)][0] - 2
    visits.loc[first_of_three, "days"] = days
    with pytest.raises(pj.DataError, match=f"{message} for id 4, "):
        learn(spec_of(), data_of(visits, counts.subjects))

    visits["y"] = visits["y"].where(visits["days"] > 0)
    data = data_of(visits, counts.subjects)
    fit = fit_at(spec_of(), data, TRUTH)
    assert np.isfinite(pj.check_marker(fit, periods=2, draws=5).to_dataarray()).all()
    again = pj.simulate(fit, data, visits=[0, 1], random_seed=1)
    assert set(again.visits["id"]) == set(range(N)) - {4}


def test_one_long_table_and_a_covariate_that_changes(counts):
    long = counts.visits.drop(columns="size").merge(counts.subjects)
    design, cohort = learn(spec_of("log(days) + offset(log(days) + size)"), data_of(long))
    marker, visits = design.markers[0], cohort.visits[0]
    assert marker.labels == ["Intercept", "log(days)"]
    offset = marker.offset(cohort, visits.subject, visits.time)
    np.testing.assert_allclose(offset, np.log(long["days"]) + long["size"])


def test_two_offsets_at_one_time_are_refused(counts):
    visits = pd.concat([counts.visits, counts.visits[:1].assign(days=99)])
    with pytest.raises(pj.DataError, match="Id 0 has two visits at one time"):
        learn(spec_of(), data_of(visits, counts.subjects))


@pytest.mark.parametrize(
    "make",
    [
        lambda: pj.Hazard("a", pj.Exponential(), "x + offset(size)"),
        lambda: pj.Linear(by="offset(size)"),
        lambda: pj.Value("y", by="offset(size)"),
    ],
)
def test_an_offset_belongs_to_a_marker(make):
    with pytest.raises(pj.SpecError, match="belongs in a marker's covariates"):
        make()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x:offset(size)", "a term of its own"),
        ("x * offset(size)", "a term of its own"),
        ("log(offset(size))", "a term of its own"),
        ("size - offset(size)", "a term of its own"),
        ("offset(size, x)", "one argument"),
        ("offset(2)", "uses no column"),
        ("offset(C(x))", "several columns"),
        ("offset(center(x))", r"make center\(x\) a column"),
    ],
)
def test_misspelt_offsets(formula, message):
    with pytest.raises(pj.SpecError, match=message):
        spec_of(formula)
