"""A joint model with known parameters, in a form that the shared fits have already compiled."""

import numpy as np
import pandas as pd

import pmjoint as pj

TRUTH = {
    "y_coef": [1.0, 0.3],
    "y_sigma": 0.4,
    "effect_sd": [1.0, 0.25],
    "effect_corr": 0.2,
    "a_coef": [0.5],
    "a_association": [0.8, 3.0],
    "a_baseline": 0.1,
    "b_coef": [-0.3],
    "b_association": [-0.5, 1.0],
    "b_baseline": 0.06,
}


def spec(baseline=None):
    baseline = baseline or pj.Exponential()
    hazards = [pj.Hazard(cause, baseline, "x", pj.SharedEffects("y")) for cause in "ab"]
    return pj.JointSpec([pj.Marker("y", pj.Linear())], hazards)


def study(n, seed, baseline=None, changes=None, **options):
    rng = np.random.default_rng(seed)
    subjects = pd.DataFrame({"x": rng.normal(size=n)})
    options = {
        "visits": np.arange(10),
        "censoring": rng.uniform(3, 10, n),
        "masking": 0.3,
    } | options
    parameters = TRUTH | (changes or {})
    return pj.simulate(spec(baseline), subjects, parameters, random_seed=rng, **options)
