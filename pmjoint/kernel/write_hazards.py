"""Write a cause's hazard into a program."""

import numpy as np
from scipy import sparse

from pmjoint.data import some
from pmjoint.design.cohort import Cohort
from pmjoint.design.hazards import NO_COLUMN, Piece
from pmjoint.design.model import Design
from pmjoint.design.ranges import ragged
from pmjoint.errors import FitError
from pmjoint.kernel.lanes import WIDTH
from pmjoint.kernel.program import ONE, PARAMETERS, ZERO, Function
from pmjoint.kernel.units import Units
from pmjoint.kernel.writer import SHARED, Predictor, ProgramWriter, Slots
from pmjoint.quadrature.rules import Grid, split


class NoKernelFormError(FitError):
    """No program can express this likelihood, so only the model's own graph can compute it."""


class HazardWriter:
    """Writes one cause's terms. Arrays are (row, lane), and ``block`` gives each row's block."""

    def __init__(
        self,
        writer: ProgramWriter,
        design: Design,
        cause: int,
        cohort: Cohort,
        units: Units,
        grid: Grid,
    ) -> None:
        self.writer, self.cohort, self.units, self.grid = writer, cohort, units, grid
        self.hazard = hazard = design.hazards[cause]
        self.cause = cause
        self.is_unbroken = cohort.episodes.is_unbroken(hazard.leaves)
        self.log_odds = PARAMETERS + design.slices["masking_odds"][cause : cause + 1]
        self.baseline = PARAMETERS + design.at(hazard, "baseline")
        self.association = PARAMETERS + design.piece_parameters(hazard)
        self.stratum = hazard.stratum(cohort)[units.subject]
        self.common = writer.common_slots()  # (covariates − their means) · coef
        self.is_parallel = not design.placing[hazard.changing_columns].any()
        coef = PARAMETERS + design.at(hazard, "coef")
        if len(coef):
            # Uncentred covariates are stored once for all hazards and markers.
            centre = writer.slots(np.array([SHARED]))
            writer.step(SHARED, centre, coef, hazard.means[hazard.formula][:, None])
            writer.step(writer.blocks, self.common, centre, -1.0)
            covariates = cohort.covariates[hazard.formula][units.subject.ravel()]
            writer.product(writer.blocks, self.common, coef, covariates)

    def _log_baseline(
        self, block: np.ndarray, target: np.ndarray, time: np.ndarray, stratum: np.ndarray
    ) -> None:
        basis = self.hazard.baseline(time.ravel(), stratum.ravel())
        self.writer.product(block, target, self.baseline, basis)

    def _add_baseline(
        self,
        block: np.ndarray,
        target: np.ndarray,
        time: np.ndarray,
        stratum: np.ndarray,
        weight: np.ndarray,
    ) -> None:
        logs = self.writer.slots(block)
        self._log_baseline(block, logs, time, stratum)
        self.writer.step(block, target, logs, weight, Function.EXP)

    def _masking(self, block: np.ndarray, is_masked: np.ndarray | bool) -> np.ndarray:
        """Slots for the log chance that an event of this cause is recorded as it was.

        That is −log(1 + odds) if the cause is known, and log(odds) more if it is masked.
        """
        writer, shared, slots = self.writer, np.array([SHARED]), self.writer.slots(block)
        if not len(self.log_odds):
            return slots
        one_plus_odds = writer.slots(shared)
        writer.step(shared, one_plus_odds, ONE, 1.0)
        writer.step(shared, one_plus_odds, self.log_odds, 1.0, Function.EXP)
        writer.step(block, slots, one_plus_odds, -1.0, Function.LOG)
        writer.step(block, slots, self.log_odds, is_masked)
        return slots

    def _event(self, events: np.ndarray, with_baseline: bool) -> tuple[np.ndarray, np.ndarray]:
        """The blocks in which this cause may have acted, and the weights of their hazards at exit."""
        ended = self.writer.blocks[events.any(axis=1)]
        if not with_baseline and not len(self.log_odds):
            return ended, self.writer.holding(ended, events[ended])
        is_masked = self.units.possible[ended].sum(axis=-1) > 1
        logs, weights = self._masking(ended, is_masked), self.writer.slots(ended)
        if with_baseline:
            self._log_baseline(ended, logs, self._exit_times(ended), self.stratum[ended])
        self.writer.step(ended, weights, logs, events[ended], Function.EXP)
        return ended, weights

    def _associations(self, block: np.ndarray, time: np.ndarray) -> np.ndarray:
        """(row, 2): new slots, and how many loadings are in use, as later knots' are not.

        The slots hold the part of the log hazard that is free of the state, then the loadings.
        """
        hazard = self.hazard
        modifiers = hazard.modifiers(self.cohort, self.units.subject[block].ravel())
        slots = self.writer.slots(block, 1 + len(hazard.columns))
        pieces: list[Piece] = hazard.pieces(time.ravel(), modifiers)
        used = np.zeros(len(block), int)
        for column, terms, values in pieces:
            place = 0 if column == NO_COLUMN else 1 + np.searchsorted(hazard.columns, column)
            self.writer.product(block, slots + place, self.association[terms], values)
            nonzero = values.reshape(len(block), WIDTH * len(terms)).any(axis=1)
            used = np.maximum(used, place * nonzero)
        return np.column_stack([slots, used])

    def _log_hazard(self, block: np.ndarray, time: np.ndarray) -> np.ndarray:
        """``_associations``, with the baseline added to the first slot."""
        predictors = self._associations(block, time)
        self._log_baseline(block, predictors[:, 0], time, self.stratum[block])
        return predictors

    def _terms(
        self,
        block: np.ndarray,
        predictors: np.ndarray,
        total: Slots = ZERO,
        after: Slots = ZERO,
        event: Slots = ZERO,
    ) -> None:
        slots, used = predictors.T
        predictor = Predictor(self.hazard.columns, slots + 1, used, slots, self.common)
        self.writer.hazard_terms(block, predictor, self.is_parallel, total, after, event)

    def _whole_intervals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        edges = np.repeat(self.grid.edges[:, None], WIDTH, axis=1)
        return self.grid.nodes(edges[:-1], edges[1:], self.grid.counts)

    def _exit_times(self, block: np.ndarray) -> np.ndarray:
        # A subject censored at time zero has no hazard to evaluate, but may share a block.
        return np.where(self.units.stop[block] > 0, self.units.stop[block], self.grid.edges[1])

    def _at_risk(self, start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, ...]:
        """The parts of each unit's (start, stop] in which it is at risk: (block, low, high)."""
        if self.is_unbroken:
            return self.writer.blocks, start, stop
        cell, starts, stops = self.cohort.episodes.time_in(
            self.hazard.leaves, self.units.subject.ravel(), start.ravel(), stop.ravel()
        )
        is_real = stops > starts
        block, at = _in_turns(cell[is_real], len(start))
        latest = np.zeros((len(block), WIDTH))
        latest[at] = stops[is_real]
        # An idle lane's empty span lies among the others, so that it adds no interval to its row.
        low = np.repeat(latest.max(axis=1, keepdims=True), WIDTH, axis=1)
        high = low.copy()
        low[at], high[at] = starts[is_real], stops[is_real]
        return block, low, high

    def write_constant(self, events: np.ndarray) -> None:
        """One term, weighted by the baseline's integral: a running sum, a gather and a remainder."""
        writer, units, grid, blocks = self.writer, self.units, self.grid, self.writer.blocks
        interval, time, weight = self._whole_intervals()
        n_edges, shared = len(grid.edges), np.full(len(interval), SHARED)
        n_sums = n_edges * max(len(self.hazard.strata), 1)
        sums = writer.slots(shared[:1], n_sums) + np.arange(n_sums)
        for stratum, mine in enumerate(sums.reshape(-1, n_edges)):
            self._add_baseline(
                shared, mine[interval + 1], time, np.full(time.shape, stratum), weight
            )
            writer.step(SHARED, mine[2:], mine[1:-1], 1.0)

        def integral(block: np.ndarray, until: np.ndarray) -> np.ndarray:
            slots, last, strata = writer.slots(block), grid.interval(until), self.stratum[block]
            picks = np.ones(last.size), (strata * n_edges + last).ravel(), np.arange(last.size + 1)
            writer.product(block, slots, sums, sparse.csr_array(picks, shape=(last.size, n_sums)))
            row, time, weight = grid.nodes(grid.edges[last], until, grid.counts[last].max(axis=1))
            self._add_baseline(block[row], slots[row], time, strata[row], weight)
            return slots

        # If every unit is at risk up to its stop, the two totals below share that end.
        until_stop = integral(blocks, units.stop) if self.is_unbroken else None

        def since(time: np.ndarray) -> np.ndarray:
            if until_stop is not None and (time == grid.edges[0]).all():
                return until_stop
            block, low, high = self._at_risk(time, units.stop)
            slots = writer.slots(blocks)
            until_high = integral(block, high) if until_stop is None else until_stop
            writer.step(block, slots[block], until_high, 1.0)
            writer.step(block, slots[block], integral(block, low), -1.0)
            return slots

        total = since(units.start)
        after = total if (units.middle == units.start).all() else since(units.middle)
        ended, weights = self._event(events, with_baseline=True)
        event = np.full(len(blocks), ZERO)
        event[ended] = weights
        predictors = self._associations(blocks, np.full(units.stop.shape, grid.edges[-1]))
        self._terms(blocks, predictors, total=total, after=after, event=event)

    def write_varying(self, events: np.ndarray) -> None:
        """A term for each node in time. Intervals that a whole block spans reuse shared slots."""
        writer, units, grid, hazard = self.writer, self.units, self.grid, self.hazard

        can_share = not hazard.is_personal
        if can_share:
            _, time, weight = self._whole_intervals()
            shared = np.full(len(time), SHARED)
            shared_logs, shared_weights = (
                self._log_hazard(shared, time),
                writer.holding(shared, weight),
            )
        node_ends = np.cumsum(grid.counts)

        spans = (units.start, units.middle, False), (units.middle, units.stop, True)
        for since, until, is_scored in spans:
            owner, start, stop = self._at_risk(since, until)
            first = np.searchsorted(grid.edges, start.min(axis=1), "right") - 1
            span, interval = ragged(first, grid.interval(stop.max(axis=1)) + 1)
            block, low, high = (
                owner[span],
                grid.edges[interval, None],
                grid.edges[interval + 1, None],
            )
            lows, highs = np.clip(start[span], low, high), np.clip(stop[span], low, high)
            spanned = can_share & ((lows == low) & (highs == high)).all(axis=1)
            if spanned.any():
                ends = node_ends[interval[spanned]]
                row, node = ragged(ends - grid.counts[interval[spanned]], ends)
                weights = shared_weights[node]
                after = weights if is_scored else ZERO
                self._terms(block[spanned][row], shared_logs[node], total=weights, after=after)
            own = ~spanned & (highs > lows).any(axis=1)
            row, lows, highs = self._cut(block[own], lows[own], highs[own])
            node, time, weight = grid.nodes(lows, highs, grid.counts[interval[own][row]])
            block = block[own][row[node]]
            weights = writer.holding(block, weight)
            after = weights if is_scored else ZERO
            self._terms(block, self._log_hazard(block, time), total=weights, after=after)

        ended, weights = self._event(events, with_baseline=False)
        self._terms(ended, self._log_hazard(ended, self._exit_times(ended)), event=weights)

    def write_earlier_events(self) -> None:
        """Each adds its log hazard. That is linear in the state, so it joins the Gaussian part."""
        writer, (cell, times) = self.writer, self._earlier_events()
        if not len(cell):
            return
        block, at = _in_turns(cell, len(writer.blocks))
        # An idle lane gets a time at which the hazard is finite.
        time, happened = np.full((len(block), WIDTH), times[0]), np.zeros((len(block), WIDTH))
        time[at], happened[at] = times, 1.0
        slots = self._log_hazard(block, time)[:, 0]
        for source in slots, self.common, self._masking(block, is_masked=False):
            writer.step(block, writer.constant_slot, source, happened)
        for place, column in enumerate(self.hazard.columns, start=1):
            writer.step(block, writer.linear(column), slots + place, happened)

    def _earlier_events(self) -> tuple[np.ndarray, np.ndarray]:
        """The units' events of this cause, other than their outcomes: (flat unit, time)."""
        units, events = self.units, self.cohort.episodes.earlier_events()
        events = events.take(events.possible[:, self.cause])
        cell, event = events.of(units.subject.ravel())
        time, start, stop = events.stop[event], units.start.ravel()[cell], units.stop.ravel()[cell]
        is_outcome = (time == stop) & units.possible.any(axis=-1).ravel()[cell]
        counts = (time > start) & (time <= stop) & ~is_outcome
        # The kernel has one sum of hazards for each unit, and the outcome takes it.
        if (is_unknown := counts & (events.possible[event].sum(axis=1) > 1)).any():
            ids = self.cohort.ids[np.unique(events.subject[event[is_unknown]])]
            raise NoKernelFormError(
                "The kernel has no form for an event of unknown cause that is followed by another "
                f"episode, as for id {some(ids)}."
            )
        return cell[counts], time[counts]

    def _cut(self, block: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, ...]:
        """Cut each lane where its own covariates change: (row of origin, low, high)."""
        if not self.hazard.drifting:
            return np.arange(len(block)), low, high
        breaks = self.hazard.personal_breaks(self.cohort)
        cell, starts, stops = split(
            breaks, self.units.subject[block].ravel(), low.ravel(), high.ravel()
        )
        row, at = _in_turns(cell, len(block))
        lows, highs = high[row], high[row]
        lows[at], highs[at] = starts, stops
        return row, lows, highs


def _in_turns(cell: np.ndarray, n_rows: int) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Repeat each row until every item in its lanes has a place of its own.

    ``cell`` has the items' sorted positions in a flattened (row, lane). Returns each new row's row
    of origin, and the items' (new row, lane).
    """
    counts = np.bincount(cell, minlength=n_rows * WIDTH).reshape(n_rows, WIDTH).max(axis=1)
    turn = np.arange(len(cell)) - np.searchsorted(cell, cell)
    at = (np.cumsum(counts) - counts)[cell // WIDTH] + turn, cell % WIDTH
    return np.repeat(np.arange(n_rows), counts), at
