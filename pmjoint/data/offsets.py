"""A marker's offset, read at each visit."""

import numpy as np
import pandas as pd

from pmjoint.data.changing import Changes
from pmjoint.data.coding import Coding
from pmjoint.data.histories import Histories
from pmjoint.data.labels import quoted, some
from pmjoint.errors import DataError


def require_offset(data: Histories, coding: Coding, measured: np.ndarray) -> None:
    """A measurement never borrows another visit's offset. ``measured`` masks the visits."""
    if measured.any():
        data.check_columns(coding.columns)
        frame = pd.DataFrame({name: data.visit_numbers(name) for name in coding.columns})
        coding.apply(frame[measured], data.ids[data.visit_subject[measured]])


def offset_changes(data: Histories, coding: Coding) -> Changes:
    """The offset's columns at each visit that defines it.

    A subject without such a visit gets one row, from the subject table, which may be blank.
    """
    at_visits = pd.DataFrame({name: data.visit_numbers(name) for name in coding.columns})
    defined = ~np.isnan(coding.apply_where_defined(at_visits)[:, 0])
    others = np.setdiff1d(np.arange(data.n_subjects), data.visit_subject[defined])
    at_start = pd.DataFrame({name: data.subject_numbers(name)[others] for name in coding.columns})

    subject = np.r_[data.visit_subject[defined], others]
    time = np.r_[data.visit_time[defined], np.zeros(len(others))]
    order = np.lexsort((time, subject))
    subject, time = subject[order], time[order]
    frame = pd.DataFrame(np.vstack([at_visits[defined], at_start])[order], columns=coding.columns)

    first = np.diff(subject, prepend=-1) != 0
    changed = ~first & (frame != frame.shift()).any(axis=1).to_numpy()
    if (tied := changed & (np.diff(time, prepend=np.nan) == 0)).any():
        raise DataError(
            f"Id {some(data.ids[subject[tied]])} has two visits at one time that disagree on "
            f"{quoted(coding.columns)}, and an offset has one value at a time. Give them distinct "
            "times, or each marker its own column."
        )
    kept = first | changed
    return Changes(subject[kept], time[kept], frame[kept].reset_index(drop=True))
