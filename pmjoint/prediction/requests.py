"""Read who a prediction is for, and when."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pmjoint.data import Histories, JointData, label_key, some
from pmjoint.data.rounding import lower_bound, snapped, upper_bound
from pmjoint.design.cohort import Cohort
from pmjoint.design.reading import read
from pmjoint.errors import DataError, ExtrapolationWarning, SpecError
from pmjoint.posterior.arrays import as_times
from pmjoint.posterior.fit import Fit

FURTHEST = 100
"""How many times the length of follow-up a prediction may reach."""


def read_patients(fit: Fit, visits: Any, subjects: Any, periods: Any) -> Cohort:
    """Two tables, one long one, a ``JointData``, or nothing for the fit's own subjects.

    Only tables take their periods from ``periods``. The others have recorded ones.
    """
    design, layout = fit.design, fit.design.layout
    if visits is None and subjects is None:
        return fit.cohort
    data = visits if isinstance(visits, Histories) else Histories(visits, subjects, layout, periods)
    units = {data.layout.time_unit, layout.time_unit} - {None}
    if len(units) > 1:
        raise DataError(
            f"The fit's times are in {layout.time_unit}, and these in {data.layout.time_unit}."
        )
    cohort = read(design, data)
    if design.spec.entry == "from_entry" and layout.entry_time and not isinstance(data, JointData):
        if layout.time_zero:
            raise DataError(
                "This fit's hazards run from each entry date: pass the patients as a JointData."
            )
        entry = data.subject_covariates([layout.entry_time]).iloc[:, 0].to_numpy(float)
        cohort = cohort.with_entry(np.maximum(entry, design.span[0]))
    return cohort


def read_landmarks(fit: Fit, landmark: Any, ids: np.ndarray) -> np.ndarray:
    """One number, or a Series or dict by id. Never a bare list, whose order would be a guess."""
    if isinstance(landmark, pd.Series | Mapping):
        given = {label_key(subject): time for subject, time in landmark.items()}
        if len(given) < len(landmark):
            raise DataError("landmark has an id twice.")
        if missing := [subject for subject in ids if label_key(subject) not in given]:
            raise DataError(f"landmark has no time for id {some(missing)}.")
        landmark = [given[label_key(subject)] for subject in ids]
    elif np.ndim(landmark):
        raise SpecError("landmark must be one number, or a Series or dict of them by id.")
    try:
        values = np.broadcast_to(as_times(landmark), len(ids))
    except SpecError:
        raise SpecError(
            "Every landmark must be a finite number, in the fit's unit of time."
        ) from None
    values = snapped(values, *fit.design.span)
    if (early := values < fit.design.span[0]).any():
        raise SpecError(
            f"The landmark of id {some(ids[early])} is before the fit's follow-up starts, at "
            f"{lower_bound(fit.design.span[0])}."
        )
    return values


def check_reach(fit: Fit, latest: float, stacklevel: int) -> None:
    start, end = fit.design.span
    if latest > start + FURTHEST * (end - start):
        raise SpecError(
            f"Time {latest:g} is far beyond the follow-up, which ends at {upper_bound(end)}. "
            "Check its unit."
        )
    if latest > end * (1 + 1e-9):
        warnings.warn(
            f"Time {latest:g} is past the last follow-up, {upper_bound(end)}. Piecewise and spline "
            "baselines keep their last value there; other baselines and the markers' curves carry on.",
            ExtrapolationWarning,
            stacklevel=stacklevel + 1,
        )
