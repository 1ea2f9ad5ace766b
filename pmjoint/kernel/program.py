"""The form in which a likelihood reaches the kernel: flat tables over blocks of ``WIDTH`` units.

A *unit* is a subject, or a subject's history up to some visit. Numbers live in *slots*, each with
one lane per unit of the current block.

- **Steps** fill the slots: ``slot[target] += data * function(slot[source])``. They hold everything
  that is free of the random effects. Shared steps run once, before the blocks.
- The **state** is a vector of a unit's trajectory coefficients: a fixed part, in slots, plus a
  random effect for the columns that have one. Gaussian markers are a quadratic form in it.
- **Terms** are the rest of the density. Each is a function of one linear form in the state.
- A **rule** lists the nodes at which the effects are integrated. Its nodes come in **lines**, along
  which each is one **stride** from the last.

The kernel therefore knows no trajectory, baseline or association, and a new one needs no new code.
docs/kernel.md has a worked example.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from pmjoint.kernel.lanes import WIDTH, body

Record = Any  # a row of a table, whose fields are attributes

# The first slots of every program. The parameters start at the third.
ZERO, ONE, PARAMETERS = 0, 1, 2


class Function(IntEnum):
    """What a step applies to its source."""

    IDENTITY = 0
    EXP = 1
    LOG = 2
    LOG_GAMMA = 3
    X_LOG_X = 4
    SQUARE = 5


class Kind(IntEnum):
    """What a term with predictor η adds to the log density."""

    HAZARD = 0  # −total e^η; it also adds event e^η to the hazard at exit
    SITE = 1  # η (η / 2 − pull)
    # The rest are measurements. Each is multiplied by its mask.
    LOG_RATE = 2  # a η − b e^η
    LOG_ODDS = 3  # a η − b log(1 + e^η)
    BETA = 4  # a p − log Γ(b p) − log Γ(b (1 − p)), where p = expit(η)
    STUDENT = 5  # −a log(1 + b η²)
    CENSORED_NORMAL = 6  # log Φ(b η)
    BINARY = 7  # −log(1 + e^η)


# The time that each kind takes at one node, in hazards.
_COSTS = {
    Kind.HAZARD: 1.0,
    Kind.SITE: 0.5,
    Kind.LOG_RATE: 2.0,
    Kind.LOG_ODDS: 3.0,
    Kind.BETA: 12.0,
    Kind.STUDENT: 2.0,
    Kind.CENSORED_NORMAL: 20.0,
    Kind.BINARY: 2.0,
}


def _record(*fields: str) -> np.dtype:
    return np.dtype((np.record, [(field, np.uint32) for field in fields]), align=True)


STEP = _record(
    "target",  # slot
    "source",  # slot
    "data_row",
    "function",
)
TERM = _record(
    "kind",
    # η = slot[intercept] + slot[common] + Σ_c slot[first_loading + c] state[columns[first_column + c]]
    "intercept",
    "common",  # the part that all of a hazard's terms have
    "first_loading",
    "first_column",
    "n_columns",
    # A hazard's slots: the weights of e^η.
    "total",  # in the cumulative hazard
    "after",  # in the part of that which is scored
    "event",  # in the hazard at exit
    "follows",  # a flag: it reads the effects as the term before does, so they form a *run*
    # A site's slot.
    "pull",
    # A measurement's slots.
    "a",
    "b",
    "mask",  # 0 in the lanes that have no such visit, and otherwise 1
)
PAIR = _record(  # an entry of the matrix Q in the Gaussian part, −state' Q state / 2
    "row",
    "column",
    "slot",
)
BLOCK = _record(
    "n_units",  # the lanes past these repeat a unit, with no weight
    "first_step",
    "end_step",
    "first_term",
    "end_term",
    "end_slot",
    "n_pairs",
    "n_nodes",  # 0 if the effects are sampled
    "first_node",  # a row of ``rules``, or with ``own_nodes`` a row of ``data``
    "first_bound",  # in ``bounds``
    "n_lines",
    "own_nodes",  # a flag: each lane has a rule of its own
)
HEADER = _record(
    "n_effects",
    "n_offsets",
    "n_shared_steps",
    "n_shared_slots",  # the slots past these are the current block's
    "n_data_rows",
    # The slots that every block has.
    "constant_slot",  # the part of the log density that is free of the state
    "censored_slot",  # 1 if the unit has no event
    "weight_slot",  # of the unit in the total: 1, −1 for a divisor, or 0 for a repeat
    "first_state_slot",  # the fixed part of the state
    "first_linear_slot",  # the coefficients of the state in the Gaussian part
    "first_offset_slot",  # the user's added terms
    # The most that any block needs.
    "max_slots",
    "max_steps",
    "max_terms",
    "max_nodes",
    # Where each table starts in the integer buffer.
    "steps_at",
    "terms_at",
    "blocks_at",
    "pairs_at",
    "columns_at",
    "bounds_at",
    "units_at",
    "effect_of_at",
)
HEADER_LENGTH = HEADER.itemsize // 4


class Program(NamedTuple):
    """The two buffers that the kernel reads."""

    reals: np.ndarray
    integers: np.ndarray


class Tables(NamedTuple):
    """A program's buffers, seen as tables."""

    header: Record
    steps: np.ndarray  # of STEP
    terms: np.ndarray  # of TERM
    blocks: np.ndarray  # of BLOCK
    pairs: np.ndarray  # of PAIR
    columns: np.ndarray  # the lists of state columns that terms read, end to end
    bounds: np.ndarray  # for each rule, the nodes at which its lines start, and then its size
    units: np.ndarray  # (block, lane)
    effect_of: np.ndarray  # each state column's effect, or n_effects for none
    data: np.ndarray  # (row, lane): the steps' data, then the lanes' own nodes
    rules: np.ndarray  # (node, effects + log weight): the blocks' rules, each after its stride


