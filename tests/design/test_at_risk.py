"""Covariates that the baseline absorbs, and pieces in which nobody is at risk."""

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj
from pmjoint.design.learning import learn

N = 40
SUBJECTS = pd.DataFrame({"id": range(N), "exit": 0.5 + np.arange(N) / 5, "died": 1})
SUBJECTS = SUBJECTS.assign(treated=[0, 1] * 20, drug=["a", "b"] * 20, site=[*"xxyy"] * 10)
SUBJECTS["age"] = 60 + 9 * np.sin(range(N))
STEP = pj.Piecewise(cuts=[4])


class Stepped(pj.Baseline):
    def basis(self, time):
        return np.column_stack([np.ones(len(time)), time, 1e4 * (time > 4)])

    def breaks(self):
        return (4.0,)


def labels(baseline, formula, strata=None, switch=4.0, subjects=SUBJECTS, **options):
    before = subjects[["id"]].assign(start=0, stop=switch, late=0)
    periods = pd.concat([before, before.assign(start=switch, stop=20, late=1)])
    data = pj.JointData(
        None, subjects, id="id", event_time="exit", event="died", periods=periods, **options
    )
    spec = pj.JointSpec([], [pj.Hazard("event", baseline, formula, strata=strata)])
    return learn(spec, data)[0].hazards[0].labels


@pytest.mark.parametrize("baseline", [STEP, pj.Piecewise(cuts=[2, 4, 6]), Stepped()])
@pytest.mark.parametrize(
    ("formula", "absorbed"),
    [
        ("age + drug + drug:late", r"of 'drug\[a\]:late', 'drug\[b\]:late' is"),
        ("age + treated * late", "Term 'late' is"),
        ("age + I(age + 3 * late)", r"of 'age', 'I\(age \+ 3 \* late\)' is"),
    ],
)
def test_a_step_at_a_cut_is_refused(baseline, formula, absorbed):
    with pytest.raises(pj.DataError, match=rf'{absorbed}.*"treated \+ treated:late"'):
        labels(baseline, formula)


def test_what_the_message_advises_is_accepted():
    assert labels(STEP, "treated + treated:late") == ["treated", "treated:late"]


@pytest.mark.parametrize(
    "baseline",
    [pj.Exponential(), pj.Weibull(), pj.Gompertz(), pj.SplineHazard(), pj.Piecewise(cuts=[3.9])],
)
def test_a_step_that_the_baseline_lacks_is_accepted(baseline):
    assert labels(baseline, "late") == ["late"]
    assert labels(baseline, "late", subjects=SUBJECTS.assign(exit=[4, 8] * 20)) == ["late"]


def test_a_step_within_a_stratum():
    with pytest.raises(pj.DataError, match="Term 'treated:late'"):
        labels(STEP, "age + treated:late", strata="drug")
    assert labels(STEP, "treated:late", strata="site") == ["treated:late"]


def test_a_step_that_misses_the_cut_only_by_rounding():
    with pytest.raises(pj.DataError, match="absorbs"):
        labels(STEP, "late", switch=4 + 1e-12)


def test_one_subject_who_switches_at_another_time_identifies_the_step():
    assert labels(STEP, "late", switch=np.r_[np.full(N - 1, 4), 4.1]) == ["late"]


def test_a_change_after_every_exit():
    with pytest.raises(pj.DataError, match=r"'late' is constant.*time at risk"):
        labels(pj.Weibull(), "late", switch=15)


def test_groups_that_are_never_at_risk_together():
    late = SUBJECTS["exit"] > 4
    subjects = SUBJECTS.assign(wave=late, entry=4 * late)
    with pytest.raises(pj.DataError, match="Term 'wave'"):
        labels(STEP, "age + wave", subjects=subjects, entry_time="entry")


def test_a_step_that_only_smoothing_identifies():
    with pytest.warns(pj.DataWarning, match="only the smoothing prior"):
        labels(pj.Piecewise(cuts=[2, 4], smooth=True), "late")


def test_nearly_collinear_covariates_are_not_taken_for_absorbed():
    assert len(labels(STEP, "I(age + 2000) + I((age + 2000) ** 2) + I((age + 2000) ** 3)")) == 3


@pytest.mark.parametrize(
    ("cuts", "changes", "options", "piece"),
    [
        ([4, 12], {}, {}, "'12 to inf'"),
        ([4, SUBJECTS["exit"].max()], {}, {}, "'8.3 to inf'"),
        ([0.25, 4], {"entry": 0.25}, {"entry_time": "entry"}, "'0 to 0.25'"),
        ([2, 3], {"entry": [0, 3] * 20, "exit": [2, 5] * 20}, {"entry_time": "entry"}, "'2 to 3'"),
        ([4], {"exit": [3, 5] * 20}, {"strata": "drug"}, "'a: 4 to inf'"),
    ],
)
def test_an_empty_piece_is_noted(cuts, changes, options, piece):
    with pytest.warns(pj.DataWarning, match=f"Nobody is at risk in the piece {piece} of"):
        labels(pj.Piecewise(cuts=cuts), "age", subjects=SUBJECTS.assign(**changes), **options)
