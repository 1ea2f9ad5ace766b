"""CPU seconds of each public function on SELECT-shaped simulated cohorts, then of prediction on PBC.

python -m benchmarks.functions [SUBJECTS ...]
"""

import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import pmjoint as pj
from benchmarks import workloads
from benchmarks.peers import installed, run_peer

QUIET = {"random_seed": 1, "progressbar": False, "cores": 1}


def timed(name: str, function: Callable, *args: Any, **kwargs: Any) -> Any:
    start = time.process_time()
    result = function(*args, **kwargs)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )
    print(
        f"  {name:<40}{time.process_time() - start:8.2f} s   peak so far {peak:.2f} GB", flush=True
    )
    return result


def cohort(n: int) -> None:
    print(f"{n:,} subjects")
    drawn = timed("simulate", pj.datasets.select_like, n, random_seed=n)
    data = timed(f"JointData, {len(drawn.visits):,} visits", getattr, drawn, "data")
    spec = pj.datasets.select_spec(70 if n > 20_000 else 2)
    if n < 20_000:  # too few events for seven covariates
        spec = spec.replace(hazards=[hazard.replace(covariates="age") for hazard in spec.hazards])
    model = timed("build_model", pj.build_model, spec, data)
    fit = timed("sample", pj.sample, model, log_likelihood=False, **QUIET)
    print(
        "   ", {name: fit.posterior.attrs[name] for name in ("runs", "max_r_hat", "min_ess_bulk")}
    )
    fit = timed("add_log_likelihood", pj.add_log_likelihood, fit)
    for function in pj.summary, pj.dic, pj.waic, pj.cause_probabilities:
        timed(function.__name__, function, fit)
    timed("delta_waic", pj.delta_waic, fit, fit)
    with tempfile.TemporaryDirectory() as folder:
        timed("save", pj.save, fit, Path(folder, "fit.nc"))
        del fit, model
        timed("load", pj.load, Path(folder, "fit.nc"))
    pieces = spec.hazards[0].baseline.n
    timed("select_pieces, for each fit", pj.select_pieces, spec, data, [pieces], **QUIET)


def prediction() -> None:
    print("Prediction, from PBC fits with the current value")
    spec, data = workloads.pbc(competing=True)
    fit = pj.sample(pj.build_model(spec, data), log_likelihood=False, **QUIET)
    visits, subjects = pj.datasets.pbc()
    for name, patient in ("first call", 2), ("one patient", 25):
        tables = visits[visits["id"] == patient], subjects[subjects["id"] == patient]
        timed(name, pj.predict_incidence, fit, *tables, landmark=5, times=np.linspace(5.5, 10, 10))
    many = subjects[["drug", "age"]].sample(10_000, replace=True, random_state=1, ignore_index=True)
    many = pj.simulate(fit, many, visits=range(6), censoring=14, after_exit="keep", random_seed=1)
    timed(
        "10,000 patients, 10 horizons", pj.predict_incidence, fit, many.visits, many.subjects,
        landmark=5, times=np.linspace(5.5, 10, 10), average=True,
    )  # fmt: skip
    spec, data = workloads.pbc(competing=False)
    fit = pj.sample(pj.build_model(spec, data), log_likelihood=False, **QUIET)
    for metric in pj.auc, pj.brier:
        print(
            "   ",
            timed(metric.__name__, metric, fit, data, landmark=5, horizon=8)
            .round(4)
            .to_dict("records"),
        )
    for check in pj.check_incidence, pj.check_marker, pj.event_residuals, pj.power_scaling:
        timed(check.__name__, check, fit)
    if installed("JMbayes2"):
        print("  JMbayes2:", run_peer("accuracy", spec, data))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        prediction()
    for size in map(int, sys.argv[1:] or [300, 23_000, 228_000]):
        cohort(size)
