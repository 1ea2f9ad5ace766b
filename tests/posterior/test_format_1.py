"""Fits saved by 0.1.0 open whole, and give the numbers that 0.1.0 gave.

Each fit is 2 chains of 40 draws for 60 simulated subjects, with scores stored for some of the draws.
No patient is real, and the chains have not converged.

``format_1_designs.nc``
    A normal and a Poisson marker, ``Value`` and ``SharedEffects``, a smoothed piecewise baseline in
    strata and a Weibull one, delayed entry, periods, text ids, and unknown causes with a prior on
    the masking odds. It has no joint score, so ``power_scaling`` computes one.
``format_1_no_patients.nc``
    The same fit, saved with ``patient_data=False``.
``format_1_added_term.nc``
    One marker, Gompertz and exponential baselines, a ``Ridge`` prior, integer ids, all three scores,
    and a ``hazard_terms`` term with a variable of its own, ``bend``.

The JSON beside each file holds what 0.1.0 returned for its ``CALLS``. Never regenerate either.
"""

import json
from pathlib import Path

import pandas as pd
import pytest
import xarray as xr

import pmjoint as pj

FOLDER = Path(__file__).with_name("saved")

VISITS = pd.DataFrame({
    "id": ["a", "a", "a", "b", "b", "c"],
    "time": [0.0, 0.8, 1.7, 0.5, 1.5, 1.0],
    "level": [0.9, 1.4, 2.1, 0.2, 0.1, 1.6],
    "count": [2, 4, 3, 0, 1, 7],
})  # fmt: skip
SUBJECTS = pd.DataFrame({
    "id": ["a", "b", "c"],
    "age": [52, 61, 70],
    "arm": ["active", "control", "active"],
    "centre": ["north", "south", "south"],
})  # fmt: skip
# A schedule that is known ahead: b's treatment starts after the landmark.
PERIODS = pd.DataFrame({
    "id": ["a", "a", "b", "b", "c"],
    "start": [0.0, 1.2, 0.0, 3.0, 0.0],
    "stop": [1.2, 5.0, 3.0, 5.0, 5.0],
    "treated": [0, 1, 0, 1, 0],
})  # fmt: skip
# No recorded period starts after this landmark. 0.1.0 read those that did, and was wrong to.
WHEN = {"landmark": 2.0, "times": [2.5, 4.0], "draws": 20, "random_seed": 1}
NEW = {"visits": VISITS, "subjects": SUBJECTS, "periods": PERIODS, **WHEN}
PROFILE = {"age": 65, "arm": "active", "centre": "south", "treated": 1}
FEW = [0, 1, 2, 29, 59]


def scores_again(fit):
    """Each score of each subject, computed from the file's data rather than read from its groups."""
    fit = pj.add_log_likelihood(
        fit, ["sequential", "conditional", "joint"], draws=10, random_seed=1
    )
    scores = {
        "sequential": fit["log_likelihood"]["survival"],
        "conditional": fit["log_likelihood_conditional"]["survival"],
        "joint": fit["log_likelihood_joint"]["joint"],
        "plug_in": fit["log_likelihood_plug_in"]["survival"],
    }
    return xr.Dataset(scores).mean(["chain", "draw"]).to_dataframe()


def simulated(fit):
    """The drawn parameters, and the means of the tables that they give."""
    result = pj.simulate(
        fit, SUBJECTS, visits=[0, 1, 2], censoring=4, periods=PERIODS, random_seed=1
    )
    tables = [result.visits[["level", "count"]], result.subjects[["exit"]], result.effects]
    return pd.concat([result.truth, *(table.mean() for table in tables)])


