"""The joint log density and its exact gradient, in one pass over the blocks of a program.

Each unit's effects are written ``b = mean + root @ e``, where the mean and root come from its
Gaussian part. Then ``e`` is either given (sampled effects) or summed over quadrature nodes.
"""

import math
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
    keep,
    lanes,
    log,
    maximum,
    total,
    view,
)

VALUE, GRADIENT, GIVEN, SHARES = range(4)
"""What to compute. With GIVEN, ``effects`` holds b itself and only the score is meaningful.
SHARES is VALUE, with each node's share of its unit's integral in ``out_effects``."""

# Rows of the scratch arrays: one entry per node, per effect or state column, and per pair of effects.
_DENSITY, _AFTER, _EVENT, _SHARE, _PRODUCT, _PULL = range(6)
_E, _B, _LINEAR, _CENTRE, _STATE, _SLOPE, _D_STATE, _D_B, _D_E, _D_LINEAR, _LOADING, _OUT = range(
    12
)
_PRIOR, _D_PRIOR, _PRECISION, _ROOT, _D_ROOT, _MIDDLE = range(6)
_LONGEST_RUN = 8  # of StudentT factors in one product, which must not overflow


@helper
def _node_entry(tables: bk.Tables, own: bool, first: int, n: int, column: int) -> Any:
    """A coordinate of a block's node n, or in the last column its log weight."""
    if own:
        return tables.pool[first + n * tables.nodes.shape[1] + column]
    return lanes(tables.nodes[first + n, column])


@helper
def _multiply_student(
    tables: bk.Tables, block: int, t: int, slot: Array, centre: Any, loading: Array, node: Array
) -> None:
    """Add the value of a STUDENT term, −a log(1 + b eta²), with one log for a run of them.

    A marker's visits share ``a``, so their factors are multiplied in the row ``_PRODUCT``.
    """
    terms, row = tables.terms, tables.blocks[block + 1]
    start, own, first = tables.blocks[block, pg.TERM_END], row[pg.OWN_NODES] > 0, row[pg.FIRST_NODE]
    marker, turn = terms[t, pg.FIRST_COLUMN], np.int64(t - start) % _LONGEST_RUN
    opens = turn == 0 or terms[t - 1, pg.FIRST_COLUMN] != marker
    last = turn == _LONGEST_RUN - 1 or t + 1 == row[pg.TERM_END]
    closes = last or terms[t + 1, pg.FIRST_COLUMN] != marker
    a, b = slot[terms[t, pg.TOTAL]], slot[terms[t, pg.AFTER]] * slot[terms[t, pg.EVENT]]
    for n in range(row[pg.N_NODES]):
        eta = centre
        for r in range(tables.nodes.shape[1] - 1):
            eta += loading[r] * _node_entry(tables, own, first, n, r)
        factor = 1.0 + b * eta * eta
        node[_PRODUCT, n] = factor if opens else factor * node[_PRODUCT, n]
        if closes:
            node[_DENSITY, n] -= a * log(node[_PRODUCT, n])


@helper
def _run_end(tables: bk.Tables, block: int, t: int) -> int:
    """One past the last term that follows term ``t``. Without nodes there is no pass to share."""
    end = t + 1
    if tables.blocks[block + 1, pg.N_NODES]:
        while end < tables.blocks[block + 1, pg.TERM_END] and tables.terms[end, pg.FOLLOWS]:
            end += 1
    return end


