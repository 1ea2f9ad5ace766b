"""A term that equals coefficient × covariate must act as that covariate does in a formula."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pmjoint as pj
from pmjoint.design.reading import read
from pmjoint.design.record import RECORD, decode, encode
from pmjoint.posterior.fit import Fit
from pmjoint.prediction.ids import why_not_among
from tests.fabricate import design_of, fit_at, fit_of

CHAINS, DRAWS = 2, 3
TRUTH = {
    "y_coef": [0.2, 0.1], "y_sigma": 0.5, "effect_sd": [1, 0.3], "effect_corr": 0.3,
    "a_association": 0.7, "a_baseline": [0.08, 1.2], "b_coef": [0.2],
    "b_association": [-0.5, 1.0], "b_baseline": [0.05, 0.15],
}  # fmt: skip
STEPS = xr.DataArray(
    np.arange(CHAINS * DRAWS).reshape(CHAINS, DRAWS),
    {"chain": range(CHAINS), "draw": range(DRAWS)},
)
ON_MARKER, ON_HAZARD = 0.9 - 0.2 * STEPS, 0.3 + 0.15 * STEPS
FOLLOW_UP = {"visits": range(8), "censoring": 8}
WHEN = {"landmark": 2, "times": [3, 6], "random_seed": 1}


def spec_with(covariate, family=None, entry="conditional"):
    marker = pj.Marker("y", pj.Linear(), covariate, family=family or pj.Normal())
    hazards = [
        pj.Hazard("a", pj.Weibull(), covariate, pj.Value("y")),
        pj.Hazard("b", pj.Piecewise(cuts=[3]), "z", pj.SharedEffects("y")),
    ]
    return pj.JointSpec([marker], hazards, entry=entry)


def truth_with(on_marker, on_hazard):
    return TRUTH | {"y_coef": [*TRUTH["y_coef"], on_marker], "a_coef": on_hazard}


def people(n, seed):
    x, z = np.random.default_rng(seed).normal(0.5, 1, (2, n))
    return pd.DataFrame({"id": 1 + np.arange(n), "x": x, "z": z})


def study(n, seed):
    """With delayed entry and unknown causes. Every study has the ids 1 to n."""
    entry = np.resize([0, 0.5, 1.5], n)
    return pj.simulate(
        spec_with("x"), people(n, seed), truth_with(0.5, 0.5), **FOLLOW_UP, entry=entry,
        masking=0.2, random_seed=seed,
    )  # fmt: skip


def terms_of(x):
    return {"marker_terms": {"y": ON_MARKER * x}, "hazard_terms": {"a": ON_HAZARD * x}}


def terms_for(subjects):
    """In an order of their own along every dimension, so that only labels can align them."""
    x = xr.DataArray(subjects["x"].to_numpy(), {"subject": subjects["id"].to_numpy()})
    backwards = dict.fromkeys(["chain", "draw", "subject"], slice(None, None, -1))
    return {
        keyword: {key: value.isel(backwards).T for key, value in terms.items()}
        for keyword, terms in terms_of(x).items()
    }


def both_fits(simulated, family=None, entry="conditional", **extras):
    """A fit with x in its formulas, and one with terms in their place."""
    pairs = zip(ON_MARKER.data.flat, ON_HAZARD.data.flat, strict=True)
    points = [truth_with(*pair) | extras for pair in pairs]
    formula = fit_at(spec_with("x", family, entry), simulated.data, points, CHAINS, DRAWS)
    added = fit_at(spec_with("", family, entry), simulated.data, TRUTH | extras, CHAINS, DRAWS)
    x = xr.DataArray(simulated.subjects["x"].to_numpy(), {"subject": simulated.data.ids})
    added["posterior"] = added["posterior"].to_dataset().assign(
        y_added=ON_MARKER * x, a_added=ON_HAZARD * x
    )  # fmt: skip
    constants = added["constant_data"].to_dataset()
    record = decode(constants[RECORD].to_numpy().astype(np.uint8))
    record["added_terms"] = ["y_added", "a_added"]
    added["constant_data"] = constants.drop_dims(constants[RECORD].dims).assign(
        {RECORD: (constants[RECORD].dims, encode(record))}
    )
    return formula, added


@pytest.fixture(scope="module")
def old():
    return study(120, seed=1)


@pytest.fixture(scope="module")
def new():
    return study(60, seed=2)


@pytest.fixture(scope="module")
def pair(old):
    return both_fits(old)


@pytest.fixture(scope="module")
def added(pair):
    return pair[1]


def assert_same(actual, expected):
    if isinstance(expected, pj.Simulation):
        for table in "subjects", "visits":
            got = getattr(actual, table).drop(columns="x", errors="ignore")
            assert_same(got, getattr(expected, table)[got.columns])
    elif isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-5, atol=1e-6)
    else:
        xr.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def tables(simulated):
    return simulated.visits, simulated.subjects[["id", "entry_time", "x", "z"]]


@pytest.mark.parametrize(
    ("predict", "options"),
    [
        (pj.predict_incidence, {}),
        (pj.predict_incidence, {"average": True}),
        (pj.predict_survival, {}),
        (pj.predict_marker, {}),
        (pj.predict_marker, {"measurement": True}),
    ],
)
def test_predictions_match_the_covariates(pair, old, new, predict, options):
    formula, added = pair
    given = terms_for(new.subjects)
    some = old.data.subset(old.data.ids % 7 == 3)
    for patients, terms in ((), {}), ((some,), {}), (tables(new), given), ((new.data,), given):
        expected = predict(formula, *patients, **WHEN, **options)
        assert_same(predict(added, *patients, **WHEN, **options, **terms), expected)


@pytest.mark.parametrize(
    ("options", "extras"), [({"entry": "from_entry"}, {}), ({"family": pj.StudentT()}, {"y_nu": 4})]
)
def test_other_ways_to_draw_effects_match_too(new, options, extras):
    formula, added = both_fits(new, **options, **extras)
    assert_same(pj.predict_incidence(added, **WHEN), pj.predict_incidence(formula, **WHEN))


def test_terms_follow_their_draws_and_subjects_through_thinning_and_batches(pair, monkeypatch):
    monkeypatch.setattr("pmjoint.prediction.patients._NUMBERS_AT_ONCE", 5_000)
    formula, added = (fit.isel(chain=[1, 0], draw=[2, 0], missing_dims="ignore") for fit in pair)
    assert_same(pj.predict_survival(added, **WHEN), pj.predict_survival(formula, **WHEN))
    x = 1.5
    expected = pj.population_marker(formula, {"x": x, "z": 0}, times=[1], draws=2)
    assert_same(pj.population_marker(added, {"z": 0}, times=[1], draws=2, **terms_of(x)), expected)


@pytest.mark.parametrize("curve", [pj.population_incidence, pj.population_marker])
def test_population_curves_match_the_covariates(pair, curve):
    formula, added = pair
    profiles = pd.DataFrame({"x": [2.0, -1.0], "z": [0.0, 1.0]}, ["high", "low"])
    terms = terms_of(xr.DataArray([-1.0, 2.0], {"profile": ["low", "high"]}))
    expected = curve(formula, profiles, times=[1, 5])
    assert_same(curve(added, profiles, times=[1, 5], **terms), expected)
    with pytest.raises(pj.SpecError, match=r"a profile has no stored value.*by profile"):
        curve(added, profiles, times=[1])


@pytest.mark.parametrize("metric", [pj.auc, pj.brier, pj.roc, pj.calibration, pj.integrated_brier])
def test_accuracy_matches_the_covariates(pair, old, new, metric):
    formula, added = pair
    options = {"landmark": 2, "horizon": 6, "bootstrap": 5}
    for data, terms in (old.data, {}), (new.data, terms_for(new.subjects)):
        assert_same(metric(added, data, **options, **terms), metric(formula, data, **options))
    with pytest.raises(pj.SpecError, match="fit's ids, but other covariates"):
        metric(added, new.data, **options)


def test_computed_risks_take_no_terms(new):
    risks = pd.Series(0.5, new.data.ids)
    with pytest.raises(pj.SpecError, match="hazard_terms= goes with a fit"):
        pj.auc(risks, new.data, landmark=2, horizon=6, cause="a", hazard_terms={"a": 0})


@pytest.mark.parametrize("check", [pj.check_incidence, pj.check_marker])
def test_checks_match_the_covariates(pair, check):
    formula, added = pair
    expected = check(formula, draws=5)
    assert_same(check(added, draws=5), expected)
    assert not np.allclose(check(added, draws=5, marker_terms={"y": 3})["mean"], expected["mean"])


@pytest.mark.parametrize("seed", range(3))
def test_simulations_match_the_covariates(pair, old, seed):
    formula, added = pair
    expected = pj.simulate(formula, old.data, random_seed=seed)
    assert_same(pj.simulate(added, old.data, random_seed=seed), expected)
    # Few survive to so late an entry, so most effects come from the exact sampler.
    subjects = people(200, seed=5)
    options = FOLLOW_UP | {"entry": 5, "masking": 0.3, "random_seed": seed}
    expected = pj.simulate(formula, subjects, **options)
    assert_same(pj.simulate(added, subjects, **options, **terms_for(subjects)), expected)


def test_given_parameters_take_terms_without_draws(pair, old):
    formula, added = pair
    subjects, options = people(50, seed=6), FOLLOW_UP | {"entry": 2, "random_seed": 1}
    x = subjects.set_index("id")["x"]
    terms = {"marker_terms": {"y": 0.4 * x}, "hazard_terms": {"a": (0.8 * x).to_dict()}}
    for source, with_x in (added, formula), (spec_with(""), spec_with("x")):
        expected = pj.simulate(with_x, subjects, truth_with(0.4, 0.8), **options)
        assert_same(pj.simulate(source, subjects, TRUTH, **options, **terms), expected)
    with pytest.raises(pj.SpecError, match="no stored draw goes with parameters="):
        pj.simulate(added, old.data, TRUTH)
    with pytest.raises(pj.SpecError, match="not a posterior draw"):
        pj.simulate(added, subjects, TRUTH, **options, **terms_for(subjects))


@pytest.mark.usefixtures("scratch")
def test_plots_match_the_covariates(pair, old, new):
    formula, added = pair
    options = {"landmark": 2, "horizon": 6, "id": 4}
    for patients, terms in ((old.data,), {}), (tables(new), terms_for(new.subjects)):
        expected = pj.plots.prediction(formula, *patients, **options)
        drawn = pj.plots.prediction(added, *patients, **options, **terms)
        for ours, theirs in zip(drawn, expected, strict=True):
            np.testing.assert_allclose(*(ax.lines[0].get_ydata() for ax in (ours, theirs)), 1e-5)


def test_every_form_of_a_value_gives_the_same_and_replaces_the_stored_draws(added, old):
    ids = old.data.ids
    forms = [
        pd.Series(0.7, ids[::-1]),
        pd.Series(0.7, ids, dtype="Float64").reindex([*ids, 999]),  # blank for somebody else
        dict.fromkeys(map(str, ids), 0.7),
        xr.DataArray(0.7),
        xr.DataArray(np.full(121, 0.7), dims="subject").assign_coords(subject=list(range(121))),
        0.7 + 0 * STEPS.mean("chain"),
    ]
    expected = pj.predict_survival(added, **WHEN, hazard_terms={"a": 0.7})
    assert not np.allclose(expected, pj.predict_survival(added, **WHEN))
    for value in forms:
        assert_same(pj.predict_survival(added, **WHEN, hazard_terms={"A": value}), expected)


def joint(visits, subjects, periods=None):
    columns = {"event_time": "event_time", "entry_time": "entry_time", "cause": "cause"}
    labels = {"censored": "censored", "unknown": "unknown"}
    return pj.JointData(
        visits, subjects, id="id", time="time", periods=periods, **columns, **labels
    )


def test_stored_draws_go_only_to_the_fits_own_subjects(added, old):
    visits, subjects = old.visits, old.subjects
    assert_same(
        pj.predict_survival(added, joint(visits[::-1], subjects[::-1]), **WHEN),
        pj.predict_survival(added, **WHEN),
    )
    last = subjects["id"] == 120
    for patients, reason in [
        (tables(old), "count as new"),
        ([joint(*(t.assign(id=t["id"] + 1) for t in (visits, subjects)))], "id 121 is not one"),
        ([joint(visits, subjects.assign(z=subjects["z"] + last))], "other covariates"),
        ([joint(visits, subjects.assign(event_time=subjects["event_time"] + last))], "outcomes"),
        ([joint(visits.assign(y=visits["y"] + (visits.index == 5)), subjects)], "visits"),
        ([joint(visits[1:], subjects)], "visits"),
    ]:
        with pytest.raises(pj.SpecError, match=f"{reason}.*Pass each as in marker_terms="):
            pj.predict_survival(added, *patients, **WHEN)
    with pytest.raises(pj.SpecError, match=r"hazard_terms\['a'\]: subjects that are not"):
        pj.simulate(added, people(120, seed=1), **FOLLOW_UP, marker_terms={"y": 0})


def test_a_record_that_many_share_identifies_nobody(old):
    plain = old.subjects["event_time"].eq(8) & old.subjects["entry_time"].eq(0)
    ids = old.subjects["id"][plain]
    visits = old.visits.assign(y=old.visits["y"].mask(old.visits["id"].isin(ids), 0.0))
    data = joint(visits, old.subjects)
    _, added = both_fits(SimpleNamespace(data=data, subjects=old.subjects))
    pj.predict_survival(added, data, **WHEN)
    with pytest.raises(pj.SpecError, match="too common"):
        pj.predict_survival(added, data.subset(data.ids == ids.iloc[0]), **WHEN)


def test_own_subjects_are_known_with_strata_and_changing_covariates(old):
    subjects = old.subjects.assign(site=np.resize(["north", "south"], 120))
    visits = old.visits.assign(dose=old.visits["time"] % 2 + old.visits["id"] % 3)
    periods = pd.concat([
        subjects[["id"]].assign(start=0.0, stop=subjects["event_time"] / 2, on=0),
        subjects[["id"]].assign(start=subjects["event_time"] / 2, stop=subjects["event_time"], on=1),
    ])  # fmt: skip
    periods["on"] *= periods["id"] % 2
    data = joint(visits, subjects, periods=periods)
    hazards = [pj.Hazard(cause, pj.Weibull(), "on + z", strata="site") for cause in "ab"]
    model = pj.build_model(pj.JointSpec([pj.Marker("y", pj.Linear(), "dose")], hazards), data)
    anywhere = np.random.default_rng(0).random((1, 1, design_of(model).n_parameters))
    fit = Fit(fit_of(model, anywhere))
    assert not why_not_among(read(fit.design, data.subset(data.ids % 5 == 0)), fit.cohort)
    other = joint(visits, subjects, periods=periods.assign(on=1 - periods["on"]))
    assert why_not_among(read(fit.design, other), fit.cohort)


def test_saved_fits_keep_their_terms_or_ask_for_them(added, old, tmp_path):
    expected = pj.predict_survival(added, **WHEN)
    pj.save(added, tmp_path / "whole.nc")
    assert_same(pj.predict_survival(pj.load(tmp_path / "whole.nc"), old.data, **WHEN), expected)
    pj.save(added, tmp_path / "bare.nc", patient_data=False)
    bare = pj.load(tmp_path / "bare.nc")
    with pytest.raises(pj.SpecError, match=r"patient_data=False.*Pass each"):
        pj.predict_survival(bare, old.data, **WHEN)
    assert_same(pj.predict_survival(bare, old.data, **WHEN, **terms_for(old.subjects)), expected)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"b": 0}, r"fitted without hazard_terms\['b'\].*are: marker_terms\['y'\], hazard_terms"),
        ({"c": 0}, "not a valid cause"),
        ({"a": 0, "A": 1}, "twice"),
        (0.5, "hazard_terms must be a Mapping"),
        ({"a": np.zeros(120)}, "ndarray, which has no labels"),
        ({"a": {1: 0.0}}, "no value for id 2, 3, 4 and 116 more"),
        ({"a": pd.Series(0.0, [1, 1])}, "id 1 more than once"),
        ({"a": pd.Series(np.zeros(200))}, "row number"),
        ({"a": xr.DataArray(pd.Series(np.zeros(200)), dims="subject")}, "row number"),
        ({"a": xr.DataArray(np.zeros(120), dims="subject")}, "has no labels"),
        ({"a": xr.DataArray([0.0], {"id": [1]})}, "dimension 'id'.*only chain, draw, subject"),
        ({"a": STEPS.isel(draw=[0, 1])}, "no value for draw 2"),
        ({"a": STEPS.sel(chain=0)}, "no value for chain 1"),
        ({"a": STEPS.where(STEPS != 4)}, "not finite"),
        ({"a": np.inf}, "not finite"),
        ({"a": dict.fromkeys(range(1, 121), 0) | {7: None}}, "not finite for id 7"),
        ({"a": dict.fromkeys(range(1, 121), "high")}, "not numbers"),
    ],
)
def test_faulty_terms_are_refused_by_name(added, terms, message):
    with pytest.raises((pj.SpecError, pj.DataError), match=message):
        pj.predict_survival(added, **WHEN, hazard_terms=terms)


def test_a_fit_without_terms_takes_none(pair):
    with pytest.raises(pj.SpecError, match="Its added terms are: none"):
        pj.predict_survival(pair[0], **WHEN, marker_terms={"y": 0})
