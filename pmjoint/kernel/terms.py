"""A block's terms at each node, their sum over the nodes, and the gradient back through both.

At the node e, a term's predictor is η = η₀ + u'e. Here η₀ is its predictor at the state of
``Effects``, and u = R'Z'λ is its *direction*, where λ holds its loadings. Sampled effects are in
that state already, so they count as one node with no coordinates.

The hazards of a *run* have the same direction. Each is therefore its *factor* exp(η₀) times the one
function exp(u'e), and they share a pass over the nodes.
"""

import math
from typing import NamedTuple

from pmjoint.kernel.blocks import Array, predictor, signed
from pmjoint.kernel.densities import measurement
from pmjoint.kernel.gaussian import Adjoints, Effects
from pmjoint.kernel.lanes import Lanes, exp, helper, lanes, log, maximum, minimum
from pmjoint.kernel.lanes import total as lane_sum
from pmjoint.kernel.nodes import Rule, at_node, coordinate, exponentiate, reverse_nodes
from pmjoint.kernel.program import ZERO, Kind, Tables

_LONGEST_PRODUCT, _LARGEST_ODDS = 8, 1e35  # so that a product does not overflow
_LARGEST_LOG_ODDS = math.log(_LARGEST_ODDS)


class Nodes(NamedTuple):
    """One value for each node. The integral is Σ exp(density) × event."""

    density: Array  # the log weight, plus the terms
    after: Array  # the part of the cumulative hazard that is scored
    event: Array  # the hazard at exit, or 1 if there is no event
    relative: Array  # exp(density − the largest density)
    product: Array  # of visits' factors whose log is yet to be taken
    power: Array  # the current term's exp(η)
    share: Array  # of the integral
    d_density: Array
    d_event: Array
    d_line: Array  # the current term's d_η, summed over each line


class Kept(NamedTuple):
    """What ``add_terms`` keeps for ``reverse_terms``. With no gradient to follow, it is empty."""

    slope: Array  # (term, node): a term's derivative in η; for a hazard, that of exp(η)
    slope_a: Array  # (term, node): a measurement's derivative in a
    slope_b: Array
    factor: Array  # (term): a hazard's factor in its run


@helper
def _run_end(terms: Array, t: int, is_integrated: bool) -> int:
    """One past the last term that follows term ``t``. Without nodes there is no pass to share."""
    end = t + 1
    while is_integrated and end < len(terms) and terms[end].follows:
        end += 1
    return end


@helper
def _product_ends(terms: Array, t: int) -> tuple[bool, bool]:
    """Whether a term is the first, and the last, in a product over one marker's visits."""
    marker, turn = terms[t].first_column, t % _LONGEST_PRODUCT
    opens = turn == 0 or terms[t - 1].first_column != marker
    is_full = turn == _LONGEST_PRODUCT - 1 or t + 1 == len(terms)
    return opens, is_full or terms[t + 1].first_column != marker