@helper
def _sum_terms(
    tables: bk.Tables,
    block: int,
    slot: Array,
    vector: Array,
    root: Array,
    node: Array,
    kept: Array,
    third: int,
) -> None:
    """Add every term's value at every node to ``node``, keeping what the gradient will need.

    The thirds of ``kept`` are a term's derivatives in its predictor, and a measurement's in a and b.
    With no gradient to follow, ``third`` is 0 and every term overwrites the first row.

    Each hazard in a run is a factor of its own, in the second third, times one function of the node.
    """
    terms, columns, nodes = tables.terms, tables.columns, tables.nodes
    start, first = tables.blocks[block, pg.TERM_END], tables.blocks[block + 1, pg.FIRST_NODE]
    count: Any = np.int64(tables.blocks[block + 1, pg.N_NODES])
    q = nodes.shape[1] - 1 if count else 0
    own = tables.blocks[block + 1, pg.OWN_NODES] > 0
    for t in range(np.int64(start), np.int64(tables.blocks[block + 1, pg.TERM_END])):
        if count and terms[t, pg.FOLLOWS]:
            continue
        centre = bk.predictor(terms, t, columns, slot, vector[_STATE])
        row = np.int64(t - start) if third else np.int64(0)
        for r in range(q):
            loading = lanes(0.0)
            for c in range(terms[t, pg.N_COLUMNS]):
                effect = tables.effect_of[columns[terms[t, pg.FIRST_COLUMN] + c]]
                if effect <= r:
                    loading += slot[terms[t, pg.LOADINGS] + c] * root[effect, r]
            vector[_LOADING, r] = loading
        if terms[t, pg.KIND] == pg.STUDENT and count and not third:
            _multiply_student(tables, block, np.int64(t), slot, centre, vector[_LOADING], node)
            continue
        weight, after = slot[terms[t, pg.TOTAL]], slot[terms[t, pg.AFTER]]
        event, end = slot[terms[t, pg.EVENT]], _run_end(tables, block, t)
        if end > t + 1:
            weight = after = event = centre = lanes(0.0)
            for u in range(t, end):
                factor = exp(bk.predictor(terms, u, columns, slot, vector[_STATE]))
                kept[third + u - start if third else np.int64(0), 0] = factor
                weight += slot[terms[u, pg.TOTAL]] * factor
                after += slot[terms[u, pg.AFTER]] * factor
                event += slot[terms[u, pg.EVENT]] * factor
        for n in range(max(count, 1)):
            eta = centre
            for r in range(q):
                eta += vector[_LOADING, r] * _node_entry(tables, own, first, n, r)
            if terms[t, pg.KIND] == pg.HAZARD:
                hazard = exp(eta)
                kept[row, n] = hazard
                node[_DENSITY, n] -= weight * hazard
                if terms[t, pg.AFTER] or end > t + 1:
                    node[_AFTER, n] += after * hazard
                if terms[t, pg.EVENT] or end > t + 1:
                    node[_EVENT, n] += event * hazard
            elif terms[t, pg.KIND] > pg.SITE:
                a, b = slot[terms[t, pg.TOTAL]], slot[terms[t, pg.AFTER]]
                value, slope, d_a, d_b, _ = term_function(terms[t, pg.KIND], eta, a, b)
                mask = slot[terms[t, pg.EVENT]]
                node[_DENSITY, n] += mask * value
                kept[row, n] = mask * slope
                kept[third + row, n] = mask * d_a
                kept[2 * third + row, n] = mask * d_b
            else:
                node[_DENSITY, n] += eta * (0.5 * eta - slot[terms[t, pg.TOTAL]])
                kept[row, n] = eta - slot[terms[t, pg.TOTAL]]


