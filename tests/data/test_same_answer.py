"""Tables that differ from the clean one only in form."""

import io
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest


def test_clean_tables(study):
    data = study.read()
    assert study.is_clean(data)
    assert data.ids.dtype == np.int64
    assert data.ids.tolist() == [1, 2, 7, 10, 30]
    assert data.causes == ("death", "relapse")
    assert data.outcome.tolist() == ["alive", "death", "relapse", "unknown", "death"]
    assert data.is_event.tolist() == [False, True, True, True, True]
    assert data.is_unknown.tolist() == [False, False, False, True, False]
    assert data.entry is None
    pd.testing.assert_frame_equal(data.visits, study.visits)
    pd.testing.assert_frame_equal(data.subjects, study.subjects)


def with_empty_rows(table):
    spaces = pd.DataFrame({name: [None, " "] for name in table})
    return pd.concat([table[:2], spaces, table[2:]])


FORMS = {
    "reversed": lambda table: table[::-1],
    "sorted by the second column": lambda table: table.sort_values(table.columns[1]),
    "id last": lambda table: table[table.columns[::-1]],
    "id as index": lambda table: table.set_index("id"),
    "duplicate index": lambda table: table.set_axis([5] * len(table)),
    "nullable": lambda table: table.convert_dtypes(),
    "categorical but for age": lambda t: t.astype({c: "category" for c in t if c != "age"}),
    "objects": lambda table: table.astype(object),
    "text": lambda table: table.map(lambda cell: "" if pd.isna(cell) else f" {cell} "),
    "decimals": lambda t: t.map(lambda x: Decimal(x) if isinstance(x, float) and x == x else x),
    "padded headers": lambda table: table.rename(columns=" {} ".format),
    "empty rows": with_empty_rows,
    "empty rows from a reader": lambda table: table.reindex(range(-1, len(table) + 2)),
    "unused column of lists": lambda table: table.assign(notes=[[1]] * len(table)),
    "polars": lambda table: pl.read_csv(io.StringIO(table.to_csv(index=False))),
}


@pytest.mark.parametrize("form", FORMS)
def test_form_of_the_tables(study, form):
    change = FORMS[form]
    for tables in [(change(study.visits), change(study.subjects)), (change(study.long),)]:
        data = study.read(*tables)
        assert study.is_clean(data)
        assert data.ids.tolist() == [1, 2, 7, 10, 30]
        assert "death: 2" in repr(data)


def test_arrow_dtypes(study):
    pytest.importorskip("pyarrow")
    assert study.is_clean(study.read(study.long.convert_dtypes(dtype_backend="pyarrow")))


def test_unused_categories(study):
    study.subjects["status"] = pd.Categorical(
        study.subjects["status"], ["lost", "alive", "death", "relapse", "unknown"]
    )
    study.subjects["sex"] = pd.Categorical(study.subjects["sex"], ["other", "female", "male"])
    assert study.is_clean(study.read())


def test_only_a_polars_enum_declares_an_order(study):
    table = pl.DataFrame(study.subjects.to_dict("list"))
    assert study.is_clean(study.read(study.visits, table.cast({"sex": pl.Categorical})))
    data = study.read(study.visits, table.cast({"sex": pl.Enum(["male", "female"])}))
    assert data.subject_covariates(["sex"])["sex"].cat.categories.tolist() == ["male", "female"]


def test_duplicate_subject_rows(study):
    assert study.is_clean(study.read(study.visits, pd.concat([study.subjects] * 2)))


def test_a_long_table_keeps_only_constant_columns_as_subjects(study):
    pd.testing.assert_frame_equal(study.read(study.long).subjects, study.subjects)


def test_awkward_column_names(study):
    names = {"id": "patient no.", "t": "années", "exit": "années", "y": "log.y", "age": "âge (y)"}
    data = study.read(
        study.visits.rename(columns=names),
        study.subjects.rename(columns=names),
        id="patient no.",
        time="années",
        event_time="années",
    )
    assert study.is_clean(data, names=("log.y", "âge (y)", "sex"))


@pytest.mark.parametrize(
    ("labels", "censored", "unknown", "causes"),
    [
        ([0, 1, 2, 9, 1], 0, 9, [1, 2]),
        ([0.0, 1.0, 2.0, 9.0, 1.0], "0", [9], ["1", 2]),
        (["0", "1.0", 2, "9", True], 0, 9.0, [1.0, "2"]),
        ([9, 0, 1, -1, 0], 9, -1, [0, 1]),
        (
            ["no", "High grade", "CV/stroke", "?", "High grade"],
            "no",
            "?",
            ["high grade", "CV/stroke"],
        ),
        (
            ["Alive", "Death ", " relapse", "UNKNOWN", "death"],
            "alive",
            "unknown",
            ["DEATH", "relapse"],
        ),
        (["a", "b", "c", None, "b"], "a", "", ["b", "c"]),
        ([None, "b", "c", "?", "b"], "", "?", ["b", "c"]),
    ],
)
def test_cause_labels(study, labels, censored, unknown, causes):
    study.subjects["status"] = labels
    assert study.is_clean(study.read(censored=censored, unknown=unknown), causes)


def test_stray_spaces_in_a_factor(study):
    study.subjects["sex"] = ["male", " female", "female ", "male\xa0", "female"]
    assert study.is_clean(study.read())


def test_visits_at_one_time_do_not_keep_the_files_order(study):
    visits = study.visits.assign(t=0.0)
    forward, backward = (study.read(v, study.subjects) for v in (visits, visits[::-1]))
    assert len(forward.visit_time) == 8
    np.testing.assert_array_equal(forward.marker("y"), backward.marker("y"))


def test_the_callers_tables_are_neither_changed_nor_shared(study, new_study):
    data = study.read()
    data.marker("y")[:] = 0
    pd.testing.assert_frame_equal(study.visits, new_study().visits)
    pd.testing.assert_frame_equal(study.subjects, new_study().subjects)
    study.visits.loc[0, "y"] = study.subjects.loc[0, "age"] = 99
    assert study.is_clean(data)


def test_pickle(study):
    assert study.is_clean(pickle.loads(pickle.dumps(study.read())))
