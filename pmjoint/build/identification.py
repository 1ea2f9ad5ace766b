"""Refuse a model whose association or measurement error the data say nothing about.

Its posterior is the prior along a thin curved ridge, which no sampler crosses in good time.
"""

import numpy as np

from pmjoint.components.associations import Association
from pmjoint.components.families import StudentT
from pmjoint.data import some
from pmjoint.design.cohort import Cohort
from pmjoint.design.model import Design
from pmjoint.errors import DataError
from pmjoint.numerics.features import even_sample
from pmjoint.numerics.likelihood import Likelihood
from pmjoint.numerics.pilot import Pilot, rough_orders
from pmjoint.numerics.units import from_entry

_LOOSER = 1_000.0  # times the priors' variance
_MOST_GROWTH = 200.0  # of a parameter's posterior variance under those looser priors
_STEP = 1e-4  # posterior SDs
_LEAST_NOISE = 1e-4  # of a marker's spread


def refuse_unidentified(design: Design, cohort: Cohort, pilot: Pilot) -> None:
    """Priors of the user's may supply what the data lack, so a model with such priors passes."""
    if not design.markers or _has_informed_priors(design):
        return
    watched = _watched(design)
    growth = variance_growth(design, cohort, pilot)
    if flat := [label for position, label in watched.items() if growth[position] > _MOST_GROWTH]:
        raise DataError(
            f"The data cannot determine {some(flat)}: other values fit exactly as well. Usually "
            "subjects have too few visits, or visits at too few different times, to tell their "
            "random effects from measurement error. Use fewer random effects (random=), or give "
            "the error's SD a prior of your own."
        )


def refuse_noiseless(design: Design, parameters: np.ndarray) -> None:
    """The likelihood of a marker that its curves can match exactly grows without end."""
    for marker in design.markers:
        if "sigma" not in marker.extras:
            continue
        if np.exp(parameters[design.at(marker, "sigma")]) < _LEAST_NOISE * marker.spread:
            other = (
                "Normal(), Ordinal()" if isinstance(marker.spec.family, StudentT) else "Ordinal()"
            )
            raise DataError(
                f"The marker {marker.spec.name!r} shows no measurement error: so many of a subject's "
                f"values repeat exactly that its SD would be zero. Use {other} or a covariate."
            )


def _has_informed_priors(design: Design) -> bool:
    spec = design.spec
    keys = [key for m in spec.markers for key in (*m.priors, *m.family.priors)]
    on_markers = any(not key.startswith("coef") for key in keys) or bool(spec.covariance.priors)
    on_hazards = any(key.startswith("association") for h in spec.hazards for key in h.priors)
    return on_markers or on_hazards or any(link.priors for h in spec.hazards for link in h.links)


def _watched(design: Design) -> dict[int, str]:
    """The positions of the errors' SDs and the associations that are constant, with their labels."""
    watched = {
        int(design.at(marker, "sigma")[0]): f"{marker.spec.name}_sigma"
        for marker in design.markers
        if "sigma" in marker.extras
    }
    for hazard in design.hazards:
        for link in hazard.links:
            if not (isinstance(link.link, Association) and link.link.varying):
                labels = [f"{hazard.spec.cause}_association[{label}]" for label in link.labels]
                positions = design.at(hazard, "association")[link.terms].tolist()
                watched |= dict(zip(positions, labels, strict=True))
    return watched


def variance_growth(design: Design, cohort: Cohort, pilot: Pilot) -> np.ndarray:
    """How many times each parameter's posterior variance would grow under far looser priors.

    The data's information is the sum of the subjects' squared scores. Unlike the curvature, that is
    singular all along a ridge, wherever the pilot stopped.
    """
    some, root = even_sample(cohort), pilot.root
    if len(some) < 3 * root.shape[1]:  # so few scores are nearly singular by chance
        return np.ones(len(root))
    likelihood = Likelihood(design, some, from_entry(design, some))
    plan = likelihood.sited(rough_orders(design), pilot.parameters, 1)
    # At the mode itself, a parameter that one subject determines has a score of zero.
    point = pilot.parameters + (pilot.points[0] - pilot.parameters) / 4
    values = likelihood.values(plan, np.vstack([point, point + _STEP * root.T]))
    scores = np.nan_to_num((values[1:] - values[0]) / _STEP)
    information = scores @ scores.T * len(cohort) / len(some)
    loose = np.linalg.solve(information + np.eye(len(scores)) / _LOOSER, root.T)
    return np.einsum("pd,dp->p", root, loose) / ((root**2).sum(axis=1) + 1e-300)
