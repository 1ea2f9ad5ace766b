import json

import numpy as np
import pandas as pd
import pytest

from pmjoint.data import Histories, JointData, Layout
from pmjoint.errors import DataError, SpecError


def test_yes_no_markers(study):
    study.visits["a"] = ["Yes", "no", None, "NO ", "yes", "", "no", "no"]
    study.visits["b"] = [True, False, None, False, True, None, False, False]
    data = study.read()
    for name in "ab":
        np.testing.assert_array_equal(data.marker(name), [1, 0, np.nan, 0, 1, np.nan, 0, 0])


def test_marker_labels(study):
    study.visits["grade"] = ["mild", "Mild ", None, 2.0, "2", "mild", " ", "severe"]
    expected = ["mild", "Mild", None, "2", "2", "mild", None, "severe"]
    assert study.read().marker_labels("grade").tolist() == expected


@pytest.mark.parametrize("value", ["1,5", "<0.1", "n/a", "1_000", "nan", np.inf])
def test_a_marker_that_is_not_a_number(study, value):
    study.visits["y"] = [1, 2, 3, 4, 5, value, 7, 8]
    with pytest.raises(DataError) as caught:
        study.read().marker("y")
    assert f"('{value}') for id 7." in str(caught.value)


def test_a_missing_column_lists_the_valid_names(study):
    data = study.read()
    with pytest.raises(DataError, match=r"no column 'Y2'\. Its columns are 'id', 't', 'y'"):
        data.marker("Y2")
    with pytest.raises(DataError, match=r"no column 'agee'.*'age'"):
        data.subject_covariates(["agee"])


def test_a_measurement_without_a_time_is_not_dropped(study):
    long = study.long
    long.loc[long["id"] == 30, "y"] = 9.0
    with pytest.raises(DataError, match="'y' has a value where 't' is blank for id 30"):
        study.read(long).marker("y")


@pytest.mark.parametrize(
    "ages",
    [
        ["61,5", "48,0", "70,25", "55,0", "66,0"],
        [61, 48, "n/a", 55, 66],
        ["<18", "<18", "<18", "<18", 66],
        [61, None, 70, 55, 66],
        [61, np.inf, 70, 55, 66],
        pd.date_range("2020-01-01", periods=5),
    ],
)
def test_a_spoilt_number_never_becomes_a_factor(study, ages):
    study.subjects["age"] = ages
    with pytest.raises(DataError, match=r"Column 'age' .* for id \d"):
        study.read().subject_covariates(["age"])


def test_many_numbers_with_units_never_become_a_factor(study):
    subjects = pd.DataFrame({"id": range(20), "weight": [f"{60 + i} kg" for i in range(20)]})
    with pytest.raises(DataError, match="'60 kg'"):
        Histories(None, subjects, Layout("id")).subject_covariates(["weight"])


def test_kinds_of_covariate(study):
    study.subjects["band"] = ["<65", "<65", ">=65", "<65", ">=65"]
    study.subjects["stage"] = pd.Categorical(["3+", "1", "2", "1", "2"], ["3+", "2", "1"])
    study.subjects["flag"] = [True, False, True, True, False]
    frame = study.read().subject_covariates(["band", "stage", "flag"])
    assert frame["band"].cat.categories.tolist() == ["<65", ">=65"]
    assert frame["stage"].cat.categories.tolist() == ["3+", "2", "1"]
    assert frame["flag"].dtype == np.float64
    assert frame["flag"].tolist() == [1, 0, 1, 1, 0]


@pytest.mark.parametrize(("column", "value"), [("exit", 5.0), ("status", "death")])
def test_a_subject_with_two_outcomes(study, column, value):
    long = study.long
    long.loc[1, column] = value
    assert f"{column!r} varies between one subject's rows for id 1." in study.error(long)


def test_every_covariate_problem_is_reported(study):
    long = study.long
    long.loc[1, "sex"], long.loc[3, "age"] = "female", None
    with pytest.raises(DataError) as caught:
        study.read(long).subject_covariates(["sex", "age"])
    varying, blank = caught.value.problems
    assert "'sex' varies between one subject's rows for id 1." in varying
    assert "'age' is blank for id 2." in blank


def test_every_table_problem_is_reported(study):
    study.subjects["exit"] = [0.5, -1, "soon", 6, 1]
    study.subjects.loc[4, "status"] = None
    study.visits.loc[7, "id"] = 99
    message = study.error()
    assert message.startswith("The data have 5 problems:")
    for part in ("lacks: 99", "'soon'", "before time zero", "'status' is blank", "after the exit"):
        assert part in message


