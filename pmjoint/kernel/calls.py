"""Run the kernels on a program from Python, with its parts side by side."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np

from pmjoint.kernel import evaluation
from pmjoint.kernel.program import Part, Program, read
from pmjoint.kernel.sites import find_sites
from pmjoint.parallel import each, n_cores

DENSITY, SCORE = 0, 1
NONE = np.empty((0, 0))
_SERIAL_EVALUATIONS = 20_000  # units × points, below which starting threads would not pay


class Pointwise(NamedTuple):
    density: np.ndarray
    score: np.ndarray
    effects: np.ndarray


def _c(array: np.ndarray) -> np.ndarray:
    # One array layout, so one compiled version of the kernel.
    return (
        np.ascontiguousarray(array, float)
        if array.flags.writeable
        else np.array(array, float, order="C")
    )


def _each_part[Result](function: Callable[[Part], Result], program: Program) -> list[Result]:
    """A lone part is called directly, since a small one takes only microseconds."""
    return [function(program[0])] if len(program) == 1 else each(function, program)


def pointwise(
    program: Program,
    count: int,
    parameters: np.ndarray,
    effects: np.ndarray = NONE,
    offsets: np.ndarray = NONE,
    mode: int = evaluation.VALUE,
) -> Pointwise:
    """Each unit's log density and score. Sampled units take ``effects`` (e), and give back b."""
    out, drawn = np.empty((count, 2)), np.empty(effects.shape)
    parameters, effects, offsets = _c(parameters), _c(effects), _c(offsets)

    def fill(part: Part) -> None:
        at, buffers = part
        inputs = parameters, effects[at], offsets[at]
        evaluation.evaluate(mode, *inputs, *buffers, np.empty(0), out[at], drawn[at], NONE)

    _each_part(fill, program)
    return Pointwise(out[:, DENSITY], out[:, SCORE], drawn)


def node_shares(program: Program, parameters: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """(unit, node): each node's share of its unit's integral."""
    found = []
    for at, buffers in program:
        shares = np.empty((at.stop - at.start, read(buffers).header.max_nodes))
        inputs = _c(parameters), NONE, _c(offsets[at])
        evaluation.evaluate(evaluation.SHARES, *inputs, *buffers, np.empty(0), NONE, shares, NONE)
        found.append(shares)
    most = max(shares.shape[1] for shares in found)
    return np.vstack([np.pad(shares, [(0, 0), (0, most - shares.shape[1])]) for shares in found])


def gradient(
    program: Program, parameters: np.ndarray, effects: np.ndarray = NONE, offsets: np.ndarray = NONE
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """The total log density, and its gradient in each input."""
    parameters, effects, offsets = _c(parameters), _c(effects), _c(offsets)
    d_effects, d_offsets = np.empty(effects.shape), np.empty(offsets.shape)

    def differentiate(part: Part) -> tuple[float, np.ndarray]:
        (at, buffers), slopes = part, np.empty(parameters.shape)
        inputs, outputs = (parameters, effects[at], offsets[at]), (d_effects[at], d_offsets[at])
        density = evaluation.evaluate(
            evaluation.GRADIENT, *inputs, *buffers, slopes, NONE, *outputs
        )
        return density, slopes

    densities, slopes = zip(*_each_part(differentiate, program), strict=True)
    return sum(densities), sum(slopes[1:], slopes[0]), d_effects, d_offsets


def at_points(
    program: Program, points: np.ndarray, offsets: np.ndarray = NONE, column: int = DENSITY
) -> np.ndarray:
    """(point, unit), with the effects integrated out."""
    count, points, offsets = program[-1].units.stop, _c(points), _c(offsets)
    values = np.empty((len(points), count))

    def fill(task: tuple[Part, np.ndarray]) -> None:
        (at, buffers), rows = task
        out = np.empty((at.stop - at.start, 2))
        for row in rows:
            inputs = points[row], NONE, offsets[at]
            evaluation.evaluate(evaluation.VALUE, *inputs, *buffers, np.empty(0), out, NONE, NONE)
            values[row, at] = out[:, column]

    n_batches = 1 if values.size < _SERIAL_EVALUATIONS else -(-n_cores() // len(program))
    each(fill, product(program, np.array_split(np.arange(len(points)), n_batches)))
    return values


def sites_at(
    program: Program,
    parameters: np.ndarray,
    offsets: np.ndarray,
    columns: np.ndarray,
    modes: np.ndarray,
) -> np.ndarray:
    """(unit, entry), as ``find_sites`` gives them."""
    out = np.empty((program[-1].units.stop, len(columns) * (len(columns) + 1)))
    parameters, offsets = _c(parameters), _c(offsets)

    def fill(part: Part) -> None:
        at, buffers = part
        find_sites(parameters, offsets[at], *buffers, columns, modes[at], out[at])

    _each_part(fill, program)
    return out
