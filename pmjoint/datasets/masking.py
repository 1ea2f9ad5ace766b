"""Hiding known causes, to see how well a model recovers them."""

from typing import Any

import numpy as np
import pandas as pd

from pmjoint.data.labels import label_key, listed, quoted
from pmjoint.data.tables import absent
from pmjoint.errors import DataError, SpecError


def mask_causes(
    subjects: pd.DataFrame,
    fraction: float,
    *,
    cause: str,
    censored: Any,
    label: Any = "unknown",
    random_seed: int | np.random.Generator | None,
) -> pd.DataFrame:
    """A copy of ``subjects``, one row each, with the causes of some events replaced by ``label``.

    ``fraction`` of the events of known cause, rounded to a whole number, are chosen completely
    at random. ``censored`` is the label, or a list of the labels, that mean no event.
    """
    if not 0 <= fraction <= 1:
        raise SpecError(f"fraction must be between 0 and 1, not {fraction}.")
    if cause not in subjects.columns:
        raise DataError(*absent(subjects, [cause], "subjects"))
    censoring = set(map(label_key, listed(censored)))
    if label_key(label) in censoring:
        raise SpecError(f"label={label!r} already means censored.")
    labels = subjects[cause].to_numpy(dtype=object, copy=True)
    keys = [label_key(value) for value in labels]
    if censoring and censoring.isdisjoint(keys):
        # Censored subjects would otherwise be turned into events.
        raise DataError(
            f"Column {cause!r} has no label censored={censored!r}; it has {quoted(labels)}. "
            "Pass censored=None if nobody is censored."
        )
    events = np.flatnonzero([key not in {*censoring, label_key(label), ""} for key in keys])
    rng = np.random.default_rng(random_seed)
    labels[rng.choice(events, round(fraction * len(events)), replace=False)] = label
    masked = subjects.copy()
    masked[cause] = pd.Series(labels, index=subjects.index).infer_objects()
    return masked
