"""What a fit says about each of its own subjects."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from pymc.util import RandomState, get_random_generator

from pmjoint import parallel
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


class SubjectDraws(NamedTuple):
    """Some of a fit's subjects, with draws of all that their curves and hazards depend on."""

    cohort: Cohort
    parameters: np.ndarray
    effects: np.ndarray  # (draw, subject, effect)
    offsets: np.ndarray | None


class Part(NamedTuple):
    """A run of the chosen subjects: its ``rows`` among them, and its own stream."""

    rows: np.ndarray
    rng: np.random.Generator


def draw_effects(
    fit: Fit, subjects: np.ndarray, positions: np.ndarray, rng: np.random.Generator
) -> SubjectDraws:
    """Those subjects, with their effects given all of their data."""
    likelihood = subject_likelihood(fit, subjects, whole)
    parameters, offsets = fit.draws(positions), fit.offsets(positions, subjects)
    if EFFECTS in fit.posterior:  # they have also seen any data of the user's that read them
        effects = fit.of_subjects(EFFECTS, positions, subjects)
        return SubjectDraws(likelihood.cohort, parameters, effects, offsets)
    noise = common_noise(rng, len(subjects), fit.design.n_effects)
    sampler = EffectSampler(likelihood, fit.orders, fit.centre)
    effects = np.empty((len(parameters), len(subjects), fit.design.n_effects))
    for index, draw in enumerate(sampler.draws(parameters, noise, offsets)):
        effects[index] = draw.effects
    return SubjectDraws(likelihood.cohort, parameters, effects, offsets)


def each_part[Result](
    work: Callable[[Part], Result],
    fit: Fit,
    cohort: Cohort,
    positions: np.ndarray,
    n_times: float,
    random_seed: RandomState,
    cores: int | None,
) -> list[Result]:
    """``work`` on each run of a ``cohort`` of the fit's subjects, side by side.

    It may draw their effects at ``positions``, and hold their hazards at one time and a marker's
    curve at ``n_times`` for each subject.
    """
    runs = cohort.chunks(_CHUNK) if len(cohort) else []
    streams = parallel.streams(get_random_generator(random_seed), len(runs))
    n_states = len(fit.design.effect_of)
    width = 3 * n_states + 5 * len(fit.design.hazards) + n_times * (n_states + 2)
    held_at_once = int(width * fit.shape[0] * len(positions) * max(map(len, runs), default=0))
    _ = fit.centre, fit.typical_offsets  # cached now, or else every thread would compute them
    with parallel.using(cores), parallel.using(parallel.affordable(held_at_once)):
        return parallel.each(work, map(Part, runs, streams), "Drawing effects")


def _chosen(fit: Fit, ids: Any) -> np.ndarray:
    if ids is None:
        return np.arange(len(fit.cohort))
    known = {label_key(subject): j for j, subject in enumerate(fit.cohort.ids)}
    wanted = np.atleast_1d(np.asarray(ids, object))
    if missing := [subject for subject in wanted if label_key(subject) not in known]:
        raise DataError(f"The fit has no subject with id {some(missing)}.")
    return np.unique([known[label_key(subject)] for subject in wanted])


def _by_subject(
    fit: Fit,
    ids: Any,
    draws: int,
    random_seed: RandomState,
    cores: int | None,
    dim: str,
    labels: Any,
    value: Callable[[SubjectDraws], np.ndarray],
) -> xr.DataArray:
    """``value`` as (chain, draw, subject, ``dim``)."""
    subjects = _chosen(fit, ids)
    positions = fit.thinned(draws)
    coords = fit.coords(positions) | {"subject": fit.cohort.ids[subjects], dim: labels}
    result = empty_draws(coords, "Pass ids= or fewer draws=.")
    flat = result.data.reshape(-1, len(subjects), len(labels))

    def fill(part: Part) -> None:
        flat[:, part.rows] = value(draw_effects(fit, subjects[part.rows], positions, part.rng))

    n_times = len(labels) if dim == "time" else 0
    each_part(fill, fit, fit.cohort.take(subjects), positions, n_times, random_seed, cores)
    return result


def subject_effects(
    idata: xr.DataTree,
    ids: Any = None,
    *,
    draws: int = _DRAWS,
    random_seed: RandomState = None,
    cores: int | None = None,
) -> xr.DataArray:
    """Draws of the fitted subjects' random effects: (chain, draw, subject, effect)."""
    fit = Fit(idata)
    labels = fit.design.effect_labels
    if not labels:
        raise SpecError("This fit has no markers, and so no random effects.")
    effects = _by_subject(
        fit, ids, draws, random_seed, cores, "effect", labels, lambda drawn: drawn.effects
    )
    return effects.rename("effects")


def add_effects(
    idata: xr.DataTree, *, random_seed: RandomState = None, cores: int | None = None
) -> xr.DataTree:
    """A copy of a fit with every subject's ``effects`` in its posterior, one set for each draw.

    ``pm.compute_log_likelihood`` needs them. With them, ``pm.sample_posterior_predictive`` draws
    for the fitted subjects, and without them for new subjects with the same covariates.
    """
    result, fit = idata.copy(), Fit(idata)
    if fit.design.markers:
        effects = subject_effects(idata, draws=fit.n_draws, random_seed=random_seed, cores=cores)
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
    cores: int | None = None,
) -> xr.DataArray:
    """The fitted subjects' curves given all of their data: (chain, draw, subject, time)."""
    fit, times = Fit(idata), as_times(times)
    chosen = fit.marker(marker)

    def curves(drawn: SubjectDraws) -> np.ndarray:
        cohort, parameters, effects, offsets = drawn
        return marker_values(fit.design, chosen, cohort, parameters, effects, times, offsets)

    values = _by_subject(fit, ids, draws, random_seed, cores, "time", times, curves)
    return values.rename(chosen.spec.name)


def cause_probabilities(
    idata: xr.DataTree, *, random_seed: RandomState = 0, cores: int | None = None
) -> pd.DataFrame:
    """The posterior probability of each cause, for every subject whose cause is unknown.

    It is equation 4.1 of Sheikh et al. (2021), averaged over the parameters and the subject's
    effects. Rows are ids and columns are causes.
    """
    fit = Fit(idata)
    design, positions = fit.design, fit.thinned(_DRAWS)
    unknown = np.flatnonzero(fit.cohort.possible.sum(axis=1) > 1)
    result = np.empty((len(unknown), len(design.hazards)))

    def fill(part: Part) -> None:
        drawn = draw_effects(fit, unknown[part.rows], positions, part.rng)
        result[part.rows] = cause_chances(design, *drawn)

    each_part(fill, fit, fit.cohort.take(unknown), positions, 0, random_seed, cores)
    index = pd.Index(fit.cohort.ids[unknown], name=design.layout.id)
    return pd.DataFrame(result, index, pd.Index(design.spec.causes, name="cause"))
