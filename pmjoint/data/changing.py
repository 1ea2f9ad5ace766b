"""Covariates that change within a subject, as a row for each change."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pmjoint.data.columns import Problems
from pmjoint.data.histories import Histories
from pmjoint.data.labels import some
from pmjoint.errors import DataError


class Changes(NamedTuple):
    """Row r of ``frame`` holds for ``subject[r]`` from ``time[r]`` on, and a first row before too."""

    subject: np.ndarray
    time: np.ndarray
    frame: pd.DataFrame


def changes(data: Histories, columns: Sequence[str], source: str) -> Changes:
    """From the "visits", carried forward, or from the "periods". Other columns are the subject's."""
    if source == "periods" and data.periods is not None:
        rows, problems = data.periods.rows, Problems()
        own = {name: rows.column(name, problems) for name in columns if rows.has(name)}
        for column in own.values():
            column.require()
        values = {name: column.covariate() for name, column in own.items()}
        problems.check()
        frame = data.subject_covariates([c for c in columns if c not in own]).take(rows.owner)
        # A period's value starts just after its start.
        found = Changes(
            rows.owner,
            np.nextafter(data.periods.start, np.inf),
            frame.reset_index(drop=True).assign(**values),
        )
    elif source == "visits" and len(data.visit_time):
        found = _carried_forward(data, columns)
    else:
        return Changes(
            np.arange(data.n_subjects), np.zeros(data.n_subjects), data.subject_covariates(columns)
        )
    # Only real changes count, so splitting a row changes nothing.
    new = (
        np.r_[True, np.diff(found.subject) != 0]
        | (found.frame != found.frame.shift()).any(axis=1).to_numpy()
    )
    if (tied := new[1:] & (np.diff(found.subject) == 0) & (np.diff(found.time) == 0)).any():
        raise DataError(
            f"Id {some(np.unique(data.ids[found.subject[1:][tied]]))} has two visits at one time that "
            f"disagree on {some(map(repr, columns))}."
        )
    return Changes(found.subject[new], found.time[new], found.frame[new].reset_index(drop=True))


def _carried_forward(data: Histories, columns: Sequence[str]) -> Changes:
    subject, problems = data.visit_subject, Problems()
    frame = data.visit_covariates(columns)
    frame = frame.groupby([subject, data.visit_time]).bfill().groupby(subject).ffill()
    for name in columns:
        unknown = np.bincount(subject, minlength=data.n_subjects) == 0
        unknown[subject[frame[name].isna()]] = True
        if unknown.any():
            problems.append(
                f"Column {name!r} changes between visits and is carried forward, but id "
                f"{some(data.ids[unknown])} has no value at a first visit. Fill that in."
            )
    problems.check()
    return Changes(subject, data.visit_time, frame)
