import os
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pmjoint as pj
from pmjoint.sampling import density
from pmjoint.workflows.study import performance

QUIET = {"random_seed": 1, "progressbar": False, "scores": ()}
RATE = "event_baseline[rate]"


def gamma(alpha, beta):
    prior = pj.Prior("Gamma", alpha=alpha, beta=beta)
    return pj.JointSpec([], [pj.Hazard("event", pj.Exponential(priors={"rate": prior}))])


VAGUE, WRONG = gamma(1, 1), gamma(100, 500)
SCENARIO = pj.Scenario(VAGUE, 60, {"event_baseline": 0.1}, censoring=10)


class Watched:
    """The scenario, keeping the data sets that it draws. Call number ``fatal`` kills the process."""

    def __init__(self, fatal=None):
        self.drawn, self.fatal = [], fatal

    def __call__(self, random_seed):
        self.drawn.append(SCENARIO(random_seed))
        if len(self.drawn) == self.fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return self.drawn[-1]


@pytest.fixture(scope="module")
def plain():
    return pj.simulation_study(SCENARIO, VAGUE, 4, **QUIET)


def test_the_table_matches_conjugate_posteriors():
    watched = Watched()
    options = QUIET | {"scores": "conditional"}
    study = pj.simulation_study(watched, {"vague": VAGUE, "wrong": WRONG}, 4, **options)
    events = np.array([drawn.data.is_event.sum() for drawn in watched.drawn[::2]])
    exposure = np.array([drawn.data.exit.sum() for drawn in watched.drawn[::2]])
    assert len(set(exposure)) == 4
    for name, (a, b) in {"vague": (1, 1), "wrong": (100, 500)}.items():
        exact, row = stats.gamma(a + events, scale=1 / (b + exposure)), study.table.loc[name, RATE]
        spread = exact.mean().std(ddof=1)
        expected = [
            exact.mean().mean() - 0.1,
            spread / 2,
            spread,
            spread / 6**0.5,
            exact.std().mean(),
        ]
        columns = ["bias", "bias_mcse", "empirical_sd", "empirical_sd_mcse", "posterior_sd"]
        np.testing.assert_allclose(row[columns], expected, atol=0.06 * exact.std().mean())
        np.testing.assert_allclose(study.estimates.loc[name, "rank"], exact.cdf(0.1), atol=0.06)
        plug_in = -2 * (events * np.log(exact.mean()) - exact.mean() * exposure)
        fits = study.fits.loc[name]
        np.testing.assert_allclose(fits["dic"] - 2 * fits["p_d"], plug_in, atol=1)
    held = study.estimates.eval("lower <= 0.1 <= upper").loc["vague"].mean()
    assert study.table["coverage"].tolist() == [held, 0]
    assert study.table["coverage_mcse"].tolist() == [(held * (1 - held) / 4) ** 0.5, 0]


def test_a_killed_study_resumes_where_it_stopped(tmp_path, plain):
    path = tmp_path / "study.db"
    code = (
        "from tests.workflows.test_study import *; "
        f"pj.simulation_study(Watched(fatal=4), VAGUE, 4, path={str(path)!r}, **QUIET)"
    )
    killed = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2])
    assert killed.returncode == -signal.SIGKILL
    watched = Watched()
    resumed = pj.simulation_study(watched, VAGUE, 4, path=path, **QUIET | {"random_seed": None})
    assert len(watched.drawn) == 1 + 2  # one draw checks that it is the same study
    pd.testing.assert_frame_equal(resumed.estimates, plain.estimates)


def test_a_file_takes_more_models_but_not_another_study(tmp_path):
    options = QUIET | {"path": tmp_path / "study.db"}
    with pytest.raises(pj.SpecError, match="drows"):
        pj.simulation_study(SCENARIO, {"a": VAGUE}, 1, drows=100, **options)
    pj.simulation_study(SCENARIO, {"a": VAGUE}, 1, **options)
    name = "b'); DROP TABLE pmjoint_study_1; --"
    both = {"a": VAGUE, name: lambda drawn: pj.build_model(WRONG, drawn.data)}
    assert pj.simulation_study(SCENARIO, both, 1, **options).table["fits"].tolist() == [1, 1]

    other = pj.Scenario(VAGUE, 60, {"event_baseline": 0.1001}, censoring=10)
    for what, scenario, models, changes in [
        ("simulated data", other, both, {}),
        ("model 'a'", SCENARIO, {"a": WRONG}, {}),
        ("DROP", SCENARIO, {name: lambda drawn: pj.build_model(VAGUE, drawn.data)}, {}),
        ("seed", SCENARIO, both, {"random_seed": 2}),
        ("settings", SCENARIO, both, {"prob": 0.9}),
    ]:
        with pytest.raises(pj.StorageError, match=f"differs in its .*{what}"):
            pj.simulation_study(scenario, models, 1, **options | changes)


