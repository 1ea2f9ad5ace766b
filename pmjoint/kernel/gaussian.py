"""A block's Gaussian part, the whitening of its effects, and the gradient back through both.

The state is x = x₀ + Z b, where Z places each effect in its columns, and b has precision U'U.
The normal markers and the sites add G(x) = c + l'x − x'Q x / 2 to the log density. docs/kernel.md
derives the equations below. ``d_`` marks a derivative of the total log density.

Arrays over effects have a spare last row. It stands for the columns that have no effect, which
saves the loops a branch.
"""

from typing import NamedTuple

from pmjoint.kernel.blocks import Array
from pmjoint.kernel.lanes import Lanes, helper, lanes, sqrt, total
from pmjoint.kernel.program import Record, Tables


class Gaussian(NamedTuple):
    """In the effects, the Gaussian part and the prior are h'b − b'P b / 2, plus a constant."""

    prior: Array  # U'U
    slope: Array  # g = l − Q x₀
    shift: Array  # h = Z'g
    precision: Array  # P = U'U + Z'Q Z


class Effects(NamedTuple):
    """b = R (m + e), where e is standard normal under the Gaussian part."""

    root: Array  # R: upper triangular, with R R' = P⁻¹
    centre: Array  # m = R'h
    e: Array  # zero where nodes take its place
    white: Array  # m + e
    b: Array
    state: Array  # x = x₀ + Z b


class Adjoints(NamedTuple):
    """The derivatives in a block's ``Effects`` and ``Gaussian``, in the order that they are found."""

    d_state: Array
    d_root: Array  # only through the nodes
    d_b: Array
    d_white: Array
    d_e: Array
    d_centre: Array
    d_shift: Array
    middle: Array  # M, in d_precision = −R M R'
    half: Array  # M R'
    d_precision: Array
    d_prior: Array  # its lower triangle, summed over the blocks


@helper
def load_prior(parameters: Array, q: int, prior: Array) -> None:
    """``prior`` = U'U. The parameters end with the lower triangular U, by rows."""
    factor = len(parameters) - q * q
    for r in range(q):
        for c in range(q):
            entry = 0.0
            for k in range(max(r, c), q):
                entry += parameters[factor + k * q + r] * parameters[factor + k * q + c]
            prior[r, c] = entry


@helper
def gaussian_part(tables: Tables, block: Record, slot: Array, q: int, gaussian: Gaussian) -> Lanes:
    """Fill in g, h and P, and return G(x₀) = c + (g + l)'x₀ / 2."""
    header, effect_of = tables.header, tables.effect_of
    fixed, linear = header.first_state_slot, header.first_linear_slot
    prior, slope, shift, precision = gaussian
    for r in range(q + 1):
        shift[r] = 0.0
        for c in range(q + 1):
            precision[r, c] = prior[r, c]
    for s in range(len(effect_of)):
        slope[s] = slot[linear + s]
    for p in range(block.n_pairs):
        pair = tables.pairs[p]
        i, j, entry = pair.row, pair.column, slot[pair.slot]
        slope[i] -= entry * slot[fixed + j]
        precision[effect_of[i], effect_of[j]] += entry
    value = slot[header.constant_slot]
    for s in range(len(effect_of)):
        value += 0.5 * (slope[s] + slot[linear + s]) * slot[fixed + s]
        shift[effect_of[s]] += slope[s]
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
def reverse_whitening(q: int, weight: Lanes, effects: Effects, adjoints: Adjoints) -> None:
    """From the derivatives in b and R to those in e, h and P.

    The total also has ``weight`` × (m'm / 2 − e'e / 2 + log |R|).
    """
    root, centre, e = effects.root, effects.centre, effects.e
    d_white, d_centre = adjoints.d_white, adjoints.d_centre
    middle, half = adjoints.middle, adjoints.half
    whiten(root, adjoints.d_b, q, d_white)  # b = R (m + e)
    for r in range(q):
        d_centre[r] = d_white[r] + weight * centre[r]
        adjoints.d_e[r] = d_white[r] - weight * e[r]
    colour(root, d_centre, q, adjoints.d_shift)  # m = R'h
    # M mirrors the upper triangle of (d_white (m + e)' + m d_centre' + R'd_root + weight I) / 2.
    for r in range(q):
        for c in range(r, q):
            entry = d_white[r] * (e[c] + centre[c]) + d_centre[c] * centre[r]
            for k in range(r + 1):
                entry += root[k, r] * adjoints.d_root[k, c]
            middle[r, c] = middle[c, r] = 0.5 * entry
        middle[r, r] += 0.5 * weight
    # d_precision = −R M R', by the derivative of a Cholesky factor.
    for r in range(q):
        colour(root, middle[r], q, half[r])
    for r in range(q):
        for c in range(r + 1):
            entry = lanes(0.0)
            for k in range(r, q):
                entry -= root[r, k] * half[k, c]
            adjoints.d_precision[r, c] = adjoints.d_precision[c, r] = entry
            adjoints.d_prior[r, c] += entry


@helper
def reverse_gaussian(
    tables: Tables, block: Record, slot: Array, slope: Array, adjoints: Adjoints, d_slot: Array
) -> None:
    """From the derivatives in x, h and P to those in the slots of c, x₀, l and Q."""
    header, effect_of = tables.header, tables.effect_of
    fixed, linear = header.first_state_slot, header.first_linear_slot
    weight, d_shift = slot[header.weight_slot], adjoints.d_shift
    d_slot[header.constant_slot] = weight
    for s in range(len(effect_of)):
        # d_x₀ = d_state + weight g − Q Z d_shift, whose last part is added below.
        d_slot[fixed + s] = adjoints.d_state[s] + weight * slope[s]
        # d_l = weight x₀ + Z d_shift
        d_slot[linear + s] = weight * slot[fixed + s] + d_shift[effect_of[s]]
    for p in range(block.n_pairs):
        pair = tables.pairs[p]
        i, j = pair.row, pair.column
        # d_Q = Z d_precision Z' − (weight x₀ / 2 + Z d_shift) x₀'
        left = 0.5 * weight * slot[fixed + i] + d_shift[effect_of[i]]
        d_slot[pair.slot] += (
            adjoints.d_precision[effect_of[i], effect_of[j]] - left * slot[fixed + j]
        )
        d_slot[fixed + j] -= slot[pair.slot] * d_shift[effect_of[i]]


@helper
def reverse_prior(parameters: Array, q: int, weight: float, d_prior: Array, out: Array) -> None:
    """Add d_U = 2 U d_prior + ``weight`` / diag U to ``out``. The last is from log |U|."""
    factor = len(parameters) - q * q
    for r in range(q):
        out[factor + r * (q + 1)] += weight / parameters[factor + r * (q + 1)]
        for c in range(r + 1):
            for k in range(r + 1):
                entry = total(d_prior[max(k, c), min(k, c)])
                out[factor + r * q + c] += 2 * parameters[factor + r * q + k] * entry
