"""A block's terms at each node, their sum over the nodes, and the gradient back through both.

At the node e, a term's predictor is η = η₀ + u'e. Here η₀ is its predictor at the state of
``Effects``, and u = R'Z'λ is its *direction*, where λ holds its loadings. Sampled effects are in
that state already, so they count as one node with no coordinates.

The hazards of a *run* have the same direction. Each is therefore its *factor* exp(η₀) times the one
function exp(u'e), and they share a pass over the nodes.

Along a *line* of nodes η grows evenly, so each exp(η) is a fixed multiple of the last. That is what
makes a lattice several times cheaper than other rules of its size.
"""

import math
from typing import NamedTuple

from pmjoint.kernel.blocks import Array, predictor, signed
from pmjoint.kernel.densities import measurement
from pmjoint.kernel.gaussian import Adjoints, Effects
from pmjoint.kernel.lanes import Lanes, exp, helper, lanes, log, maximum, minimum, view
from pmjoint.kernel.lanes import total as lane_sum
from pmjoint.kernel.program import ZERO, Kind, Tables

_STRIDE = -1  # its place among a rule's nodes
_LARGEST_HAZARD = 1e300
_LONGEST_PRODUCT, _LARGEST_ODDS = 8, 1e35  # so that a product does not overflow
_LARGEST_LOG_ODDS = math.log(_LARGEST_ODDS)


class Rule(NamedTuple):
    """Where a block's nodes are."""

    is_integrated: bool
    n_nodes: int  # 1 if the effects are sampled
    n_coordinates: int  # 0 if the effects are sampled
    is_own: bool  # each lane has its own nodes, in ``data`` rather than ``rules``
    first: int
    bounds: Array  # the nodes at which lines start, and then ``n_nodes``
    rules: Array
    data: Array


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
def _coordinate(rule: Rule, n: int, column: int) -> Lanes:
    """A coordinate of node n, or in the last column its log weight."""
    if rule.is_own:
        return view(rule.data)[rule.first + n * rule.rules.shape[1] + column]
    return lanes(rule.rules[rule.first + n, column])


@helper
def _at_node(rule: Rule, n: int, eta: Lanes, direction: Array) -> Lanes:
    """η₀ + u'e."""
    for r in range(rule.n_coordinates):
        eta += direction[r] * _coordinate(rule, n, r)
    return eta


@helper
def _has_stride(rule: Rule) -> bool:
    """Whether any line has several nodes."""
    return len(rule.bounds) <= rule.n_nodes


@helper
def _exponentiate(rule: Rule, origin: Lanes, direction: Array, power: Array) -> None:
    """Fill ``power`` with exp(η) at every node."""
    ratio = lanes(1.0)
    if _has_stride(rule):
        ratio = exp(_at_node(rule, signed(_STRIDE), lanes(0.0), direction))
    for line in range(len(rule.bounds) - 1):
        first = rule.bounds[line]
        value = exp(_at_node(rule, signed(first), origin, direction))
        for n in range(first, rule.bounds[line + 1]):
            power[n] = minimum(value, _LARGEST_HAZARD)
            value *= ratio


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
        density[n] = _coordinate(rule, n, rule.n_coordinates) if rule.is_integrated else lanes(0.0)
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
            _exponentiate(rule, origin, direction, power)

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
                eta = _at_node(rule, n, origin, direction)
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
                    excess = _at_node(rule, n, origin, direction) - _LARGEST_LOG_ODDS
                    density[n] -= mask * maximum(excess, 0.0)

        elif term.kind == Kind.STUDENT and rule.is_integrated and not keeps:
            # So does Σ −a log(1 + b η²), since a marker's visits share a.
            opens, closes = _product_ends(terms, t)
            a, b = slot[term.a], slot[term.b] * slot[term.mask]
            for n in range(rule.n_nodes):
                eta = _at_node(rule, n, origin, direction)
                spread = 1.0 + b * eta * eta
                nodes.product[n] = spread if opens else spread * nodes.product[n]
                if closes:
                    density[n] -= a * log(nodes.product[n])

        else:
            for n in range(rule.n_nodes):
                eta = _at_node(rule, n, origin, direction)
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
def _reverse_nodes(
    rule: Rule, slope: Array, d_node: Array, weight: Lanes, d_line: Array, d_direction: Array
) -> Lanes:
    """With d_η = weight × slope × d_node, add Σ d_η e to ``d_direction``. Returns Σ d_η / weight."""
    n_lines, whole, strides = len(rule.bounds) - 1, lanes(0.0), lanes(0.0)
    for line in range(n_lines):
        # The running sums count each node once for each stride from it to the line's last.
        running = lanes(0.0)
        for n in range(rule.bounds[line], rule.bounds[line + 1]):
            strides -= running
            running += slope[n] * d_node[n]
        d_line[line] = running
        whole += running
    for r in range(rule.n_coordinates):
        entry = strides * _coordinate(rule, signed(_STRIDE), r) if _has_stride(rule) else lanes(0.0)
        for line in range(n_lines):
            entry += d_line[line] * _coordinate(rule, signed(rule.bounds[line + 1]) - 1, r)
        d_direction[r] += weight * entry
    return whole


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
        via_density = _reverse_nodes(rule, slope, nodes.d_density, in_density, d_line, d_direction)
        if is_run or term.event != ZERO:
            via_event = _reverse_nodes(rule, slope, nodes.d_event, in_event, d_line, d_direction)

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
