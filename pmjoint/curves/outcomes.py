"""The likelihood of each subject's outcome, given their effects."""

from typing import NamedTuple, Self

import numpy as np

from pmjoint.curves.hazards import log_hazard, log_hazards, masking_logs
from pmjoint.design.arrays import Array, inner, namespace
from pmjoint.design.cohort import Cohort
from pmjoint.design.hazards import HazardDesign
from pmjoint.design.model import Design
from pmjoint.quadrature.rules import ragged, split, time_grid


class TimeNodes(NamedTuple):
    """Nodes for integrals over each subject's own span: (subject, node). Spare ones weigh nothing."""

    times: np.ndarray
    weights: np.ndarray

    @classmethod
    def between(
        cls, hazard: HazardDesign, order: int, cohort: Cohort, start: np.ndarray, stop: np.ndarray
    ) -> Self:
        grid = time_grid(hazard, order, stop.max())
        last = grid.interval(stop)
        first = np.minimum(np.searchsorted(grid.edges, start, "right") - 1, last)
        subject, interval = ragged(first, last + 1)
        low = np.maximum(grid.edges[interval], start[subject])
        high = np.minimum(grid.edges[interval + 1], stop[subject])
        span, low, high = split(hazard.personal_breaks(cohort), subject, low, high)
        row, time, weight = grid.nodes(low[:, None], high[:, None], grid.counts[interval[span]])
        owner = subject[span[row]]
        firsts = np.searchsorted(owner, np.arange(len(cohort)))
        place = np.arange(len(owner)) - firsts[owner]
        times = np.tile(time[firsts], place.max() + 1)
        weights = np.zeros(times.shape)
        times[owner, place], weights[owner, place] = time[:, 0], weight[:, 0]
        return cls(times, weights)


def cumulative_hazard(
    design: Design,
    cohort: Cohort,
    nodes: dict[int, TimeNodes],
    parameters: Array,
    effects: Array,
    offsets: Array | None = None,
) -> Array:
    """Summed over the causes that have ``nodes``: (..., subject)."""
    states, xp = design.states(cohort, parameters, effects, offsets), namespace(parameters, effects)
    return sum(
        inner(
            xp.exp(log_hazard(design, cause, cohort, times, parameters, states, offsets)), weights
        )
        for cause, (times, weights) in nodes.items()
    )


def outcome_log_likelihood(
    design: Design,
    cohort: Cohort,
    orders: tuple[int, ...],
    parameters: Array,
    effects: Array,
    offsets: Array | None = None,
) -> Array:
    """log Σ h(exit) − H(entry, exit), summed over the causes that may have acted: (..., subject).

    A censored subject has only the second term.
    """
    xp, has_event = namespace(parameters, effects), cohort.possible.any(axis=1)
    nodes = {
        cause: TimeNodes.between(hazard, order, cohort, cohort.entry, cohort.exit)
        for cause, (hazard, order) in enumerate(zip(design.hazards, orders, strict=True))
    }
    # The censored may have left at time zero, where a hazard need not be finite.
    time = np.where(has_event, cohort.exit, design.span[1])
    logs = log_hazards(design, cohort, time, parameters, effects, offsets)
    at_exit = xp.exp(logs + masking_logs(design, cohort, parameters)).sum(axis=-1) + ~has_event
    return xp.log(at_exit) - cumulative_hazard(design, cohort, nodes, parameters, effects, offsets)
