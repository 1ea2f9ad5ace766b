import contextlib
import datetime

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from pmjoint.data import Coding, check_formula
from pmjoint.errors import PmjointError

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)

ID_TYPES = st.sampled_from([int, float, str, " {}.0".format])
CELLS = (
    st.sampled_from(
        [
            None,
            pd.NA,
            pd.NaT,
            np.nan,
            np.inf,
            -1,
            0,
            1,
            2.5,
            10**400,
            1e308,
            True,
            1j,
            b"x",
            (1,),
            [1],
        ]
    )
    | st.sampled_from(
        ["", " ", "1,5", "<0.1", "death", "7", "007", "2020-01-02", "2020-13-45", "1/2/20", "١"]
    )
    | st.sampled_from([datetime.date(2020, 1, 2), pd.Timestamp(0, tz="UTC"), pd.Timedelta(1)])
)
FORMULA_PARTS = [*"ax1 0+-*/:^()`'{}[],.~|=>%", "**", "I(", "C(", "bs(", "log(", "df=", "%in%"]
JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.sampled_from(["", "a", "x", "center(x)"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "center(x)"]), inner),
    max_leaves=6,
)


@seeded
@given(st.data(), st.booleans())
def test_row_order_column_order_and_id_type_change_nothing(new_study, source, long):
    study = new_study()
    tables = []
    for table in [study.long] if long else [study.visits, study.subjects]:
        rows = source.draw(st.permutations(range(len(table))))
        columns = source.draw(st.permutations(list(table.columns)))
        tables.append(table.assign(id=table["id"].map(source.draw(ID_TYPES))).loc[rows, columns])
    data = study.read(*tables)
    assert study.is_clean(data)
    assert data.ids.tolist() == [1, 2, 7, 10, 30]


@settings(seeded, max_examples=300)
@given(st.data(), st.booleans(), st.sampled_from([None, None, None, "age"]))
def test_a_spoilt_table_is_refused_by_our_errors_or_read_soundly(new_study, source, long, zero):
    study = new_study()
    tables = [study.long] if long else [study.visits, study.subjects]
    for _ in range(source.draw(st.integers(1, 2))):
        table = source.draw(st.sampled_from(tables))
        name = source.draw(st.sampled_from(list(table.columns)))
        cells, cell = table[name].tolist(), source.draw(CELLS)
        for row in source.draw(st.sampled_from([[0], [3], [4], range(len(table))])):
            cells[row] = cell
        table[name] = pd.Series(cells, dtype=object)
        with contextlib.suppress(OverflowError):
            table[name] = table[name].infer_objects()
    with contextlib.suppress(PmjointError):
        data = study.read(*tables, time_zero=zero)
        assert "Subjects" in repr(data)
        assert np.isfinite(data.exit).all()
        assert (data.visit_time <= data.exit[data.visit_subject]).all()
        assert len(data.subjects) == data.n_subjects
        assert len(data.marker("y")) == len(data.visits)
        frame = data.subject_covariates(["age", "sex"])
        assert np.isfinite(Coding.learn("age + sex", frame).apply(frame)).all()


@settings(seeded, max_examples=500)
@given(st.lists(st.sampled_from(FORMULA_PARTS), max_size=9).map("".join))
def test_a_formula_is_refused_by_our_errors_or_stays_valid(formula):
    with contextlib.suppress(PmjointError):
        checked = check_formula(formula)
        assert check_formula(checked) == checked


@seeded
@given(st.sampled_from(["formula", "levels", "states"]), JSON)
def test_a_record_is_refused_by_our_errors_or_gives_finite_values(key, value):
    record = {
        "formula": "a + center(x)",
        "levels": {"a": ["a", "x"]},
        "states": {"center(x)": [1.0]},
    }
    with contextlib.suppress(PmjointError):
        coding = Coding.from_record(record | {key: value})
        assert np.isfinite(coding.apply(pd.DataFrame({"a": ["a"], "x": [2.0]}))).all()
