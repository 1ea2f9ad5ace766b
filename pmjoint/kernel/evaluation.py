"""The joint log density and its exact gradient, in one pass over the blocks of a program.

With the notation of ``gaussian.py``, and T for the sum of the terms, a unit's log density is

    G(x₀) + log |U| + log |R| + m'm / 2 + log ∫ N(e) exp(T(e)) × hazard at exit(e) de.

The integral is a sum over nodes, or for sampled effects its integrand at the given e.
"""

import math

import numba
from numba.core.dispatcher import Dispatcher

from pmjoint.kernel import blocks as bk
from pmjoint.kernel import gaussian as gs
from pmjoint.kernel import terms as tm
from pmjoint.kernel.blocks import Array, signed
from pmjoint.kernel.lanes import SOURCE_HASH, Lanes, body, helper, keep, lanes, log, total, view
from pmjoint.kernel.nodes import Rule
from pmjoint.kernel.program import PARAMETERS, Tables, unpack

# The modes of ``evaluate``. They are plain integers, since it has one compiled signature.
VALUE = 0
GRADIENT = 1
GIVEN = 2
"""Like VALUE, but ``effects`` holds b itself, and only the score is meaningful."""
SHARES = 3
"""Like VALUE, with each node's share of its unit's integral in ``out_effects``."""


@helper
def _place_effects(
    tables: Tables,
    slot: Array,
    q: int,
    is_given: bool,
    gaussian: gs.Gaussian,
    effects: gs.Effects,
    value: Lanes,
) -> tuple[Lanes, Lanes]:
    """Fill ``effects`` from its e. Returns ``value`` + (m'm − e'e) / 2, and |R|."""
    root, centre, e, white, b, state = effects
    gs.factorise(gaussian.precision, q, root)
    gs.whiten(root, gaussian.shift, q, centre)
    volume = lanes(1.0)
    for r in range(q):
        white[r] = centre[r] + e[r]
        value += 0.5 * (centre[r] * centre[r] - e[r] * e[r])
        volume *= root[r, r]
    gs.colour(root, white, q, b)
    if is_given:
        for r in range(q):
            b[r] = e[r]
    for s in range(len(tables.effect_of)):
        state[s] = slot[tables.header.first_state_slot + s] + b[tables.effect_of[s]]
    return value, volume


@helper
def _clear_adjoints(q: int, adjoints: gs.Adjoints) -> None:
    """Zero those that a block adds to."""
    for s in range(len(adjoints.d_state)):
        adjoints.d_state[s] = adjoints.d_b[s] = 0.0
    for r in range(q):
        for c in range(q):
            adjoints.d_root[r, c] = 0.0


@helper
def _idle_effects(tables: Tables, effects: Array, d_effects: Array) -> float:
    """A standard normal log density for rows of ``effects`` whose units are integrated instead.

    Nothing else reads those rows, but NUTS samples them with the rest.
    """
    density = 0.0
    for index in range(len(tables.blocks)):
        block = tables.blocks[index]
        if not block.own_nodes:
            continue
        for lane in range(block.n_units):
            unit = tables.units[index, lane]
            if unit >= len(effects):
                continue
            for r in range(effects.shape[1]):
                density -= 0.5 * (effects[unit, r] * effects[unit, r] + math.log(2 * math.pi))
                d_effects[unit, r] = -effects[unit, r]
    return density


