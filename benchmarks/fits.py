"""Seconds for the default call, beside a textbook PyMC model and the R peers.

    python -m benchmarks.fits [WORKLOAD ...] [--cold] [--cores N] [--no-peers] [--seed N]

Each timing is a new process, on one core, with a newly simulated data set. ``--cores`` adds one on
so many.
"""

import argparse
import json
import os
import resource
import secrets
import subprocess
import sys
import tempfile
import time
from functools import partial

import pmjoint as pj
from benchmarks.workloads import WORKLOADS

RIVALS = {
    "paper": "textbook",
    "paper-known": "FastJM",
    "select": "FastJM",
    "pbc-one": "JMbayes2",
    "pbc-two": "JMbayes2",
    "value-5000": "JMbayes2",
    "pbc-markers": "JMbayes2",
    "mixed-5000": "JMbayes2",
}
TARGET_ESS = 400


def peak_gb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e9 if sys.platform == "darwin" else 1e6)


def time_pmjoint(workload: str, seed: int, cores: int) -> dict:
    spec, data = WORKLOADS[workload](seed)
    build_model, sample = pj.build_model, pj.sample  # imports, like R's library(), are not timed
    start_cpu, start = time.process_time(), time.perf_counter()
    model = build_model(spec, data, cores=cores)
    built = time.perf_counter()
    fit = sample(model, cores=cores, random_seed=seed, progressbar=False, log_likelihood=False)
    fitted = time.perf_counter()
    fit = pj.add_log_likelihood(fit, random_seed=seed, cores=cores)  # as sample does by default
    cpu, scored = time.process_time() - start_cpu, time.perf_counter()
    attrs = fit.posterior.attrs
    return {
        "cpu": cpu,
        "wall": scored - start,
        "build": built - start,
        "groups": scored - fitted,
        "sampling": attrs["sampling_time"],
        "ess": attrs["min_ess_bulk"],
        "r_hat": attrs["max_r_hat"],
        **{name: attrs[name] for name in ("divergences", "effects", "runs")},
        "peak_gb": peak_gb(),
    }


def time_textbook(workload: str, seed: int) -> dict:
    import arviz as az
    import pymc as pm

    from benchmarks.textbook import POPULATION, textbook_model

    model = textbook_model(WORKLOADS[workload](seed)[1])
    fit = pm.sample(
        600,
        tune=400,
        chains=1,
        cores=1,
        model=model,
        random_seed=seed,
        quiet=True,
        var_names=POPULATION,
    )
    ess = min(float(values.min()) for values in az.ess(fit, var_names=POPULATION).values())
    return {"sampling": fit.posterior.attrs["sampling_time"], "ess": ess}


def in_new_process(job: str, workload: str, seed: int, cold: bool = False, cores: int = 1) -> dict:
    with tempfile.TemporaryDirectory() as empty:
        caches = {"NUMBA_CACHE_DIR": empty, "PYTENSOR_FLAGS": f"base_compiledir={empty}"}
        options = ["--job", job, "--seed", str(seed), "--cores", str(cores)]
        command = [sys.executable, "-m", "benchmarks.fits", workload, *options]
        env = os.environ | (caches if cold else {})
        output = subprocess.run(
            command, env=env, stdout=subprocess.PIPE, text=True, check=True
        ).stdout
    return json.loads(output.splitlines()[-1])


def show(name: str, result: dict) -> None:
    cells = (
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"
        for key, value in result.items()
    )
    print(f"  {name:<13}", ", ".join(cells), flush=True)


def compare(workload: str, seed: int, cold: bool, cores: int, peers: bool) -> None:
    from benchmarks.peers import installed, run_peer

    print(f"{workload} (seed {seed})")
    ours, rival = in_new_process("pmjoint", workload, seed), RIVALS.get(workload)
    show("pmjoint", ours)
    if cold:
        show("pmjoint, cold", in_new_process("pmjoint", workload, seed, cold=True))
    if cores > 1:
        show(f"{cores} cores", in_new_process("pmjoint", workload, seed, cores=cores))
    if not peers or rival is None:
        return
    if rival == "textbook":
        theirs = in_new_process("textbook", workload, seed)
        ratio = (ours["ess"] / ours["sampling"]) / (theirs["ess"] / theirs["sampling"])
    elif not installed(rival):
        print(f"  {rival} is not installed")
        return
    elif rival == "FastJM":
        theirs = run_peer(rival, *WORKLOADS[workload](seed))
        ratio = theirs["cpu"] / ours["cpu"]
    else:
        theirs = run_peer(rival, *WORKLOADS[workload](seed))
        theirs["cpu_scaled_to_ess_400"] = theirs["cpu"] * max(1, TARGET_ESS / theirs["ess"])
        ratio = theirs["cpu_scaled_to_ess_400"] / ours["cpu"]
        theirs["unscaled_ratio"] = theirs["cpu"] / ours["cpu"]
    show(rival, theirs)
    converged = ours["ess"] >= TARGET_ESS and ours["r_hat"] <= 1.01
    print(f"  pmjoint is {ratio:.3g} times as fast{'' if converged else ', but DID NOT CONVERGE'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--cold", action="store_true", help="also time with empty compile caches")
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--job", choices=["pmjoint", "textbook"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        job = partial(time_pmjoint, cores=args.cores) if args.job == "pmjoint" else time_textbook
        print(json.dumps(job(args.workloads[0], args.seed)))
        return
    for workload in "paper", "pbc-one":  # warm the caches, on other data
        in_new_process("pmjoint", workload, args.seed + 1)
    for workload in args.workloads or RIVALS:
        compare(workload, args.seed, args.cold, args.cores, not args.no_peers)


if __name__ == "__main__":
    main()