@helper
def add_terms(
    tables: Tables,
    terms: Array,
    rule: Rule,
    slot: Array,
    effects: Effects,
    direction: Array,
    nodes: Nodes,
    kept: Kept,
) -> None:
    """Fill ``density``, ``after`` and ``event`` at every node, from a block's ``terms``."""
    columns, state, density = tables.columns, effects.state, nodes.density
    keeps = len(kept.slope) > 0
    for n in range(rule.n_nodes):
        density[n] = coordinate(rule, n, rule.n_coordinates) if rule.is_integrated else lanes(0.0)
        nodes.after[n] = 0.0
        nodes.event[n] = slot[tables.header.censored_slot]

    for t in range(len(terms)):
        term = terms[t]
        if rule.is_integrated and term.follows:
            continue
        origin = predictor(term, columns, slot, state)
        for r in range(rule.n_coordinates):  # u = R'Z'λ
            entry = lanes(0.0)
            for c in range(term.n_columns):
                effect = tables.effect_of[columns[term.first_column + c]]
                if effect <= r:
                    entry += slot[term.first_loading + c] * effects.root[effect, r]
            direction[r] = entry

        total, after, event = slot[term.total], slot[term.after], slot[term.event]
        end = _run_end(terms, t, rule.is_integrated)
        is_run = end > t + 1
        if is_run:  # which acts as one hazard, with the factors moved into its weights
            total = after = event = origin = lanes(0.0)
            for member in range(t, end):
                factor = exp(predictor(terms[member], columns, slot, state))
                total += slot[terms[member].total] * factor
                after += slot[terms[member].after] * factor
                event += slot[terms[member].event] * factor
                if keeps:
                    kept.factor[member] = factor
        power = kept.slope[t] if keeps else nodes.power
        if term.kind == Kind.HAZARD or term.kind == Kind.BINARY:
            exponentiate(rule, origin, direction, power)

        if term.kind == Kind.HAZARD:
            for n in range(rule.n_nodes):
                density[n] -= total * power[n]
            if not keeps and (is_run or term.after != ZERO):
                for n in range(rule.n_nodes):
                    nodes.after[n] += after * power[n]
            if is_run or term.event != ZERO:
                for n in range(rule.n_nodes):
                    nodes.event[n] += event * power[n]

        elif term.kind == Kind.SITE:
            for n in range(rule.n_nodes):
                eta = at_node(rule, n, origin, direction)
                density[n] += eta * (0.5 * eta - slot[term.pull])
                if keeps:
                    kept.slope[t, n] = eta - slot[term.pull]

        elif term.kind == Kind.BINARY:
            # Σ −log(1 + e^η) needs one log for several visits.
            opens, closes = _product_ends(terms, t)
            mask, largest = slot[term.mask], lanes(0.0)
            for n in range(rule.n_nodes):
                largest = maximum(largest, power[n])
                odds = mask * minimum(power[n], _LARGEST_ODDS)
                nodes.product[n] = (1.0 + odds) * (lanes(1.0) if opens else nodes.product[n])
                if keeps:
                    kept.slope[t, n] = odds / (-1.0 - odds)
            for n in range(rule.n_nodes if closes else 0):
                density[n] -= log(nodes.product[n])
            if lane_sum(maximum(largest - _LARGEST_ODDS, 0.0)) > 0:  # put back what was cut off
                for n in range(rule.n_nodes):
                    excess = at_node(rule, n, origin, direction) - _LARGEST_LOG_ODDS
                    density[n] -= mask * maximum(excess, 0.0)

        elif term.kind == Kind.STUDENT and rule.is_integrated and not keeps:
            # So does Σ −a log(1 + b η²), since a marker's visits share a.
            opens, closes = _product_ends(terms, t)
            a, b = slot[term.a], slot[term.b] * slot[term.mask]
            for n in range(rule.n_nodes):
                eta = at_node(rule, n, origin, direction)
                spread = 1.0 + b * eta * eta
                nodes.product[n] = spread if opens else spread * nodes.product[n]
                if closes:
                    density[n] -= a * log(nodes.product[n])

        else:
            for n in range(rule.n_nodes):
                eta = at_node(rule, n, origin, direction)
                found = measurement(term.kind, eta, slot[term.a], slot[term.b])
                mask = slot[term.mask]
                density[n] += mask * found.value
                if keeps:
                    kept.slope[t, n] = mask * found.slope
                    kept.slope_a[t, n] = mask * found.slope_a
                    kept.slope_b[t, n] = mask * found.slope_b


@helper
def integrate(nodes: Nodes, n_nodes: int) -> tuple[Lanes, Lanes]:
    """(top, mass), where Σ exp(density) × event = exp(top) × mass."""
    top = nodes.density[0]
    for n in range(1, n_nodes):
        top = maximum(nodes.density[n], top)
    mass = lanes(0.0)
    for n in range(n_nodes):
        nodes.relative[n] = exp(nodes.density[n] - top)
        mass += nodes.relative[n] * nodes.event[n]
    return top, mass


