import json
import pickle

import formulaic
import numpy as np
import pandas as pd
import pytest

from pmjoint.data import Coding, check_formula
from pmjoint.errors import DataError, SpecError


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "age": rng.uniform(30, 80, 60),
            "dose": rng.uniform(1, 5, 60),
            "sex": pd.Categorical(rng.choice(["male", "female"], 60), ["other", "male", "female"]),
            "arm": rng.choice(["b", "c", "a"], 60),
            "stage": rng.choice([2.0, 10.0, 1.0], 60),
            "flag": rng.random(60) < 0.5,
        }
    )


def matrix(formula, frame):
    return Coding.learn(formula, frame).apply(frame)


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("", []),
        ("~ 1", []),
        ("age * sex", ["age", "sex[female]", "age:sex[female]"]),
        ("age:sex", ["age:sex[male]", "age:sex[female]"]),
        ("arm + flag", ["arm[b]", "arm[c]", "flag"]),
        ("C(stage)", ["stage[2]", "stage[10]"]),
        ("C(stage, ref=2) + C(arm, 'B')", ["stage[1]", "stage[10]", "arm[a]", "arm[c]"]),
        ("C(arm, contr.treatment(base='c'))", ["arm[a]", "arm[b]"]),
        ("bs(age,df=3)", [f"bs(age, df=3)[{k}]" for k in (1, 2, 3)]),
        ("I(age>60) + log(dose+1)", ["I(age > 60)", "log(dose + 1)"]),
    ],
)
def test_names(frame, formula, names):
    coding = Coding.learn(formula, frame)
    assert list(coding.names) == names
    assert coding.apply(frame).shape == (60, len(names))


@pytest.mark.parametrize(
    "formula",
    [
        "age * arm + dose",
        "arm / age",
        "(age + dose + stage) ** 2 - age:dose",
        "C(arm, contr.treatment('b'))",
        "center(age) + scale(log(dose)) + I(-age ** 2 / 100) + {dose * stage}",
        "poly(age, 3)",
        "bs(age, df=6) + bs(dose, knots=[2, 3], degree=2)",
    ],
)
def test_values_match_formulaic(frame, formula):
    expected = formulaic.model_matrix(formula, frame).to_numpy(float)[:, 1:]
    np.testing.assert_allclose(matrix(formula, frame), expected, atol=1e-10)


def test_each_interaction_column_is_what_its_name_says(frame):
    coding = Coding.learn("sex * arm", frame)
    values = dict(zip(coding.names, coding.apply(frame).T, strict=True))
    for arm in "bc":
        expected = (frame["sex"] == "female") & (frame["arm"] == arm)
        np.testing.assert_array_equal(values[f"sex[female]:arm[{arm}]"], expected)


def test_natural_spline_matches_formulaic(frame):
    expected = formulaic.model_matrix("0 + cr(age, knots=[45, 60])", frame).to_numpy()[:, 1:]
    np.testing.assert_allclose(matrix("cr(age, knots=[45, 60])", frame), expected, atol=1e-10)


@pytest.mark.parametrize("spline", ["bs", "cr"])
def test_splines_continue_as_straight_lines(frame, spline):
    ages = frame["age"].max() + np.array([-1e-5, 0, 10, 20])
    values = Coding.learn(f"{spline}(age, 4)", frame).apply(pd.DataFrame({"age": ages}))
    slopes = np.diff(values, axis=0) / np.diff(ages)[:, None]
    np.testing.assert_allclose(slopes, slopes[[0, 0, 0]], atol=1e-6)


@pytest.mark.parametrize(
    "name", ["a b", "log.grad", "âge", "µg/l", "a`b", "a's", "1", "class", "C", "x + y", "column0_"]
)
def test_any_column_name(frame, name):
    renamed = frame.rename(columns={"age": name})
    coding = Coding.learn([name, "dose"], renamed)
    assert coding.names == coding.columns == (name, "dose")
    np.testing.assert_array_equal(coding.apply(renamed), frame[["age", "dose"]])
    logged = matrix(f"log({check_formula([name])})", renamed)
    np.testing.assert_array_equal(logged, np.log(frame[["age"]]))


def test_a_new_patient_gets_the_training_coding(frame):
    coding = Coding.learn("sex * scale(dose) + arm + bs(age, df=4) + C(stage)", frame)
    batch = coding.apply(frame)
    restored = Coding.from_record(json.loads(json.dumps(coding.to_record())))
    assert restored == coding == pickle.loads(pickle.dumps(coding))
    for row in range(5):
        patient = pd.DataFrame([frame.iloc[row].astype(str).str.upper()])
        np.testing.assert_allclose(restored.apply(patient), batch[[row]], atol=1e-14)
    np.testing.assert_array_equal(restored.apply(frame[::-1]), batch[::-1])
    assert restored.apply(frame[:0]).shape == (0, len(coding.names))


