"""Levels that differ only in letter case are never merged."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import pmjoint as pj
from pmjoint.design.learning import learn
from tests.fabricate import fit_at

LEVELS = ["CC", "Cc", "cc", "unknown"]
SUBJECTS = pd.DataFrame(
    {"id": range(24), "exit": 1 + np.arange(24) / 8, "died": 1, "gene": LEVELS * 6}
)
DECLARED = SUBJECTS.astype({"gene": "category"})
VISITS = pd.DataFrame({"id": np.repeat(range(24), 2), "t": [0, 1] * 24, "y": np.sin(range(48))})
SHOWN = r"'gene' has levels that differ only in letter case \('CC', 'Cc', 'cc'\)"


def data_of(subjects, visits=None):
    return pj.JointData(visits, subjects, id="id", time="t", event_time="exit", event="died")


def spec_of(covariates="", strata=None, markers=()):
    return pj.JointSpec(markers, [pj.Hazard("event", pj.Exponential(), covariates, strata=strata)])


@pytest.mark.parametrize(
    ("subjects", "formula", "coded"),
    [
        (DECLARED, "gene", LEVELS[1:]),
        (
            pl.DataFrame(SUBJECTS.to_dict("list")).cast({"gene": pl.Enum(LEVELS)}),
            "gene",
            LEVELS[1:],
        ),
        (SUBJECTS, "C(gene)", LEVELS[1:]),
        (SUBJECTS, "C(gene, ref='cc')", ["CC", "Cc", "unknown"]),
    ],
)
def test_declared_levels_are_kept_apart(subjects, formula, coded):
    design, cohort = learn(spec_of(formula), data_of(subjects))
    assert design.hazards[0].labels == [f"gene[{level}]" for level in coded]
    np.testing.assert_array_equal(
        cohort.covariates[formula], SUBJECTS[["gene"]].to_numpy() == coded
    )


@pytest.mark.parametrize(
    "use",
    [
        lambda data: learn(spec_of("gene"), data),
        lambda data: learn(spec_of(strata="gene"), data),
        lambda data: learn(spec_of(markers=[pj.Marker("y", pj.Linear(by="gene"))]), data),
        lambda data: pj.covariate_table(data, "gene"),
    ],
)
def test_undeclared_levels_are_shown(use):
    with pytest.raises(pj.DataError, match=SHOWN):
        use(data_of(SUBJECTS, VISITS))


def test_a_change_of_case_between_visits_is_a_change():
    data = data_of(SUBJECTS.drop(columns="gene"), VISITS.assign(gene=["CC", "Cc", "cc", "cc"] * 12))
    design, cohort = learn(spec_of(markers=[pj.Marker("y", pj.Intercept(), "C(gene)")]), data)
    matrix = design.markers[0].matrix(cohort, cohort.visits[0])
    assert matrix[:4, 1:].tolist() == [[0, 0], [1, 0], [0, 1], [0, 1]]
    for spec in spec_of(markers=[pj.Marker("y", pj.Intercept(), "gene")]), spec_of("gene"):
        with pytest.raises(pj.DataError, match=SHOWN):
            learn(spec, data)


def test_the_covariate_table_counts_each_declared_level():
    table = pj.covariate_table(data_of(DECLARED), "gene").loc["gene", "event"]
    assert table.to_dict() == {f"{level}, n (%)": "6 (25.0)" for level in LEVELS}


def test_ordinal_levels():
    data = data_of(SUBJECTS, VISITS.assign(y=["cc", "Cc", "CC"] * 16))

    def values(levels):
        marker = pj.Marker("y", pj.Intercept(), family=pj.Ordinal(levels))
        return learn(spec_of(markers=[marker]), data)[1].visits[0].value

    assert values(["cc", "Cc", "CC"])[:3].tolist() == [1, 2, 3]
    with pytest.raises(pj.DataError, match="has CC, Cc for id"):
        values(["cc", "ct", "tt"])


@pytest.mark.parametrize(
    ("spec", "truth"),
    [
        (spec_of("gene"), {"event_baseline": 0.1, "event_coef": np.log([2, 3, 4])}),
        (spec_of(strata="gene"), {"event_baseline": [0.1, 0.2, 0.3, 0.4]}),
    ],
)
def test_new_patients_of_a_saved_fit_get_their_own_level(spec, truth, tmp_path):
    pj.save(fit_at(spec, data_of(DECLARED), truth), tmp_path / "fit.nc")
    fit = pj.load(tmp_path / "fit.nc")

    def rates(genes):
        patients = pd.DataFrame({"id": range(len(genes)), "gene": genes})
        return -np.log(pj.predict_survival(fit, None, patients, landmark=0, times=1)[0, 0, :, 0])

    np.testing.assert_allclose(rates(LEVELS), [0.1, 0.2, 0.3, 0.4])
    np.testing.assert_allclose(rates(["cc"]), 0.3)
    with pytest.raises(pj.DataError, match="cC"):
        rates(["cC"])


def test_new_patients_do_not_merge_into_a_level_that_was_fitted_alone():
    coding = learn(spec_of("gene"), data_of(SUBJECTS[::3].assign(gene=["CC", "TT"] * 4)))[0].codings
    with pytest.raises(pj.DataError, match=r"did not have \('cc'\)"):
        coding["gene"].apply(pd.DataFrame({"gene": ["CC", "cc"]}))
