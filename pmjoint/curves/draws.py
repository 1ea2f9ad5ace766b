"""Draw effects, event times and measurements for subjects whose covariates are given.

``offsets`` are the values of any terms that the user added: (subject, marker or cause).
"""

from typing import NamedTuple

import numpy as np

from pmjoint.curves.hazards import SubjectHazard
from pmjoint.curves.survivors import effects_at_entry, hazards_given
from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.model import Design
from pmjoint.quadrature.rules import Grid, time_grid

CENSORED = -1
_ORDER, _PARTS = 8, 8
_SOLVED_AT_ONCE = 5_000


class Outcomes(NamedTuple):
    effects: np.ndarray
    exit: np.ndarray
    cause: np.ndarray


def drawing_grids(design: Design, until: float) -> list[Grid]:
    """Each hazard's time grid, for drawing effects and events up to ``until``."""
    return [time_grid(hazard, _ORDER, until, _PARTS) for hazard in design.hazards]


def draw_outcomes(
    design: Design,
    cohort: Cohort,
    parameters: np.ndarray,
    censoring: np.ndarray,
    rng: np.random.Generator,
    offsets: np.ndarray | None = None,
    may_be_absurd: bool = False,
) -> Outcomes:
    """Effects given that each subject is event-free at entry, and then their events from entry on."""
    grids = drawing_grids(design, censoring.max())
    effects = effects_at_entry(design, cohort, parameters, grids, rng, offsets, may_be_absurd)
    return draw_events(design, cohort, parameters, effects, censoring, rng, offsets)


def draw_events(
    design: Design,
    cohort: Cohort,
    parameters: np.ndarray,
    effects: np.ndarray,
    censoring: np.ndarray,
    rng: np.random.Generator,
    offsets: np.ndarray | None = None,
) -> Outcomes:
    """Each subject's exit and its cause, from entry on, given their ``effects``."""
    grids = drawing_grids(design, censoring.max())
    hazards = hazards_given(design, cohort, parameters, effects, offsets)
    exit, cause = censoring.copy(), np.full(len(cohort), CENSORED)
    for k, (hazard, grid) in enumerate(zip(hazards, grids, strict=True)):
        time = _event_times(hazard, grid, cohort.entry, exit, rng.standard_exponential(len(cohort)))
        # Under a huge hazard the wait is lost in rounding, and an event needs some time at risk.
        time = np.maximum(time, np.nextafter(cohort.entry, np.inf))
        exit, cause = np.minimum(time, exit), np.where(time < exit, k, cause)
    return Outcomes(effects, exit, cause)


def _event_times(
    hazard: SubjectHazard, grid: Grid, start: np.ndarray, stop: np.ndarray, budget: np.ndarray
) -> np.ndarray:
    """When each cumulative hazard reaches its ``budget``; infinity if not by ``stop``."""
    find = _bracket_at_once if hazard.hazard.is_constant else _bracket_by_steps
    last, budget, whole = find(hazard, grid, start, stop, budget)
    times, ended = np.full(len(start), np.inf), np.flatnonzero(last >= 0)
    for who in np.array_split(ended, 1 + len(ended) // _SOLVED_AT_ONCE):
        lows = np.maximum(start[who], grid.edges[last[who]])
        highs = np.minimum(stop[who], grid.edges[last[who] + 1])
        times[who] = _solve(hazard, grid, last[who], who, lows, highs, budget[who], whole[who])
    return times


def _bracket_by_steps(
    hazard: SubjectHazard, grid: Grid, start: np.ndarray, stop: np.ndarray, budget: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The interval in which each budget runs out, or −1; what is left for it; and its whole cost."""
    alive, last = np.arange(len(start)), np.full(len(start), -1)
    budget, whole = budget.copy(), np.zeros(len(start))
    for interval, low in enumerate(grid.edges[:-1]):
        alive = alive[stop[alive] > low]
        spent = hazard.integral(grid, interval, alive, start[alive], stop[alive])
        ends = ~(spent < budget[alive])
        last[alive[ends]], whole[alive[ends]] = interval, spent[ends]
        alive = alive[~ends]
        budget[alive] -= spent[~ends]
    return last, budget, whole


def _bracket_at_once(
    hazard: SubjectHazard, grid: Grid, start: np.ndarray, stop: np.ndarray, budget: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The same when hazards are proportional, so that one running sum serves a whole stratum."""
    everyone, strata = np.arange(len(start)), hazard.hazard.stratum(hazard.cohort)
    first, last, left = grid.interval(start), np.empty(len(start), int), np.empty(len(start))
    goal = budget + hazard.integral(grid, first, everyone, grid.edges[first], start)
    row, time, weight = grid.nodes(grid.edges[:-1, None], grid.edges[1:, None], grid.counts)
    with np.errstate(all="ignore"):
        ratio = np.exp(hazard._replace(baseline=0 * hazard.baseline).log_hazard(everyone, time[0]))
        for stratum in np.unique(strata):
            rates = np.exp(hazard.hazard.baseline(time[:, 0], 0 * row + stratum) @ hazard.baseline)
            sums, who = np.r_[0, np.bincount(row, weight[:, 0] * rates).cumsum()], strata == stratum
            reached = np.searchsorted(sums, sums[first[who]] + goal[who] / ratio[who]) - 1
            last[who] = np.clip(reached, first[who], len(grid.counts) - 1)
            left[who] = goal[who] - ratio[who] * (sums[last[who]] - sums[first[who]])
    left = np.where(last == first, budget, left)
    whole = hazard.integral(grid, last, everyone, start, stop)
    return np.where(whole < left, -1, last), left, whole


def _solve(
    hazard: SubjectHazard,
    grid: Grid,
    interval: np.ndarray,
    subjects: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    target: np.ndarray,
    whole: np.ndarray,
) -> np.ndarray:
    """Newton's method on log H against log elapsed time, which is exact for a power of time."""
    low, high = np.zeros(len(start)), stop - start
    elapsed, todo = high * np.clip(np.nan_to_num(target / whole), 1e-9, 1), np.arange(len(start))
    for _ in range(100):
        if not len(todo):
            break
        guess, time = elapsed[todo], start[todo] + elapsed[todo]
        spent = hazard.integral(grid, interval[todo], subjects[todo], start[todo], time)
        with np.errstate(all="ignore"):
            miss = np.log(spent / target[todo])
            rate = np.exp(hazard.log_hazard(subjects[todo], time))
            step = guess * np.exp(-miss * spent / (rate * guess))
        low[todo], high[todo] = np.where(miss < 0, [guess, high[todo]], [low[todo], guess])
        inside = (step > low[todo]) & (step < high[todo])
        done = (np.abs(miss) < 1e-9) | (high[todo] - low[todo] < 1e-13 * time)
        elapsed[todo] = np.where(done, guess, np.where(inside, step, (low + high)[todo] / 2))
        todo = todo[~done]
    return start + elapsed


def draw_values(
    design: Design,
    cohort: Cohort,
    parameters: np.ndarray,
    effects: np.ndarray,
    schedules: list[Visits],
    rng: np.random.Generator,
    offsets: np.ndarray | None = None,
) -> list[Visits]:
    """A measurement of each marker at each of its scheduled visits."""
    states, drawn = design.states(cohort, parameters, effects, offsets), []
    for marker, visits in zip(design.markers, schedules, strict=True):
        at, extras = (visits.subject, visits.time), design.extras(marker, parameters)
        values = marker.spec.family.draw(
            rng, marker.curves(cohort, states, *at), extras, marker.trials(cohort, *at)
        )
        drawn.append(visits._replace(value=values))
    return drawn
