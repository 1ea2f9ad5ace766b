"""Under delayed entry, curves run only where enough subjects are at risk."""

import numpy as np
import pytest

import pmjoint as pj
from tests.accuracy.cohorts import outcomes
from tests.fabricate import fit_at

RATE = 0.02
SPEC = pj.JointSpec([], [pj.Hazard("a", pj.Exponential())])


def cohort(entry, lone=None, seed=0):
    """Ten years of follow-up each, and perhaps one who enters at ``lone`` and dies a year later."""
    wait = np.random.default_rng(seed).exponential(1 / RATE, len(entry))
    if lone is not None:
        entry, wait = np.r_[entry, lone], np.r_[wait, 1]
    return outcomes(entry + np.minimum(wait, 10), np.where(wait < 10, "a", "none"), entry)


def truth(years):
    return -np.expm1(-RATE * years)


def test_a_lone_early_entrant_does_not_decide_the_curve():
    entry = np.linspace(50, 70, 20_000)
    with pytest.warns(pj.DataWarning, match=r"event-free at 50\.009.*there are 1, are left out"):
        found = pj.observed_incidence(cohort(entry, lone=45), [47, 65])
    assert found.attrs["start"] == entry[9]
    assert np.isnan(found["a"][47])
    assert found["a"][65] == pytest.approx(truth(15), abs=0.02)


def test_the_caller_may_choose_the_start():
    data = cohort(np.linspace(50, 70, 20_000), lone=45)
    found = pj.observed_incidence(data, start=55)
    assert (found.attrs["start"], found.index[0], found["a"].iloc[0]) == (55, 55, 0)
    assert found["a"].asof(70) == pytest.approx(truth(15), abs=0.015)
    with pytest.warns(pj.DataWarning, match="few or none"):
        assert pj.observed_incidence(data, [60], start=0)["a"].item() == 1
    for start in -1, 90, np.nan, "55":
        with pytest.raises(pj.SpecError, match="start must be"):
            pj.observed_incidence(data, start=start)


@pytest.mark.parametrize("lone", [None, 35])
def test_a_curve_does_not_cross_a_thin_middle(lone):
    data = cohort(np.repeat([20.0, 40.0], [4_000, 6_000]), lone)
    with pytest.warns(pj.DataWarning, match="event-free at 40"):
        assert pj.observed_incidence(data, [50])["a"].item() == pytest.approx(truth(10), abs=0.02)
    with pytest.warns(pj.DataWarning, match="After 30 too few.*can start at 40"):
        early = pj.observed_incidence(data, [30, 45], start=20)["a"]
    assert early[30] == pytest.approx(truth(10), abs=0.02)
    assert np.isnan(early[45])


def test_without_delayed_entry_the_curve_runs_from_zero_to_the_last_subject():
    found = pj.observed_incidence(outcomes(np.arange(1.0, 31), ["a"] * 30))
    assert found.attrs["start"] == 0
    np.testing.assert_allclose(found["a"], np.arange(31) / 30)


def test_an_event_at_a_time_but_for_rounding_counts():
    data = outcomes([3 * 0.1, 0.7 + 0.1], ["a", "a"])
    assert pj.observed_incidence(data, [0.3, 0.8])["a"].to_dict() == {0.3: 0.5, 0.8: 1}


@pytest.mark.filterwarnings("ignore:The incidence is for")
def test_the_check_is_fair_to_a_right_model():
    p_values = []
    for seed in range(16):
        data = cohort(np.linspace(50, 70, 300), lone=45, seed=seed)
        fit = fit_at(SPEC, data, {"a_baseline": RATE})
        p_values.append(pj.check_incidence(fit, draws=19, random_seed=100 + seed)["p_value"].item())
    # They are uniform on twentieths, so this is three standard errors.
    assert np.mean(p_values) == pytest.approx(0.525, abs=0.22)


@pytest.mark.usefixtures("scratch")
def test_the_check_uses_the_same_start():
    entry = np.linspace(50, 70, 300)
    data = cohort(entry, lone=45)
    fit = fit_at(SPEC, data, {"a_baseline": RATE})
    with pytest.warns(pj.DataWarning, match="left out"):
        check = pj.check_incidence(fit, draws=2)
    first = next(t for t in entry if ((data.entry <= t) & (data.exit > t)).sum() == 10)
    assert check.start == check["time"][0] == first
    assert f"event-free at {first:g}" in pj.plots.incidence_check(check)[0].get_ylabel()
    with pytest.warns(pj.DataWarning, match="Earlier times are NaN"):
        chosen = pj.check_incidence(fit, [50, 65], start=55, draws=2)["observed"].squeeze()
    np.testing.assert_array_equal(
        chosen, [np.nan, pj.observed_incidence(data, 65, start=55)["a"][65]]
    )
    with pytest.raises(pj.SpecError, match="run from 55"):
        pj.check_incidence(fit, [50], start=55)