@body  # numba cannot return a record inside a tuple
def unpack(reals: np.ndarray, integers: np.ndarray) -> Tables:
    """Views of the buffers, for compiled code."""
    header = integers[:HEADER_LENGTH].view(HEADER)[0]
    rules_at = np.int64(header.n_data_rows) * WIDTH
    return Tables(
        header,
        integers[header.steps_at : header.terms_at].view(STEP),
        integers[header.terms_at : header.blocks_at].view(TERM),
        integers[header.blocks_at : header.pairs_at].view(BLOCK),
        integers[header.pairs_at : header.columns_at].view(PAIR),
        integers[header.columns_at : header.bounds_at],
        integers[header.bounds_at : header.units_at],
        integers[header.units_at : header.effect_of_at].reshape((-1, WIDTH)),
        integers[header.effect_of_at :],
        reals[:rules_at].reshape((-1, WIDTH)),
        reals[rules_at:].reshape((-1, np.int64(header.n_effects) + 1)),
    )


def read(program: Program) -> Tables:
    """Views of the buffers, for Python."""
    return unpack.py_func(*program)


def work(program: Program) -> float:
    """Roughly the processor cycles that one gradient takes, to choose between methods."""
    tables = read(program)
    blocks, terms, q = tables.blocks, tables.terms, int(tables.header.n_effects)
    n_steps = (blocks["end_step"] - blocks["first_step"]).astype(int)
    n_terms = (blocks["end_term"] - blocks["first_term"]).astype(int)
    once = 20 * n_steps + 40 * q**3 + 50 * q * n_terms

    costs = np.array([_COSTS[kind] for kind in Kind])[terms["kind"]]
    running = np.r_[0, np.cumsum(np.where(terms["follows"], 0, costs))]
    hazards = running[blocks["end_term"]] - running[blocks["first_term"]]
    at_each_node = (50 + 8 * q) * (hazards + 1)
    return float((once + at_each_node * np.maximum(blocks["n_nodes"], 1)).sum())