@helper
def score(nodes: Nodes, n_nodes: int, top: Lanes, mass: Lanes) -> Lanes:
    """The log probability of the scored span: the integral over Σ exp(density + after)."""
    density, after = nodes.density, nodes.after
    before_top = density[0] + after[0]
    for n in range(1, n_nodes):
        before_top = maximum(density[n] + after[n], before_top)
    before = lanes(0.0)
    for n in range(n_nodes):
        before += exp(density[n] + after[n] - before_top)
    # With one node the difference of the tops is known, and need not be found by cancellation.
    gap = top - before_top if n_nodes > 1 else -after[0]
    return gap + log(mass / before)


@helper
def reverse_integral(nodes: Nodes, n_nodes: int, d_mass: Lanes) -> None:
    """Fill ``d_event`` and ``d_density``, from mass = Σ relative × event."""
    for n in range(n_nodes):
        nodes.d_event[n] = nodes.relative[n] * d_mass
        nodes.d_density[n] = nodes.d_event[n] * nodes.event[n]


@helper
def reverse_terms(
    tables: Tables,
    terms: Array,
    rule: Rule,
    slot: Array,
    effects: Effects,
    nodes: Nodes,
    kept: Kept,
    d_direction: Array,
    adjoints: Adjoints,
    d_slot: Array,
) -> None:
    """From the derivatives at the nodes, add to those in the terms' slots, the state and R."""
    for t in range(len(terms)):
        term = terms[t]
        if rule.is_integrated and term.follows:
            continue
        is_hazard, end = term.kind == Kind.HAZARD, _run_end(terms, t, rule.is_integrated)
        is_run = end > t + 1

        if not is_hazard and term.kind != Kind.SITE and term.kind != Kind.BINARY:
            d_a, d_b = lanes(0.0), lanes(0.0)
            for n in range(rule.n_nodes):
                d_a += nodes.d_density[n] * kept.slope_a[t, n]
                d_b += nodes.d_density[n] * kept.slope_b[t, n]
            d_slot[term.a] += d_a
            d_slot[term.b] += d_b

        # At each node, d_η = slope × (in_density × d_density + in_event × d_event).
        in_density, in_event = lanes(1.0), lanes(0.0)
        if is_hazard:
            in_density = lanes(0.0)
            for member in range(t, end):
                factor = kept.factor[member] if is_run else lanes(1.0)
                in_density -= slot[terms[member].total] * factor
                in_event += slot[terms[member].event] * factor
        for r in range(rule.n_coordinates):
            d_direction[r] = 0.0
        slope, d_line, via_event = kept.slope[t], nodes.d_line, lanes(0.0)
        via_density = reverse_nodes(rule, slope, nodes.d_density, in_density, d_line, d_direction)
        if is_run or term.event != ZERO:
            via_event = reverse_nodes(rule, slope, nodes.d_event, in_event, d_line, d_direction)

        for member in range(t, end):
            term = terms[member]
            d_origin = via_density  # d_η₀ = Σ d_η
            if is_hazard:
                factor = kept.factor[member] if is_run else lanes(1.0)
                d_slot[term.total] -= factor * via_density
                if term.event != ZERO:
                    d_slot[term.event] += factor * via_event
                d_origin = factor * (slot[term.event] * via_event - slot[term.total] * via_density)
            d_slot[term.intercept] += d_origin
            d_slot[term.common] += d_origin
            # A run's direction was found from its first term alone.
            n_coordinates = rule.n_coordinates if member == t else signed(0)
            for c in range(term.n_columns):
                column = tables.columns[term.first_column + c]
                effect, loading = tables.effect_of[column], slot[term.first_loading + c]
                adjoints.d_state[column] += d_origin * loading
                d_loading = d_origin * effects.state[column]
                for r in range(effect, n_coordinates):  # u = R'Z'λ
                    d_loading += d_direction[r] * effects.root[effect, r]
                    adjoints.d_root[effect, r] += d_direction[r] * loading
                d_slot[term.first_loading + c] += d_loading
