"""Survival and each cause's cumulative incidence, for many draws of known effects.

Over each short interval the fall in survival is exact, and is shared between the causes in
proportion to the integral of hazard × survival. So the results sum to one by construction.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from scipy import sparse

from pmjoint.curves.hazards import predictors
from pmjoint.design.cohort import Cohort
from pmjoint.design.model import Design
from pmjoint.design.ranges import ragged
from pmjoint.kernel.blocks import Array
from pmjoint.kernel.lanes import SOURCE_HASH, WIDTH, exp, helper, lanes, maximum, minimum, view
from pmjoint.quadrature.rules import ORDERS, common_grid, partial_sums

_PARTS = 16


@helper
def _interval(
    first: int,
    weight: Array,
    rows: Any,
    sums: Array,
    own: Array,
    shared: Array,
    work: Array,
    state: Array,
    out: Array,
) -> None:
    """From ``state`` (incidences, then survival) to ``out``, across the nodes from ``first``."""
    starts, columns, values = rows
    n_causes, count = len(state) - 1, len(sums)
    spent = lanes(0.0)
    for n in range(count):
        work[n_causes, n] = 0.0
        for k in range(n_causes):
            eta, row = lanes(0.0), k * len(weight) + first + n
            for entry in range(starts[row], starts[row + 1]):
                j = columns[entry]
                eta += values[entry] * (shared[j] if j < len(shared) else own[j - len(shared)])
            work[k, n] = weight[first + n] * exp(eta)
            work[n_causes, n] += work[k, n]
        spent += work[n_causes, n]
    # The polynomial behind exp gives a hair over one at zero.
    left = state[n_causes] * minimum(exp(-spent), 1.0)
    fall, everyone = state[n_causes] - left, lanes(1e-300)
    # With one cause or one node, survival within the interval cancels from the shares.
    cancels = n_causes == 1 or count == 1
    for k in range(n_causes):
        work[k, count] = 0.0
        if cancels:
            work[k, count] = work[k, 0] if n_causes > 1 else lanes(1.0)
    for n in range(0 if cancels else count):
        before = lanes(0.0)
        for m in range(count):
            before += sums[n, m] * work[n_causes, m]
        alive = exp(-maximum(before, 0.0)) + 1e-100
        for k in range(n_causes):
            work[k, count] += alive * work[k, n]
    for k in range(n_causes):
        everyone += work[k, count]
    for k in range(n_causes):
        out[k] = state[k] + fall * (work[k, count] / everyone)
    out[n_causes] = left


@helper
def _run(
    slots: Array, ends: Array, path: Array, weight: Array, rows: Any, sums: Array,
    own: Array, shared: Array, scratch: Array, out: Array,
) -> None:  # fmt: skip
    size = out.shape[1]
    work, state, reached = view(scratch), view(scratch[-1, :size]), view(scratch[-2, :size])
    results = view(out)
    for subject in range(len(path)):
        for block in range(own.shape[1]):
            for k in range(size):
                state[k] = 1.0 if k == size - 1 else 0.0
            for interval in range(ends[path[subject]], ends[path[subject] + 1]):
                slot = slots[interval]
                _interval(
                    interval * len(sums), weight, rows, sums, view(own[subject, block]),
                    view(shared[block]), work, state, state if slot < 0 else reached,
                )  # fmt: skip
                if slot >= 0:
                    for k in range(size):
                        results[subject, k, slot, block] = reached[k]


def _entry_point(version: str) -> Any:
    @numba.njit(cache=True, nogil=True, error_model="numpy")
    def run(
        slots: Array, ends: Array, path: Array, weight: Array, rows: Any, sums: Array,
        own: Array, shared: Array, scratch: Array, out: Array,
    ) -> None:  # fmt: skip
        version  # noqa: B018 (makes the source hash part of numba's cache key)
        _run(slots, ends, path, weight, rows, sums, own, shared, scratch, out)

    return run


_kernel = _entry_point(SOURCE_HASH)


class Paths(NamedTuple):
    """Each subject's intervals in order. One either moves on, or ends at the time in its slot."""

    slots: np.ndarray
    ends: np.ndarray
    weight: np.ndarray
    rows: tuple[np.ndarray, np.ndarray, np.ndarray]
    sums: np.ndarray
    n_times: int


