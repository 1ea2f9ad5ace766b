"""Write the likelihood of some units as a program for the kernel."""

import numpy as np

from pmjoint.design.cohort import Cohort
from pmjoint.design.model import Design
from pmjoint.design.ranges import ragged
from pmjoint.kernel.lanes import WIDTH
from pmjoint.kernel.plan import BARE, FAINT, LATTICE, SAMPLED, Plan, Tilt, rule_of_level
from pmjoint.kernel.program import ONE, PARAMETERS, Buffers, Function
from pmjoint.kernel.units import Units
from pmjoint.kernel.write_hazards import HazardWriter
from pmjoint.kernel.write_markers import MarkerWriter, write_state
from pmjoint.kernel.writer import SHARED, Predictor, ProgramWriter
from pmjoint.quadrature.mixtures import Mixtures
from pmjoint.quadrature.rules import time_grid

_TURNS, _TURNS_A_PART = 64, 16


def site_columns(design: Design) -> np.ndarray:
    """The state columns that any term reads, or none if no random effect is among them.

    Columns with no effect count too, so that a site follows a subject's curve when its mean moves.
    """
    measured = [marker.state for marker in design.markers if not marker.is_gaussian]
    columns = np.unique(np.concatenate([*measured, *(hazard.columns for hazard in design.hazards)]))
    return columns if (design.effect_of[columns] < design.n_effects).any() else columns[:0]


def translate(
    design: Design,
    cohort: Cohort,
    units: Units,
    plan: Plan,
    offsets: bool = False,
    part: int | None = None,
) -> Buffers:
    """With ``offsets`` the kernel takes a column for each marker, then each hazard.

    ``part`` numbers the program among several, which share out the turns of staggered rules.
    """
    # A block has its finest unit's rule, but a correction holds only for the rule it was found for.
    keeps_levels = plan.corrections is not None and plan.mixtures is None
    writer = _begin(design, units, _effort(plan), offsets, keeps_levels)
    index, blocks = writer.units, writer.blocks
    units = units.take(index)
    for m, (marker, visits) in enumerate(zip(design.markers, cohort.visits, strict=True)):
        write_state(writer, design, marker, cohort, units)
        MarkerWriter(writer, design, marker, cohort, visits, units).write()
        if offsets:
            writer.step(blocks, writer.state(marker.first_state), writer.offset(m), 1.0)
    for cause, order in zip(range(len(design.hazards)), plan.orders, strict=True):
        _write_hazard(writer, design, cohort, units, cause, order)

    levels = plan.levels[index].max(axis=1)
    sited = blocks[~np.isin(levels, [FAINT, BARE])]
    if plan.sites is not None and sited.size:
        _write_sites(writer, sited, site_columns(design), plan.sites[index[sited]])
    if plan.corrections is not None:
        writer.step(blocks, writer.constant_slot, ONE, plan.corrections[index])
    if plan.tilt is not None:
        _write_tilt(writer, plan.tilt, units.sign * (index == 0))
    if plan.mixtures is not None:
        has_own = (levels != SAMPLED) & (levels < LATTICE)
        _write_own_nodes(writer, blocks[has_own], plan.mixtures, plan.levels)
        levels = np.where(has_own, SAMPLED, levels)  # they need no common rule
    turns = np.cumsum(levels >= LATTICE) - 1
    if part is not None:
        turns = part * _TURNS_A_PART + turns % _TURNS_A_PART
    turns = np.where(levels >= LATTICE, turns % _TURNS, 0)
    used, rule_of = np.unique(np.c_[levels, turns], axis=0, return_inverse=True)
    return writer.finish([rule_of_level(design.n_effects, *key) for key in used.tolist()], rule_of)


def translate_hazard(
    design: Design, cohort: Cohort, units: Units, cause: int, order: int, offsets: bool = False
) -> Buffers:
    """One cause, with no visits or events. Given the effects, the score is −its cumulative hazard."""
    units = units._replace(possible=np.zeros_like(units.possible))
    writer = _begin(design, units, np.full(units.count, SAMPLED), offsets)
    units = units.take(writer.units)
    for m, marker in enumerate(design.markers):
        write_state(writer, design, marker, cohort, units)
        if offsets:
            writer.step(writer.blocks, writer.state(marker.first_state), writer.offset(m), 1.0)
    _write_hazard(writer, design, cohort, units, cause, order, with_earlier_events=False)
    return writer.finish(
        [rule_of_level(design.n_effects, SAMPLED, 0)], np.zeros_like(writer.blocks)
    )


def _begin(
    design: Design, units: Units, levels: np.ndarray, offsets: bool, keeps_levels: bool = False
) -> ProgramWriter:
    """A writer with the units in blocks, which has written their weights and who is censored."""
    index, sizes = _blocks(units, levels, keeps_levels)
    n_offsets = len(design.markers) + len(design.hazards) if offsets else 0
    writer = ProgramWriter(
        index, sizes, design.n_parameters, design.effect_of, design.n_effects, n_offsets
    )
    is_real = np.arange(WIDTH) < sizes[:, None]
    writer.step(writer.blocks, writer.weight_slot, ONE, units.sign[index] * is_real)
    writer.step(writer.blocks, writer.censored_slot, ONE, ~units.possible[index].any(axis=-1))
    return writer


