"""The data and specs behind the shared fits."""

import numpy as np

import pmjoint as pj

CAUSES = ("transplant", "death")
PBC = {"id": "id", "time": "year", "event_time": "years", "cause": "status", "censored": "alive"}


def pbc_data(masked=0.0, one_event=False):
    visits, subjects = pj.datasets.pbc()
    if one_event:
        subjects["status"] = np.where(subjects["status"] == "alive", "alive", "event")
    if masked:
        subjects = pj.datasets.mask_causes(
            subjects, masked, cause="status", censored="alive", random_seed=1
        )
    return pj.JointData(visits, subjects, **PBC, unknown="unknown")


def pbc_spec(baseline, association, causes=CAUSES):
    hazards = [pj.Hazard(cause, baseline, "drug + age", association) for cause in causes]
    return pj.JointSpec([pj.Marker("log_bili", pj.Linear())], hazards)


SHARED = pbc_spec(pj.Piecewise(5), pj.SharedEffects("log_bili"))

FITS = {
    # Two causes, a quarter of them hidden, shared effects; and its survival-only null.
    "masked": lambda: (SHARED, pbc_data(0.25)),
    "masked_null": lambda: (SHARED.survival_only(), pbc_data(0.25)),
    # The current value with a spline baseline: death or transplant as one event, and as two causes.
    "value": lambda: (
        pbc_spec(pj.SplineHazard(), pj.Value("log_bili"), ["event"]),
        pbc_data(one_event=True),
    ),
    "value_competing": lambda: (pbc_spec(pj.SplineHazard(), pj.Value("log_bili")), pbc_data()),
}