def paths(
    design: Design, cohort: Cohort, orders: tuple[int, ...], start: np.ndarray, times: np.ndarray
) -> Paths:
    """From ``start`` (subject) to ``times`` (subject, time), on a grid that does not depend on them."""
    stepped = all(hazard.is_stepped for hazard in design.hazards)
    order = 1 if stepped else min(max(5, *orders), ORDERS[-1])
    grid = common_grid(design.hazards, order, times.max(), _PARTS)
    count, n, times = int(grid.counts.max()), len(cohort), np.maximum(times, start[:, None])
    end, first = times.max(axis=1), np.searchsorted(grid.edges, start, "right")
    moving, edge = ragged(first, np.searchsorted(grid.edges, end))
    stops = [(moving, grid.edges[edge])]
    for who, when in (hazard.personal_breaks(cohort) for hazard in design.hazards):
        inside = (when > start[who]) & (when < end[who])
        stops.append((who[inside], when[inside]))
    stops.append((np.repeat(np.arange(n), times.shape[1]), times.ravel()))
    subject, high = map(np.concatenate, zip(*stops, strict=True))
    slots = np.r_[np.full(len(high) - times.size, -1), np.tile(np.arange(times.shape[1]), n)]
    turn = np.lexsort((slots < 0, high, subject))
    subject, high, slots = subject[turn], high[turn], slots[turn]
    # Each interval starts at its subject's last move, or else at the start.
    moved = np.maximum.accumulate(np.r_[-1, np.where(slots < 0, np.arange(len(slots)), -1)[:-1]])
    low = np.where((moved >= 0) & (subject[moved] == subject), high[moved], start[subject])
    row, time, weight = grid.nodes(low[:, None], high[:, None], np.full(len(low), count))
    owner, time = subject[row], time[:, 0]

    # The log hazards are a sparse matrix times (every baseline, then each cause's own numbers).
    baselines = [
        sparse.csr_array(h.baseline(time, h.stratum(cohort)[owner])) for h in design.hazards
    ]
    features = [
        np.c_[np.ones(len(time)), h.features(time, h.modifiers(cohort, owner))]
        for h in design.hazards
    ]
    matrix = sparse.hstack(
        [sparse.block_diag(baselines), sparse.block_diag(list(map(sparse.csr_array, features)))],
        "csr",
    )
    rows = (
        matrix.indptr.astype(np.uint64),
        matrix.indices.astype(np.uint32),
        matrix.data.astype(float),
    )
    ends = np.searchsorted(subject, np.arange(n + 1))
    return Paths(slots, ends, weight[:, 0].copy(), rows, partial_sums(count), times.shape[1])


def _in_lanes(values: np.ndarray) -> np.ndarray:
    """(draw, ..., column) to (..., block, column, lane)."""
    padded = values[np.minimum(np.arange(-(-len(values) // WIDTH) * WIDTH), len(values) - 1)]
    blocks = padded.reshape(-1, WIDTH, *values.shape[1:])
    return np.ascontiguousarray(np.moveaxis(blocks, [0, 1], [-3, -1]))


def incidences(
    design: Design,
    cohort: Cohort,
    route: Paths,
    parameters: np.ndarray,
    effects: np.ndarray,
    path: np.ndarray,
    offsets: np.ndarray | None = None,
) -> np.ndarray:
    """(draw, subject, cause then survival, time). ``path`` says whose route each subject takes."""
    states, own = design.states(cohort, parameters, effects, offsets), []
    for k in range(len(design.hazards)):
        constant, weights = predictors(design, k, cohort, parameters, states, offsets)
        own += [constant[..., None], weights]
    shared = _in_lanes(np.hstack([parameters[:, design.at(h, "baseline")] for h in design.hazards]))
    size = len(design.hazards) + 1
    # With the draws last, the result is a view of this, and means over them are fast.
    out = np.empty((len(cohort), size, route.n_times, len(shared), WIDTH))
    scratch = np.zeros((size + 2, max(len(route.sums) + 1, size), WIDTH))
    own_lanes = _in_lanes(np.concatenate(own, axis=-1))
    _kernel(
        route.slots,
        route.ends,
        path,
        route.weight,
        route.rows,
        route.sums,
        own_lanes,
        shared,
        scratch,
        out,
    )
    return np.moveaxis(out.reshape(*out.shape[:3], -1), -1, 0)[: len(parameters)]
