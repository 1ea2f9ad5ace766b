"""What a fit says about each of its own subjects."""

import numpy as np
import pandas as pd
import xarray as xr
from pymc.util import RandomState, get_random_generator
from scipy.special import softmax

from pmjoint.design.cohort import Cohort
from pmjoint.numerics.effects import EffectSampler, common_noise
from pmjoint.numerics.hazards import log_hazards
from pmjoint.numerics.units import whole
from pmjoint.posterior.fit import Fit
from pmjoint.posterior.scores import subject_likelihood

_DRAWS = 1_000
_CHUNK = 10_000


def draw_effects(
    fit: Fit, subjects: np.ndarray, positions: np.ndarray, rng: np.random.Generator
) -> tuple[Cohort, np.ndarray]:
    """Those subjects, and their effects given all of their data: (draw, subject, effect)."""
    likelihood = subject_likelihood(fit, subjects, whole)
    noise = common_noise(rng, len(subjects), fit.design.n_effects)
    sampler = EffectSampler(likelihood, fit.orders, fit.centre)
    draws = sampler.draws(fit.draws(positions), noise, fit.offsets(positions, subjects))
    return likelihood.cohort, np.array([draw.effects for draw in draws])


def cause_probabilities(idata: xr.DataTree, *, random_seed: RandomState = 0) -> pd.DataFrame:
    """The posterior probability of each cause, for every subject whose cause is unknown.

    It is equation 4.1 of Sheikh et al. (2021), averaged over the parameters and the subject's
    effects. Rows are ids and columns are causes.
    """
    fit, rng = Fit(idata), get_random_generator(random_seed)
    design, positions = fit.design, fit.thinned(_DRAWS)
    unknown = np.flatnonzero(fit.cohort.possible.sum(axis=1) > 1)
    points, result = fit.draws(positions), np.empty((len(unknown), len(design.hazards)))
    for rows in fit.cohort.take(unknown).chunks(_CHUNK) if len(unknown) else ():
        cohort, effects = draw_effects(fit, unknown[rows], positions, rng)
        logs = log_hazards(
            design, cohort, cohort.exit, points, effects, fit.offsets(positions, unknown[rows])
        )
        result[rows] = softmax(np.where(cohort.possible, logs, -np.inf), axis=-1).mean(axis=0)
    index = pd.Index(fit.cohort.ids[unknown], name=design.layout.id)
    return pd.DataFrame(result, index, pd.Index(design.spec.causes, name="cause"))