@helper
def _reverse_terms(
    tables: bk.Tables,
    block: int,
    slot: Array,
    adjoint: Array,
    vector: Array,
    matrix: Array,
    node: Array,
    kept: Array,
) -> None:
    """Pass the nodes' weights back to the slots, the state and the root."""
    terms, columns, nodes = tables.terms, tables.columns, tables.nodes
    start, first = tables.blocks[block, pg.TERM_END], tables.blocks[block + 1, pg.FIRST_NODE]
    count: Any = np.int64(tables.blocks[block + 1, pg.N_NODES])
    q = nodes.shape[1] - 1 if count else 0
    own = tables.blocks[block + 1, pg.OWN_NODES] > 0
    third = len(kept) // 3
    for t in range(np.int64(start), np.int64(tables.blocks[block + 1, pg.TERM_END])):
        if count and terms[t, pg.FOLLOWS]:
            continue
        hazard, end = terms[t, pg.KIND] == pg.HAZARD, _run_end(tables, block, t)
        if terms[t, pg.KIND] > pg.SITE:
            d_a, d_b = lanes(0.0), lanes(0.0)
            for n in range(max(count, 1)):
                d_a += node[_DENSITY, n] * kept[third + t - start, n]
                d_b += node[_DENSITY, n] * kept[2 * third + t - start, n]
            adjoint[terms[t, pg.TOTAL]] += d_a
            adjoint[terms[t, pg.AFTER]] += d_b
        scale, event = lanes(0.0 if hazard else 1.0), lanes(0.0)
        for u in range(t, end if hazard else t):
            factor = kept[third + u - start, 0] if end > t + 1 else lanes(1.0)
            scale -= slot[terms[u, pg.TOTAL]] * factor
            event += slot[terms[u, pg.EVENT]] * factor
        mean, at_exit = lanes(0.0), lanes(0.0)
        for n in range(max(count, 1)):
            part = kept[t - start, n] * node[_DENSITY, n]
            mean += part
            node[_PULL, n] = scale * part
        if hazard and (terms[t, pg.EVENT] or end > t + 1):
            for n in range(max(count, 1)):
                part = kept[t - start, n] * node[_SHARE, n]
                at_exit += part
                node[_PULL, n] += event * part
        for r in range(q):
            moment = lanes(0.0)
            for n in range(count):
                moment += node[_PULL, n] * _node_entry(tables, own, first, n, r)
            vector[_LOADING, r] = moment
        for u in range(t, end):
            d_eta = mean
            if hazard:
                factor = kept[third + u - start, 0] if end > t + 1 else lanes(1.0)
                adjoint[terms[u, pg.TOTAL]] -= factor * mean
                adjoint[terms[u, pg.EVENT]] += factor * at_exit
                d_eta = factor * (
                    slot[terms[u, pg.EVENT]] * at_exit - slot[terms[u, pg.TOTAL]] * mean
                )
            adjoint[terms[u, pg.BASE]] += d_eta
            adjoint[terms[u, pg.OFFSET]] += d_eta
            for c in range(terms[u, pg.N_COLUMNS]):
                column = columns[terms[u, pg.FIRST_COLUMN] + c]
                effect, loading = tables.effect_of[column], slot[terms[u, pg.LOADINGS] + c]
                vector[_D_STATE, column] += d_eta * loading
                change = d_eta * vector[_STATE, column]
                # The first term's loadings stand for the whole run's at the nodes.
                for r in range(effect, q if u == t else 0):
                    change += vector[_LOADING, r] * matrix[_ROOT, effect, r]
                    matrix[_D_ROOT, effect, r] += vector[_LOADING, r] * loading
                adjoint[terms[u, pg.LOADINGS] + c] += change


@helper
def _reverse_whitening(q: int, weight: Any, vector: Array, matrix: Array) -> None:
    """From the gradient in b and the root to that in e, the linear term and the precision."""
    root, d_root, middle = matrix[_ROOT], matrix[_D_ROOT], matrix[_MIDDLE]
    centre, d_e = vector[_CENTRE], vector[_D_E]
    bk.whiten(root, vector[_D_B], q, d_e)
    # The precision's gradient is -root @ middle @ root.T, by the derivative of a Cholesky factor.
    for a in range(q):
        for b in range(a, q):
            entry = d_e[a] * (vector[_E, b] + centre[b]) + (d_e[b] + weight * centre[b]) * centre[a]
            for k in range(a + 1):
                entry += root[k, a] * d_root[k, b]
            middle[a, b] = middle[b, a] = 0.5 * entry
        middle[a, a] += 0.5 * weight
        vector[_LOADING, a] = d_e[a] + weight * centre[a]
    bk.colour(root, vector[_LOADING], q, vector[_D_LINEAR])
    for a in range(q):
        bk.colour(root, middle[a], q, d_root[a])
        d_e[a] -= weight * vector[_E, a]
    for a in range(q):
        for b in range(a + 1):
            entry = lanes(0.0)
            for k in range(a, q):
                entry -= root[a, k] * d_root[k, b]
            middle[a, b] = middle[b, a] = entry
            matrix[_D_PRIOR, a, b] += entry


