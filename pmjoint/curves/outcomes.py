"""The likelihood of each subject's outcome, given their effects."""

from typing import NamedTuple, Self

import numpy as np

from pmjoint.curves.hazards import log_hazard, masking_logs
from pmjoint.design.arrays import Array, inner, namespace
from pmjoint.design.cohort import Cohort
from pmjoint.design.hazards import HazardDesign
from pmjoint.design.model import Design
from pmjoint.design.ranges import ragged
from pmjoint.quadrature.rules import Grid, split, time_grid


def nodes_at_risk(
    hazard: HazardDesign, grid: Grid, cohort: Cohort, start: np.ndarray, stop: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(subject, time, weight) over each subject's time at risk in (start, stop].

    They are sorted by subject, and every subject has some, if only of no weight.
    """
    spans = cohort.episodes.time_in(hazard.leaves, np.arange(len(cohort)), start, stop)
    last = grid.interval(spans.high)
    first = np.minimum(np.searchsorted(grid.edges, spans.low, "right") - 1, last)
    span, interval = ragged(first, last + 1)
    subject = spans.row[span]
    low = np.maximum(grid.edges[interval], spans.low[span])
    high = np.minimum(grid.edges[interval + 1], spans.high[span])
    part, low, high = split(hazard.personal_breaks(cohort), subject, low, high)
    row, time, weight = grid.nodes(low[:, None], high[:, None], grid.counts[interval[part]])
    return subject[part[row]], time[:, 0], weight[:, 0]


class TimeNodes(NamedTuple):
    """``nodes_at_risk`` with a row for each subject: (subject, node). Spare ones weigh nothing."""

    times: np.ndarray
    weights: np.ndarray

    @classmethod
    def between(
        cls, hazard: HazardDesign, order: int, cohort: Cohort, start: np.ndarray, stop: np.ndarray
    ) -> Self:
        grid = time_grid(hazard, order, stop.max())
        owner, time, weight = nodes_at_risk(hazard, grid, cohort, start, stop)
        firsts = np.searchsorted(owner, np.arange(len(cohort)))
        place = np.arange(len(owner)) - firsts[owner]
        times = np.tile(time[firsts, None], place.max() + 1)
        weights = np.zeros(times.shape)
        times[owner, place], weights[owner, place] = time, weight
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


def _events(design: Design, cohort: Cohort) -> tuple[np.ndarray, np.ndarray]:
    """Each subject's events in turn: times (subject, turn) and possible causes (subject, turn, cause).

    A spare turn has no cause, and a time at which every hazard is finite.
    """
    events = cohort.episodes.take(cohort.episodes.has_event())
    turn = np.arange(len(events.subject)) - np.searchsorted(events.subject, events.subject)
    times = np.full((len(cohort), turn.max(initial=0) + 1), design.span[1])
    possible = np.zeros((*times.shape, len(design.hazards)), bool)
    times[events.subject, turn] = events.stop
    possible[events.subject, turn] = events.possible
    return times, possible


def outcome_log_likelihood(
    design: Design,
    cohort: Cohort,
    orders: tuple[int, ...],
    parameters: Array,
    effects: Array,
    offsets: Array | None = None,
) -> Array:
    """Σ log h(t) over a subject's events, less H over their time at risk: (..., subject).

    At each event, h is summed over the causes that may have acted.
    """
    states, xp = design.states(cohort, parameters, effects, offsets), namespace(parameters, effects)
    nodes = {
        cause: TimeNodes.between(hazard, order, cohort, cohort.entry, cohort.exit)
        for cause, (hazard, order) in enumerate(zip(design.hazards, orders, strict=True))
    }
    spent = cumulative_hazard(design, cohort, nodes, parameters, effects, offsets)
    times, possible = _events(design, cohort)
    by_cause = [
        log_hazard(design, cause, cohort, times, parameters, states, offsets)
        for cause in range(len(design.hazards))
    ]
    logs = xp.stack(by_cause, axis=-1) + masking_logs(design, possible, parameters)
    is_spare = ~possible.any(axis=-1)
    return xp.log(xp.exp(logs).sum(axis=-1) + is_spare).sum(axis=-1) - spent
