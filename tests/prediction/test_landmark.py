"""A risk reads everything up to its landmark, and after it only periods that the caller passes."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmjoint as pj
from tests.fabricate import fit_at

N = 60
IDS = 1 + np.arange(N)
COLUMNS = {"id": "id", "time": "time", "event_time": "exit", "event": "died"}
PLAN = pd.DataFrame(
    {"id": IDS.repeat(2), "start": [0, 2] * N, "stop": [2, 9] * N, "on": [0, 1] * N}
)
TREATED = pj.JointSpec([], [pj.Hazard("event", pj.Exponential(), "x + on")])
RATES = {"event_coef": [0.0, np.log(1 / 3)], "event_baseline": 0.3}


def recorded(periods, subjects):
    """Periods as a study records them, ending at each exit."""
    exit = periods["id"].map(subjects.set_index("id")["exit"])
    return periods.assign(stop=np.minimum(periods["stop"], exit))[periods["start"] < exit]


def risk(fit, *patients, **options):
    risks = pj.predict_incidence(fit, *patients, average=True, random_seed=1, **options)
    return risks.to_numpy().ravel()


@pytest.fixture(scope="module")
def trial():
    """Identical subjects, all of whom start treatment at time 2 if they are alive."""
    exit = np.linspace(0.15, 6.05, N)
    subjects = pd.DataFrame({"id": IDS, "exit": exit, "died": exit < 5, "x": IDS % 3})
    data = pj.JointData(None, subjects, periods=recorded(PLAN, subjects), **COLUMNS)
    return data, fit_at(TREATED, data, RATES)


@pytest.mark.parametrize("own", [True, False])
@pytest.mark.parametrize(
    ("periods", "spent"),
    [
        (None, 0.3 * 3),
        (PLAN, 0.3 + 0.1 * 2),
        (PLAN[PLAN["on"] == 1], 0.3 + 0.1 * 2),
        (PLAN.assign(on=1), 0.1 * 3),
        (PLAN.assign(on=1 - PLAN["on"], id=PLAN["id"].map("{:03}".format)), 0.1 + 0.3 * 2),
    ],
)
def test_the_future_is_the_landmarks_value_or_the_callers_plan(trial, own, periods, spent):
    data, fit = trial
    found = risk(fit, None if own else data, landmark=1, times=4, periods=periods)
    np.testing.assert_allclose(found, -np.expm1(-spent))


@pytest.mark.parametrize("landmark", [2, np.nextafter(2, 0), np.nextafter(2, 3)])
def test_a_period_that_starts_at_the_landmark_counts(trial, landmark):
    data, fit = trial
    found = risk(fit, data, landmark=landmark, times=4)[data.exit > 2]
    np.testing.assert_allclose(found, -np.expm1(-0.1 * 2))


@pytest.mark.parametrize(("periods", "spent"), [(None, 0.9), (PLAN, 0.5)])
def test_every_metric_scores_identical_subjects_alike(trial, periods, spent):
    data, fit = trial
    options = {"landmark": 1, "horizon": 4, "bootstrap": 0}
    same = pd.Series(-np.expm1(-spent), pd.Index(IDS, name="id"))
    assert pj.auc(fit, data, periods=periods, **options)["auc"].item() == pytest.approx(0.5)
    for metric in pj.brier, pj.roc, pj.calibration:
        found = metric(fit, data, periods=periods, **options)
        pd.testing.assert_frame_equal(found, metric(same, data, **options))
    times = np.linspace(1, 4, 21)[1:]
    gain = 0 if periods is None else 0.2 * np.maximum(times - 2, 0)
    curves = pd.DataFrame([-np.expm1(gain - 0.3 * (times - 1))] * N, same.index, times)
    pd.testing.assert_frame_equal(
        pj.integrated_brier(fit, data, periods=periods, **options),
        pj.integrated_brier(curves, data, **options),
    )


@pytest.mark.parametrize(("periods", "spent"), [(None, 0.9), (PLAN, 0.5)])
def test_cross_validation_reads_only_a_plan(trial, monkeypatch, periods, spent):
    data, fit = trial
    module = "pmjoint.workflows.cross_validation"
    monkeypatch.setattr(f"{module}.fit_quietly", lambda *arguments: fit)
    monkeypatch.setattr(f"{module}.diagnostics", lambda idata: {"converged": True})
    result = pj.cross_validate(
        TREATED, data, landmark=1, horizon=4, periods=periods, bootstrap=0, progressbar=False
    )
    np.testing.assert_allclose(result.risks, -np.expm1(-spent))


def test_replicated_subjects_who_outlive_their_record_follow_a_plan(trial):
    check = pj.check_incidence(trial[1], [4], periods=PLAN, draws=200)
    error = check["replicated"].std().item() / 200**0.5
    assert check["mean"].item() == pytest.approx(-np.expm1(-0.3 * 2 - 0.1 * 2), abs=3 * error)


def test_a_plan_that_cannot_be_followed_is_refused(trial):
    data, fit = trial
    options = {"landmark": 1, "horizon": 4}
    with pytest.raises(pj.DataError, match="no rows for id 60"):
        pj.cross_validate(TREATED, data, periods=PLAN[:-2], **options)
    with pytest.raises(pj.DataError, match="none of the hazards' columns"):
        pj.auc(fit, data, periods=PLAN.rename(columns={"on": "no"}), **options)
    with pytest.raises(pj.SpecError, match="goes with a fit"):
        pj.auc(pd.Series(0.5, IDS), data, periods=PLAN, **options)


def test_a_plan_reaches_interactions_with_steady_covariates(trial):
    data, x = trial[0], IDS % 3
    spec = TREATED.with_hazard("event", covariates="x * on")
    fit = fit_at(spec, data, RATES | {"event_coef": [0.2, -1, 0.5]})
    expected = -np.expm1(-0.3 * np.exp(0.2 * x) * (1 + 2 * np.exp(0.5 * x - 1)))
    options = {"landmark": 1, "times": 4}
    np.testing.assert_allclose(risk(fit, data, periods=PLAN, **options), expected)
    np.testing.assert_allclose(risk(fit, periods=PLAN.assign(x=x.repeat(2)), **options), expected)
    with pytest.raises(pj.DataError, match="also needs 'x'"):
        risk(fit, periods=PLAN, **options)


def test_a_plan_may_be_in_dates(trial):
    zero = pd.Timestamp("2020-01-01")

    def dated(table, *columns):
        return table.assign(**{c: zero + pd.to_timedelta(table[c], "D") for c in columns})

    subjects = trial[0].subjects
    data = pj.JointData(
        None,
        dated(subjects, "exit").assign(zero=zero),
        periods=dated(recorded(PLAN, subjects), "start", "stop"),
        time_zero="zero",
        time_unit="days",
        **COLUMNS,
    )
    fit, plan = fit_at(TREATED, data, RATES), dated(PLAN, "start", "stop")
    np.testing.assert_allclose(risk(fit, data, landmark=1, times=4, periods=plan), -np.expm1(-0.5))
    with pytest.raises(pj.DataError, match="as a JointData"):
        risk(fit, landmark=1, times=4, periods=plan)


def test_periods_that_all_follow_the_landmark_give_no_risk(trial):
    subjects = trial[0].subjects.assign(entry=2.0 * (IDS == N))
    periods = recorded(PLAN.drop(index=2 * N - 2), subjects)
    data = pj.JointData(None, subjects, periods=periods, entry_time="entry", **COLUMNS)
    fit = fit_at(TREATED.replace(entry="from_entry"), data, RATES)
    with pytest.warns(pj.DataWarning, match="id 60 start after the landmark"):
        found = risk(fit, landmark=1, times=4)
    np.testing.assert_allclose(found, np.where(IDS == N, np.nan, -np.expm1(-0.9)))


FULL = pj.JointSpec(
    [
        pj.Marker("y", pj.Intercept(), "dose"),
        pj.Marker("hits", pj.Intercept(), family=pj.Bernoulli("tries")),
    ],
    [pj.Hazard("event", pj.Weibull(), "on", [pj.Value("y"), pj.Area("hits", window=1.0)])],
)
TRUTH = {
    "y_coef": [0, 0.8], "y_sigma": 0.4, "hits_coef": 0, "effect_sd": [0.7, 0.5],
    "event_coef": -1, "event_association": [0.6, 0.3], "event_baseline": [0.1, 1.3],
}  # fmt: skip


def tables(seed, landmark=0.0, n=12):
    """Up to the landmark the records are the same for every seed. All subjects outlive it."""
    ids, grid = IDS[:n].repeat(8), np.tile(np.arange(8.0), n)
    before, after = np.random.default_rng(0), np.random.default_rng([1, seed])

    def column(draw):
        return np.where(grid <= landmark, draw(before), draw(after))

    subjects = pd.DataFrame({"id": IDS[:n], "exit": after.uniform(landmark + 0.01, 8, n)})
    subjects["died"] = after.random(n) < 0.5
    rows = pd.DataFrame({"id": ids, "start": grid, "stop": grid + 1})
    periods = rows.assign(on=column(lambda rng: rng.normal(size=8 * n)))
    visits = recorded(
        rows.assign(
            y=column(lambda rng: rng.normal(size=8 * n)),
            dose=column(lambda rng: rng.normal(size=8 * n)),
            hits=column(lambda rng: rng.integers(0, 4, 8 * n)),
            tries=column(lambda rng: rng.integers(4, 9, 8 * n)),
        ),
        subjects,
    )
    visits = visits.rename(columns={"start": "time"}).drop(columns="stop")
    return visits, subjects, recorded(periods, subjects)


def joined(visits, subjects, periods):
    return pj.JointData(visits, subjects, periods=periods, **COLUMNS)


@pytest.fixture(scope="module")
def full():
    return fit_at(FULL, joined(*tables(0, n=N)), TRUTH)


@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.sampled_from([0, 1, 3]) | st.floats(0, 4), st.integers(2, 1_000))
def test_changing_anything_after_the_landmark_changes_no_prediction(full, landmark, seed):
    options = {"landmark": landmark, "times": [5, 7], "random_seed": 1}
    one, other = joined(*tables(1, landmark)), joined(*tables(seed, landmark))
    for predict, extra in [
        (pj.predict_incidence, {}),
        (pj.predict_survival, {"periods": PLAN}),
        (pj.predict_marker, {"marker": "y"}),
        (pj.predict_marker, {"marker": "hits"}),
    ]:
        expected = predict(full, one, **options, **extra)
        np.testing.assert_array_equal(predict(full, other, **options, **extra), expected)


def test_a_plan_for_a_record_is_the_same_as_one_table_of_both(full):
    visits, subjects, periods = tables(1, landmark=2.5)
    plan = pd.DataFrame({"id": subjects["id"], "start": 3.0, "stop": 4.0, "on": 2.0})
    past = periods[periods["start"] < 3].assign(stop=lambda table: table["start"] + 1)
    options = {"landmark": 2.5, "times": 6}
    np.testing.assert_allclose(
        risk(full, joined(visits, subjects, periods), periods=plan, **options),
        risk(full, visits, subjects, periods=pd.concat([past, plan]), **options),
    )


def patient(*times):
    rising = np.arange(3.0)[-len(times) :]
    table = {"id": 1, "time": times, "y": rising, "dose": -rising, "hits": 3, "tries": 3 + rising}
    return pd.DataFrame(table).assign(on=0)


@pytest.mark.parametrize(
    ("exact", "rounded", "landmark"),
    [
        ((0, 0.3), (0, 3 * 0.1), 0.3),
        ((0, 0.8), (0, 0.8), 0.7 + 0.1),
        ((0.3,), (3 * 0.1,), 0.3),
        ((0,), (3 * 0.1 - 0.3,), 0),
        ((0,), (0,), 0.3 - 3 * 0.1),
    ],
)
def test_a_visit_at_the_landmark_but_for_rounding_counts(full, exact, rounded, landmark):
    np.testing.assert_allclose(
        risk(full, patient(*rounded), landmark=landmark, times=5),
        risk(full, patient(*exact), landmark=exact[-1], times=5),
    )


def test_a_time_at_the_landmark_but_for_rounding_is_the_landmark(full):
    assert risk(full, patient(0), landmark=3 * 0.1, times=0.3) == 0
    assert risk(full, patient(0), landmark=0.3, times=3 * 0.1) == 0


@pytest.mark.usefixtures("scratch")
@pytest.mark.parametrize("periods", [None, PLAN[:2]])
@pytest.mark.parametrize("as_tables", [True, False])
def test_a_plot_shows_what_the_prediction_read(full, periods, as_tables):
    visits, subjects = patient(0, 3 * 0.1, 1), pd.DataFrame({"id": [1], "exit": 6, "died": True})
    shown = visits if as_tables else joined(visits, subjects, recorded(PLAN[:2], subjects))
    history, future = pj.plots.prediction(
        full, shown, landmark=0.3, horizon=5, marker="y", periods=periods, random_seed=1
    )
    assert history.lines[1].get_ydata().tolist() == [0, 1]
    expected = risk(full, visits, landmark=0.3, times=5, periods=periods)
    assert future.lines[0].get_ydata()[-1] == pytest.approx(expected.item())
