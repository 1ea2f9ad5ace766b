"""A block's terms at each node, their sum over the nodes, and the gradient back through both.

At the node e, a term's predictor is η = η₀ + u'e. Here η₀ is its predictor at the state of
``Effects``, and u = R'Z'λ is its *direction*, where λ holds its loadings. Sampled effects are in
that state already, so they count as one node with no coordinates.

The hazards of a *run* have the same direction. Each is therefore its *factor* exp(η₀) times the one
function exp(u'e), and they share a pass over the nodes.
"""

from typing import NamedTuple

from pmjoint.kernel.blocks import Array, predictor, signed
from pmjoint.kernel.densities import measurement
from pmjoint.kernel.gaussian import Adjoints, Effects
from pmjoint.kernel.lanes import Lanes, exp, helper, lanes, log, maximum, view
from pmjoint.kernel.program import ZERO, Kind, Tables

_LONGEST_PRODUCT = 8  # of StudentT factors, which must not overflow


class Rule(NamedTuple):
    """Where a block's nodes are."""

    is_integrated: bool
    n_nodes: int  # 1 if the effects are sampled
    n_coordinates: int  # 0 if the effects are sampled
    is_own: bool  # each lane has its own nodes, in ``data`` rather than ``rules``
    first: int
    rules: Array
    data: Array


class Nodes(NamedTuple):
    """One value for each node. The integral is Σ exp(density) × event."""

    density: Array  # the log weight, plus the terms
    after: Array  # the part of the cumulative hazard that is scored
    event: Array  # the hazard at exit, or 1 if there is no event
    relative: Array  # exp(density − the largest density)
    product: Array  # of StudentT factors whose log is yet to be taken
    share: Array  # of the integral
    d_density: Array
    d_event: Array
    d_eta: Array  # of the current term or run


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
def _run_end(terms: Array, t: int, is_integrated: bool) -> int:
    """One past the last term that follows term ``t``. Without nodes there is no pass to share."""
    end = t + 1
    while is_integrated and end < len(terms) and terms[end].follows:
        end += 1
    return end


@helper
def _product_ends(terms: Array, t: int) -> tuple[bool, bool]:
    """Whether a STUDENT term is the first, and the last, in a product over one marker's visits."""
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

        if term.kind == Kind.HAZARD:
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
            has_after, has_event = is_run or term.after != ZERO, is_run or term.event != ZERO
            for n in range(rule.n_nodes):
                hazard = exp(_at_node(rule, n, origin, direction))
                density[n] -= total * hazard
                if has_after:
                    nodes.after[n] += after * hazard
                if has_event:
                    nodes.event[n] += event * hazard
                if keeps:
                    kept.slope[t, n] = hazard

        elif term.kind == Kind.SITE:
            for n in range(rule.n_nodes):
                eta = _at_node(rule, n, origin, direction)
                density[n] += eta * (0.5 * eta - slot[term.pull])
                if keeps:
                    kept.slope[t, n] = eta - slot[term.pull]

        elif term.kind == Kind.STUDENT and rule.is_integrated and not keeps:
            # A marker's visits share a, so Σ −a log(1 + b η²) needs one log for several of them.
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

        if not is_hazard and term.kind != Kind.SITE:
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
        via_density, via_event = lanes(0.0), lanes(0.0)
        for n in range(rule.n_nodes):
            part = kept.slope[t, n] * nodes.d_density[n]
            via_density += part
            nodes.d_eta[n] = in_density * part
        if is_run or term.event != ZERO:
            for n in range(rule.n_nodes):
                part = kept.slope[t, n] * nodes.d_event[n]
                via_event += part
                nodes.d_eta[n] += in_event * part

        for r in range(rule.n_coordinates):  # d_u = Σ d_η e
            entry = lanes(0.0)
            for n in range(rule.n_nodes):
                entry += nodes.d_eta[n] * _coordinate(rule, n, r)
            d_direction[r] = entry

        for member in range(t, end):
            term = terms[member]
            d_origin = via_density  # d_η₀ = Σ d_η
            if is_hazard:
                factor = kept.factor[member] if is_run else lanes(1.0)
                d_slot[term.total] -= factor * via_density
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
