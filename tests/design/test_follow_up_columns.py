"""The visit time, the exit and the outcome are not covariates."""

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj
from pmjoint.design.learning import learn
from tests.fabricate import fit_at

N = 20
SUBJECTS = pd.DataFrame({"id": range(N), "exit": 2 + np.arange(N) / 7, "arm": [0, 1] * 10})
SUBJECTS = SUBJECTS.assign(died=[1, 1, 1, 0] * 5, why=["a", "a", "a", None] * 5)
SUBJECTS["entry"] = np.arange(N) % 3 / 10
VISITS = pd.DataFrame({"id": np.repeat(range(N), 3), "t": [0, 1, 2] * N, "y": np.sin(range(3 * N))})
PERIODS = pd.DataFrame({"id": range(N), "start": 0, "stop": SUBJECTS["exit"]})
COLUMNS = {"id": "id", "time": "t", "event_time": "exit", "event": "died", "cause": "why"}
TABLES = {"two tables": (VISITS, SUBJECTS), "long": (VISITS.merge(SUBJECTS), None)}
PLACES = ["marker", "trajectory", "hazard", "association", "strata"]


def spec_of(marker="", trajectory="", hazard="", association="", strata=None):
    return pj.JointSpec(
        [pj.Marker("y", pj.Linear(by=trajectory), marker)],
        [pj.Hazard("a", pj.Exponential(), hazard, pj.Value("y", by=association), strata)],
    )


@pytest.mark.parametrize("tables", TABLES)
@pytest.mark.parametrize(
    ("place", "formula", "advice"),
    [
        ("marker", "arm + arm:t", r'Linear\(by="arm"\)'),
        ("marker", "arm * t", r'Linear\(by="arm"\)'),
        ("marker", "I(log(t + 1) > 0.5)", r'Linear\(by="arm"\)'),
        ("marker", "C(t)", r'Linear\(by="arm"\)'),
        ("marker", "offset(log(t + 1))", "a column of its own"),
        ("trajectory", "arm:t", 'write by="arm"'),
        ("hazard", "arm + arm:t", "periods=.*strata=.*varying="),
        ("association", "t", "varying=True"),
        ("strata", "t", "Piecewise"),
    ],
)
def test_the_visit_time(tables, place, formula, advice):
    with pytest.raises(pj.SpecError, match=f"'t' is the visit time.*{advice}"):
        learn(spec_of(**{place: formula}), pj.JointData(*TABLES[tables], **COLUMNS))


@pytest.mark.parametrize("tables", TABLES)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("column", ["exit", "died", "why", "stop"])
def test_the_exit_and_the_outcome(tables, place, column):
    data = pj.JointData(*TABLES[tables], periods=PERIODS, **COLUMNS)
    formula = column if place == "strata" else f"arm + arm:log({column})"
    with pytest.raises(pj.SpecError, match=f"'{column}' is .*known only afterwards.*varying="):
        learn(spec_of(**{place: formula}), data)


@pytest.mark.parametrize(("place", "advice"), [("marker", "by="), ("hazard", "periods=")])
def test_one_name_for_the_visit_time_and_the_exit(place, advice):
    subjects = SUBJECTS.rename(columns={"exit": "t"})
    data = pj.JointData(VISITS, subjects, **COLUMNS | {"event_time": "t"})
    with pytest.raises(pj.SpecError, match=f"both the visit time and the exit.*{advice}.*varying="):
        learn(spec_of(**{place: "arm:t"}), data)


@pytest.mark.parametrize("entry", ["entry", "t", "stop"])
def test_the_entry_time_is_a_covariate_whatever_its_name(entry):
    subjects = SUBJECTS.rename(columns={"entry": entry})
    data = pj.JointData(VISITS, subjects, entry_time=entry, **COLUMNS)
    cohort = learn(spec_of(hazard=entry, trajectory=entry), data)[1]
    np.testing.assert_array_equal(cohort.covariates[entry][:, 0], SUBJECTS["entry"])


def test_simulation_refuses_the_visit_time_too():
    with pytest.raises(pj.SpecError, match="'time' is the visit time"):
        pj.simulate(spec_of("time"), 5, {}, visits=[0, 1], censoring=2)


def test_a_saved_fit_is_not_checked_again(monkeypatch, tmp_path):
    truth = {"y_coef": [0, 0], "y_sigma": 1, "effect_sd": [1, 1], "effect_corr": np.eye(2)}
    truth |= {"a_coef": 0.5, "a_association": 0, "a_baseline": 0.1}
    with monkeypatch.context() as patch:
        patch.setattr("pmjoint.design.learning.refuse_follow_up_columns", lambda *_: None)
        fit = fit_at(spec_of(hazard="exit"), pj.JointData(VISITS, SUBJECTS, **COLUMNS), truth)
    pj.save(fit, tmp_path / "fit.nc")
    assert pj.load(tmp_path / "fit.nc")["posterior"]["a_coef"].mean() == 0.5


def test_random_effects_of_other_groups_are_explained():
    with pytest.raises(pj.SpecError, match=r"random effects come from the trajectory.*strata="):
        spec_of("arm + (1 | site)")


def test_start_stop_rows_are_sent_to_periods():
    rows = pd.DataFrame({"id": [1, 1, 2], "from": [0, 1, 0], "to": [1, 2, 3], "died": [0, 1, 0]})
    with pytest.raises(pj.DataError, match="start-stop rows, pass them as periods="):
        pj.JointData(None, rows, id="id", entry_time="from", event_time="to", event="died")
