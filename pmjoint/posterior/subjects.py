"""What a fit says about each of its own subjects."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pymc.util import RandomState, get_random_generator

from pmjoint.curves.hazards import cause_chances
from pmjoint.data import label_key, some
from pmjoint.design.cohort import Cohort
from pmjoint.errors import DataError, SpecError
from pmjoint.integration.effects import EffectSampler, common_noise
from pmjoint.integration.markers import marker_values
from pmjoint.kernel.units import whole
from pmjoint.model.likelihood import EFFECTS
from pmjoint.posterior.arrays import as_times, empty_draws
from pmjoint.posterior.fit import Fit
from pmjoint.posterior.scores import subject_likelihood

_DRAWS = 1_000
_CHUNK = 10_000


def draw_effects(
    fit: Fit, subjects: np.ndarray, positions: np.ndarray, rng: np.random.Generator
) -> tuple[Cohort, np.ndarray]:
    """Those subjects, and their effects given all of their data: (draw, subject, effect)."""
    likelihood = subject_likelihood(fit, subjects, whole)
    if EFFECTS in fit.posterior:  # they have also seen any data of the user's that read them
        stored = fit.values(EFFECTS)[:, positions][:, :, subjects]
        return likelihood.cohort, stored.reshape(-1, *stored.shape[2:])
    noise = common_noise(rng, len(subjects), fit.design.n_effects)
    sampler = EffectSampler(likelihood, fit.orders, fit.centre)
    draws = sampler.draws(fit.draws(positions), noise, fit.offsets(positions, subjects))
    return likelihood.cohort, np.array([draw.effects for draw in draws])


def _chosen(fit: Fit, ids: Any) -> np.ndarray:
    if ids is None:
        return np.arange(len(fit.cohort))
    known = {label_key(subject): j for j, subject in enumerate(fit.cohort.ids)}
    wanted = np.atleast_1d(np.asarray(ids, object))
    if missing := [subject for subject in wanted if label_key(subject) not in known]:
        raise DataError(f"The fit has no subject with id {some(missing)}.")
    return np.unique([known[label_key(subject)] for subject in wanted])


def _by_subject(
    fit: Fit, ids: Any, draws: int, random_seed: RandomState, dim: str, labels: Any, value: Callable
) -> xr.DataArray:
    """``value(cohort, parameters, effects, offsets)`` as (chain, draw, subject, ``dim``)."""
    subjects = _chosen(fit, ids)
    positions = fit.thinned(draws)
    rng = get_random_generator(random_seed)
    coords = fit.coords(positions) | {"subject": fit.cohort.ids[subjects], dim: labels}
    result = empty_draws(coords, "Pass ids= or fewer draws=.")
    flat = result.data.reshape(-1, len(subjects), len(labels))
    for rows in fit.cohort.take(subjects).chunks(_CHUNK):
        cohort, effects = draw_effects(fit, subjects[rows], positions, rng)
        flat[:, rows] = value(
            cohort, fit.draws(positions), effects, fit.offsets(positions, subjects[rows])
        )
    return result


def subject_effects(
    idata: xr.DataTree, ids: Any = None, *, draws: int = _DRAWS, random_seed: RandomState = None
) -> xr.DataArray:
    """Draws of the fitted subjects' random effects: (chain, draw, subject, effect)."""
    fit = Fit(idata)
    labels = fit.design.effect_labels
    if not labels:
        raise SpecError("This fit has no markers, and so no random effects.")
    return _by_subject(fit, ids, draws, random_seed, "effect", labels, lambda c, p, b, o: b).rename(
        "effects"
    )


def add_effects(idata: xr.DataTree, *, random_seed: RandomState = None) -> xr.DataTree:
    """A copy of a fit with every subject's ``effects`` in its posterior, one set for each draw.

    ``pm.compute_log_likelihood`` needs them. With them, ``pm.sample_posterior_predictive`` draws
    for the fitted subjects, and without them for new subjects with the same covariates.
    """
    result, fit = idata.copy(), Fit(idata)
    if fit.design.markers:
        effects = subject_effects(idata, draws=fit.n_draws, random_seed=random_seed)
        result["posterior"] = idata["posterior"].to_dataset().assign({EFFECTS: effects})
    return result


def fitted_marker(
    idata: xr.DataTree,
    times: Any,
    *,
    marker: str | None = None,
    ids: Any = None,
    draws: int = _DRAWS,
    random_seed: RandomState = None,
) -> xr.DataArray:
    """The fitted subjects' curves given all of their data: (chain, draw, subject, time)."""
    fit, times = Fit(idata), as_times(times)
    chosen = fit.marker(marker)

    def curves(
        cohort: Cohort, parameters: np.ndarray, effects: np.ndarray, offsets: Any
    ) -> np.ndarray:
        return marker_values(fit.design, chosen, cohort, parameters, effects, times, offsets)

    return _by_subject(fit, ids, draws, random_seed, "time", times, curves).rename(chosen.spec.name)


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
        offsets = fit.offsets(positions, unknown[rows])
        result[rows] = cause_chances(design, cohort, points, effects, offsets)
    index = pd.Index(fit.cohort.ids[unknown], name=design.layout.id)
    return pd.DataFrame(result, index, pd.Index(design.spec.causes, name="cause"))
