"""Code any subjects as the training ones were."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pmjoint.components.families import Ordinal
from pmjoint.data import Histories, JointData, changes, label_of, some
from pmjoint.data.levels import level_codes
from pmjoint.data.offsets import offset_changes, require_offset
from pmjoint.data.periods import ROUNDING
from pmjoint.data.rounding import upper_bound
from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.drift import Steps
from pmjoint.design.episodes import Episodes
from pmjoint.design.markers import offset_formula
from pmjoint.design.model import Design, offset_formulas
from pmjoint.errors import DataError
from pmjoint.spec import Marker


def steady_columns(design: Design) -> list[str]:
    """The columns of the strata, and of the formulas whose covariates never change."""
    codings = [coding for text, coding in design.codings.items() if text not in design.changing]
    return list(dict.fromkeys([*(c for coding in codings for c in coding.columns), *design.strata]))


def read(design: Design, data: Histories, markers: bool = True) -> Cohort:
    """Without outcomes, all subjects enter and exit at the origin.

    A subject with no measurement needs no offset, and it is NaN if they have none.
    """
    for marker in design.spec.markers if markers else ():
        if text := offset_formula(marker):
            require_offset(data, design.codings[text], _is_measured(data, marker))
    frame, covariates, steps = data.subject_covariates(steady_columns(design)), {}, {}
    for text, coding in design.codings.items():
        if text not in design.changing:
            covariates[text] = coding.apply(frame, data.ids)
            continue
        if text in offset_formulas(design.spec):
            subject, time, rows = offset_changes(data, coding)
            matrix = coding.apply_where_defined(rows)
        else:
            subject, time, rows = changes(data, coding.columns, design.changing[text])
            matrix = coding.apply(rows, data.ids[subject])
        covariates[text] = matrix[np.searchsorted(subject, np.arange(data.n_subjects))]
        steps[text] = Steps(subject, time, np.nan_to_num(matrix - covariates[text][subject]))
    strata = {
        name: _stratum(name, levels, frame[name], data.ids)
        for name, levels in design.strata.items()
    }
    nothing = Visits(np.empty(0, int), np.empty(0), np.empty(0))
    visits = tuple(
        coded_visits(data, marker) if markers else nothing for marker in design.spec.markers
    )
    origin = np.full(data.n_subjects, design.span[0])
    none = np.zeros((data.n_subjects, len(design.hazards)), bool)
    unfollowed = Episodes.competing(origin, origin, none)
    cohort = Cohort(data.ids, covariates, strata, visits, unfollowed, steps)
    _check_support(design, cohort)
    if (
        "periods" in design.changing.values()
        and data.periods
        and design.spec.entry == "conditional"
    ):
        _check_reach(design, data.periods.ends()[0], data.ids)
    if not isinstance(data, JointData):
        return cohort
    possible = data.possible(design.spec.causes, require_events=False)
    entry = origin if data.entry is None else data.entry
    return replace(cohort, episodes=Episodes.competing(entry, data.exit, possible))


def _is_measured(data: Histories, marker: Marker) -> np.ndarray:
    if isinstance(marker.family, Ordinal):
        return data.marker_labels(marker.name).astype(bool)
    return ~np.isnan(data.marker(marker.name))


def measurements(data: Histories, name: str) -> Visits:
    values = data.marker(name)
    seen = ~np.isnan(values)
    return Visits(data.visit_subject[seen], data.visit_time[seen], values[seen])


def coded_visits(data: Histories, marker: Marker) -> Visits:
    """A marker's measurements, with ordinal levels counted from 1."""
    if not isinstance(marker.family, Ordinal):
        return measurements(data, marker.name)
    labels, levels = data.marker_labels(marker.name), marker.family.levels or ()
    seen = np.flatnonzero(labels != None)  # noqa: E711 (elementwise)
    codes = 1.0 + _codes(labels[seen], levels)
    if (stray := seen[codes == 0]).size:
        raise DataError(
            f"Column {marker.name!r} has {some(np.unique(labels[stray]))} for id "
            f"{some(np.unique(data.ids[data.visit_subject[stray]]))}. Its levels are {some(levels)}."
        )
    return Visits(data.visit_subject[seen], data.visit_time[seen], codes)


def _codes(labels: np.ndarray, levels: Sequence[object]) -> np.ndarray:
    found, index = np.unique(labels, return_inverse=True)
    return level_codes(found.tolist(), levels)[index]


def _stratum(name: str, levels: tuple[str, ...], values: Any, ids: np.ndarray) -> np.ndarray:
    codes = _codes(values.to_numpy(), levels)
    if (codes < 0).any():
        raise DataError(
            f"Column {name!r} has the stratum {some(map(label_of, values[codes < 0].unique()))}, "
            f"for id {some(ids[codes < 0])}. The fit knows {some(levels)}."
        )
    return codes


def _check_support(design: Design, cohort: Cohort) -> None:
    problems = []
    for marker, (subject, time, value) in zip(design.markers, cohort.visits, strict=True):
        family = marker.spec.family
        if (bad := ~family.allows(value, marker.trials(cohort, subject, time))).any():
            rows = zip(value[bad][:100], cohort.ids[subject[bad]], time[bad], strict=False)
            problems.append(
                f"Under {type(family).__name__}, each value of {marker.spec.name!r} must be "
                f"{family.support}. {bad.sum():,} are not: "
                + "; ".join([f"{y:g} for id {who} at {when:g}" for y, who, when in rows][:5])
                + "."
            )
    if problems:
        raise DataError(*problems)


def _check_reach(design: Design, starts: np.ndarray, ids: np.ndarray) -> None:
    if (late := starts > design.span[0] * (1 + ROUNDING)).any():
        raise DataError(
            f"The periods of id {some(ids[late])} start after the origin, "
            f"{upper_bound(design.span[0])}, from which the hazard runs. Extend them, or use "
            'JointSpec(..., entry="from_entry").'
        )
