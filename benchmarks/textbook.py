"""The paper's simulation model as a textbook would write it in PyMC: non-centred effects."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pmjoint as pj

POPULATION = ["theta", "sigma", "diagonal", "off_diagonal", "beta", "alpha_star", "log_rate"]


def textbook_model(data: pj.JointData) -> pm.Model:
    x = data.subject_covariates(["x1", "x2"]).to_numpy()
    # The design is balanced, which spares this model a gather for each visit.
    y, possible = data.marker("y").reshape(data.n_subjects, -1), data.possible(data.causes)
    time = data.visit_time[: y.shape[1]]
    with pm.Model() as model:
        theta, sigma = pm.Normal("theta", 0, 10, shape=4), pm.HalfNormal("sigma", 5)
        diagonal, off = pm.HalfNormal("diagonal", 5, shape=2), pm.Normal("off_diagonal", 0, 5)
        u = pm.Normal("u", shape=(data.n_subjects, 2))
        intercept = theta[0] + x @ theta[2:] + diagonal[0] * u[:, 0]
        slope = theta[1] + off * u[:, 0] + diagonal[1] * u[:, 1]
        pm.Normal("y", intercept[:, None] + slope[:, None] * time, sigma, observed=y)
        beta, alpha = (pm.Normal(name, 0, 2.5, shape=(2, 2)) for name in ("beta", "alpha_star"))
        hazard = pt.exp(pm.Normal("log_rate", np.log(0.1), 5, shape=2) + x @ beta + u @ alpha)
        at_exit = (hazard * possible).sum(axis=1) + ~data.is_event
        pm.Potential("survival", pt.log(at_exit) - hazard.sum(axis=1) * data.exit)
    return model
