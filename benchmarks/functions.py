"""Wall and CPU seconds of each public function on SELECT-shaped simulated cohorts.

Beside them is the peak memory so far.

python -m benchmarks.functions [SUBJECTS ...] [--core] [--cores N] [--seed N]
"""

import argparse
import secrets
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import pmjoint as pj
from benchmarks.fits import peak_gb
from pmjoint import parallel

QUIET = {"random_seed": 1, "progressbar": False}
WINDOW = {"landmark": 3, "horizon": 8}


def timed(function: Callable, *args: Any, name: str = "", **kwargs: Any) -> Any:
    wall, cpu = time.perf_counter(), time.process_time()
    result = function(*args, **kwargs)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"  {name or function.__name__:<36}{wall:8.2f}{cpu:8.2f}{peak_gb():8.2f}", flush=True)
    return result


def core(n: int, seed: int) -> tuple[pj.JointSpec, pj.JointData, Any]:
    drawn = timed(pj.datasets.select_like, n, name="simulate", random_seed=seed)
    data = timed(getattr, drawn, "data", name=f"JointData, {len(drawn.visits):,} visits")
    spec = pj.datasets.select_spec(70 if n > 20_000 else 2)
    if n < 20_000:  # too few events for seven covariates
        spec = spec.replace(hazards=[hazard.replace(covariates="age") for hazard in spec.hazards])
    fit = timed(pj.sample, timed(pj.build_model, spec, data), log_likelihood=False, **QUIET)
    print(
        "   ", {name: fit.posterior.attrs[name] for name in ("runs", "max_r_hat", "min_ess_bulk")}
    )
    fit = timed(pj.add_log_likelihood, fit)
    for function in pj.summary, pj.dic, pj.waic, pj.cause_probabilities:
        timed(function, fit)
    timed(pj.delta_waic, fit, fit)
    with tempfile.TemporaryDirectory() as folder:
        timed(pj.save, fit, Path(folder, "fit.nc"))
        del fit
        fit = timed(pj.load, Path(folder, "fit.nc"))
    pieces = [spec.hazards[0].baseline.n]
    timed(pj.select_pieces, spec, data, pieces, name="select_pieces, for each fit", **QUIET)
    return spec, data, fit


def everything_else(spec: pj.JointSpec, data: pj.JointData, fit: Any) -> None:
    """The other jobs of many fits cost what their fits do."""
    times, one = np.linspace(3.5, 8, 10), data.subset([0])
    profile = data.subjects.iloc[:1]
    timed(pj.compare, {"a": fit, "b": fit})
    timed(pj.contrast, fit, "high", "low")
    some = data.ids[:50_000]  # everyone's draws could be larger than the fit
    timed(pj.subject_effects, fit, some, draws=400, name=f"subject_effects, {len(some):,} subjects")
    timed(pj.fitted_marker, fit, times, ids=data.ids[:100], name="fitted_marker, 100 subjects")
    for function in pj.predict_incidence, pj.predict_survival, pj.predict_marker:
        name = function.__name__
        timed(function, fit, one, landmark=3, times=times, name=f"{name}, one patient")
        timed(function, fit, landmark=3, times=times, average=True, name=f"{name}, everyone")
    timed(pj.population_incidence, fit, profile, times=times)
    timed(pj.population_marker, fit, profile, times=times)
    timed(pj.baseline_hazard, fit, cumulative=True)
    timed(pj.simulate, fit, data, name="simulate from the fit")
    timed(pj.covariate_table, data, ["age", "smoker"])
    timed(pj.observed_incidence, data)
    timed(pj.power_scaling, fit)
    for function in pj.auc, pj.brier, pj.integrated_brier:
        timed(function, fit, data, **WINDOW)
    plots = [
        (pj.plots.roc, timed(pj.roc, fit, data, **WINDOW)),
        (pj.plots.calibration, timed(pj.calibration, fit, data, **WINDOW)),
        (pj.plots.incidence_check, timed(pj.check_incidence, fit)),
        (pj.plots.marker_check, timed(pj.check_marker, fit)),
        (pj.plots.marker_residuals, timed(pj.marker_residuals, fit)),
        (pj.plots.cox_snell, timed(pj.event_residuals, fit)),
        (pj.plots.cause_probabilities, pj.cause_probabilities(fit)),
        (pj.plots.forest, fit),
        (pj.plots.baseline_hazards, fit),
        (pj.plots.delta_waic, {"a": fit}, fit),
        (pj.plots.trajectories, data, spec.markers[0].name),
        (pj.plots.visit_counts, data),
    ]
    for plot, *arguments in plots:
        timed(drawn, plot, *arguments, name=f"plots.{plot.__name__}")
    timed(drawn, pj.plots.prediction, fit, one, name="plots.prediction", **WINDOW)


def drawn(plot: Callable, *args: Any, **kwargs: Any) -> None:
    plot(*args, **kwargs)
    plt.gcf().canvas.draw()
    plt.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", type=int, default=[300, 23_000])
    parser.add_argument("--core", action="store_true", help="only fitting, criteria and saving")
    parser.add_argument("--cores", type=int, help="by default, all")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    args = parser.parse_args()
    plt.switch_backend("agg")
    with parallel.using(args.cores, progressbar=False):
        for n in args.subjects:
            print(f"{n:,} subjects (seed {args.seed}, cores {parallel.n_cores()})")
            print(f"{'wall s':>46}{'CPU s':>8}{'GB':>8}")
            made = core(n, args.seed)
            if not args.core:
                everything_else(*made)


if __name__ == "__main__":
    main()
