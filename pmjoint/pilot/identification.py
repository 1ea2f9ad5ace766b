"""Markers whose measurement error the data cannot determine."""

import warnings

import numpy as np

from pmjoint.components.families import Poisson, StudentT
from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.markers import MarkerDesign
from pmjoint.design.model import Design
from pmjoint.errors import DataError, DataWarning
from pmjoint.priors.effects import EffectStructure

_LEAST_NOISE = 1e-4  # of a marker's spread
_LEAST_SHARE = 1e-4  # of the errors' covariance, that the random effects cannot imitate


def refuse_noiseless(design: Design, parameters: np.ndarray) -> None:
    """The likelihood of a marker that its curves can match exactly grows without end."""
    for marker in design.markers:
        if "sigma" not in marker.extras:
            continue
        if np.exp(parameters[design.at(marker, "sigma")]) < _LEAST_NOISE * marker.spread:
            is_student = isinstance(marker.spec.family, StudentT)
            other = "Normal(), Ordinal()" if is_student else "Ordinal()"
            raise DataError(
                f"The marker {marker.spec.name!r} shows no measurement error: so many of a subject's "
                f"values repeat exactly that its SD would be zero. Use {other} or a covariate."
            )


def warn_of_confounded_errors(design: Design, cohort: Cohort, structure: EffectStructure) -> None:
    for marker, visits in zip(design.markers, cohort.visits, strict=True):
        if _has_known_errors(marker):
            continue
        if _errors_look_like_effects(design, marker, visits, structure):
            warnings.warn(
                f"The visits cannot tell the random effects of {marker.spec.name!r} from its "
                "measurement error, because no subject has more of them than it has effects. So the "
                "priors decide the effects' SDs, and how much an association is corrected for error. "
                "Use fewer random effects (random=), or give the error a prior of your own.",
                DataWarning,
                stacklevel=5,
            )


def _has_known_errors(marker: MarkerDesign) -> bool:
    family = marker.spec.family
    is_given = any(key in family.valid_priors() for key in {**marker.spec.priors, **family.priors})
    return is_given or isinstance(family, Poisson) or getattr(family, "trials", 1) != 1


def _errors_look_like_effects(
    design: Design, marker: MarkerDesign, visits: Visits, structure: EffectStructure
) -> bool:
    """Whether some covariance of the effects gives each subject's visits an identity covariance."""
    own, size = marker.effects, len(marker.effects)
    if np.bincount(visits.subject).max() > size:
        return False
    terms = marker.curve.value(visits.time)[:, marker.random] @ structure.basis[np.ix_(own, own)]
    terms /= np.sqrt((terms**2).mean(axis=0))
    # Each pair of one subject's visits, a visit with itself included.
    index = np.arange(len(terms))
    lagged = [
        index[lag:][visits.subject[lag:] == visits.subject[: len(index) - lag]]
        for lag in range(size)
    ]
    later = np.concatenate(lagged)
    earlier = np.concatenate([rows - lag for lag, rows in enumerate(lagged)])
    a, b = np.nonzero(np.tril(design.correlated[np.ix_(own, own)], -1))
    covariances = (
        terms[later][:, a] * terms[earlier][:, b] + terms[later][:, b] * terms[earlier][:, a]
    )
    ties = structure.same_sd[own, None] == np.unique(structure.same_sd[own])
    moments = np.hstack([(terms[later] * terms[earlier]) @ ties, covariances])
    identity = (later == earlier).astype(float)
    left = identity - moments @ np.linalg.lstsq(moments, identity)[0]
    return bool(left @ left < _LEAST_SHARE * len(terms))
