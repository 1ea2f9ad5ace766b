"""Gaussian stand-ins for the terms of each unit, taken at the mode of its effects.

A *site* joins the Gaussian part, so that the whitening allows for the outcome too, and is divided
out again by site terms. It moves the nodes and never the density, so any site is exact.
"""

from typing import Any

import numba
import numpy as np

from pmjoint.kernel import blocks as bk
from pmjoint.kernel import program as pg
from pmjoint.kernel.blocks import Array
from pmjoint.kernel.densities import term_function
from pmjoint.kernel.lanes import (
    SOURCE_HASH,
    body,
    exp,
    helper,
    if_positive,
    keep,
    lanes,
    maximum,
    sqrt,
    total,
    view,
)

_LINEAR, _B, _STATE, _SLOPE, _PULL, _WHITE, _STEP, _OUT = range(8)
_PRIOR, _PRECISION, _CURVATURE, _SYSTEM, _ROOT = range(5)
_MAX_ITERATIONS = 60
_SETTLED = 1e-3  # squared distance from a mode, in SDs, at which a search from a start ends
_LARGEST_MOVE = 2.0  # of any predictor in one Newton step, since an exponential overshoots


@helper
def _expand(
    tables: bk.Tables, block: int, slot: Array, local: int, vector: Array, curvature: Array
) -> None:
    """The terms' gradient in the state, and the part of their curvature that is never negative."""
    terms, columns, state = tables.terms, tables.columns, vector[_STATE]
    start, stop = tables.blocks[block, pg.TERM_END], tables.blocks[block + 1, pg.TERM_END]
    for s in range(len(tables.effect_of)):
        state[s] = slot[local + pg.STATE + s] + vector[_B, tables.effect_of[s]]
        vector[_SLOPE, s] = 0.0
        for c in range(len(tables.effect_of)):
            curvature[s, c] = 0.0
    at_exit = slot[local + pg.CENSORED]
    for t in range(start, stop):
        if terms[t, pg.KIND] == pg.HAZARD and terms[t, pg.EVENT]:
            at_exit += slot[terms[t, pg.EVENT]] * exp(bk.predictor(terms, t, columns, slot, state))
    for t in range(start, stop):
        eta, a = bk.predictor(terms, t, columns, slot, state), slot[terms[t, pg.TOTAL]]
        if terms[t, pg.KIND] == pg.HAZARD:
            hazard = exp(eta)
            bend = a * hazard
            slope = slot[terms[t, pg.EVENT]] * hazard / at_exit - bend
        else:
            _, slope, _, _, bend = term_function(
                terms[t, pg.KIND], eta, a, slot[terms[t, pg.AFTER]]
            )
            slope, bend = slot[terms[t, pg.EVENT]] * slope, slot[terms[t, pg.EVENT]] * bend
        first, loadings = terms[t, pg.FIRST_COLUMN], terms[t, pg.LOADINGS]
        for i in range(terms[t, pg.N_COLUMNS]):
            vector[_SLOPE, columns[first + i]] += slope * slot[loadings + i]
            scaled = bend * slot[loadings + i]
            for j in range(terms[t, pg.N_COLUMNS]):
                curvature[columns[first + i], columns[first + j]] += scaled * slot[loadings + j]


@helper
def _newton_step(
    tables: bk.Tables, block: int, slot: Array, q: int, vector: Array, matrix: Array, apart: bool
) -> float:
    """Move b toward its mode, and return the block's squared distance from it in SDs.

    With ``apart``, no lane's path depends on the others, which matters when it has several modes.
    """
    effect_of, terms, system = tables.effect_of, tables.terms, matrix[_SYSTEM]
    for r in range(q):
        vector[_PULL, r] = vector[_LINEAR, r]
        for c in range(q):
            system[r, c] = matrix[_PRECISION, r, c]
            vector[_PULL, r] -= system[r, c] * vector[_B, c]
    for s in range(len(effect_of)):
        vector[_PULL, effect_of[s]] += vector[_SLOPE, s]
        for c in range(len(effect_of)):
            system[effect_of[s], effect_of[c]] += matrix[_CURVATURE, s, c]
    bk.factorise(system, q, matrix[_ROOT])
    bk.whiten(matrix[_ROOT], vector[_PULL], q, vector[_WHITE])
    bk.colour(matrix[_ROOT], vector[_WHITE], q, vector[_STEP])
    largest = lanes(_LARGEST_MOVE**2)
    for t in range(tables.blocks[block, pg.TERM_END], tables.blocks[block + 1, pg.TERM_END]):
        move = lanes(0.0)
        for c in range(terms[t, pg.N_COLUMNS]):
            effect = effect_of[tables.columns[terms[t, pg.FIRST_COLUMN] + c]]
            move += slot[terms[t, pg.LOADINGS] + c] * vector[_STEP, effect]
        if apart and terms[t, pg.KIND] == pg.HAZARD:  # it may be there only for other lanes
            move = if_positive(slot[terms[t, pg.TOTAL]] + slot[terms[t, pg.EVENT]], move, 0.0)
        largest = maximum(move * move, largest)
    distance, damping = lanes(0.0), _LARGEST_MOVE / sqrt(largest)
    for r in range(q):
        distance += vector[_WHITE, r] * vector[_WHITE, r]
    if apart:
        damping = if_positive(distance - _SETTLED, damping, 0.0)
        distance = if_positive(distance - _SETTLED, distance, 0.0)
    for r in range(q):
        vector[_B, r] += damping * vector[_STEP, r]
    return total(distance)


