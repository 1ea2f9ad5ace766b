"""What the kernels do with one block of a program: run its steps and solve its Gaussian part."""

from typing import Any, NamedTuple

import numba
import numpy as np

from pmjoint.kernel import program as pg
from pmjoint.kernel.densities import step_function
from pmjoint.kernel.lanes import WIDTH, exp, helper, lanes, sqrt, view

Array = Any  # arrays of lanes have no Python type
allocating = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)


class Tables(NamedTuple):
    steps: Array
    terms: Array
    blocks: Array
    pairs: Array
    columns: Array
    units: Array
    effect_of: Array
    pool: Array
    nodes: Array


@allocating
def _table(integers: Array, which: int) -> Array:
    start = np.int64(integers[pg.TABLES + 2 * which])
    return integers[start : start + np.int64(integers[pg.TABLES + 2 * which + 1])]


@allocating
def unpack(reals: Array, integers: Array) -> Tables:
    split = np.int64(integers[pg.N_POOL]) * WIDTH
    return Tables(
        _table(integers, pg.STEPS).reshape((-1, pg.FUNCTION + 1)),
        _table(integers, pg.TERMS).reshape((-1, pg.FOLLOWS + 1)),
        _table(integers, pg.BLOCKS).reshape((-1, pg.SIZE + 1)),
        _table(integers, pg.PAIRS).reshape((-1, 3)),
        _table(integers, pg.COLUMNS),
        _table(integers, pg.UNITS).reshape((-1, WIDTH)),
        _table(integers, pg.EFFECT_OF),
        view(reals[:split].reshape((-1, WIDTH))),
        reals[split:].reshape((-1, np.int64(integers[pg.N_EFFECTS]) + 1)),
    )


@helper
def load_parameters(parameters: Array, q: int, slot: Array, prior: Array) -> None:
    """Fill the parameter slots, and the effects' prior precision from its lower factor."""
    slot[pg.ONE] = 1.0
    for p in range(len(parameters)):
        slot[pg.PARAMETERS + p] = parameters[p]
    factor = len(parameters) - q * q
    for r in range(q):
        for c in range(q):
            entry = 0.0
            for k in range(max(r, c), q):
                entry += parameters[factor + k * q + r] * parameters[factor + k * q + c]
            prior[r, c] = entry


@helper
def run_steps(
    steps: Array, start: int, stop: int, pool: Array, slot: Array, saved: Array, first: int
) -> None:
    for s in range(start, stop):
        source = slot[steps[s, pg.SOURCE]]
        if steps[s, pg.FUNCTION] == pg.EXP:
            source = saved[first + s - start] = exp(source)
        elif steps[s, pg.FUNCTION]:
            source, saved[first + s - start] = step_function(steps[s, pg.FUNCTION], source)
        slot[steps[s, pg.TARGET]] += pool[steps[s, pg.DATA]] * source


@helper
def reverse_steps(
    steps: Array, start: int, stop: int, pool: Array, adjoint: Array, saved: Array, first: int
) -> None:
    for s in range(stop - 1, start - 1, -1):
        change = pool[steps[s, pg.DATA]] * adjoint[steps[s, pg.TARGET]]
        if steps[s, pg.FUNCTION]:
            change *= saved[first + s - start]
        adjoint[steps[s, pg.SOURCE]] += change


@helper
def clear(array: Array, start: int, stop: int) -> None:
    for i in range(start, stop):
        array[i] = 0.0


@helper
def gather(source: Array, units: Array, block: int, target: Array, first: int) -> None:
    """Copy a block's rows of ``source`` (unit, column) into rows of ``target`` (row, lane)."""
    for column in range(source.shape[1]):
        for lane in range(WIDTH):
            target[first + column, lane] = source[units[block, lane], column]


@helper
def scatter(source: Array, first: int, units: Array, block: int, size: int, target: Array) -> None:
    for column in range(target.shape[1]):
        for lane in range(size):
            target[units[block, lane], column] = source[first + column, lane]


@helper
def gaussian_part(
    pairs: Array,
    n_pairs: int,
    effect_of: Array,
    slot: Array,
    local: int,
    q: int,
    prior: Array,
    slope: Array,
    linear: Array,
    precision: Array,
) -> Any:
    """The Gaussian log density at zero effects. Fills its ``linear`` term and ``precision``.

    ``slope`` gets its gradient in the state. Row q of ``linear`` and ``precision`` collects the
    columns that have no effect, which spares the loops a branch.
    """
    state, n_state = local + pg.STATE, len(effect_of)
    for r in range(q + 1):
        linear[r] = 0.0
        for c in range(q + 1):
            precision[r, c] = prior[r, c]
    for s in range(n_state):
        slope[s] = slot[state + n_state + s]
    for p in range(n_pairs):
        i, j, entry = pairs[p, 0], pairs[p, 1], slot[pairs[p, 2]]
        slope[i] -= entry * slot[state + j]
        precision[effect_of[i], effect_of[j]] += entry
    value = slot[local + pg.CONSTANT]
    for s in range(n_state):
        value += 0.5 * (slope[s] + slot[state + n_state + s]) * slot[state + s]
        linear[effect_of[s]] += slope[s]
    return value


@helper
def factorise(matrix: Array, q: int, root: Array) -> None:
    """Overwrite the lower triangle of ``matrix`` with its Cholesky factor L; ``root`` gets L⁻ᵀ."""
    for c in range(q):
        for r in range(c, q):
            entry = matrix[r, c]
            for k in range(c):
                entry -= matrix[r, k] * matrix[c, k]
            if r == c:
                matrix[c, c] = sqrt(entry)
                root[c, c] = 1.0 / matrix[c, c]
            else:
                matrix[r, c] = entry * root[c, c]
        for r in range(c):
            entry = lanes(0.0)
            for k in range(r, c):
                entry -= root[r, k] * matrix[c, k]
            root[r, c] = entry * root[c, c]


@helper
def whiten(root: Array, vector: Array, q: int, result: Array) -> None:
    """``result = root.T @ vector``."""
    for c in range(q):
        entry = lanes(0.0)
        for r in range(c + 1):
            entry += root[r, c] * vector[r]
        result[c] = entry


@helper
def colour(root: Array, vector: Array, q: int, result: Array) -> None:
    """``result = root @ vector``."""
    for r in range(q):
        entry = lanes(0.0)
        for c in range(r, q):
            entry += root[r, c] * vector[c]
        result[r] = entry


@helper
def predictor(terms: Array, t: int, columns: Array, slot: Array, state: Array) -> Any:
    eta = slot[terms[t, pg.BASE]] + slot[terms[t, pg.OFFSET]]
    for c in range(terms[t, pg.N_COLUMNS]):
        eta += slot[terms[t, pg.LOADINGS] + c] * state[columns[terms[t, pg.FIRST_COLUMN] + c]]
    return eta


@allocating
def scratch(rows: int, columns: int) -> Array:
    """Zeros of shape (rows, columns, WIDTH) that start on a cache line."""
    return _aligned(np.zeros(rows * columns * WIDTH + 8), rows, columns)


@allocating
def unset(rows: int, columns: int) -> Array:
    """Like ``scratch``, for a large array that is written before it is read."""
    return _aligned(np.empty(rows * columns * WIDTH + 8), rows, columns)


@allocating
def _aligned(buffer: Array, rows: int, columns: int) -> Array:
    size = rows * columns * WIDTH
    start = (8 - np.int64(buffer.ctypes.data) // 8 % 8) % 8
    return buffer[start : start + size].reshape((rows, columns, WIDTH))
