"""A term's predictor η = η₀ + u'e at each node e of a rule, and the gradient back to u.

Along a *line* of nodes η grows evenly, so each exp(η) is a fixed multiple of the last. That is what
makes a lattice several times cheaper than other rules of its size.
"""

from typing import NamedTuple

from pmjoint.kernel.blocks import Array, signed
from pmjoint.kernel.lanes import Lanes, exp, helper, lanes, minimum, view

_STRIDE = -1  # its place among a rule's nodes
_LARGEST_HAZARD = 1e300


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


@helper
def coordinate(rule: Rule, n: int, column: int) -> Lanes:
    """A coordinate of node n, or in the last column its log weight."""
    if rule.is_own:
        return view(rule.data)[rule.first + n * rule.rules.shape[1] + column]
    return lanes(rule.rules[rule.first + n, column])


@helper
def at_node(rule: Rule, n: int, eta: Lanes, direction: Array) -> Lanes:
    """η₀ + u'e."""
    for r in range(rule.n_coordinates):
        eta += direction[r] * coordinate(rule, n, r)
    return eta


@helper
def _has_stride(rule: Rule) -> bool:
    """Whether any line has several nodes."""
    return len(rule.bounds) <= rule.n_nodes


@helper
def exponentiate(rule: Rule, origin: Lanes, direction: Array, power: Array) -> None:
    """Fill ``power`` with exp(η) at every node."""
    ratio = lanes(1.0)
    if _has_stride(rule):
        ratio = exp(at_node(rule, signed(_STRIDE), lanes(0.0), direction))
    for line in range(len(rule.bounds) - 1):
        first = rule.bounds[line]
        value = exp(at_node(rule, signed(first), origin, direction))
        for n in range(first, rule.bounds[line + 1]):
            power[n] = minimum(value, _LARGEST_HAZARD)
            value *= ratio


@helper
def reverse_nodes(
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
        entry = strides * coordinate(rule, signed(_STRIDE), r) if _has_stride(rule) else lanes(0.0)
        for line in range(n_lines):
            entry += d_line[line] * coordinate(rule, signed(rule.bounds[line + 1]) - 1, r)
        d_direction[r] += weight * entry
    return whole
