"""After a fit, a seed gives the very same numbers on any number of cores."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pmjoint as pj
from pmjoint import parallel
from pmjoint.workflows.running import run_all
from tests.cases import pbc_data

SEEDED = {"random_seed": 1}
FEW = {"draws": 8, **SEEDED}
WHEN = {"landmark": 2, "times": [3, 6], **FEW}
WINDOW = {"landmark": 2, "horizon": 6, "bootstrap": 20, **SEEDED}
PROFILES = pd.DataFrame({"drug": pj.datasets.pbc()[1]["drug"].iloc[0], "age": [40, 60]})


def scored(metric):
    return lambda fit, **cores: metric(fit, pbc_data(0.25), **WINDOW, **cores)


CALLS = {
    "subject_effects": lambda fit, **cores: pj.subject_effects(fit, **FEW, **cores),
    "add_effects": lambda fit, **cores: pj.add_effects(fit, **SEEDED, **cores)["posterior/effects"],
    "fitted_marker": lambda fit, **cores: pj.fitted_marker(fit, [1, 2], **FEW, **cores),
    "cause_probabilities": pj.cause_probabilities,
    "predict_incidence": lambda fit, **cores: pj.predict_incidence(fit, **WHEN, **cores),
    "predict_survival": lambda fit, **cores: pj.predict_survival(
        fit, average=True, **WHEN, **cores
    ),
    "predict_marker": lambda fit, **cores: pj.predict_marker(
        fit, measurement=True, **WHEN, **cores
    ),
    "population_incidence": lambda fit, **cores: pj.population_incidence(
        fit, PROFILES, times=[3], **cores
    ),
    "auc": scored(pj.auc),
    "roc": scored(pj.roc),
    "brier": scored(pj.brier),
    "integrated_brier": scored(pj.integrated_brier),
    "calibration": scored(pj.calibration),
    "check_incidence": lambda fit, **cores: pj.check_incidence(fit, **FEW, **cores),
    "check_marker": lambda fit, **cores: pj.check_marker(fit, **FEW, **cores),
    "marker_residuals": lambda fit, **cores: pj.marker_residuals(fit, **FEW, **cores),
    "event_residuals": lambda fit, **cores: pj.event_residuals(fit, **FEW, **cores),
    "loo": lambda fit, **cores: pj.loo(fit, pointwise=True, **cores).pareto_k,
    "compare": lambda fit, **cores: pj.compare({"a": fit, "b": fit}, **cores),
}


@pytest.fixture
def short_fit(fits):
    return fits("masked").isel(draw=slice(25), missing_dims="ignore")


@pytest.fixture
def small_parts(monkeypatch):
    sizes = {
        "posterior.subjects._CHUNK": 250,
        "posterior.leave_one_out._NUMBERS_AT_ONCE": 10_000,
        "prediction.patients._MOST_PATIENTS": 150,
        "prediction.patients._NUMBERS_IN_SLICE": 100_000,
        "accuracy.window._CELLS": 2_000,
        "checks.predictive._SUBJECTS_PER_CORE": 10,
    }
    for name, size in sizes.items():
        monkeypatch.setattr(f"pmjoint.{name}", size)


@pytest.fixture
def pools(monkeypatch):
    """The number of threads in each pool that has been started."""
    sizes = []

    def counted(n_threads):
        sizes.append(n_threads)
        return ThreadPoolExecutor(n_threads)

    monkeypatch.setattr(parallel, "ThreadPoolExecutor", counted)
    return sizes


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")  # of so few draws
@pytest.mark.parametrize("name", CALLS)
def test_the_cores_change_no_number(short_fit, small_parts, pools, name):
    alone = CALLS[name](short_fit, cores=1)
    assert not pools
    together = CALLS[name](short_fit, cores=4)
    assert 1 < max(pools) <= 4
    if isinstance(alone, pd.DataFrame):
        pd.testing.assert_frame_equal(together, alone, check_exact=True)
    else:
        xr.testing.assert_identical(together, alone)


def test_power_scaling_scores_on_the_cores_that_it_is_given(short_fit, monkeypatch):
    seen = []

    def scoring(*arguments, **options):
        seen.append(parallel.n_cores())
        return pj.add_log_likelihood(*arguments, **options)

    monkeypatch.setattr("pmjoint.posterior.power_scaling.add_log_likelihood", scoring)
    alone, together = (pj.power_scaling(short_fit, cores=cores) for cores in (1, 3))
    assert seen == [1, 3]
    pd.testing.assert_frame_equal(together, alone, check_exact=True)


@pytest.mark.parametrize("predict", [pj.predict_incidence, pj.predict_marker])
def test_batches_and_slices_leave_each_patients_numbers_alone(short_fit, monkeypatch, predict):
    whole = predict(short_fit, **WHEN)
    monkeypatch.setattr("pmjoint.prediction.patients._MOST_PATIENTS", 150)
    monkeypatch.setattr("pmjoint.prediction.patients._NUMBERS_IN_SLICE", 10_000)
    xr.testing.assert_allclose(predict(short_fit, **WHEN), whole, rtol=1e-9, atol=1e-12)


def test_no_part_repeats_anothers_noise(short_fit, small_parts):
    effects = pj.subject_effects(short_fit, draws=100, random_seed=1)
    intercepts = effects.to_numpy()[..., 0].reshape(100, -1)
    correlations = np.corrcoef(intercepts.T)[np.triu_indices(intercepts.shape[1], 1)]
    assert correlations.max() < 0.7


def cores_in_a_job():
    return parallel.n_cores()


def test_a_job_has_one_core_on_an_executor_unless_it_is_given_more():
    def cores_of(executor, cores):
        return run_all(cores_in_a_job, {1: ()}, executor, False, cores=cores).finished[1]

    with parallel.using(5), ThreadPoolExecutor(1) as executor:
        assert [cores_of(None, None), cores_of(None, 3)] == [5, 3]
        assert [cores_of(executor, None), cores_of(executor, 3)] == [1, 3]
        with pytest.raises(pj.SpecError, match="cores must be"):
            cores_of(executor, 0)


WORKFLOWS = {
    "select_pieces": lambda spec, data, **options: pj.select_pieces(spec, data, [2], **options),
    "cross_validate": lambda spec, data, **options: pj.cross_validate(
        spec, data, landmark=0, horizon=5, **options
    ),
    "prior_sensitivity": lambda spec, data, **options: pj.prior_sensitivity(
        spec, data, {"same": spec}, **options
    ),
    "simulation_study": lambda spec, data, **options: pj.simulation_study(
        lambda random_seed: pj.simulate(spec, data, {"event_baseline": [0.1]}), spec, 1, **options
    ),
}


@pytest.mark.parametrize("name", WORKFLOWS)
def test_a_workflows_cores_reach_the_building_of_its_models(monkeypatch, name):
    def build_model(*arguments):
        raise RuntimeError(f"built on {parallel.n_cores()} cores")

    for module in "running", "replicates":
        monkeypatch.setattr(f"pmjoint.workflows.{module}.build_model", build_model)
    spec = pj.JointSpec([], [pj.Hazard("event", pj.Piecewise(1))])
    with pytest.raises(RuntimeError, match="built on 7 cores"):
        WORKFLOWS[name](spec, pbc_data(one_event=True), cores=7, progressbar=False)
