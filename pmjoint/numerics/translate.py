"""Write the likelihood of some units as a program for the kernel."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.hazards import NO_COLUMN, HazardDesign, Piece
from pmjoint.design.markers import MarkerDesign
from pmjoint.design.model import Design
from pmjoint.numerics import program as pg
from pmjoint.numerics.lanes import WIDTH
from pmjoint.numerics.quadrature import Grid, effect_rule, ragged, time_grid
from pmjoint.numerics.units import Units

SAMPLED = -3
"""The level of a unit whose effects are given to the kernel."""
FAINT, BARE = -2, -1
"""Levels with no site, for units whose outcome says little: a cheaper rule, and level 0's."""


class Plan(NamedTuple):
    """How finely to integrate: an order for each hazard, and a level and site for each unit."""

    orders: tuple[int, ...]
    levels: np.ndarray
    sites: np.ndarray | None = None

    def take(self, index: np.ndarray) -> "Plan":
        return Plan(
            self.orders, self.levels[index], None if self.sites is None else self.sites[index]
        )


def site_columns(design: Design) -> np.ndarray:
    """The state columns through which the random effects reach any term."""
    columns = np.unique(np.concatenate([hazard.columns for hazard in design.hazards]))
    return columns[design.effect_of[columns] < design.n_effects]


def translate(
    design: Design, cohort: Cohort, units: Units, plan: Plan, offsets: bool = False
) -> pg.Program:
    """With ``offsets`` the kernel takes a column for each marker, then each hazard."""
    index, sizes = _blocks(units, plan.levels)
    n_markers = len(design.markers)
    writer = pg.ProgramWriter(
        index, sizes, design.n_parameters, design.effect_of, design.n_effects,
        offsets * (n_markers + len(design.hazards)),
    )  # fmt: skip
    units, blocks = units.take(index), writer.blocks
    writer.step(
        blocks, writer.fixed(pg.WEIGHT), pg.ONE, units.sign * (np.arange(WIDTH) < sizes[:, None])
    )
    writer.step(blocks, writer.fixed(pg.CENSORED), pg.ONE, ~units.possible.any(axis=-1))
    for m, (marker, visits) in enumerate(zip(design.markers, cohort.visits, strict=True)):
        _write_state(writer, design, marker, marker.covariates(cohort)[units.subject.ravel()])
        _write_normal(writer, design, marker, visits, units)
        if offsets:
            writer.step(blocks, writer.state(marker.first_state), writer.offset(m), 1.0)
    for k, (hazard, order) in enumerate(zip(design.hazards, plan.orders, strict=True)):
        grid = time_grid(hazard, order, units.stop.max())
        part = _HazardWriter(writer, design, hazard, cohort, units, grid)
        if offsets:
            writer.step(blocks, part.offset, writer.offset(n_markers + k), 1.0)
        (part.write_constant if hazard.is_constant else part.write_varying)(units.possible[..., k])

    levels = plan.levels[index].max(axis=1)
    if plan.sites is not None and (sited := blocks[~np.isin(levels, [FAINT, BARE])]).size:
        _write_sites(writer, sited, site_columns(design), plan.sites[index[sited]])
    used, rule_of = np.unique(levels, return_inverse=True)
    q = design.n_effects
    rules = [
        np.empty((0, q + 1)) if u == SAMPLED else effect_rule(q, min(u + 1, 0) if u < 0 else u)
        for u in used
    ]
    return writer.finish(rules, rule_of)


