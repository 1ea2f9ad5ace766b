"""CPU seconds for PBC models that the user has added to.

    python -m benchmarks.composed

Each is fitted twice, in new processes on one core. The second finds its compiled code on disk.
"""

import subprocess
import sys
import time

import numpy as np
import pymc as pm

import pmjoint as pj
from benchmarks.workloads import WORKLOADS

KINDS = ("unchanged", "own prior", "centre effects", "reads the effects")


def build(kind: str) -> pm.Model:
    spec, data = WORKLOADS["pbc-one"](0)
    rng, cause = np.random.default_rng(0), spec.causes[0]
    with pm.Model() as model:
        setup, given, terms = pj.add_data(spec, data), {}, {}
        if kind == "own prior":
            given[f"{cause}_association"] = pm.StudentT("alpha", nu=4, mu=1, sigma=1)
        if kind == "centre effects":  # of simulated centres
            by_centre = pm.HalfNormal("centre_sd", 0.5) * pm.Normal("centre_z", shape=20)
            terms[cause] = by_centre[rng.integers(20, size=data.n_subjects)]
        pj.add_likelihood(setup, pj.add_parameters(setup, given=given), hazard_terms=terms)
        if kind == "reads the effects":  # a simulated, very noisy measurement of each intercept
            noise = rng.normal(0, 10, data.n_subjects)
            pm.Normal("extra", model["effects"][:, 0], 10, observed=noise, dims="subject")
    return model


def time_fit(kind: str) -> str:
    sample, start = pj.sample, time.process_time()  # imports are not timed
    fit = sample(build(kind), cores=1, random_seed=1, progressbar=False, log_likelihood=False)
    attrs, seconds = fit.posterior.attrs, time.process_time() - start
    return f"{seconds:.1f} s, {attrs['route']} route, {attrs['runs']} runs {attrs['problems']}"


if __name__ == "__main__":
    if sys.argv[1:]:
        print(time_fit(sys.argv[1]))
    for kind in () if sys.argv[1:] else KINDS:
        for turn in "first", "again":
            print(f"{kind}, {turn}: ", end="", flush=True)
            subprocess.run([sys.executable, "-m", "benchmarks.composed", kind], check=True)
