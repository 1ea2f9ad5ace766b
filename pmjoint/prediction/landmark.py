"""Cut patients' records at their landmarks, so that no prediction can read what came later."""

import warnings
from dataclasses import replace

import numpy as np

from pmjoint.data import some
from pmjoint.data.rounding import snapped
from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.drift import Steps
from pmjoint.design.model import Design
from pmjoint.errors import DataError, DataWarning


def formulas_from(design: Design, source: str) -> list[str]:
    """The formulas whose covariates change between "visits", or between "periods"."""
    return [text for text, where in design.changing.items() if where == source]


def as_known(design: Design, cohort: Cohort, landmarks: np.ndarray, formulas: list[str]) -> Cohort:
    """With the covariates of those ``formulas`` held at their values at each landmark.

    Whatever is at the landmark counts. That includes a period that starts there: it is recorded
    for all who outlive the landmark, and so tells nothing about which of them will have an event.
    """

    def aligned[Table: (Visits, Steps)](table: Table) -> Table:
        return table._replace(time=snapped(table.time, landmarks[table.subject], design.span[1]))

    cohort = replace(
        cohort,
        visits=tuple(aligned(visits) for visits in cohort.visits),
        steps={text: aligned(steps) for text, steps in cohort.steps.items()},
    )
    drifting = [str(marker.spec.covariates) for marker in design.markers if marker.drifts]
    if (late := _start_later(cohort, landmarks, drifting)).any():
        raise DataError(
            f"Id {some(cohort.ids[late])} has no visit by the landmark, so the covariates that "
            "change between visits are not known."
        )
    return cohort.known_by(formulas, landmarks)


def without_period(design: Design, cohort: Cohort, landmarks: np.ndarray) -> np.ndarray:
    """Marks, with a warning, the patients whose recorded periods all come after the landmark."""
    late = _start_later(cohort, landmarks, formulas_from(design, "periods"))
    if late.any():
        warnings.warn(
            f"The periods of id {some(cohort.ids[late])} start after the landmark, so their "
            "covariates then are not known and their risks are NaN. Give them later landmarks.",
            DataWarning,
            stacklevel=4,
        )
    return late


def _start_later(cohort: Cohort, landmarks: np.ndarray, formulas: list[str]) -> np.ndarray:
    late = np.zeros(len(cohort), bool)
    for text in formulas:
        steps = cohort.steps[text]
        late |= steps.time[steps.is_first()] > landmarks
    return late
