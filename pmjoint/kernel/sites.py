"""Gaussian stand-ins for the terms of each unit, taken at the mode of its effects.

A *site* joins the Gaussian part, so that the whitening allows for the outcome too, and is divided
out again by site terms. It moves the nodes and never the density, so any site is exact.
"""

from typing import NamedTuple

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher

from pmjoint.kernel import blocks as bk
from pmjoint.kernel import gaussian as gs
from pmjoint.kernel.blocks import Array, signed
from pmjoint.kernel.densities import measurement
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
from pmjoint.kernel.program import ZERO, Kind, Tables, unpack

_MAX_ITERATIONS = 60
_SETTLED = 1e-3  # squared distance from a mode, in SDs, at which a search from a start ends
_LARGEST_MOVE = 2.0  # of any predictor in one Newton step, since an exponential overshoots


class Expansion(NamedTuple):
    """The sum of the terms to second order, around the effects ``b``."""

    b: Array
    state: Array
    slope: Array  # in the state
    curvature: Array  # in the state; only the part that is never negative


class System(NamedTuple):
    """Room to solve ``matrix @ solution = vector``."""

    matrix: Array  # its lower triangle becomes its Cholesky factor L
    vector: Array
    root: Array  # L⁻ᵀ
    white: Array  # L⁻¹ vector
    solution: Array


@helper
def _expand(tables: Tables, terms: Array, slot: Array, expansion: Expansion) -> None:
    """Fill the rest of ``expansion`` from its b."""
    header, columns, effect_of = tables.header, tables.columns, tables.effect_of
    b, state, slope, curvature = expansion
    for s in range(len(effect_of)):
        state[s] = slot[header.first_state_slot + s] + b[effect_of[s]]
        slope[s] = 0.0
        for c in range(len(effect_of)):
            curvature[s, c] = 0.0
    at_exit = slot[header.censored_slot]
    for t in range(len(terms)):
        if terms[t].event != ZERO:
            at_exit += slot[terms[t].event] * exp(bk.predictor(terms[t], columns, slot, state))
    for t in range(len(terms)):
        term = terms[t]
        eta = bk.predictor(term, columns, slot, state)
        if term.kind == Kind.HAZARD:  # −total e^η + log(at_exit), without the log's curvature
            hazard = exp(eta)
            bend = slot[term.total] * hazard
            d_eta = slot[term.event] * hazard / at_exit - bend
        else:
            found = measurement(term.kind, eta, slot[term.a], slot[term.b])
            d_eta, bend = slot[term.mask] * found.slope, slot[term.mask] * found.bend
        # With λ the loadings, slope += d_eta λ and curvature += bend λ λ'.
        first, loadings = term.first_column, term.first_loading
        for i in range(term.n_columns):
            slope[columns[first + i]] += d_eta * slot[loadings + i]
            scaled = bend * slot[loadings + i]
            for j in range(term.n_columns):
                curvature[columns[first + i], columns[first + j]] += scaled * slot[loadings + j]


@helper
def _newton_step(
    tables: Tables,
    terms: Array,
    slot: Array,
    gaussian: gs.Gaussian,
    expansion: Expansion,
    system: System,
    apart: bool,
) -> float:
    """Move b toward its mode, and return the block's squared distance from it in SDs.

    With ``apart``, no lane's path depends on the others, which matters when it has several modes.
    """
    effect_of, q = tables.effect_of, signed(tables.header.n_effects)
    matrix, vector, root, white, step = system
    # (P + Z' curvature Z) step = h − P b + Z' slope
    for r in range(q):
        vector[r] = gaussian.shift[r]
        for c in range(q):
            matrix[r, c] = gaussian.precision[r, c]
            vector[r] -= matrix[r, c] * expansion.b[c]
    for s in range(len(effect_of)):
        vector[effect_of[s]] += expansion.slope[s]
        for c in range(len(effect_of)):
            matrix[effect_of[s], effect_of[c]] += expansion.curvature[s, c]
    gs.factorise(matrix, q, root)
    gs.whiten(root, vector, q, white)
    gs.colour(root, white, q, step)
    largest = lanes(_LARGEST_MOVE**2)
    for t in range(len(terms)):
        term = terms[t]
        move = lanes(0.0)
        for c in range(term.n_columns):
            effect = effect_of[tables.columns[term.first_column + c]]
            move += slot[term.first_loading + c] * step[effect]
        if apart and term.kind == Kind.HAZARD:  # it may be there only for other lanes
            move = if_positive(slot[term.total] + slot[term.event], move, 0.0)
        largest = maximum(move * move, largest)
    distance, damping = lanes(0.0), _LARGEST_MOVE / sqrt(largest)
    for r in range(q):
        distance += white[r] * white[r]
    if apart:
        damping = if_positive(distance - _SETTLED, damping, 0.0)
        distance = if_positive(distance - _SETTLED, distance, 0.0)
    for r in range(q):
        expansion.b[r] += damping * step[r]
    return total(distance)


