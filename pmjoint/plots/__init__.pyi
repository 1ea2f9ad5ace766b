from .accuracy import calibration, roc
from .checks import cox_snell, incidence_check, marker_check, marker_residuals
from .cohort import trajectories, visit_counts
from .estimates import baseline_hazards, cause_probabilities, delta_waic, forest
from .patients import prediction, prediction_updates
from .sensitivity import masking_sensitivity, prior_sensitivity
