"""Dynamic predictions: a patient's future, given their visits and survival up to a landmark."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr
from pymc.util import RandomState, get_random_generator

from pmjoint import parallel
from pmjoint.data import Histories, JointData
from pmjoint.data.rounding import snapped
from pmjoint.design.cohort import Cohort
from pmjoint.errors import SpecError
from pmjoint.integration.effects import EffectSampler, personal_noise
from pmjoint.integration.markers import marker_values
from pmjoint.kernel.calls import NONE
from pmjoint.kernel.incidence import incidences, paths
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.units import event_free
from pmjoint.posterior.arrays import as_times, empty_draws
from pmjoint.posterior.fit import Fit
from pmjoint.prediction.landmark import as_known, formulas_from, without_period
from pmjoint.prediction.plans import with_plan
from pmjoint.prediction.requests import check_reach, read_landmarks, read_patients
from pmjoint.prediction.terms import GivenTerms, TermValues, subject_terms

DRAWS = 1_000
# Threads take turns at Python, so a batch is large enough for each call of the kernel to be long.
_NUMBERS_AT_ONCE = 8_000_000
_MOST_PATIENTS = 2_000
# A batch's results come in slices, so that no large array is made only to be averaged.
_NUMBERS_IN_SLICE = 2_000_000
_NUMBERS_FOR_A_TIME = 200  # in a patient's path


class _Batch(NamedTuple):
    """Some patients, with draws of all that their futures depend on."""

    cohort: Cohort
    landmark: np.ndarray
    times: np.ndarray  # (subject, time)
    parameters: np.ndarray
    effects: np.ndarray
    offsets: np.ndarray | None
    seed: int

    def take(self, rows: np.ndarray) -> Self:
        return self._replace(
            cohort=self.cohort.take(rows),
            landmark=self.landmark[rows],
            times=self.times[rows],
            effects=self.effects.take(rows, axis=1),
            offsets=None if self.offsets is None else self.offsets[:, rows],
        )


type _Values = Callable[[np.ndarray], np.ndarray]
"""From rows of a batch to those patients' results: (draw, subject, ..., time)."""


def _runs(count: int, length: int) -> list[np.ndarray]:
    step = max(length, 1)
    return np.split(np.arange(count), np.arange(step, count, step))