def _write_hazard(
    writer: ProgramWriter,
    design: Design,
    cohort: Cohort,
    units: Units,
    cause: int,
    order: int,
    with_earlier_events: bool = True,
) -> None:
    hazard = design.hazards[cause]
    grid = time_grid(hazard, order, units.stop.max())
    part = HazardWriter(writer, design, cause, cohort, units, grid)
    if writer.n_offsets:
        writer.step(writer.blocks, part.common, writer.offset(len(design.markers) + cause), 1.0)
    if hazard.is_constant:
        part.write_constant(units.possible[..., cause])
    else:
        part.write_varying(units.possible[..., cause])
    if with_earlier_events and not cohort.episodes.is_one_each():
        part.write_earlier_events()


def _effort(plan: Plan) -> np.ndarray:
    """Levels that are equal for units with about as many nodes."""
    if plan.mixtures is None:
        return plan.levels
    has_own = (plan.levels != SAMPLED) & (plan.levels < LATTICE)
    counts = plan.mixtures.node_counts(np.maximum(plan.levels, 0) * has_own)
    return np.where(~has_own, plan.levels, (2 * np.log2(counts)).astype(int))


def _write_own_nodes(
    writer: ProgramWriter, blocks: np.ndarray, mixtures: Mixtures, levels: np.ndarray
) -> None:
    if not len(blocks):
        return
    units = writer.units[blocks].ravel()
    nodes, counts = mixtures.take(units).nodes(levels[units])
    first = (np.cumsum(counts) - counts).reshape(-1, WIDTH)
    counts = counts.reshape(-1, WIDTH)
    block, turn = ragged(np.zeros(len(blocks), int), counts.max(axis=1))
    # A lane with fewer nodes than its block is padded with nodes at zero that have no weight.
    padded = nodes[first[block] + np.minimum(turn[:, None], counts[block] - 1)]
    padded[turn[:, None] >= counts[block]] = np.r_[np.zeros(nodes.shape[1] - 1), -np.inf]
    writer.own_nodes(blocks, counts.max(axis=1), padded.swapaxes(1, 2))


def _blocks(units: Units, levels: np.ndarray, keeps_levels: bool) -> tuple[np.ndarray, np.ndarray]:
    """Group units that need the same nodes, so that little of a block's work is wasted."""
    scored = np.where(units.middle > units.start, units.middle, units.stop)
    order = np.lexsort((units.stop, scored, units.possible.any(axis=1), levels))
    ends = np.unique(levels) if keeps_levels else [FAINT, LATTICE]
    rows, sizes = [], []
    for group in np.split(order, np.searchsorted(levels[order], ends)):
        starts = np.arange(0, len(group), WIDTH)
        rows.append(group[np.minimum(starts[:, None] + np.arange(WIDTH), len(group) - 1)])
        sizes.append(np.minimum(len(group) - starts, WIDTH))
    return np.concatenate(rows), np.concatenate(sizes)


def _write_tilt(writer: ProgramWriter, tilt: Tilt, weights: np.ndarray) -> None:
    """``weights`` (block, lane) is the sign of the unit that carries it, and zero for the others."""
    rows = np.vstack([tilt.slope, tilt.directions])
    shared = np.full(len(rows), SHARED)
    distances, total = writer.slots(shared), writer.slots(shared[:1])
    sources = PARAMETERS + np.arange(rows.shape[1])
    writer.product(shared, distances, sources, np.repeat(rows, WIDTH, axis=0))
    writer.step(shared, distances, ONE, -(rows @ tilt.centre)[:, None])
    writer.step(SHARED, total, distances[:1], 1.0)
    writer.step(SHARED, total, distances[1:], tilt.curvatures[:, None] / 2, Function.SQUARE)
    writer.step(writer.blocks, writer.constant_slot, total, weights)


def _write_sites(
    writer: ProgramWriter, blocks: np.ndarray, columns: np.ndarray, sites: np.ndarray
) -> None:
    """Add pull'L'x − x'L L'x / 2 to the Gaussian part, and take it out with a term for each η in L'x."""
    size = len(columns)
    factor, pull = sites[..., : size**2].reshape(-1, WIDTH, size, size), sites[..., size**2 :]
    precision, linear = factor @ factor.swapaxes(2, 3), (factor @ pull[..., None])[..., 0]
    for r, column in enumerate(columns):
        writer.step(blocks, writer.linear(column), ONE, linear[..., r])
        for c in range(r + 1):
            entry = writer.quadratic(blocks, column, columns[c])
            writer.step(blocks, entry, ONE, precision[..., r, c])
    for r in range(size):
        loadings = writer.slots(blocks, size - r)
        for c in range(r, size):
            writer.step(blocks, loadings + c - r, ONE, factor[..., c, r])
        predictor = Predictor(columns[r:], loadings, size - r)
        writer.site_terms(blocks, predictor, writer.holding(blocks, pull[..., r]))
