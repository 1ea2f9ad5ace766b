"""Each figure shows the numbers that it was given, and renders with awkward labels."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure

import pmjoint as pj
from tests.accuracy.known import TRUTH, study
from tests.cases import pbc_data
from tests.fabricate import fit_at

# As mathtext this would fail to render, and a legend would hide it.
AWKWARD = r"_a $\oops$"
SHOWN = r" _a \$\oops\$"
AT = {"landmark": 1, "horizon": 4, "bootstrap": 20}


@pytest.fixture(autouse=True)
def every_figure_renders():
    plt.switch_backend("agg")
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


@pytest.fixture(scope="module")
def data():
    made = study(120, 1)
    subjects = made.subjects.replace({"cause": {"a": AWKWARD}})
    return pj.JointData(
        made.visits.rename(columns={"y": "y $^$"}), subjects, id="id", time="time",
        event_time="event_time", cause="cause", censored="censored", unknown="unknown",
        time_unit="$^$",
    )  # fmt: skip


@pytest.fixture(scope="module")
def fit(data):
    link = pj.SharedEffects("y $^$")
    hazards = [pj.Hazard(cause, pj.Exponential(), "x", link) for cause in (AWKWARD, "b")]
    values = {(f"a_oops{k[1:]}" if k.startswith("a_") else k): v for k, v in TRUTH.items()}
    return fit_at(pj.JointSpec([pj.Marker("y $^$", pj.Linear())], hazards), data, values, draws=20)


def drawn(ax, label):
    return next(line for line in ax.lines if line.get_label().startswith(label)).get_xydata()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_roc_and_calibration_overlay_models(fit, data):
    table, area = pj.roc(fit, data, **AT), pj.auc(fit, data, **AT)["auc"]
    ax = pj.plots.roc(table)
    assert pj.plots.roc(table.query("cause == 'b'"), label="Cox", ax=ax) is ax
    assert legend(ax)[::2] == [f"{SHOWN} (AUC {area.iloc[0]:.2f})", f"Cox: b (AUC {area['b']:.2f})"]
    assert len({line.get_color() for line in ax.lines}) == 4
    groups = pj.calibration(fit, data, **AT)
    expected = groups.query("cause == 'b'")[["predicted", "observed"]]
    np.testing.assert_allclose(drawn(pj.plots.calibration(groups), "b"), expected)


def test_checks(fit):
    check = pj.check_incidence(fit, draws=3)
    axes = pj.plots.incidence_check(check)
    assert [ax.get_title() for ax in axes] == [SHOWN, "b"]
    np.testing.assert_allclose(drawn(axes[1], "Aalen")[:, 1], check["observed"].sel(cause="b"))
    check = pj.check_marker(fit, draws=3)
    points = drawn(pj.plots.marker_check(check), "90th")
    np.testing.assert_allclose(points[:, 1], check["observed"].sel(quantile=0.9))


def test_residuals(fit):
    table = pj.marker_residuals(fit)
    points = pj.plots.marker_residuals(table)[1].collections[0].get_offsets()
    np.testing.assert_allclose(points[:, 1], np.sort(table["standardised"]))
    table = pj.event_residuals(fit)
    x, y = pj.plots.cox_snell(table)[1].lines[-1].get_xydata()[-1]
    rows = table.query("cause == 'b'")
    steps = rows["event"] / rows["cox_snell"].rank(ascending=False)
    assert y == pytest.approx(steps[rows["cox_snell"] <= x].sum())


def test_cohort(data):
    axes = pj.plots.trajectories(data, "y $^$", per_outcome=3, order=["b"])
    assert [ax.get_title().split(" (")[0] for ax in axes] == ["censored", "b", SHOWN, "unknown"]
    assert [len(ax.lines) for ax in axes] == [6] * 4
    assert all(
        line.get_xdata()[-1] in data.exit[data.outcome == "b"] for line in axes[1].lines[1::2]
    )
    bars = pj.plots.visit_counts(data).containers[0]
    mean = sum(round(bar.get_center()[0]) * bar.get_height() / 100 for bar in bars)
    assert mean == pytest.approx(np.bincount(data.visit_subject)[~data.is_event].mean())


def test_forest_agrees_with_the_summary(fits):
    fit = fits("masked")
    ax = pj.plots.forest(fit, ["age", "log_bili: Intercept"], per={"age": 10})
    rows = pj.summary(fit).loc[["death_coef[age]", "death_association[log_bili: Intercept]"]]
    ratios = rows[["hr", "hr_lower", "hr_upper"]].to_numpy() ** [[10], [1]]
    np.testing.assert_allclose(drawn(ax, "death")[:, 0], ratios[:, 0])
    assert ax.texts[2].get_text() == "{:.2f} ({:.2f} to {:.2f})".format(*ratios[0])
    assert ax.get_yticklabels()[0].get_text() == "age, per 10"
    with pytest.raises(pj.SpecError, match="not a valid term"):
        pj.plots.forest(fit, ["weight"])


def test_estimates(fit):
    assert legend(pj.plots.forest(fit)) == [SHOWN, "b"]
    curve = pj.plots.baseline_hazards(fit, [2, 1], cumulative=True)[1].lines[0].get_ydata()
    expected = pj.baseline_hazard(fit, [1, 2], cumulative=True).sel(cause="b")[0, 0]
    np.testing.assert_allclose(curve, expected)
    table = pj.cause_probabilities(fit)
    heights = pj.plots.cause_probabilities(table).patches[0].get_data().values
    np.testing.assert_allclose(heights, np.sort(table[AWKWARD])[::-1])


def test_baselines_by_stratum(pbc):
    hazards = [
        pj.Hazard("death", pj.Exponential(), strata="sex"),
        pj.Hazard("transplant", pj.Exponential()),
    ]
    values = {"death_baseline": [0.1, 0.2], "transplant_baseline": 0.3}
    axes = pj.plots.baseline_hazards(fit_at(pj.JointSpec([], hazards), pbc, values))
    assert legend(axes[0]) == ["male", "female"]
    levels = [line.get_ydata()[0] for ax in axes for line in ax.lines]
    assert levels == pytest.approx([0.1, 0.2, 0.3])


def test_delta_waic(fits):
    joint, null = fits("masked"), fits("masked_null")
    ax = pj.plots.delta_waic({AWKWARD: joint}, null)
    assert drawn(ax, "Sequential")[0, 0] == pj.delta_waic(joint, null).loc["sequential", "delta"]


def test_a_patient_is_shown_only_what_was_known_at_each_landmark(fits):
    fit, (visits, subjects) = fits("masked"), pj.datasets.pbc()
    axes = pj.plots.prediction_updates(fit, visits, subjects, id=2, landmarks=[0, 3], horizon=8)
    for (history, future), landmark in zip(axes, [0, 3], strict=True):
        seen = visits[(visits["id"] == 2) & (visits["year"] <= landmark)]
        np.testing.assert_allclose(history.lines[1].get_xydata(), seen[["year", "log_bili"]])
        risk = pj.predict_incidence(
            fit, pbc_data().subset([1]), landmark=landmark, times=[8], random_seed=0
        )
        expected = [[landmark, 0], [8, risk.sel(cause="death").mean()]]
        np.testing.assert_allclose(drawn(future, "death")[[0, -1]], expected, rtol=1e-3)


def test_given_axes_are_used_and_wrong_ones_refused(fit, data):
    figure = Figure()
    given, at = figure.subplots(1, 2), {"landmark": 2, "horizon": 5}
    assert list(pj.plots.prediction(fit, data, id=3, **at, axes=given)) == list(given)
    figure.draw_without_rendering()
    assert not plt.get_fignums()
    with pytest.raises(pj.SpecError, match="needs 2 axes"):
        pj.plots.baseline_hazards(fit, axes=given[0])
    with pytest.raises(pj.SpecError, match="id= must name"):
        pj.plots.prediction(fit, data, **at)
