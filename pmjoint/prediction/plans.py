"""Periods that the caller knows ahead, joined at the landmark to patients' recorded ones."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from pmjoint.data import Coding, Histories, Layout, changes, label_key
from pmjoint.data.formula import Term, terms_of
from pmjoint.data.labels import quoted
from pmjoint.data.tables import absent, as_frame, find
from pmjoint.design.cohort import Cohort
from pmjoint.design.drift import Steps
from pmjoint.design.model import Design
from pmjoint.errors import DataError
from pmjoint.prediction.landmark import formulas_from


def rows_for(periods: object, ids: np.ndarray, layout: Layout) -> pd.DataFrame:
    """The rows of those ids: one table serves every subset of a cohort."""
    table = as_frame(periods, "periods", layout.id)
    column = find(table, layout.id)
    if column is None:
        raise DataError(*absent(table, [layout.id], "periods"))
    wanted = set(map(_id_key, ids.tolist()))
    return table[np.array([_id_key(label) in wanted for label in column], bool)]


def _id_key(label: object) -> str:
    """Ids that differ only in leading zeros are one subject's, as in every join of tables."""
    key = label_key(label)
    return key.lstrip("0") if key.isdigit() and key.strip("0") else key


def read_plan(periods: object, data: Histories, steady: Sequence[str] = ()) -> Histories:
    """The subjects of ``data`` with these periods for their own, and their ``steady`` columns."""
    layout = data.layout
    subjects = data.subject_covariates(steady).assign(**{layout.id: data.ids})
    if layout.time_zero is not None:
        subjects[layout.time_zero] = find(data.subjects, layout.time_zero)
    return Histories(None, subjects, layout, rows_for(periods, data.ids, layout))


def with_plan(
    design: Design, cohort: Cohort, landmarks: np.ndarray, periods: object, data: Histories | None
) -> Cohort:
    """A ``cohort`` that is cut at its landmarks, following ``periods`` from then on.

    ``data`` is what the cohort was read from, or None for a fit's own subjects. Terms that read no
    column of ``periods`` stay as they were at the landmark.
    """
    formulas = formulas_from(design, "periods")
    if not formulas:
        return cohort
    columns = list(dict.fromkeys(c for text in formulas for c in design.codings[text].columns))
    people = _only_ids(cohort.ids, design.layout) if data is None else data
    table = as_frame(periods, "periods", people.layout.id)
    given = {name for name in columns if find(table, name) is not None}
    if not given:
        raise DataError(f"The periods table has none of the hazards' columns, {quoted(columns)}.")
    parts = {text: _terms_that_read(design.codings[text], given) for text in formulas}
    others = sorted({name for part in parts.values() for name in part.columns} - given)
    _require_steady(others, data)
    plan = read_plan(table, people, others)
    steps = dict(cohort.steps)
    for text, part in parts.items():
        if part.formula:
            steps[text] = _joined(cohort, landmarks, design.codings[text], part, plan)
    return replace(cohort, steps=steps)


def _only_ids(ids: np.ndarray, layout: Layout) -> Histories:
    if layout.time_zero is not None:
        raise DataError(
            "A fit does not keep its subjects' start dates, so it cannot place their periods. "
            "Pass the patients as a JointData."
        )
    return Histories(None, pd.DataFrame({layout.id: ids}), layout)


def _require_steady(columns: list[str], data: Histories | None) -> None:
    """A fit keeps only coded terms, and recorded periods are not read past the landmark."""
    lacking = [c for c in columns if data is None or (data.periods and data.periods.rows.has(c))]
    if lacking:
        raise DataError(
            f"The periods table also needs {quoted(lacking)}, which a hazard has in one term with "
            "its other columns."
        )


def _terms_that_read(coding: Coding, columns: set[str]) -> Coding:
    """Those terms, and the ones within them, which decide how their factors are coded."""

    def reads(term: Term) -> bool:
        return any(part.column in columns for factor in term for part in factor.walk())

    terms = terms_of(coding.formula)
    reading = [set(term) for term in terms if reads(term)]
    kept = [term for term in terms if any(set(term) <= whole for whole in reading)]
    formula = " + ".join(":".join(factor.text for factor in term) for term in kept)
    return replace(coding, formula=formula)


def _joined(
    cohort: Cohort, landmarks: np.ndarray, coding: Coding, part: Coding, plan: Histories
) -> Steps:
    """The recorded steps of ``coding``, then the plan's, in which only the ``part`` moves."""
    recorded, first_values = cohort.steps[coding.formula], cohort.covariates[coding.formula]
    subject, time, frame = changes(plan, part.columns, "periods")
    moved = [coding.names.index(name) for name in part.names]
    change = recorded.change[recorded.row(subject, landmarks[subject])]
    change[:, moved] = part.apply(frame, plan.ids[subject]) - first_values[subject][:, moved]
    # Of several steps at one time the last holds, so the plan's past collapses into the landmark.
    planned = Steps(subject, np.maximum(time, landmarks[subject]), change)
    both = Steps(*map(np.concatenate, zip(recorded, planned, strict=True)))
    order = np.lexsort((both.time, both.subject))
    return Steps(*(column[order] for column in both))