@helper
def _reverse_gaussian(
    tables: bk.Tables, block: int, slot: Array, adjoint: Array, local: int, vector: Array, d: Array
) -> None:
    """Pass the gradient back through ``gaussian_part``; ``d`` is that of the precision."""
    effect_of, pairs, d_linear = tables.effect_of, tables.pairs, vector[_D_LINEAR]
    state, weight = local + pg.STATE, slot[local + pg.WEIGHT]
    adjoint[local + pg.CONSTANT] = weight
    for s in range(len(effect_of)):
        adjoint[state + s] = vector[_D_STATE, s] + weight * vector[_SLOPE, s]
        adjoint[state + len(effect_of) + s] = weight * slot[state + s] + d_linear[effect_of[s]]
    for p in range(tables.blocks[block + 1, pg.N_PAIRS]):
        i, j = pairs[p, 0], pairs[p, 1]
        pull = 0.5 * weight * slot[state + i] + d_linear[effect_of[i]]
        adjoint[pairs[p, 2]] += d[effect_of[i], effect_of[j]] - pull * slot[state + j]
        adjoint[state + j] -= slot[pairs[p, 2]] * d_linear[effect_of[i]]


@helper
def _integrate(node: Array, count: int, score: bool) -> tuple[Any, Any, Any]:
    """The sum over nodes as (log scale, remainder), and the log probability of the scored span."""
    top = node[_DENSITY, 0]
    for n in range(1, count):
        top = maximum(node[_DENSITY, n], top)
    mass = lanes(0.0)
    for n in range(count):
        node[_SHARE, n] = exp(node[_DENSITY, n] - top)
        mass += node[_SHARE, n] * node[_EVENT, n]
    if not score:
        return top, mass, top
    before_top = node[_DENSITY, 0] + node[_AFTER, 0]
    for n in range(1, count):
        before_top = maximum(node[_DENSITY, n] + node[_AFTER, n], before_top)
    before = lanes(0.0)
    for n in range(count):
        before += exp(node[_DENSITY, n] + node[_AFTER, n] - before_top)
    # With one node the difference of the tops is known, and need not be found by cancellation.
    gap = top - before_top if count > 1 else -node[_AFTER, 0]
    return top, mass, gap + log(mass / before)


