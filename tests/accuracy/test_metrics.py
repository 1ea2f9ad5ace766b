"""The metrics on anyone's risks, against hand calculation, other libraries and hidden truth."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pmjoint as pj
from tests.accuracy.cohorts import outcomes, simulated
from tests.cases import pbc_data

AT = {"landmark": 1, "horizon": 5, "cause": "a", "bootstrap": 0}
METRICS = [pj.auc, pj.brier, pj.roc, pj.calibration]


def scores(risks, data, **changes):
    return [f(risks, data, **AT | changes).iloc[0, 0] for f in (pj.auc, pj.brier)]


@pytest.fixture
def worked():
    # Id 1 left at the landmark. Id 4 is censored when id 3 has an event, so leaves three others
    # at risk, who weigh 4/3 each.
    data = outcomes([1, 2, 3, 3, 4, 6, 7], ["a", "a", "b", "none", "a", "none", "a"])
    return pd.Series([0.9, 0.8, 0.6, 0.5, 0.3, 0.3, 0.1], index=data.ids), data


def test_worked_example(worked):
    # Cases are ids 2 (weight 1) and 5 (4/3). Controls are ids 3 (1), 6 and 7 (4/3 each).
    pairs = 1 * 11 / 3 + 4 / 3 * (4 / 3 / 2 + 4 / 3)
    errors = 0.2**2 + 0.6**2 + 4 / 3 * (0.7**2 + 0.3**2 + 0.1**2)
    assert scores(*worked) == pytest.approx([pairs / (7 / 3 * 11 / 3), errors / 6])
    row = pj.brier(*worked, **AT).loc["a"]
    assert row["null"] == pytest.approx(7 / 18 * 11 / 18)
    assert row[["at_risk", "events", "unknown"]].tolist() == [6, 2, 0]


def test_worked_roc_and_calibration(worked):
    curve = pj.roc(*worked, **AT)
    assert curve["threshold"].tolist() == [np.inf, 0.8, 0.6, 0.5, 0.3, 0.1]
    assert curve["sensitivity"].tolist() == pytest.approx(np.array([0, 3, 3, 3, 7, 7]) / 7)
    assert curve["specificity"].tolist() == pytest.approx(np.array([11, 11, 8, 8, 4, 0]) / 11)
    groups = pj.calibration(*worked, **AT, groups=2)
    assert groups["predicted"].tolist() == pytest.approx([0.7 / 3, 1.9 / 3])
    assert groups["observed"].tolist() == pytest.approx([1 / 3, 1 / 2])


def test_integrated_brier_is_the_trapezoid_of_brier_scores(worked):
    risks, data = worked
    table = pd.DataFrame({5: risks, 2.5: risks / 3, 3: risks / 2, 9: risks})
    each = [scores(table[t], data, horizon=t)[1] for t in (2.5, 3, 5)]
    found = pj.integrated_brier(table, data, **AT)["integrated_brier"].item()
    assert found == pytest.approx(np.trapezoid([0, *each], [1, 2.5, 3, 5]) / 4)
    with pytest.raises(pj.SpecError, match="include the horizon"):
        pj.integrated_brier(table[[3, 9]], data, **AT)


@pytest.mark.parametrize("horizon", [7.3, 5.1 + 2.2, 7.3 + 1e-13])
def test_those_censored_exactly_at_the_horizon_are_event_free(horizon):
    data = outcomes([2, 7.3, 7.3, 7.3, 7.3], ["a", "a", "none", "none", "none"])
    risks = pd.Series([0.9, 0.4, 0.5, 0.2, 0.1], index=data.ids)
    errors = 0.1**2 + 0.6**2 + 0.5**2 + 0.2**2 + 0.1**2
    assert scores(risks, data, horizon=horizon) == pytest.approx([5 / 6, errors / 5])


def test_those_who_enter_after_the_landmark_are_not_scored(worked):
    risks, data = worked
    late = outcomes([*data.exit, 4.5], [*data.outcome, "a"], entry=[0, 0, 1, 0.5, 0, 0, 0, 2])
    assert scores(risks, late) == pytest.approx(scores(risks, data))


def test_figures_of_scikit_survival():
    # scikit-survival 0.28: cumulative_dynamic_auc, and brier_score at each of the times.
    bilirubin = pj.datasets.pbc()[0].groupby("id")["bili"].first()
    risks = pd.DataFrame({t: 1 - np.exp(-bilirubin * t / 30) for t in np.linspace(0, 5, 7)[1:]})
    data, at = pbc_data(one_event=True), {"landmark": 0, "horizon": 5, "cause": None}
    assert scores(risks[5], data, **at) == pytest.approx([0.8652105536782, 0.1418343163725])
    assert pj.integrated_brier(risks, data, **at).iloc[0, 0] == pytest.approx(0.0939832407450)


def test_censoring_weights_recover_the_uncensored_scores():
    risks, table = simulated(40_000)
    risks, at_risk = risks.round(2), table["true_time"].to_numpy() > 1
    case = ((table["true_time"] <= 5) & (table["true_cause"] == "a")).to_numpy()[at_risk]
    risk = risks.to_numpy()[at_risk]
    area = stats.mannwhitneyu(risk[case], risk[~case]).statistic / (case.sum() * (~case).sum())
    truth = [area, np.mean((case - risk) ** 2)]
    assert scores(risks, outcomes(table["true_time"], table["true_cause"])) == pytest.approx(truth)
    censored = outcomes(table["time"], table["cause"])
    assert scores(risks, censored) == pytest.approx(truth, abs=0.005)
    groups = pj.calibration(risks, censored, **AT)
    assert groups["observed"].tolist() == pytest.approx(groups["predicted"].tolist(), abs=0.025)


@pytest.mark.parametrize("masking", ["any", "subset", "other causes", "early"])
def test_hidden_causes_leave_the_scores_close(masking):
    risks, table = simulated(40_000)
    causes = {"subset": ["a", "b"], "other causes": ["b", "c"]}.get(masking, ["a", "b", "c"])
    chance = np.where(table["time"] < 2, 0.7, 0.05) if masking == "early" else 0.3
    hidden = table["cause"].isin(causes) & (np.random.default_rng(1).random(len(table)) < chance)
    masked = outcomes(table["time"], table["cause"].mask(hidden, "?"), unknown={"?": causes})
    whole = outcomes(table["time"], table["cause"])
    assert scores(risks, masked) == pytest.approx(scores(risks, whole), abs=0.005)
    observed = [pj.calibration(risks, data, **AT)["observed"].tolist() for data in (masked, whole)]
    assert observed[0] == pytest.approx(observed[1], abs=0.02)


def test_an_unknown_event_hands_its_weight_to_the_known_ones():
    data = outcomes([2, 3, 4, 4.5, 6], ["a", "b", "?", "c", "none"], unknown={"?": ["a", "b"]})
    risks = pd.Series([0.5, 0.6, 0.99, 0.2, 0.1], index=data.ids)
    errors = 1.5 * (0.5**2 + 0.6**2) + 0.2**2 + 0.1**2
    assert scores(risks, data) == pytest.approx([2 / 3.5, errors / 5])


def test_an_unknown_event_with_no_stand_in_is_refused_only_for_its_causes():
    data = outcomes([2, 3, 6, 7], ["c", "?", "a", "b"], unknown={"?": ["a", "b"]})
    risks = pd.Series([0.5, 0.6, 0.2, 0.1], index=data.ids)
    assert scores(risks, data, cause="c") == pytest.approx([2 / 3, 0.66 / 4])
    with pytest.raises(pj.DataError, match="id 2 may be of cause 'a'"):
        scores(risks, data)


def test_intervals_are_as_wide_as_the_spread_over_studies():
    risks, table = simulated(60_000)
    hidden = (table["cause"] != "none") & (np.random.default_rng(1).random(len(table)) < 0.3)
    data = outcomes(table["time"], table["cause"].mask(hidden, "?"), unknown="?")
    studies = [data.subset(rows) for rows in np.split(np.arange(60_000), 100)]
    for metric in pj.auc, pj.brier:
        found = pd.concat(metric(risks[s.ids], s, **AT | {"bootstrap": 200}) for s in studies)
        width = (found["upper"] - found["lower"]).mean()
        # The SD of 100 studies is itself uncertain by 7%.
        assert width == pytest.approx(2 * 1.96 * found.iloc[:, 0].std(), rel=0.21)


def test_a_group_without_cases_still_has_an_interval():
    data = outcomes([6] * 10 + [2] * 10, ["none"] * 10 + ["a"] * 10)
    risks = pd.Series([0.1] * 10 + [0.9] * 10, index=data.ids)
    groups = pj.calibration(risks, data, **AT | {"bootstrap": 50})
    exact = [stats.binomtest(k, 10).proportion_ci() for k in (0, 10)]
    np.testing.assert_allclose(groups[["lower", "upper"]], exact)


@pytest.mark.parametrize("metric", METRICS)
def test_risks_are_joined_on_id(metric, worked):
    risks, data = worked
    shuffled = pd.concat([risks.iloc[:0:-1], pd.Series({99: 7.0})]).rename(index=str)
    at = AT | {"bootstrap": 20}
    pd.testing.assert_frame_equal(metric(shuffled, data, **at), metric(risks, data, **at))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r.drop(3), "Id 3 is at risk"),
        (lambda r: r.mask(r.index == 3), "id 3 is blank or outside"),
        (lambda r: r * 100, "outside 0 to 1"),
        (lambda r: r - 0.2, "id 7 is blank or outside"),
        (lambda r: pd.concat([r, r.loc[[2]]]), "Id 2 has more than one"),
        (lambda r: r.reset_index(drop=True), "row number"),
        (lambda r: r.reset_index(drop=True).sort_values(), "row number"),
        (lambda r: r.to_numpy(), "indexed by id"),
    ],
)
def test_bad_risks_are_refused(change, message, worked):
    with pytest.raises(pj.PmjointError, match=message):
        pj.auc(change(worked[0]), worked[1], **AT)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cause": None}, "which cause"),
        ({"cause": "z"}, "not a valid cause"),
        ({"landmark": 5, "horizon": 3}, "count from time zero"),
        ({"horizon": [5, 6]}, "one finite number"),
        ({"landmark": 7, "horizon": 8}, "Nobody is under observation"),
        ({"horizon": 6.5}, "at most 6"),
        ({"bootstrap": -1}, "bootstrap"),
        ({"prob": 95}, "prob"),
    ],
)
def test_bad_arguments_are_refused(changes, message, worked):
    with pytest.raises(pj.PmjointError, match=message):
        pj.brier(worked[0], worked[1].subset(range(6)), **AT | changes)


def test_auc_without_cases_is_blank_with_a_warning(worked):
    with pytest.warns(pj.DataWarning, match="undefined"):
        assert np.isnan(scores(*worked, landmark=4)[0])
