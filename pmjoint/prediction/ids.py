"""Match what a user passes to subjects by id, and tell a fit's own subjects from new ones."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pmjoint.data import label_key, some
from pmjoint.design.cohort import Cohort
from pmjoint.errors import DataError

_ROUNDING = 1e-12  # covariates that are coded again, among other rows, may differ by this much


def keys_of(labels: Iterable[Any]) -> pd.Index:
    return pd.Index([label_key(label) for label in labels], dtype=object)


def refuse_row_numbers(what: str, index: pd.Index, ids: np.ndarray) -> None:
    """With ids 1 to n, row numbers would match nearly everyone to a neighbour's value."""
    from_zero = index.name is None and index.dtype.kind == "i" and 0 in index
    if from_zero and (isinstance(index, pd.RangeIndex) or 0 not in ids.tolist()):
        raise DataError(
            f"{what} seem to be indexed by row number. Give them a named index of ids, as in "
            "subjects.set_index('id')[column]."
        )


def why_not_among(cohort: Cohort, fitted: Cohort) -> str:
    """Why these cannot be taken for some of the ``fitted`` subjects; "" if they can.

    New patients may reuse ids, so everything recorded about each of them must match too.
    """
    rows = keys_of(fitted.ids).get_indexer(keys_of(cohort.ids))
    if (rows < 0).any():
        return f"id {some(cohort.ids[rows < 0])} is not one of the fit's own subjects"
    in_order = (np.diff(rows) > 0).all()
    if not in_order or not _same_records(cohort, fitted.take(rows)):
        return "these subjects have the fit's ids, but other covariates, visits or outcomes"
    if not _is_distinctive(fitted)[rows].any():
        return "these subjects' records are too common to show that they are the fit's own"
    return ""


def _same_records(first: Cohort, second: Cohort) -> bool:
    ours, theirs = _record(first), _record(second)
    return ours.keys() == theirs.keys() and all(_same(ours[key], theirs[key]) for key in ours)


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    return np.allclose(first, second, rtol=_ROUNDING, atol=_ROUNDING, equal_nan=True)


def _record(cohort: Cohort) -> dict[tuple[object, ...], np.ndarray]:
    """Every array but the ids, each under a key of its own."""
    tables: dict[str, Mapping[Any, Iterable[np.ndarray]]] = {
        "outcomes": {"": (cohort.entry, cohort.exit, cohort.possible)},
        "covariates": {formula: [matrix] for formula, matrix in cohort.covariates.items()},
        "strata": {column: [codes] for column, codes in cohort.strata.items()},
        "visits": dict(enumerate(cohort.visits)),
        "steps": cohort.steps,
    }
    return {
        (kind, name, j): column
        for kind, named in tables.items()
        for name, table in named.items()
        for j, column in enumerate(table)
    }


def _is_distinctive(cohort: Cohort) -> np.ndarray:
    """Marks those whose follow-up and measurements nobody else has, as a stranger hardly would."""
    totals = [np.bincount(visits.subject, visits.value, len(cohort)) for visits in cohort.visits]
    summaries = np.column_stack([cohort.entry, cohort.exit, *totals])
    _, group, sizes = np.unique(summaries, axis=0, return_inverse=True, return_counts=True)
    return sizes[group] == 1
