"""Simulated cohorts after Sheikh, Ibrahim, Gelfond, Sun and Chen (2021). No patient in them is real."""

from typing import Literal

import numpy as np
import pandas as pd
from pymc.util import RandomState, get_random_generator

from pmjoint.arguments import choose
from pmjoint.components.associations import SharedEffects
from pmjoint.components.baselines import Exponential, Piecewise
from pmjoint.components.covariances import Cholesky
from pmjoint.components.trajectories import Linear
from pmjoint.simulation.simulate import simulate
from pmjoint.simulation.tables import Simulation
from pmjoint.spec import Hazard, JointSpec, Marker


def sheikh_spec() -> JointSpec:
    """The model of the paper's simulation study."""
    hazards = [
        Hazard(cause, Exponential(), "x1 + x2", SharedEffects("y")) for cause in ("first", "second")
    ]
    return JointSpec([Marker("y", Linear(), "x1 + x2")], hazards, Cholesky())


def sheikh(
    n: int = 6_000,
    *,
    association: bool = True,
    time_scale: Literal["months", "printed"] = "months",
    masking: float = 0.1,
    random_seed: RandomState = None,
) -> Simulation:
    """The design of the paper's section 5.1: two causes, and 20 visits kept even after the exit.

    The paper prints visit times of 21 (j − 1) / 365, but its results match visits every 21 days
    counted in months. ``time_scale`` chooses between the two.
    """
    choose("time_scale", time_scale, ["months", "printed"])
    rng = get_random_generator(random_seed)
    x1 = rng.normal(size=n)
    parameters = {
        "y_coef": [0.5, 1.0, 0.15, 0.3],
        "y_sigma": 0.5**0.5,
        "effect_chol": [[1.0, 0.0], [0.5, 0.8]],
        "first_coef": [0.5, 0.6],
        "first_association_star": np.array([0.2, 0.8]) * association,
        "first_baseline": 0.1,
        "second_coef": [0.2, -0.5],
        "second_association_star": np.array([0.5, 1.0]) * association,
        "second_baseline": 0.08,
    }
    return simulate(
        sheikh_spec(),
        pd.DataFrame({"x1": x1, "x2": rng.normal(0.2 * x1)}),
        parameters,
        visits=21 * np.arange(20) / (30.4375 if time_scale == "months" else 365),
        censoring=rng.exponential(25, n),
        masking=masking,
        after_exit="keep",
        random_seed=rng,
    )


_COVARIATES = "age + bmi + hispanic + black + family_history + smoker + former_smoker"


def select_spec(pieces: int = 70) -> JointSpec:
    """The model that the paper fits to the SELECT trial."""
    link = SharedEffects("log_psa")
    hazards = [Hazard(grade, Piecewise(pieces), _COVARIATES, link) for grade in ("low", "high")]
    return JointSpec([Marker("log_psa", Linear(), _COVARIATES)], hazards, Cholesky())


def select_like(
    n: int = 22_792, *, masking: float = 0.266, random_seed: RandomState = None
) -> Simulation:
    """A simulated cohort with the shape of SELECT, whose data are not public.

    Its size, visits, follow-up, covariates' distributions, share of events and associations follow
    the paper. The other coefficients are plausible inventions.
    """
    rng = get_random_generator(random_seed)
    smoking = rng.choice(3, n, p=[0.43, 0.08, 0.49])
    subjects = pd.DataFrame({
        "age": rng.normal(63, 6.7, n), "bmi": rng.normal(28.6, 4.5, n),
        "hispanic": rng.binomial(1, 0.05, n), "black": rng.binomial(1, 0.137, n),
        "family_history": rng.binomial(1, 0.17, n),
        "smoker": (smoking == 1) * 1, "former_smoker": (smoking == 2) * 1,
    })  # fmt: skip
    parameters = {
        "log_psa_coef": [-0.7, 0.04, 0.018, -0.013, 0.0, 0.0, 0.1, -0.06, -0.04],
        "log_psa_sigma": 0.27,
        "effect_sd": [0.68, 0.07],
        "effect_corr": 0.1,
        "low_coef": [0.01, -0.02, -0.5, 0.2, 0.8, -0.2, -0.1],
        "low_association": [1.467, 4.333],
        "low_baseline": np.array([0.7, 1.2, 1.0]) * 0.0031,
        "high_coef": [0.05, 0.04, -0.3, 0.3, 0.7, -0.4, -0.2],
        "high_association": [1.387, 6.169],
        "high_baseline": np.array([0.7, 1.2, 1.0]) * 0.000025,
    }
    times = np.arange(10) + rng.uniform(-0.2, 0.2, (n, 10)) * (np.arange(10) > 0)
    times[np.arange(10) >= rng.integers(3, 11, (n, 1))] = np.nan
    spec = select_spec()
    for grade in spec.causes:
        spec = spec.with_hazard(grade, baseline=Piecewise(cuts=[2, 7]))
    censoring = np.minimum(2 + 12.25 * rng.beta(3, 2.8, n), 14.25)
    return simulate(
        spec,
        subjects,
        parameters,
        visits=times,
        censoring=censoring,
        masking=masking,
        random_seed=rng,
    )
