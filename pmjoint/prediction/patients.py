"""Dynamic predictions: a patient's future, given their visits and survival up to a landmark."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from pymc.util import RandomState, get_random_generator

from pmjoint.data import Histories, JointData
from pmjoint.data.rounding import snapped
from pmjoint.design.cohort import Cohort
from pmjoint.errors import SpecError
from pmjoint.integration.effects import EffectSampler, personal_noise
from pmjoint.integration.markers import marker_values
from pmjoint.kernel.incidence import incidences, paths
from pmjoint.kernel.likelihood import NONE, Likelihood
from pmjoint.kernel.units import event_free
from pmjoint.posterior.arrays import as_times, empty_draws
from pmjoint.posterior.fit import Fit
from pmjoint.prediction.landmark import as_known, formulas_from, without_period
from pmjoint.prediction.plans import with_plan
from pmjoint.prediction.requests import check_reach, read_landmarks, read_patients
from pmjoint.prediction.terms import GivenTerms, TermValues, subject_terms

DRAWS = 1_000
_NUMBERS_AT_ONCE = 12_000_000


class _Batch(NamedTuple):
    cohort: Cohort
    landmark: np.ndarray
    times: np.ndarray  # (subject, time)
    parameters: np.ndarray
    effects: np.ndarray
    offsets: np.ndarray | None
    seed: int


def _predict(
    fit: Fit,
    compute: Callable[[_Batch], np.ndarray],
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
    parameters = fit.draws(positions)
    flat = result.data.reshape(-1, *result.shape[-2 - len(extra) :])
    width = (len(design.hazards) + 1) * len(times) + 6 * design.n_effects + 6
    width += terms.n_columns if terms.terms else 0
    step = max(1, _NUMBERS_AT_ONCE // (len(parameters) * width))
    for rows in np.split(np.arange(len(cohort)), np.arange(step, len(cohort), step)):
        some, offsets = cohort.take(rows), terms.draws(positions, rows)
        typical = NONE if offsets is None else offsets.mean(axis=0)
        likelihood = Likelihood(design, some, event_free(design, some, landmarks[rows]), typical)
        sampler = EffectSampler(likelihood, fit.orders, fit.centre)
        noise = personal_noise(seed, some.ids, sampler.n_normals(len(parameters)), design.n_effects)
        effects = np.array([draw.effects for draw in sampler.draws(parameters, noise, offsets)])
        batch = _Batch(some, landmarks[rows], absolute[rows], parameters, effects, offsets, seed)
        values = compute(batch)
        flat[:, rows] = values.mean(axis=0) if average else values
    flat[:, unknown] = np.nan
    result.attrs["time_unit"] = design.layout.time_unit or ""
    return result.assign_coords(landmark=("subject", landmarks))


def _outcomes(fit: Fit, batch: _Batch) -> np.ndarray:
    route = paths(fit.design, batch.cohort, fit.orders, batch.landmark, batch.times)
    return incidences(
        fit.design,
        batch.cohort,
        route,
        batch.parameters,
        batch.effects,
        np.arange(len(batch.cohort)),
        batch.offsets,
    )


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

    Returns
    -------
    DataArray
        (chain, draw, subject, cause, time), in sorted order of id. Each draw has its own parameters
        and its own effects for the patient. For one seed, a patient's numbers do not depend on who
        else, or which other times, are in the call.
    """
    fit = Fit(idata)
    return _predict(
        fit, lambda batch: _outcomes(fit, batch)[:, :, :-1], {"cause": list(fit.design.spec.causes)},
        visits=visits, subjects=subjects, periods=periods, landmark=landmark, times=times,
        relative=relative, draws=draws, average=average, random_seed=random_seed,
        given=GivenTerms(marker_terms, hazard_terms),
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
) -> xr.DataArray:
    """The chance of no event by ``times``: (chain, draw, subject, time). See ``predict_incidence``."""
    fit = Fit(idata)
    return _predict(
        fit, lambda batch: _outcomes(fit, batch)[:, :, -1], {},
        visits=visits, subjects=subjects, periods=periods, landmark=landmark, times=times,
        relative=relative, draws=draws, average=average, random_seed=random_seed,
        given=GivenTerms(marker_terms, hazard_terms),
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
) -> xr.DataArray:
    """A marker's mean curve, or with ``measurement=True`` a new measurement, before or after the
    landmark: (chain, draw, subject, time). See ``predict_incidence`` for the other arguments."""
    fit = Fit(idata)
    chosen = fit.marker(marker)

    def curves(batch: _Batch) -> np.ndarray:
        return marker_values(
            fit.design, chosen, batch.cohort, batch.parameters, batch.effects, batch.times,
            batch.offsets, seed=batch.seed if measurement else None,
        )  # fmt: skip

    return _predict(
        fit, curves, {}, visits=visits, subjects=subjects, periods=periods, landmark=landmark,
        times=times, relative=relative, draws=draws, average=average, random_seed=random_seed,
        given=GivenTerms(marker_terms, hazard_terms), only_future=False,
    ).rename(chosen.spec.name)  # fmt: skip