def test_a_constant_visit_column_serves_as_a_subjects(study):
    study.visits["site"] = list("aaabbabb")
    data = study.read()
    assert not data.varies("site")
    assert data.subset([0, 1, 2, 3]).subject_covariates(["site"])["site"].tolist() == list("abab")
    with pytest.raises(DataError, match="id 30 has none"):
        data.subject_covariates(["site"])


def test_visit_covariates(study):
    data = study.read(study.visits[::-1], study.subjects)
    assert [data.varies(name) for name in ("y", "t", "age")] == [True, True, False]
    frame = data.visit_covariates(["y", "age", "sex"])
    np.testing.assert_array_equal(frame["y"], study.visits["y"])
    assert frame["age"].tolist() == [61.5] * 3 + [48] * 2 + [70.25] + [55] * 2
    assert frame["sex"].tolist() == ["male"] * 3 + ["female"] * 3 + ["male"] * 2


def test_a_column_in_both_tables(study):
    study.subjects["y"] = [10, 20, 30, 40, 50]
    data = study.read()
    assert data.subject_covariates(["y"])["y"].tolist() == [10, 20, 30, 40, 50]
    assert data.subset([2]).visit_covariates(["y"])["y"].tolist() == [3]


def test_survival_data_alone(study):
    data = study.read(None, study.subjects, time=None)
    assert data.exit.tolist() == [4, 2.5, 3, 6, 1]
    assert data.visit_subject.shape == data.visit_time.shape == (0,)
    with pytest.raises(DataError, match="no column 'y'"):
        data.marker("y")


@pytest.mark.parametrize("visits", [None, pd.DataFrame(), pd.DataFrame(columns=["id", "t", "y"])])
def test_a_new_patient_without_visits(study, visits):
    new = Histories(visits, pd.DataFrame({"id": ["new"], "age": [50]}), study.read().layout)
    assert new.ids.tolist() == ["new"]
    assert new.marker("y").shape == new.marker_labels("y").shape == (0,)
    assert new.visit_covariates(["age", "dose"]).shape == (0, 2)
    assert new.subject_covariates(["age"])["age"].tolist() == [50]


def test_new_patients_need_no_outcome(study):
    new = Histories(study.long.drop(columns=["exit", "status"]), None, study.read().layout)
    assert repr(new) == "Histories(5 subjects, 8 visits)"


@pytest.mark.parametrize("chosen", [[3, 1, 4], np.array([False, True, False, True, True])])
def test_subset(study, chosen):
    study.subjects["entry"] = [0, 0.1, 0.2, 0.3, 0.4]
    data = study.read(study.long, entry_time="entry")
    part = data.subset(chosen)
    assert isinstance(part, JointData)
    assert part.ids.tolist() == [2, 10, 30]
    assert part.visit_subject.tolist() == [0, 0, 1, 1]
    assert part.marker("y").tolist() == [0.25, 0.75, 4, 5]
    assert (part.entry.tolist(), part.exit.tolist()) == ([0.1, 0.3, 0.4], [2.5, 6, 1])
    assert part.outcome.tolist() == ["death", "unknown", "death"]
    assert part.subject_covariates(["age"])["age"].tolist() == [48, 55, 66]
    assert study.is_clean(data)


@pytest.mark.parametrize("chosen", [[], [30], [1, 1], [True, False], ["1"]])
def test_an_impossible_subset(study, chosen):
    with pytest.raises(SpecError, match="positions"):
        study.read().subset(chosen)


def test_layout_record(study):
    layout = study.read(time_unit="cycles").layout
    assert Layout.from_record(json.loads(json.dumps(layout.to_record()))) == layout
    for record in (None, {}, layout.to_record() | {"id": 3}):
        with pytest.raises(SpecError):
            Layout.from_record(record)


def test_display(study):
    study.subjects.loc[2, "status"] = "<b>relapse</b>"
    data = study.read(time_unit="years")
    assert [" ".join(line.split()) for line in repr(data).splitlines()[1:]] == [
        "Subjects 5",
        "Visits 8",
        "Visits per subject median 2, from 0 to 3",
        "Subjects without visits 1",
        "Follow-up (years) median 3, from 1 to 6",
        "Events <b>relapse</b>: 1, death: 2",
        "Unknown cause unknown: 1",
        "Censored alive: 1",
        "Missing in visits y: 1",
    ]
    assert "&lt;b&gt;relapse" in data._repr_html_()
    assert "<b>" not in data._repr_html_()