ALWAYS = {
    "describe": lambda fit: pd.Series(str(pj.describe(fit)).splitlines()),
    "summary": pj.summary,
    "means_at_zero": lambda fit: pj.summary(fit, baseline_at="zero")["mean"],
}
WITH_PATIENTS = {
    "dic": pj.dic,
    "waic": pj.waic,
    "sequential_waic": lambda fit: pj.waic(fit, score="sequential"),
    "power_scaling": pj.power_scaling,
    "power_scaling_of_priors": lambda fit: pj.power_scaling(fit)[["prior", "diagnosis"]],
    "add_log_likelihood": scores_again,
    "joint_score": lambda fit: scores_again(fit)["joint"],
    "subject_effects": lambda fit: pj.subject_effects(fit, draws=20, random_seed=1)[:, :, FEW],
}
NEW_PATIENTS = {
    "predict_incidence": lambda fit: pj.predict_incidence(fit, **NEW),
    "predict_level": lambda fit: pj.predict_marker(fit, marker="level", **NEW),
    "predict_count": lambda fit: pj.predict_marker(fit, marker="count", **NEW),
    "population_incidence": lambda fit: pj.population_incidence(fit, PROFILE, times=[1, 4]),
    "population_level": lambda fit: pj.population_marker(
        fit, PROFILE, times=[1, 4], marker="level"
    ),
    "population_count": lambda fit: pj.population_marker(
        fit, PROFILE, times=[1, 4], marker="count"
    ),
    "simulate": simulated,
}
OWN_PATIENTS = {
    "predict_own_incidence": lambda fit: pj.predict_incidence(fit, **WHEN)[:, :, FEW],
    "predict_own_level": lambda fit: pj.predict_marker(fit, marker="level", **WHEN)[:, :, FEW],
    "cause_probabilities": pj.cause_probabilities,
}
CALLS = {
    "designs": ALWAYS | WITH_PATIENTS | NEW_PATIENTS | OWN_PATIENTS,
    "no_patients": ALWAYS | NEW_PATIENTS,
    "added_term": ALWAYS | WITH_PATIENTS,
}
# 0.1.0 put a ridge of 1e-6 on the normal approximation to each subject's effects. It is now 1e-12,
# which moves the nodes and the seeded proposals, and so these results, by up to about 1e-6.
EFFECTS = {"add_log_likelihood", "subject_effects"}
FORECASTS = {"predict_incidence", "predict_level", "predict_count"}
MOVED = {
    "designs": {*EFFECTS, *FORECASTS, *OWN_PATIENTS, "power_scaling", "joint_score"},
    "no_patients": FORECASTS,
    "added_term": EFFECTS,
}
# These columns are integrals that are computed anew, on other nodes than 0.1.0's. Each version
# documents them to 0.002. The scores that a file holds do not change at all.
INTEGRALS = {
    "add_log_likelihood": {"sequential", "joint"},
    "joint_score": {"value"},
    "power_scaling": {"likelihood"},
}


def as_columns(result):
    """A result as the JSON holds it: its labels and columns, with draws cut to a mean and an SD."""
    if isinstance(result, xr.DataArray):
        over = ["chain", "draw"]
        result = pd.DataFrame({
            "mean": result.mean(over, skipna=False).to_series(),
            "sd": result.std(over, skipna=False).to_series(),
        })  # fmt: skip
    table = result.to_frame("value") if isinstance(result, pd.Series) else result
    table = table.astype(object).where(table.notna(), None)
    return {"index": list(map(str, table.index)), **table.to_dict("list")}


def recorded(name, call):
    return json.loads((FOLDER / f"format_1_{name}.json").read_text("utf-8"))[call]


def closely(value, rel=1e-8, abs=1e-10):
    return pytest.approx(value, rel=rel, abs=abs) if isinstance(value, float) else value


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Each fit as 0.1.0 saved it, and after this version has saved it again."""
    folder, fits = tmp_path_factory.mktemp("format_1"), {}
    for name in CALLS:
        pj.save(pj.load(FOLDER / f"format_1_{name}.nc"), folder / f"{name}.nc")
        fits[name] = pj.load(FOLDER / f"format_1_{name}.nc"), pj.load(folder / f"{name}.nc")
    return fits


@pytest.mark.parametrize(
    ("name", "call"), [(name, c) for name in CALLS for c in CALLS[name] if c not in MOVED[name]]
)
def test_an_old_fit_gives_the_old_numbers_even_when_saved_again(opened, name, call):
    for fit in opened[name]:
        found = as_columns(CALLS[name][call](fit))
        for column, values in recorded(name, call).items():
            assert found[column] == list(map(closely, values)), column


@pytest.mark.parametrize(
    ("name", "call"), [(name, c) for name in MOVED for c in sorted(MOVED[name])]
)
def test_results_that_moved_are_within_that_of_the_old_and_survive_saving_again(opened, name, call):
    first, second = (as_columns(CALLS[name][call](fit)) for fit in opened[name])
    for column, values in recorded(name, call).items():
        error = 2e-3 if column in INTEGRALS.get(call, ()) else 1e-5
        assert first[column] == [closely(value, 1e-5, error) for value in values], column
    assert first == second


@pytest.mark.parametrize("name", CALLS)
def test_an_old_fit_keeps_every_draw_and_score(opened, name):
    """Only the record and the cohort's arrays, in ``constant_data``, are a new format's to change."""
    stored = xr.load_datatree(FOLDER / f"format_1_{name}.nc", engine="h5netcdf")
    assert stored.attrs["pmjoint_format"] == 1
    for fit in opened[name]:
        assert fit.attrs.get("note") == stored.attrs.get("note")
        for group in set(stored.children) - {"constant_data"}:
            for variable, values in stored[group].data_vars.items():
                xr.testing.assert_equal(fit[group][variable], values)


@pytest.mark.parametrize("name", CALLS)
def test_saving_an_old_fit_again_changes_nothing(opened, name):
    xr.testing.assert_equal(*opened[name])


def test_an_old_fit_can_be_saved_without_its_patients(opened, tmp_path):
    pj.save(opened["designs"][0], tmp_path / "fit.nc", patient_data=False)
    new, old = pj.load(tmp_path / "fit.nc"), opened["no_patients"][0]
    for call in CALLS["no_patients"].values():
        assert as_columns(call(new)) == as_columns(call(old))
    for fit in new, old:
        assert all("subject" not in group.dims for group in fit.subtree)
        with pytest.raises(pj.FitError, match="saved without them"):
            pj.subject_effects(fit)
