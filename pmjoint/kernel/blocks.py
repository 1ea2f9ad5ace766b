"""What the kernels do with one block of a program: fill its slots, and move its units' rows."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np

from pmjoint.kernel.densities import step_function
from pmjoint.kernel.lanes import WIDTH, Lanes, exp, floats, helper, lanes, view
from pmjoint.kernel.program import ONE, PARAMETERS, ZERO, Function, Record

Array = Any  # arrays of lanes have no Python type
allocating = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
signed = cast(Callable[[int], int], np.int64)
"""One type for counts. An unsigned table entry, or a literal, would compile a helper again."""


@helper
def load_parameters(parameters: Array, slot: Array) -> None:
    slot[ONE] = 1.0
    for p in range(len(parameters)):
        slot[PARAMETERS + p] = parameters[p]


@helper
def run_steps(steps: Array, data: Array, slot: Array, slopes: Array) -> None:
    """slot[target] += data f(slot[source]). ``slopes`` gets each f′, for ``reverse_steps``."""
    # Successive steps mostly add to one slot, which is quicker kept in a register than read back.
    rows, target, running = view(data), signed(ZERO), lanes(0.0)
    for s in range(len(steps)):
        step = steps[s]
        if step.target != target:
            target, running = signed(step.target), slot[step.target]
        value = slot[step.source]
        if step.function == Function.EXP:
            value = slopes[s] = exp(value)
        elif step.function != Function.IDENTITY:
            value, slopes[s] = step_function(step.function, value)
        running += rows[step.data_row] * value
        slot[step.target] = running


@helper
def reverse_steps(steps: Array, data: Array, d_slot: Array, slopes: Array) -> None:
    """d_slot[source] += data f′ d_slot[target], from the last step to the first."""
    rows = view(data)
    for s in range(len(steps) - 1, -1, -1):
        step = steps[s]
        if step.source == ONE:
            continue
        change = rows[step.data_row] * d_slot[step.target]
        if step.function != Function.IDENTITY:
            change *= slopes[s]
        d_slot[step.source] += change


@helper
def clear_own(header: Record, block: Record, slot: Array) -> None:
    """Zero the slots that are the block's own."""
    for i in range(header.n_shared_slots, block.end_slot):
        slot[i] = 0.0


@helper
def gather(source: Array, units: Array, target: Array) -> None:
    """Copy the rows ``units`` of ``source`` (unit, column) into the lanes of ``target`` (column)."""
    numbers = floats(target)
    for column in range(source.shape[1]):
        for lane in range(WIDTH):
            numbers[column, lane] = source[units[lane], column]


@helper
def scatter(source: Array, units: Array, n_units: int, target: Array) -> None:
    """The reverse of ``gather``, for the first ``n_units`` lanes."""
    numbers = floats(source)
    for column in range(target.shape[1]):
        for lane in range(n_units):
            target[units[lane], column] = numbers[column, lane]


@helper
def predictor(term: Record, columns: Array, slot: Array, state: Array) -> Lanes:
    """η = intercept + common + loadings · state."""
    eta = slot[term.intercept] + slot[term.common]
    for c in range(term.n_columns):
        eta += slot[term.first_loading + c] * state[columns[term.first_column + c]]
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