def _blocks(units: Units, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group units that need the same nodes, so that little of a block's work is wasted."""
    scored = np.where(units.middle > units.start, units.middle, units.stop)
    order = np.lexsort((units.stop, scored, units.possible.any(axis=1), levels))
    rows, sizes = [], []
    for group in np.split(order, [(levels == SAMPLED).sum()]):
        starts = np.arange(0, len(group), WIDTH)
        rows.append(group[np.minimum(starts[:, None] + np.arange(WIDTH), len(group) - 1)])
        sizes.append(np.minimum(len(group) - starts, WIDTH))
    return np.concatenate(rows), np.concatenate(sizes)


def _write_state(
    writer: pg.ProgramWriter, design: Design, marker: MarkerDesign, covariates: np.ndarray
) -> None:
    sources = pg.PARAMETERS + design.at(marker, "coef")
    writer.step(writer.blocks, writer.state(marker.first_state), pg.ONE, -marker.centre)
    for column, state in enumerate(marker.state):
        mine = marker.column_of == column
        writer.product(writer.blocks, writer.state(state), sources[mine], covariates[:, mine])


def visit_ranges(visits: Visits, units: Units) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's first visit, and one past the last that it has seen."""
    # Complex numbers sort by real part, then imaginary: a two-key search.
    keys = np.empty(len(visits.time), complex)
    wanted = np.empty(units.subject.shape, complex)
    keys.real, keys.imag = visits.subject, visits.time
    wanted.real, wanted.imag = units.subject, units.seen
    return np.searchsorted(visits.subject, units.subject), np.searchsorted(keys, wanted, "right")


def _write_normal(
    writer: pg.ProgramWriter, design: Design, marker: MarkerDesign, visits: Visits, units: Units
) -> None:
    """A normal marker needs only cross-products, so a gradient costs nothing per visit."""
    table = np.column_stack([marker.curve.value(visits.time), visits.value - marker.centre])
    rows, columns = np.triu_indices(table.shape[1])
    products = pd.DataFrame(table[:, rows] * table[:, columns], copy=False)
    running = np.vstack([products.groupby(visits.subject).cumsum(), np.zeros(len(rows))])
    first, stop = visit_ranges(visits, units)
    sums = running[np.where(stop > first, stop - 1, -1)]

    shared, blocks = np.array([pg.SHARED]), writer.blocks
    log_sigma, constant = pg.PARAMETERS + design.at(marker, "sigma"), writer.fixed(pg.CONSTANT)
    doubled, precision, scale = writer.slots(shared, 3) + np.arange(3)
    writer.step(shared, doubled, log_sigma, -2.0)
    writer.step(shared, precision, doubled, 1.0, exp=True)
    writer.step(shared, scale, [log_sigma[0], pg.ONE], [[-1.0], [-np.log(2 * np.pi) / 2]])
    writer.step(blocks, constant, scale, stop - first)
    y = table.shape[1] - 1
    for j, (row, column) in enumerate(zip(rows, columns, strict=True)):
        if row == y:
            writer.step(blocks, constant, precision, -sums[..., j] / 2)
        elif column == y:
            writer.step(blocks, writer.linear(marker.state[row]), precision, sums[..., j])
        else:
            entry = writer.quadratic(blocks, marker.state[row], marker.state[column])
            writer.step(blocks, entry, precision, sums[..., j])


def _write_sites(
    writer: pg.ProgramWriter, blocks: np.ndarray, columns: np.ndarray, sites: np.ndarray
) -> None:
    size = len(columns)
    factor, pull = sites[..., : size**2].reshape(-1, WIDTH, size, size), sites[..., size**2 :]
    precision, linear = factor @ factor.swapaxes(2, 3), (factor @ pull[..., None])[..., 0]
    for r, column in enumerate(columns):
        writer.step(blocks, writer.linear(column), pg.ONE, linear[..., r])
        for c in range(r + 1):
            entry = writer.quadratic(blocks, column, columns[c])
            writer.step(blocks, entry, pg.ONE, precision[..., r, c])
    for r in range(size):
        loadings = writer.slots(blocks, size - r)
        for c in range(r, size):
            writer.step(blocks, loadings + c - r, pg.ONE, factor[..., c, r])
        total = writer.constant(blocks, pull[..., r])
        writer.terms(blocks, pg.SITE, columns[r:], loadings, total=total)


class _HazardWriter:
    """Writes one cause's terms. Arrays are (row, lane), and ``block`` gives each row's block."""

    def __init__(
        self,
        writer: pg.ProgramWriter,
        design: Design,
        hazard: HazardDesign,
        cohort: Cohort,
        units: Units,
        grid: Grid,
    ) -> None:
        self.writer, self.hazard, self.cohort, self.units, self.grid = (
            writer,
            hazard,
            cohort,
            units,
            grid,
        )
        self.baseline = pg.PARAMETERS + design.at(hazard, "baseline")
        self.association = pg.PARAMETERS + design.at(hazard, "association")
        self.stratum = hazard.stratum(cohort)[units.subject]
        self.offset = writer.common_slots()
        if len(coef := pg.PARAMETERS + design.at(hazard, "coef")):
            # Uncentred covariates are stored once for all hazards and markers.
            centre = writer.slots(np.array([pg.SHARED]))
            writer.step(pg.SHARED, centre, coef, hazard.means[hazard.formula][:, None])
            writer.step(writer.blocks, self.offset, centre, -1.0)
            covariates = cohort.covariates[hazard.formula][units.subject.ravel()]
            writer.product(writer.blocks, self.offset, coef, covariates)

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
        self.writer.step(block, target, logs, weight, exp=True)

    def _associations(self, block: np.ndarray, time: np.ndarray) -> np.ndarray:
        """New slots: the part of the log hazard that is free of the state, then the loadings."""
        hazard = self.hazard
        modifiers = hazard.modifiers(self.cohort, self.units.subject[block].ravel())
        slots = self.writer.slots(block, 1 + len(hazard.columns))
        pieces: list[Piece] = hazard.pieces(time.ravel(), modifiers)
        for column, terms, values in pieces:
            place = 0 if column == NO_COLUMN else 1 + np.searchsorted(hazard.columns, column)
            self.writer.product(block, slots + place, self.association[terms], values)
        return slots

    def _terms(self, block: np.ndarray, slots: np.ndarray, **weights: np.ndarray) -> None:
        columns, offset = self.hazard.columns, self.offset
        self.writer.terms(
            block, pg.HAZARD, columns, slots + 1, base=slots, offset=offset, **weights
        )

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
        n_edges, shared = len(grid.edges), np.full(len(interval), pg.SHARED)
        n_sums = n_edges * max(len(self.hazard.strata), 1)
        sums = writer.slots(shared[:1], n_sums) + np.arange(n_sums)
        for stratum, mine in enumerate(sums.reshape(-1, n_edges)):
            self._add_baseline(
                shared, mine[interval + 1], time, np.full(time.shape, stratum), weight
            )
            writer.step(pg.SHARED, mine[2:], mine[1:-1], 1.0)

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
        ended, event = blocks[events.any(axis=1)], np.full(len(blocks), pg.ZERO)
        event[ended] = writer.slots(ended)
        exits = self._exit_times(ended)
        self._add_baseline(ended, event[ended], exits, self.stratum[ended], events[ended])
        slots = self._associations(blocks, np.full(units.stop.shape, grid.edges[-1]))
        self._terms(blocks, slots, total=total, after=after, event=event)

    def write_varying(self, events: np.ndarray) -> None:
        """A term for each node in time. Intervals that a whole block spans reuse shared slots."""
        writer, units, grid, hazard = self.writer, self.units, self.grid, self.hazard

        def log_hazard(block: np.ndarray, time: np.ndarray) -> np.ndarray:
            slots = self._associations(block, time)
            self._log_baseline(block, slots, time, self.stratum[block])
            return slots

        if can_share := not hazard.strata and not hazard.interactions:
            _, time, weight = self._whole_intervals()
            shared = np.full(len(time), pg.SHARED)
            shared_slots, shared_weights = log_hazard(shared, time), writer.constant(shared, weight)
        node_ends = np.cumsum(grid.counts)

        for start, stop, scored in (units.start, units.middle, 0), (units.middle, units.stop, 1):
            first = np.searchsorted(grid.edges, start.min(axis=1), "right") - 1
            block, interval = ragged(first, grid.interval(stop.max(axis=1)) + 1)
            low, high = grid.edges[interval, None], grid.edges[interval + 1, None]
            lows, highs = np.clip(start[block], low, high), np.clip(stop[block], low, high)
            spanned = can_share & ((lows == low) & (highs == high)).all(axis=1)
            if spanned.any():
                ends = node_ends[interval[spanned]]
                row, node = ragged(ends - grid.counts[interval[spanned]], ends)
                weights = shared_weights[node]
                self._terms(
                    block[spanned][row], shared_slots[node], total=weights, after=weights * scored
                )
            own = ~spanned & (highs > lows).any(axis=1)
            row, time, weight = grid.nodes(lows[own], highs[own], grid.counts[interval[own]])
            block = block[own][row]
            weights = writer.constant(block, weight)
            self._terms(block, log_hazard(block, time), total=weights, after=weights * scored)

        ended = writer.blocks[events.any(axis=1)]
        slots = log_hazard(ended, self._exit_times(ended))
        self._terms(ended, slots, event=writer.constant(ended, events[ended]))