@helper
def _write_site(columns: Array, vector: Array, matrix: Array) -> None:
    """Factor the expansion over ``columns`` into ``_OUT``: the rows of L, then L⁻¹ times the slope."""
    size, system = len(columns), matrix[_SYSTEM]
    for a in range(size):
        for b in range(size):
            system[a, b] = matrix[_CURVATURE, columns[a], columns[b]]
        # A faint ridge, since hazards that are constant in time bend in fewer directions.
        system[a, a] += 1e-12 * system[a, a] + 1e-200
        vector[_PULL, a] = vector[_SLOPE, columns[a]]
        for b in range(size):
            vector[_PULL, a] += system[a, b] * vector[_STATE, columns[b]]
    bk.factorise(system, size, matrix[_ROOT])
    bk.whiten(matrix[_ROOT], vector[_PULL], size, vector[_WHITE])
    for a in range(size):
        for b in range(size):
            vector[_OUT, a * size + b] = system[a, b] if b <= a else lanes(0.0)
        vector[_OUT, size * size + a] = vector[_WHITE, a]


@body
def _run(
    parameters: Array,
    offsets: Array,
    tables: bk.Tables,
    local: int,
    columns: Array,
    slots: Array,
    vectors: Array,
    matrices: Array,
    modes: Array,
    out: Array,
) -> None:
    blocks, effect_of, q = tables.blocks, tables.effect_of, tables.nodes.shape[1] - 1
    slot, saved, vector, matrix = view(slots[0]), view(slots[1]), view(vectors), view(matrices)
    zero, n_shared = np.int64(0), np.int64(blocks[0, pg.STEP_END])
    bk.load_parameters(parameters, q, slot, matrix[_PRIOR])
    bk.run_steps(tables.steps, zero, n_shared, tables.pool, slot, saved, zero)
    for block in range(len(tables.units)):
        row = blocks[block + 1]
        start, stop = np.int64(blocks[block, pg.STEP_END]), np.int64(row[pg.STEP_END])
        bk.clear(slot, local, row[pg.SLOT_END])
        bk.gather(offsets, tables.units, block, slots[0], local + pg.STATE + 2 * len(effect_of))
        bk.run_steps(tables.steps, start, stop, tables.pool, slot, saved, zero)
        bk.gaussian_part(
            tables.pairs, row[pg.N_PAIRS], effect_of, slot, local, q,
            matrix[_PRIOR], vector[_SLOPE], vector[_LINEAR], matrix[_PRECISION],
        )  # fmt: skip
        for r in range(q):
            vector[_B, r] = 0.0
        bk.gather(modes, tables.units, block, vectors[_B], zero)
        distance = np.inf
        for iteration in range(_MAX_ITERATIONS + 1):
            _expand(tables, block, slot, local, vector, matrix[_CURVATURE])
            if distance < 1e-10 or iteration == _MAX_ITERATIONS:
                break
            distance = _newton_step(tables, block, slot, q, vector, matrix, len(modes) > 0)
        bk.scatter(vectors[_B], zero, tables.units, block, np.int64(row[pg.SIZE]), modes)
        _write_site(columns, vector, matrix)
        bk.scatter(vectors[_OUT], zero, tables.units, block, np.int64(row[pg.SIZE]), out)
    keep((slots, vectors, matrices))


def _entry_point(version: str) -> Any:
    @numba.njit(cache=True, nogil=True, error_model="numpy")
    def find_sites(
        parameters: Array,
        offsets: Array,
        reals: Array,
        integers: Array,
        columns: Array,
        modes: Array,
        out: Array,
    ) -> None:
        """Fill ``out`` (unit, columns² + columns) from a program that has no sites yet.

        ``modes`` (unit, effect) holds starts, and gets the modes. If it is empty, all start at zero.
        """
        version  # noqa: B018 (makes the source hash part of numba's cache key)
        size = max(np.int64(integers[pg.N_EFFECTS]), np.int64(integers[pg.N_STATE])) + 1
        n_slots = np.int64(max(integers[pg.N_SLOTS], integers[pg.MAX_STEPS]))
        square = bk.scratch((_ROOT + 1) * size, size)
        _run(
            parameters, offsets, bk.unpack(reals, integers), np.int64(integers[pg.N_SHARED]),
            columns, bk.scratch(np.int64(2), n_slots), bk.scratch(np.int64(_OUT + 1), size * size),
            square.reshape((_ROOT + 1, size, size, square.shape[2])), modes, out,
        )  # fmt: skip

    return find_sites


find_sites = _entry_point(SOURCE_HASH)