def test_somebody_elses_file_is_left_alone(tmp_path):
    table, database = tmp_path / "results.csv", tmp_path / "patients.db"
    table.write_text("id,value\n" * 200)
    sqlite3.connect(database, autocommit=True).execute(
        "CREATE TABLE patients (id)"
    ).connection.close()
    for path in table, database:
        before = path.read_bytes()
        with pytest.raises(pj.StorageError):
            pj.simulation_study(SCENARIO, VAGUE, 1, path=path, **QUIET)
        assert path.read_bytes() == before


def test_failed_and_unconverged_fits_are_reported():
    calls = []

    def second_fails(drawn):
        calls.append(drawn)
        return pj.build_model(VAGUE, drawn.data if len(calls) != 2 else None)

    with pytest.warns(pj.ConvergenceWarning), pytest.warns(pj.PmjointWarning, match="1 of 3 fits"):
        study = pj.simulation_study(SCENARIO, second_fails, 3, draws=20, **QUIET)
    assert study.table[["fits", "unconverged", "failed"]].to_numpy().tolist() == [[2, 2, 1]]
    assert "JointData" in study.failed["model", 2]


def test_replicates_compile_nothing_more_and_ignore_the_executor(plain, monkeypatch):
    monkeypatch.setattr(density, "compile_graph", None)
    with ThreadPoolExecutor(2) as executor:
        study = pj.simulation_study(SCENARIO, VAGUE, 4, executor=executor, **QUIET)
    pd.testing.assert_frame_equal(study.table, plain.table)


def test_a_spline_on_other_knots_has_no_truth():
    def spec(baseline):
        return pj.JointSpec([], [pj.Hazard("event", baseline, "x")])

    scenario = pj.Scenario(
        spec(pj.SplineHazard(4, span=(0, 20))),
        lambda rng: pd.DataFrame({"x": rng.normal(size=200)}),
        {"event_coef": 0.5, "event_baseline": [-2, -2.5, -2, -2]},
        censoring=10,
    )
    models = {"same": scenario.source, "other": spec(pj.SplineHazard(4))}
    table = pj.simulation_study(scenario, models, 1, **QUIET).table
    assert table.loc["same", "truth"].dropna().tolist() == [0.5, -2, -2.5, -2, -2]
    assert table.loc["other", "truth"].dropna().tolist() == [0.5]
    assert table.loc["other", "coverage"].count() == 1


def test_a_truth_that_some_replicates_lack_does_not_widen_the_spread(plain):
    estimates = plain.estimates.assign(truth=[0.1, np.nan, 0.1, np.nan])
    spread = performance(estimates, plain.fits, {})["empirical_sd"].item()
    assert spread == pytest.approx(estimates["mean"].std())


def test_a_dask_cluster_finishes_though_a_worker_is_killed(tmp_path, plain):
    distributed = pytest.importorskip("distributed")

    def fatal_once(random_seed):
        (tmp_path / f"{os.urandom(8).hex()}.call").touch()
        if len(list(tmp_path.glob("*.call"))) >= 3 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return SCENARIO(random_seed)

    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None,
            local_directory=tmp_path, memory_limit=0,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):  # fmt: skip
        with pytest.raises(pj.SpecError, match=r"client\.get_executor"):
            pj.simulation_study(SCENARIO, VAGUE, 4, executor=client, **QUIET)
        study = pj.simulation_study(fatal_once, VAGUE, 4, executor=client.get_executor(), **QUIET)
    assert (tmp_path / "killed").exists() and not study.failed
    pd.testing.assert_frame_equal(study.estimates, plain.estimates)
