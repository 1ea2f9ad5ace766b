"""Markers' values at any times, for subjects whose effects are known."""

import numpy as np

from pmjoint.design.cohort import Cohort
from pmjoint.design.markers import MarkerDesign
from pmjoint.design.model import Design
from pmjoint.integration.effects import personal_stream


def marker_values(
    design: Design,
    marker: MarkerDesign,
    cohort: Cohort,
    parameters: np.ndarray,
    effects: np.ndarray,
    times: np.ndarray,
    offsets: np.ndarray | None = None,
    seed: int | None = None,
) -> np.ndarray:
    """The mean measurement, or with a ``seed`` a new one: (draw, subject, time).

    ``times`` is (subject, time), or one row for all.
    """
    family, count = marker.spec.family, times.shape[-1]
    subjects = np.repeat(np.arange(len(cohort)), count)
    times = np.resize(times, len(cohort) * count)
    curves = marker.curves(
        cohort, design.states(cohort, parameters, effects, offsets), subjects, times
    )
    extras, trials = design.extras(marker, parameters), marker.trials(cohort, subjects, times)
    if seed is None:
        return family.mean(curves, extras, trials).reshape(len(parameters), len(cohort), count)
    for j, (subject, time) in enumerate(zip(subjects, times, strict=True)):
        rng = personal_stream(seed, cohort.ids[subject], marker.spec.name, time)
        curves[:, [j]] = family.draw(rng, curves[:, [j]], extras, trials[j])
    return curves.reshape(len(parameters), len(cohort), count)
