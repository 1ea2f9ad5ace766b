from . import datasets, plots
from .accuracy.metrics import auc, brier, calibration, integrated_brier, roc
from .checks.covariates import covariate_table
from .checks.nonparametric import observed_incidence
from .checks.predictive import check_incidence, check_marker
from .checks.residuals import event_residuals, marker_residuals
from .components.associations import Area, Association, SharedEffects, Slope, Value
from .components.baselines import (
    Baseline,
    Exponential,
    Gompertz,
    Piecewise,
    SplineHazard,
    Weibull,
)
from .components.covariances import LKJ, Cholesky, Diagonal, InverseWishart
from .components.families import (
    Bernoulli,
    Beta,
    Gamma,
    NegativeBinomial,
    Normal,
    Ordinal,
    Poisson,
    StudentT,
)
from .components.priors import Horseshoe, Prior, Ridge
from .components.trajectories import (
    Intercept,
    Linear,
    PenalizedSpline,
    Polynomial,
    Spline,
    Trajectory,
)
from .data import JointData
from .errors import (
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
from .model.builders import add_data, add_likelihood, build_model
from .model.parameters import add_parameters
from .posterior.criteria import compare, delta_dic, delta_waic, dic, loo, waic
from .posterior.fit import describe
from .posterior.power_scaling import power_scaling
from .posterior.scores import add_log_likelihood
from .posterior.storage import load, save
from .posterior.subjects import add_effects, cause_probabilities, fitted_marker, subject_effects
from .posterior.summary import contrast, summary
from .prediction.patients import predict_incidence, predict_marker, predict_survival
from .prediction.population import baseline_hazard, population_incidence, population_marker
from .prediction.tidy import tidy
from .sampling.sample import sample
from .simulation.scenario import Scenario
from .simulation.simulate import simulate
from .simulation.tables import Simulation
from .spec import Hazard, JointSpec, Marker
from .workflows.cross_validation import CrossValidation, cross_validate
from .workflows.pieces import PieceSelection, select_pieces
from .workflows.sensitivity import Sensitivity, masking_sensitivity, prior_grid, prior_sensitivity
from .workflows.study import Study, simulation_study
