"""How much a term varies where it acts. A coefficient's default prior is inversely as wide.

Each function errs toward a small spread, and so toward a weak prior.
"""

from collections.abc import Callable

import numpy as np

from pmjoint.data.outliers import is_ordinary, winsorised
from pmjoint.data.rank import rank_problems
from pmjoint.design.cohort import Cohort
from pmjoint.design.hazards import HazardDesign

_RISK_SETS = 10
_LEAST_SHARE = 0.01  # of a term's variance over everyone, for one that hardly varies in a risk set


def given_others(covariance: np.ndarray) -> np.ndarray:
    """The SD of each variable given the others."""
    sds = np.sqrt(covariance.diagonal())
    return sds / np.sqrt(np.linalg.inv(covariance / np.outer(sds, sds)).diagonal())


def residual_sizes(matrix: np.ndarray) -> np.ndarray:
    """The root mean square of what the other columns leave unexplained in each."""
    sizes = np.sqrt((matrix**2).mean(axis=0))
    # Raw powers of age are too collinear for their cross-products to be inverted.
    upper = np.linalg.qr(matrix / sizes / np.sqrt(len(matrix)), mode="r")
    return sizes / np.linalg.norm(np.linalg.inv(upper), axis=1)


def spreads(matrix: np.ndarray) -> np.ndarray:
    """The SD of each column given the others, with or without outlying rows: whichever is less."""
    found = residual_sizes(matrix - matrix.mean(axis=0))
    ordinary = matrix[is_ordinary(matrix)]
    if len(ordinary) == len(matrix):
        return found
    if len(ordinary) <= matrix.shape[1] or _is_singular(ordinary):
        ordinary = winsorised(matrix)  # some level occurs only beside an outlier
    if _is_singular(ordinary):
        return found
    return np.minimum(found, residual_sizes(ordinary - ordinary.mean(axis=0)))


def _is_singular(matrix: np.ndarray) -> bool:
    return bool(rank_problems(matrix, [""] * matrix.shape[1]))


def spreads_over_time(basis: Callable[[np.ndarray], np.ndarray], *times: np.ndarray) -> np.ndarray:
    """The least ``spreads`` of a basis over any of those sets of times that can tell its terms apart."""
    matrices = [matrix for matrix in map(basis, times) if not _is_singular(matrix)]
    return np.min([spreads(matrix) for matrix in matrices], axis=0)


def event_times(hazard_index: int, cohort: Cohort) -> np.ndarray:
    """Some of the times at which that cause may have acted, evenly spaced in rank."""
    levels = (np.arange(_RISK_SETS) + 0.5) / _RISK_SETS
    episodes = cohort.episodes
    return np.quantile(episodes.stop[episodes.possible[:, hazard_index]], levels, method="lower")


def at_risk(hazard: HazardDesign, cohort: Cohort, time: float) -> np.ndarray:
    """The subjects on whom the hazard acts at that time."""
    episodes = cohort.episodes
    is_current = (episodes.start < time) & (episodes.stop >= time)
    return episodes.subject[is_current & episodes.is_in(hazard.leaves)]


def covariates_at(
    hazard: HazardDesign, cohort: Cohort, subjects: np.ndarray, time: float
) -> np.ndarray:
    if not hazard.drifts:
        return cohort.covariates[hazard.formula][subjects]
    return cohort.carried(hazard.formula, subjects, np.full(len(subjects), time))


def within_strata(rows: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """The covariance of the columns between subjects who share a baseline."""
    sums = np.zeros((strata.max(initial=0) + 1, rows.shape[1]))
    np.add.at(sums, strata, rows)
    centred = rows - sums[strata] / np.bincount(strata)[strata, None]
    return centred.T @ centred / max(len(rows), 1)


def covariate_spreads(hazard: HazardDesign, times: np.ndarray, cohort: Cohort) -> np.ndarray:
    """A hazard's covariates between the subjects at risk at ``times``, given each other.

    That is far below their SD where the baseline explains them, as it does age at entry when age
    is the time scale.
    """
    everyone = cohort.distinct_rows(hazard.formula)[1]
    overall = spreads(everyone)
    covariance = np.diag(_LEAST_SHARE * overall**2)
    for time in times:
        subjects = at_risk(hazard, cohort, time)
        rows = covariates_at(hazard, cohort, subjects, time)
        covariance += within_strata(rows, hazard.stratum(cohort)[subjects]) / len(times)
    return np.minimum(given_others(covariance), overall)