def test_a_record_does_not_grow_with_the_patients(frame):
    assert Coding.learn("sex + center(age)", frame).to_record() == {
        "formula": "sex + center(age)",
        "levels": {"sex": ["male", "female"]},
        "states": {"center(age)": [pytest.approx(frame["age"].mean())]},
    }


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        ("arm", {"arm": "z"}, r"'arm' has a level .* \('z'\) for id p1. .* 'a', 'b', 'c'"),
        ("arm", {"arm": None}, "'arm' is blank for id p1"),
        ("age", {"age": "old"}, r"not numbers \('old'\) for id p1"),
        ("log(dose)", {"dose": 0}, r"'log\(dose\)' is infinite or undefined for id p1"),
        ("I(log(dose) > 1)", {"dose": -1}, "undefined for id p1"),
        ("age:dose", {"age": 1e200, "dose": 1e200}, "'age:dose' is infinite"),
    ],
)
def test_a_new_patient_who_cannot_be_coded(frame, formula, change, message):
    with pytest.raises(DataError, match=message):
        Coding.learn(formula, frame).apply(frame[:1].assign(**change), ids=["p1"])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("age + one", "'one' is constant"),
        ("site", "'site' is constant"),
        ("age + dose + I(3 * age + 1e6)", "is collinear with 'age', so"),
        ("arm + same", r"'same\[B\]' is collinear with 'arm\[b\]'"),
        ("scale(one)", "more distinct values"),
        ("poly(stage, 3)", "more distinct values"),
        ("bs(age, knots=[10])", "outside the data"),
        ("C(arm, ref='z')", "not among the levels 'a', 'b', 'c'"),
        ("log(arm)", "not numbers"),
        ("ages", r"Write C\(ages\)"),
        ("agee", "no column 'agee'"),
    ],
)
def test_terms_that_cannot_be_estimated(frame, formula, message):
    frame = frame.assign(
        one=0.1, site="x", same=frame["arm"].str.upper(), ages=frame["age"].astype("category")
    )
    with pytest.raises(DataError, match=message):
        Coding.learn(formula, frame)


@pytest.mark.parametrize(
    "formula", ["age + I(age**2) + I(age**3)", "I(age + 1e6) + I(dose / 1e9) + I(stage * 1e12)"]
)
def test_units_and_origins_are_not_collinearity(frame, formula):
    assert matrix(formula, frame).shape == (60, 3)


def test_factor_levels(frame):
    masks = Coding.learn("age + sex + flag", frame).factor_levels(frame)
    assert list(masks) == ["sex = male", "sex = female", "flag = 0", "flag = 1"]
    np.testing.assert_array_equal(masks["sex = male"], frame["sex"] == "male")
    np.testing.assert_array_equal(masks["flag = 1"], frame["flag"])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("age +", "syntax"),
        ("my age", "backticks"),
        ("log(age", "syntax"),
        ("age - 1", "intercept"),
        ("0 + sex", "intercept"),
        ("y ~ age", "only the covariates"),
        ("age | sex", "only the covariates"),
        (".", "not allowed"),
        ("age ^ 2", r"I\(age \*\* 2\)"),
        ("age * age", r"I\(age \*\* 2\)"),
        ("I(age ^ 2)", r"I\(age \*\* 2\)"),
        ("age - onset", r"I\(a - b\)"),
        ("2:age", "uses no column"),
        ("I(age - age.mean())", "not allowed"),
        ("np.log(age)", "not allowed.* log,"),
        ("I(age.__class__)", "not allowed"),
        ("print(age)", "not allowed"),
        ("I(age[0])", "not allowed"),
        ("bs(age, df=len(age))", "options must be numbers"),
        ("bs(age, dof=3)", r"takes \(x, df, knots, degree\)"),
        ("bs(age, df=1000000)", "from 3 to 50"),
        ("log(bs(age))", "several columns"),
        ("C(sex, contr.sum)", "options must be"),
        pytest.param("x" * 5001, "5,000 characters", id="long"),
        pytest.param("(" * 2000 + "x" + ")" * 1999, "syntax", id="nested"),
        ("*".join("abcdefghijklmnopqrstuvwxyz"), "1,000 terms"),
        ("(a + b) ** 999999999", "1,000 terms"),
        (None, "list of column names"),
        (["age", 3], "list of column names"),
    ],
)
def test_refused_formulas(formula, message):
    with pytest.raises(SpecError, match=message):
        check_formula(formula)


def test_hundreds_of_listed_columns():
    names = tuple(f"x{k}" for k in range(600))
    assert Coding.columns_of(names) == names


@pytest.mark.parametrize(
    "change",
    [
        {"formula": "I(print('edited'))"},
        {"formula": "C(arm) + cr(age, 3)"},
        {"levels": {}},
        {"levels": {"C(arm)": ["a", "a"]}},
        {"states": {"cr(age, 2)": [3.0, 2.0, 1.0]}},
        {"states": {"cr(age, 2)": [1.0, 2.0, float("inf")]}},
        {"states": None},
    ],
)
def test_an_edited_record(frame, change, capsys):
    record = Coding.learn("C(arm) + cr(age, 2)", frame).to_record()
    with pytest.raises(SpecError):
        Coding.from_record(record | change)
    assert capsys.readouterr().out == ""