def _predict(
    fit: Fit,
    compute: Callable[[_Batch], _Values],
    extra: dict[str, Any],
    *,
    visits: Any,
    subjects: Any,
    periods: Any,
    given: GivenTerms,
    landmark: Any,
    times: Any,
    relative: bool,
    draws: int | None,
    average: bool,
    random_seed: RandomState,
    cores: int | None,
    only_future: bool = True,
) -> xr.DataArray:
    design = fit.design
    cohort = read_patients(fit, visits, subjects, periods)
    times = as_times(times)
    landmarks = read_landmarks(fit, landmark, cohort.ids)
    is_own = visits is None and subjects is None
    terms = subject_terms(fit, cohort, given, is_own or isinstance(visits, JointData))
    has_record = is_own or isinstance(visits, Histories)
    # Recorded periods end at each exit, so those after the landmark would tell who survived.
    held = list(design.changing) if has_record else formulas_from(design, "visits")
    cohort = as_known(design, cohort, landmarks, held)
    unknown = np.zeros(len(cohort), bool)
    if has_record and only_future:
        unknown = without_period(design, cohort, landmarks)
    if has_record and periods is not None:
        cohort = with_plan(design, cohort, landmarks, periods, visits)
    absolute = snapped(times + landmarks[:, None] * relative, landmarks[:, None], design.span[1])
    if only_future and (early := (absolute < landmarks[:, None]).all(axis=0)).any():
        raise SpecError(
            f"Time {times[early][0]:g} is before the landmark. Times count from time zero; pass "
            "relative=True to count them from the landmark."
        )
    check_reach(fit, max(absolute.max(), landmarks.max()), stacklevel=3)
    positions = fit.thinned(DRAWS if draws is None else draws)
    seed = int(get_random_generator(random_seed).integers(2**31))
    coords = ({} if average else fit.coords(positions)) | {
        "subject": cohort.ids,
        **extra,
        "time": times,
    }
    result = empty_draws(coords, "Pass average=True, fewer draws= or fewer patients at a time.")
    parameters, centre = fit.draws(positions), fit.centre
    flat = result.data.reshape(-1, *result.shape[-2 - len(extra) :])
    # The numbers that one patient needs in one draw: while effects are drawn, and for the results.
    n_offsets = terms.n_columns if terms.terms else 0
    drawing = 4 * design.n_effects + n_offsets + 1
    computing = (len(design.hazards) + 1) * len(times) + 6 * design.n_effects + 6
    per_patient = len(parameters) * drawing + len(times) * _NUMBERS_FOR_A_TIME

    def drawn(rows: np.ndarray) -> _Batch:
        some, offsets = cohort.take(rows), terms.draws(positions, rows)
        typical = NONE if offsets is None else offsets.mean(axis=0)
        likelihood = Likelihood(design, some, event_free(design, some, landmarks[rows]), typical)
        sampler = EffectSampler(likelihood, fit.orders, centre)
        noise = personal_noise(seed, some.ids, sampler.n_normals(len(parameters)), design.n_effects)
        effects = np.empty((len(parameters), len(rows), design.n_effects))
        for index, draw in enumerate(sampler.draws(parameters, noise, offsets)):
            effects[index] = draw.effects
        return _Batch(some, landmarks[rows], absolute[rows], parameters, effects, offsets, seed)

    def fill(rows: np.ndarray) -> None:
        values_of = compute(drawn(rows))

        def fill_slice(within: np.ndarray) -> None:
            values = values_of(within)
            flat[:, rows[within]] = values.mean(axis=0) if average else values

        slices = _runs(len(rows), _NUMBERS_IN_SLICE // (len(parameters) * computing))
        parallel.each(fill_slice, slices)

    batches = _runs(len(cohort), min(_NUMBERS_AT_ONCE // per_patient, _MOST_PATIENTS))
    held_at_once = _NUMBERS_AT_ONCE + 2 * _NUMBERS_IN_SLICE
    with parallel.using(cores), parallel.using(parallel.affordable(held_at_once)):
        parallel.each(fill, batches, "Predicting")
    flat[:, unknown] = np.nan
    result.attrs["time_unit"] = design.layout.time_unit or ""
    return result.assign_coords(landmark=("subject", landmarks))


def _outcomes(fit: Fit, wanted: int | slice, batch: _Batch) -> _Values:
    """``wanted`` picks among the causes, then survival."""
    route = paths(fit.design, batch.cohort, fit.orders, batch.landmark, batch.times)

    def values(rows: np.ndarray) -> np.ndarray:
        some = batch.take(rows)
        chances = incidences(
            fit.design, some.cohort, route, some.parameters, some.effects, rows, some.offsets
        )
        return chances[:, :, wanted]

    return values


def predict_incidence(
    idata: xr.DataTree,
    visits: Any = None,
    subjects: Any = None,
    *,
    landmark: Any,
    times: Any,
    periods: Any = None,
    marker_terms: TermValues = None,
    hazard_terms: TermValues = None,
    relative: bool = False,
    draws: int | None = None,
    average: bool = False,
    random_seed: RandomState = None,
    cores: int | None = None,
) -> xr.DataArray:
    """Each cause's risk by ``times``, for patients who are event-free at ``landmark``.

    Parameters
    ----------
    visits, subjects
        Tables like those fitted, with no outcomes needed; or a ``JointData``; or nothing, for the
        fit's own subjects. Visits and recorded periods after the landmark are ignored.
    landmark
        One time, or a Series or dict of times by id.
    times
        Counted from time zero, or from each landmark if ``relative``.
    periods
        Hazard covariates that change, as in ``JointData``, as far ahead as they are known at the
        landmark. Each patient's last row carries on. With tables, it holds their past too. With a
        ``JointData`` or the fit's own subjects, it takes over from their record at the landmark.
    marker_terms, hazard_terms
        Values of the terms given to ``add_likelihood``, under the same keys. Each is a number, a
        Series or dict by id, or a DataArray with any of the dimensions chain, draw and subject,
        matched by label. A term that is left out takes its stored draws, but only for the fit's
        own subjects: no tables, or a ``JointData`` whose ids and records are all in the fit.
    draws
        How many evenly spaced posterior draws to use: 1,000 by default.
    average
        Return only the posterior mean, which needs little memory.
    cores
        How many to work on: by default, all that the process may use. The result is the same.

    Returns
    -------
    DataArray
        (chain, draw, subject, cause, time), in sorted order of id. Each draw has its own parameters
        and its own effects for the patient. For one seed, a patient's numbers do not depend on who
        else, or which other times, are in the call.
    """
    fit = Fit(idata)
    return _predict(
        fit, partial(_outcomes, fit, slice(-1)), {"cause": list(fit.design.spec.causes)},
        visits=visits, subjects=subjects, periods=periods, landmark=landmark, times=times,
        relative=relative, draws=draws, average=average, random_seed=random_seed,
        cores=cores, given=GivenTerms(marker_terms, hazard_terms),
    ).rename("incidence")  # fmt: skip


def predict_survival(
    idata: xr.DataTree,
    visits: Any = None,
    subjects: Any = None,
    *,
    landmark: Any,
    times: Any,
    periods: Any = None,
    marker_terms: TermValues = None,
    hazard_terms: TermValues = None,
    relative: bool = False,
    draws: int | None = None,
    average: bool = False,
    random_seed: RandomState = None,
    cores: int | None = None,
) -> xr.DataArray:
    """The chance of no event by ``times``: (chain, draw, subject, time). See ``predict_incidence``."""
    fit = Fit(idata)
    return _predict(
        fit, partial(_outcomes, fit, -1), {},
        visits=visits, subjects=subjects, periods=periods, landmark=landmark, times=times,
        relative=relative, draws=draws, average=average, random_seed=random_seed,
        cores=cores, given=GivenTerms(marker_terms, hazard_terms),
    ).rename("survival")  # fmt: skip


def predict_marker(
    idata: xr.DataTree,
    visits: Any = None,
    subjects: Any = None,
    *,
    landmark: Any,
    times: Any,
    marker: str | None = None,
    measurement: bool = False,
    periods: Any = None,
    marker_terms: TermValues = None,
    hazard_terms: TermValues = None,
    relative: bool = False,
    draws: int | None = None,
    average: bool = False,
    random_seed: RandomState = None,
    cores: int | None = None,
) -> xr.DataArray:
    """A marker's mean curve, or with ``measurement=True`` a new measurement, before or after the
    landmark: (chain, draw, subject, time). See ``predict_incidence`` for the other arguments."""
    fit = Fit(idata)
    chosen = fit.marker(marker)

    def curves(batch: _Batch) -> _Values:
        def values(rows: np.ndarray) -> np.ndarray:
            some = batch.take(rows)
            return marker_values(
                fit.design, chosen, some.cohort, some.parameters, some.effects, some.times,
                some.offsets, seed=some.seed if measurement else None,
            )  # fmt: skip

        return values

    return _predict(
        fit, curves, {}, visits=visits, subjects=subjects, periods=periods, landmark=landmark,
        times=times, relative=relative, draws=draws, average=average, random_seed=random_seed,
        cores=cores, given=GivenTerms(marker_terms, hazard_terms), only_future=False,
    ).rename(chosen.spec.name)  # fmt: skip
