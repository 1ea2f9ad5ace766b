"""Bayesian joint models of repeated markers and competing risks, on PyMC."""

from pmjoint import datasets
from pmjoint.build.coefficients import add_hazards, add_markers
from pmjoint.build.covariance import add_covariance
from pmjoint.build.model import add_data, add_likelihood, build_model
from pmjoint.components.associations import Area, Association, SharedEffects, Slope, Value
from pmjoint.components.baselines import (
    Baseline,
    Exponential,
    Gompertz,
    Piecewise,
    SplineHazard,
    Weibull,
)
from pmjoint.components.covariances import LKJ, Cholesky, Diagonal, InverseWishart
from pmjoint.components.families import Normal
from pmjoint.components.priors import Horseshoe, Prior, Ridge
from pmjoint.components.trajectories import (
    Intercept,
    Linear,
    PenalizedSpline,
    Polynomial,
    Spline,
    Trajectory,
)
from pmjoint.data import JointData
from pmjoint.errors import (
    ConvergenceWarning,
    DataError,
    DataWarning,
    ExtrapolationWarning,
    FitError,
    PmjointError,
    PmjointWarning,
    SpecError,
    StorageError,
)
from pmjoint.posterior.criteria import compare, delta_dic, delta_waic, dic, waic
from pmjoint.posterior.fit import describe
from pmjoint.posterior.scores import add_log_likelihood
from pmjoint.posterior.storage import load, save
from pmjoint.posterior.subjects import cause_probabilities
from pmjoint.posterior.summary import contrast, summary
from pmjoint.sampling.sample import sample
from pmjoint.spec import Hazard, JointSpec, Marker