@helper
def _write_site(columns: Array, expansion: Expansion, system: System, site: Array) -> None:
    """Over ``columns``, the expansion is pull'L'x − x'L L'x / 2. ``site`` gets L by rows, then pull."""
    size, matrix, vector = len(columns), system.matrix, system.vector
    for r in range(size):
        for c in range(size):
            matrix[r, c] = expansion.curvature[columns[r], columns[c]]
        # A faint ridge, since hazards that are constant in time bend in fewer directions.
        matrix[r, r] += 1e-12 * matrix[r, r] + 1e-200
        vector[r] = expansion.slope[columns[r]]
        for c in range(size):
            vector[r] += matrix[r, c] * expansion.state[columns[c]]
    gs.factorise(matrix, size, system.root)
    gs.whiten(system.root, vector, size, system.white)
    for r in range(size):
        for c in range(size):
            site[r * size + c] = matrix[r, c] if c <= r else lanes(0.0)
        site[size * size + r] = system.white[r]


@body
def _run(
    parameters: Array, offsets: Array, tables: Tables, columns: Array, modes: Array, out: Array
) -> None:
    header = tables.header
    q = signed(header.n_effects)

    # Working memory: a few allocations, whose rows are then named.
    n_slots = max(header.max_slots, header.n_shared_steps, header.max_steps)
    slots = bk.scratch(signed(2), signed(n_slots))
    slot, step_slopes = view(slots[0]), view(slots[1])
    offset_slot = slot[header.first_offset_slot :]
    size = max(q, len(tables.effect_of)) + 1
    vectors = bk.scratch(signed(9), size * size)
    matrices = bk.scratch(5 * size, size)
    v, m = view(vectors), view(matrices.reshape((5, size, size, matrices.shape[2])))
    gaussian = gs.Gaussian(prior=m[0], precision=m[1], slope=v[0], shift=v[1])
    expansion = Expansion(b=v[2], state=v[3], slope=v[4], curvature=m[2])
    system = System(matrix=m[3], root=m[4], vector=v[5], white=v[6], solution=v[7])
    site = v[8]

    bk.load_parameters(parameters, slot)
    bk.run_steps(tables.steps[: header.n_shared_steps], tables.data, slot, step_slopes)
    gs.load_prior(parameters, q, gaussian.prior)
    for index in range(len(tables.blocks)):
        block, units = tables.blocks[index], tables.units[index]
        steps = tables.steps[block.first_step : block.end_step]
        terms = tables.terms[block.first_term : block.end_term]
        bk.clear_own(header, block, slot)
        bk.gather(offsets, units, offset_slot)
        bk.run_steps(steps, tables.data, slot, step_slopes)
        gs.gaussian_part(tables, block, slot, q, gaussian)
        for r in range(q):
            expansion.b[r] = 0.0
        bk.gather(modes, units, expansion.b)
        distance = np.inf
        for iteration in range(_MAX_ITERATIONS + 1):
            _expand(tables, terms, slot, expansion)
            if distance < 1e-10 or iteration == _MAX_ITERATIONS:
                break
            distance = _newton_step(
                tables, terms, slot, gaussian, expansion, system, len(modes) > 0
            )
        bk.scatter(expansion.b, units, block.n_units, modes)
        _write_site(columns, expansion, system, site)
        bk.scatter(site, units, block.n_units, out)
    keep((slots, vectors, matrices))


def _entry_point(version: str) -> Dispatcher:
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
        _run(parameters, offsets, unpack(reals, integers), columns, modes, out)

    return find_sites


find_sites = _entry_point(SOURCE_HASH)