@body
def _run(
    mode: int,
    parameters: Array,
    effects: Array,
    offsets: Array,
    tables: bk.Tables,
    local: int,
    slots: Array,
    vectors: Array,
    matrices: Array,
    nodes: Array,
    kept_values: Array,
    saved_values: Array,
    gradient: Array,
    out: Array,
    out_effects: Array,
    out_offsets: Array,
) -> float:
    kept, saved = view(kept_values), view(saved_values[0])
    blocks, units, effect_of = tables.blocks, tables.units, tables.effect_of
    slot, adjoint = view(slots[0]), view(slots[1])
    vector, matrix, node = view(vectors), view(matrices), view(nodes)
    q, n_state, n_shared = matrix.shape[1] - 1, len(effect_of), np.int64(blocks[0, pg.STEP_END])
    first_offset = local + pg.STATE + 2 * n_state
    bk.load_parameters(parameters, q, slot, matrix[_PRIOR])
    bk.run_steps(tables.steps, np.int64(0), n_shared, tables.pool, slot, saved, np.int64(0))
    prior_constant = 0.0
    for r in range(q):
        prior_constant += math.log(parameters[len(parameters) - q * q + r * (q + 1)])
    density, weights = lanes(0.0), lanes(0.0)
    third = len(kept) // 3 if mode == GRADIENT else np.int64(0)

    for block in range(len(units)):
        row = blocks[block + 1]
        start, stop = np.int64(blocks[block, pg.STEP_END]), np.int64(row[pg.STEP_END])
        count, size, end = np.int64(row[pg.N_NODES]), np.int64(row[pg.SIZE]), row[pg.SLOT_END]
        own, first = row[pg.OWN_NODES] > 0, row[pg.FIRST_NODE]
        bk.clear(slot, local, end)
        bk.gather(offsets, units, block, slots[0], first_offset)
        bk.run_steps(tables.steps, start, stop, tables.pool, slot, saved, n_shared)
        value = prior_constant + bk.gaussian_part(
            tables.pairs, row[pg.N_PAIRS], effect_of, slot, local, q,
            matrix[_PRIOR], vector[_SLOPE], vector[_LINEAR], matrix[_PRECISION],
        )  # fmt: skip
        bk.factorise(matrix[_PRECISION], q, matrix[_ROOT])
        bk.whiten(matrix[_ROOT], vector[_LINEAR], q, vector[_CENTRE])
        if count == 0:
            bk.gather(effects, units, block, vectors[_E], np.int64(0))
            value -= 0.5 * q * math.log(2 * math.pi)
        volume = lanes(1.0)
        for r in range(q):
            e = lanes(0.0) if count else vector[_E, r]
            vector[_E, r], vector[_LOADING, r] = e, vector[_CENTRE, r] + e
            value += 0.5 * (vector[_CENTRE, r] * vector[_CENTRE, r] - e * e)
            volume *= matrix[_ROOT, r, r]
        bk.colour(matrix[_ROOT], vector[_LOADING], q, vector[_B])
        if mode == GIVEN:
            for r in range(q):
                vector[_B, r] = vector[_E, r]
        for s in range(n_state):
            vector[_STATE, s] = slot[local + pg.STATE + s] + vector[_B, effect_of[s]]

        for n in range(max(count, 1)):
            node[_DENSITY, n] = _node_entry(tables, own, first, n, q) if count else lanes(0.0)
            node[_AFTER, n], node[_EVENT, n] = lanes(0.0), slot[local + pg.CENSORED]
        _sum_terms(tables, block, slot, vector, matrix[_ROOT], node, kept, third)
        top, mass, score = _integrate(node, max(count, 1), mode != GRADIENT)
        value += top + log(mass * volume)
        weight = slot[local + pg.WEIGHT]
        density += weight * value
        weights += weight
        if mode != GRADIENT:
            vector[_OUT, 0], vector[_OUT, 1] = value, score
            bk.scatter(vectors[_OUT], np.int64(0), units, block, size, out)
            if mode == SHARES:
                for n in range(count):
                    node[_SHARE, n] *= node[_EVENT, n] / mass
                bk.scatter(nodes[_SHARE], np.int64(0), units, block, size, out_effects)
            elif count == 0:
                bk.scatter(vectors[_B], np.int64(0), units, block, size, out_effects)
            continue

        scale = weight / mass
        for n in range(max(count, 1)):
            node[_SHARE, n] *= scale
            node[_DENSITY, n] = node[_SHARE, n] * node[_EVENT, n]
        bk.clear(adjoint, local, end)
        for s in range(vector.shape[1]):
            vector[_D_STATE, s] = vector[_D_B, s] = 0.0
        for r in range(q):
            for c in range(q):
                matrix[_D_ROOT, r, c] = 0.0
        _reverse_terms(tables, block, slot, adjoint, vector, matrix, node, kept)
        for s in range(n_state):
            vector[_D_B, effect_of[s]] += vector[_D_STATE, s]
        _reverse_whitening(q, weight, vector, matrix)
        _reverse_gaussian(tables, block, slot, adjoint, local, vector, matrix[_MIDDLE])
        bk.reverse_steps(tables.steps, start, stop, tables.pool, adjoint, saved, n_shared)
        bk.scatter(slots[1], first_offset, units, block, size, out_offsets)
        if count == 0:
            bk.scatter(vectors[_D_E], np.int64(0), units, block, size, out_effects)

    if mode == GRADIENT:
        zero = np.int64(0)
        bk.reverse_steps(tables.steps, zero, n_shared, tables.pool, adjoint, saved, zero)
        _collect(parameters, total(weights), adjoint, matrix[_D_PRIOR], gradient)
    keep((slots, vectors, matrices, nodes, kept_values, saved_values))
    return total(density) + (
        _idle_effects(tables, effects, out_effects) if mode == GRADIENT else 0.0
    )