@body
def _run(
    mode: int,
    parameters: Array,
    given_effects: Array,
    offsets: Array,
    tables: Tables,
    gradient: Array,
    out: Array,
    out_effects: Array,
    out_offsets: Array,
) -> float:
    header, effect_of = tables.header, tables.effect_of
    q = signed(header.n_effects)

    # Working memory: a few allocations, whose rows are then named.
    slots = bk.scratch(signed(2), signed(header.max_slots))
    slot, d_slot = view(slots[0]), view(slots[1])
    offset_slot, d_offset_slot = (
        slot[header.first_offset_slot :],
        d_slot[header.first_offset_slot :],
    )
    step_slopes = bk.unset(signed(2), signed(max(header.n_shared_steps, header.max_steps)))
    shared_slopes, block_slopes = view(step_slopes[0]), view(step_slopes[1])
    vectors = bk.scratch(signed(16), max(q, len(effect_of)) + 2)
    matrices = bk.scratch(8 * (q + 1), q + 1)
    v, m = view(vectors), view(matrices.reshape((8, q + 1, q + 1, matrices.shape[2])))
    gaussian = gs.Gaussian(prior=m[0], precision=m[1], slope=v[0], shift=v[1])
    effects = gs.Effects(root=m[2], centre=v[2], e=v[3], white=v[4], b=v[5], state=v[6])
    adjoints = gs.Adjoints(
        d_state=v[7], d_b=v[8], d_white=v[9], d_e=v[10], d_centre=v[11], d_shift=v[12],
        d_root=m[3], middle=m[4], half=m[5], d_precision=m[6], d_prior=m[7],
    )  # fmt: skip
    direction, d_direction, report = v[13], v[14], v[15]
    node_rows = bk.scratch(signed(5), signed(header.max_nodes))
    w = view(node_rows)
    # A rule may have thousands of nodes, so the last five reuse rows that are finished with.
    nodes = tm.Nodes(
        density=w[0], after=w[1], event=w[2], relative=w[3], product=w[4],
        power=w[3], share=w[3], d_density=w[0], d_event=w[3], d_line=w[4],
    )  # fmt: skip
    n_kept = signed(header.max_terms) if mode == GRADIENT else signed(0)
    term_slopes = bk.unset(3 * n_kept, signed(header.max_nodes))
    factors = bk.unset(signed(1), n_kept)
    k = view(term_slopes.reshape((3, n_kept, term_slopes.shape[1], term_slopes.shape[2])))
    kept = tm.Kept(slope=k[0], slope_a=k[1], slope_b=k[2], factor=view(factors[0]))

    shared_steps = tables.steps[: header.n_shared_steps]
    bk.load_parameters(parameters, slot)
    bk.run_steps(shared_steps, tables.data, slot, shared_slopes)
    gs.load_prior(parameters, q, gaussian.prior)
    log_determinant = 0.0  # log |U|
    for r in range(q):
        log_determinant += math.log(parameters[len(parameters) - q * q + r * (q + 1)])
    density, weights = lanes(0.0), lanes(0.0)

    for index in range(len(tables.blocks)):
        block, units = tables.blocks[index], tables.units[index]
        steps = tables.steps[block.first_step : block.end_step]
        terms = tables.terms[block.first_term : block.end_term]
        is_integrated = block.n_nodes > 0
        rule = Rule(
            is_integrated=is_integrated,
            n_nodes=max(signed(block.n_nodes), 1),
            n_coordinates=q if is_integrated else signed(0),
            is_own=block.own_nodes > 0,
            first=signed(block.first_node),
            bounds=tables.bounds[block.first_bound : block.first_bound + block.n_lines + 1],
            rules=tables.rules,
            data=tables.data,
        )

        # Forward: slots, the Gaussian part, the effects, the terms, the integral.
        bk.clear_own(header, block, slot)
        bk.gather(offsets, units, offset_slot)
        bk.run_steps(steps, tables.data, slot, block_slopes)
        value = log_determinant + gs.gaussian_part(tables, block, slot, q, gaussian)
        if is_integrated:
            for r in range(q):
                effects.e[r] = 0.0
        else:
            bk.gather(given_effects, units, effects.e)
            value -= 0.5 * q * math.log(2 * math.pi)
        value, volume = _place_effects(tables, slot, q, mode == GIVEN, gaussian, effects, value)
        tm.add_terms(tables, terms, rule, slot, effects, direction, nodes, kept)
        top, mass = tm.integrate(nodes, rule.n_nodes)
        value += top + log(mass * volume)
        weight = slot[header.weight_slot]
        density += weight * value
        weights += weight

        if mode != GRADIENT:
            report[0], report[1] = value, tm.score(nodes, rule.n_nodes, top, mass)
            bk.scatter(report, units, block.n_units, out)
            if mode == SHARES:
                for n in range(block.n_nodes):
                    nodes.share[n] = nodes.relative[n] * (nodes.event[n] / mass)
                bk.scatter(nodes.share, units, block.n_units, out_effects)
            elif not is_integrated:
                bk.scatter(effects.b, units, block.n_units, out_effects)
            continue

        # Backward: the same stages in reverse.
        bk.clear_own(header, block, d_slot)
        _clear_adjoints(q, adjoints)
        tm.reverse_integral(nodes, rule.n_nodes, weight / mass)
        tm.reverse_terms(
            tables, terms, rule, slot, effects, nodes, kept, d_direction, adjoints, d_slot
        )
        for s in range(len(effect_of)):  # x = x₀ + Z b
            adjoints.d_b[effect_of[s]] += adjoints.d_state[s]
        gs.reverse_whitening(q, weight, effects, adjoints)
        gs.reverse_gaussian(tables, block, slot, gaussian.slope, adjoints, d_slot)
        bk.reverse_steps(steps, tables.data, d_slot, block_slopes)
        bk.scatter(d_offset_slot, units, block.n_units, out_offsets)
        if not is_integrated:
            bk.scatter(adjoints.d_e, units, block.n_units, out_effects)

    result = total(density)
    if mode == GRADIENT:
        bk.reverse_steps(shared_steps, tables.data, d_slot, shared_slopes)
        for p in range(len(parameters)):
            gradient[p] = total(d_slot[PARAMETERS + p])
        gs.reverse_prior(parameters, q, total(weights), adjoints.d_prior, gradient)
        result += _idle_effects(tables, given_effects, out_effects)
    keep((slots, step_slopes, vectors, matrices, node_rows, term_slopes, factors))
    return result


def _entry_point(version: str) -> Dispatcher:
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
        tables = unpack(reals, integers)
        return _run(
            mode, parameters, effects, offsets, tables, gradient, out, out_effects, out_offsets
        )

    return evaluate


evaluate = _entry_point(SOURCE_HASH)
