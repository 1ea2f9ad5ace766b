"""Write a cause's hazard into a program."""

import numpy as np
from scipy import sparse

from pmjoint.design.cohort import Cohort
from pmjoint.design.hazards import NO_COLUMN, Piece
from pmjoint.design.model import Design
from pmjoint.kernel.lanes import WIDTH
from pmjoint.kernel.program import ONE, PARAMETERS, ZERO, Function
from pmjoint.kernel.units import Units
from pmjoint.kernel.writer import SHARED, Predictor, ProgramWriter, Slots
from pmjoint.quadrature.rules import Grid, ragged, split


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

    def _masking(self, block: np.ndarray) -> np.ndarray:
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
        writer.step(block, slots, self.log_odds, self.units.possible[block].sum(axis=-1) > 1)
        return slots

    def _event(self, events: np.ndarray, with_baseline: bool) -> tuple[np.ndarray, np.ndarray]:
        """The blocks in which this cause may have acted, and the weights of their hazards at exit."""
        ended = self.writer.blocks[events.any(axis=1)]
        if not with_baseline and not len(self.log_odds):
            return ended, self.writer.holding(ended, events[ended])
        logs, weights = self._masking(ended), self.writer.slots(ended)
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

        def integral(until: np.ndarray) -> np.ndarray:
            slots, last = writer.slots(blocks), grid.interval(until)
            picks = (
                np.ones(last.size),
                (self.stratum * n_edges + last).ravel(),
                np.arange(last.size + 1),
            )
            writer.product(blocks, slots, sums, sparse.csr_array(picks, shape=(last.size, n_sums)))
            row, time, weight = grid.nodes(grid.edges[last], until, grid.counts[last].max(axis=1))
            self._add_baseline(row, slots[row], time, self.stratum[row], weight)
            return slots

        def since(time: np.ndarray) -> np.ndarray:
            if (time == grid.edges[0]).all():
                return until_stop
            slots = writer.slots(blocks)
            writer.step(blocks, slots, until_stop, 1.0)
            writer.step(blocks, slots, integral(time), -1.0)
            return slots

        until_stop = integral(units.stop)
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

        def log_hazard(block: np.ndarray, time: np.ndarray) -> np.ndarray:
            predictors = self._associations(block, time)
            self._log_baseline(block, predictors[:, 0], time, self.stratum[block])
            return predictors

        can_share = not hazard.is_personal
        if can_share:
            _, time, weight = self._whole_intervals()
            shared = np.full(len(time), SHARED)
            shared_logs, shared_weights = log_hazard(shared, time), writer.holding(shared, weight)
        node_ends = np.cumsum(grid.counts)

        spans = (units.start, units.middle, False), (units.middle, units.stop, True)
        for start, stop, is_scored in spans:
            first = np.searchsorted(grid.edges, start.min(axis=1), "right") - 1
            block, interval = ragged(first, grid.interval(stop.max(axis=1)) + 1)
            low, high = grid.edges[interval, None], grid.edges[interval + 1, None]
            lows, highs = np.clip(start[block], low, high), np.clip(stop[block], low, high)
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
            self._terms(block, log_hazard(block, time), total=weights, after=after)

        ended, weights = self._event(events, with_baseline=False)
        self._terms(ended, log_hazard(ended, self._exit_times(ended)), event=weights)

    def _cut(self, block: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, ...]:
        """Cut each lane where its own covariates change: (row of origin, low, high)."""
        if not self.hazard.drifting:
            return np.arange(len(block)), low, high
        breaks = self.hazard.personal_breaks(self.cohort)
        cell, starts, stops = split(
            breaks, self.units.subject[block].ravel(), low.ravel(), high.ravel()
        )
        counts = np.bincount(cell, minlength=low.size).reshape(low.shape).max(axis=1)
        row = np.repeat(np.arange(len(block)), counts)
        turn = np.arange(len(cell)) - np.searchsorted(cell, cell)
        at = (np.cumsum(counts) - counts)[cell // WIDTH] + turn, cell % WIDTH
        lows, highs = high[row], high[row]
        lows[at], highs[at] = starts, stops
        return row, lows, highs