@helper
def _idle_effects(tables: bk.Tables, effects: Array, d_effects: Array) -> float:
    """A standard normal log density for rows of ``effects`` whose units are integrated instead.

    Nothing else reads those rows, but NUTS samples them with the rest.
    """
    density = 0.0
    for block in range(len(tables.units)):
        if not tables.blocks[block + 1, pg.OWN_NODES]:
            continue
        for lane in range(tables.blocks[block + 1, pg.SIZE]):
            unit = tables.units[block, lane]
            for r in range(effects.shape[1] if unit < len(effects) else 0):
                density -= 0.5 * (effects[unit, r] * effects[unit, r] + math.log(2 * math.pi))
                d_effects[unit, r] = -effects[unit, r]
    return density


@helper
def _collect(parameters: Array, weights: float, adjoint: Array, d_prior: Array, out: Array) -> None:
    """Sum the parameters' gradient over lanes, and carry the prior precision's to its factor."""
    q = len(d_prior) - 1
    factor = len(parameters) - q * q
    for p in range(len(parameters)):
        out[p] = total(adjoint[pg.PARAMETERS + p])
    for r in range(q):
        out[factor + r * (q + 1)] += weights / parameters[factor + r * (q + 1)]
        for c in range(r + 1):
            for k in range(r + 1):
                pull = total(d_prior[max(k, c), min(k, c)])
                out[factor + r * q + c] += 2 * parameters[factor + r * q + k] * pull


def _entry_point(version: str) -> Any:
    @numba.njit(cache=True, nogil=True, error_model="numpy")
    def evaluate(
        mode: int,
        parameters: Array,
        effects: Array,
        offsets: Array,
        reals: Array,
        integers: Array,
        gradient: Array,
        out: Array,
        out_effects: Array,
        out_offsets: Array,
    ) -> float:
        """The total log density of a program.

        ``parameters`` ends with the lower factor U of the effects' precision U'U, by rows.
        ``effects`` and ``offsets`` are (unit, column). GRADIENT fills ``gradient``, ``out_effects``
        and ``out_offsets`` with derivatives. Otherwise ``out`` (unit, 2) gets each unit's log
        density and score, and ``out_effects`` gets b.
        """
        version  # noqa: B018 (makes the source hash part of numba's cache key)
        q = np.int64(integers[pg.N_EFFECTS])
        n_nodes = np.int64(integers[pg.MAX_NODES])
        slots = bk.scratch(np.int64(2), np.int64(integers[pg.N_SLOTS]))
        vectors = bk.scratch(np.int64(_OUT + 1), max(q, np.int64(integers[pg.N_STATE])) + 2)
        square = bk.scratch((_MIDDLE + 1) * (q + 1), q + 1)
        matrices = square.reshape((_MIDDLE + 1, q + 1, q + 1, square.shape[2]))
        nodes = bk.scratch(np.int64(_PULL + 1), n_nodes)
        n_kept = 3 * np.int64(integers[pg.MAX_TERMS]) if mode == GRADIENT else np.int64(1)
        kept = bk.unset(n_kept, n_nodes)
        saved = bk.scratch(np.int64(1), np.int64(integers[pg.MAX_STEPS]))
        return _run(
            mode, parameters, effects, offsets, bk.unpack(reals, integers),
            np.int64(integers[pg.N_SHARED]), slots, vectors, matrices, nodes, kept, saved,
            gradient, out, out_effects, out_offsets,
        )  # fmt: skip

    return evaluate


evaluate = _entry_point(SOURCE_HASH)
