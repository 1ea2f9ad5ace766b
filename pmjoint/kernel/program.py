"""The form in which a likelihood reaches the kernel: flat tables over blocks of ``WIDTH`` units.

A *unit* is a subject, or a subject's history up to some visit. Numbers live in *slots*, each with
one lane per unit of the current block.

- **Steps** fill the slots: ``slot[target] += data * slot[source]``, or a function of it. They
  hold everything that is free of the random effects. Shared steps run once, before the blocks.
- The **state** is a vector of a unit's trajectory coefficients: a fixed part, in slots, plus a
  random effect for the columns that have one. Gaussian markers are a quadratic form in it.
- **Terms** are the rest of the density. Each is a function of one linear form in the state.

The kernel therefore knows no trajectory, baseline or association, and a new one needs no new code.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from pmjoint.kernel.lanes import WIDTH

# Slots that every program has. The parameters follow them.
ZERO, ONE, PARAMETERS = 0, 1, 2
# Slots that every block has, counted from its first; the state, its linear term and offsets follow.
CONSTANT, CENSORED, WEIGHT, STATE = range(4)
# The header of the integer buffer. The start and length of each table follow it.
N_SHARED, N_SLOTS, N_EFFECTS, N_STATE, MAX_TERMS, MAX_NODES, MAX_STEPS, N_POOL, TABLES = range(9)
STEPS, TERMS, BLOCKS, PAIRS, COLUMNS, UNITS, EFFECT_OF = range(7)
# Columns of the tables.
TARGET, SOURCE, DATA, FUNCTION = range(4)
KIND, BASE, OFFSET, LOADINGS, FIRST_COLUMN, N_COLUMNS, TOTAL, AFTER, EVENT, FOLLOWS = range(10)
STEP_END, TERM_END, SLOT_END, N_PAIRS, FIRST_NODE, N_NODES, OWN_NODES, SIZE = range(8)
# The functions of steps, and the kinds of term.
IDENTITY, EXP, LOG, LOG_GAMMA, X_LOG_X = range(5)
HAZARD, SITE, POISSON, BINOMIAL, BETA, STUDENT, CENSORED_NORMAL = range(7)

SHARED = -1
"""The block number of steps that run once for all blocks."""
_LOCAL = 2**30  # marks a block's own slots until the number of shared ones is known


class Program(NamedTuple):
    """The two buffers that the kernel reads."""

    reals: np.ndarray
    integers: np.ndarray


def _aligned(size: int) -> np.ndarray:
    """An array that starts on a cache line, so that no vector load straddles two."""
    buffer = np.empty(size + 8)
    start = -buffer.ctypes.data % 64 // 8
    return buffer[start : start + size]


@dataclass
class ProgramWriter:
    """Collects steps and terms for all blocks at once. Arguments broadcast over rows."""

    units: np.ndarray  # (block, lane); a short block repeats a unit
    sizes: np.ndarray  # real units in each block
    n_parameters: int
    effect_of: np.ndarray  # each state column's effect, or n_effects for none
    n_effects: int
    n_offsets: int = 0
    _steps: list[np.ndarray] = field(default_factory=list)
    _data: list[np.ndarray] = field(default_factory=list)
    _terms: list[np.ndarray] = field(default_factory=list)
    _columns: list[int] = field(default_factory=list)
    _pairs: list[tuple[int, int, int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.blocks = np.arange(len(self.units))
        self.n_pairs = np.zeros(len(self.units), int)
        self._own_counts = np.zeros(len(self.units), int)
        self._own_rows = np.empty((0, WIDTH))
        # The last counter is the shared one, so that SHARED indexes it.
        self._next = np.full(len(self.units) + 1, self.offset(self.n_offsets))
        self._next[SHARED] = PARAMETERS + self.n_parameters

    def fixed(self, slot: int) -> int:
        return _LOCAL + slot

    def state(self, column: Any) -> Any:
        return _LOCAL + STATE + column

    def linear(self, column: Any) -> Any:
        return self.state(len(self.effect_of) + column)

    def offset(self, index: int) -> int:
        return self.linear(len(self.effect_of) + index)

    def slots(self, block: np.ndarray, width: int = 1) -> np.ndarray:
        """The first of ``width`` new slots for each row. ``block`` must be sorted."""
        first = self._next[block] + width * (np.arange(len(block)) - np.searchsorted(block, block))
        self._next += width * np.bincount(block % len(self._next), minlength=len(self._next))
        return first

    def common_slots(self, width: int = 1) -> int:
        """New slots at the same place in every block."""
        first = int(self._next[:SHARED].max())
        self._next[:SHARED] = first + width
        return first

    def step(
        self,
        block: ArrayLike,
        target: ArrayLike,
        source: ArrayLike,
        data: Any,
        function: int = IDENTITY,
    ) -> None:
        """Add ``data * function(source)`` to ``target``; ``data`` is a number or (row, lane)."""
        table = np.column_stack(np.broadcast_arrays(block, target, source, 0, function))
        data = np.broadcast_to(np.asarray(data, float), (len(table), WIDTH))
        used = data.any(axis=1)
        self._steps.append(table[used])
        self._data.append(data[used])

    def product(self, block: np.ndarray, target: Any, sources: np.ndarray, matrix: Any) -> None:
        """Add ``matrix @ sources`` to ``target``; ``matrix`` has ``WIDTH`` rows for each block."""
        if 0 in matrix.shape:
            return
        if sparse.issparse(matrix):
            tiles = sparse.csr_array(matrix).tobsr((WIDTH, 1))
            row = np.repeat(np.arange(len(block)), np.diff(tiles.indptr))
            column, data = tiles.indices, tiles.data[:, :, 0]
        else:
            stacked = matrix.reshape(len(block), WIDTH, -1).swapaxes(1, 2)
            row, column = np.nonzero(stacked.any(axis=2))
            data = stacked[row, column]
        self.step(block[row], np.broadcast_to(target, block.shape)[row], sources[column], data)

    def constant(self, block: np.ndarray, data: np.ndarray) -> np.ndarray:
        """New slots that hold ``data``."""
        slots = self.slots(block)
        self.step(block, slots, ONE, data)
        return slots

    def quadratic(self, block: np.ndarray, row: int, column: int) -> int:
        """The slot of a new symmetric entry of the state's precision, read by ``block`` only.

        Blocks that leave an entry out must leave out all later ones too.
        """
        slot = self.common_slots()
        self._pairs += [(i, j, slot) for i, j in {(row, column), (column, row)}]
        self.n_pairs[block] = len(self._pairs)
        return slot

    def terms(
        self,
        block: np.ndarray,
        kind: int,
        columns: ArrayLike,
        loadings: ArrayLike,
        used: ArrayLike | None = None,
        *,
        base: ArrayLike = ZERO,
        offset: ArrayLike = ZERO,
        total: ArrayLike = ZERO,
        after: ArrayLike = ZERO,
        event: ArrayLike = ZERO,
        parallel: bool = False,
    ) -> None:
        """Add terms in ``eta = base + offset + loadings @ state[columns[:used]]``.

        A hazard term adds ``total * exp(eta)`` to the cumulative hazard, of which
        ``after * exp(eta)`` is scored, and ``event * exp(eta)`` to the hazard at exit. A site term
        adds ``eta * (eta / 2 - total)`` to the log density. A measurement's term adds
        ``event * term_function(kind, eta, total, after)``.

        ``parallel`` says that all terms with this ``offset`` read the effects in the same way. Each
        then *follows* the first, and they share one pass over the nodes.
        """
        first, columns = len(self._columns), list(np.atleast_1d(columns))
        self._columns += columns
        used = len(columns) if used is None else used
        fields = (block, kind, base, offset, loadings, first, used, total, after, event, parallel)
        self._terms.append(np.column_stack(np.broadcast_arrays(*fields)))

    def own_nodes(self, blocks: np.ndarray, counts: np.ndarray, nodes: np.ndarray) -> None:
        """Give each lane of those blocks its own rule, in place of the block's.

        ``nodes`` is (node, effects + log weight, lane), with ``counts`` nodes for each block.
        """
        self._own_counts[blocks] = counts
        self._own_rows = nodes.reshape(-1, WIDTH)

    def finish(self, rules: list[np.ndarray], rule_of: np.ndarray) -> Program:
        """Pack the buffers. A rule is (node, effects + log weight); one with no nodes samples."""
        n_shared = int(self._next[SHARED])

        def placed(table: np.ndarray) -> np.ndarray:
            return np.where(table >= _LOCAL, table - _LOCAL + n_shared, table)

        def ends(block: np.ndarray) -> np.ndarray:
            return np.searchsorted(block, np.arange(SHARED, len(self.units)), side="right")

        steps, terms = np.concatenate(self._steps), np.concatenate(self._terms)
        order = np.argsort(steps[:, 0], kind="stable")
        steps, terms = steps[order], terms[np.argsort(terms[:, 0], kind="stable")]
        is_like_last = (np.diff(terms[:, [0, 1 + OFFSET]], axis=0) == 0).all(axis=1)
        terms[:, 1 + FOLLOWS] &= np.r_[False, is_like_last][: len(terms)]
        steps[:, 1 + DATA], pool = _distinct_rows(np.concatenate(self._data), order)

        counts = np.array([len(rule) for rule in rules])
        # Row 0 describes the shared steps, and so gives the first block its starts.
        blocks = np.zeros((len(self.units) + 1, SIZE + 1), int)
        blocks[:, STEP_END], blocks[:, TERM_END] = ends(steps[:, 0]), ends(terms[:, 0])
        blocks[1:, SLOT_END], blocks[1:, N_PAIRS] = placed(self._next[:SHARED]), self.n_pairs
        blocks[1:, FIRST_NODE] = (np.cumsum(counts) - counts)[rule_of]
        blocks[1:, N_NODES], blocks[1:, SIZE] = counts[rule_of], self.sizes
        # Lanes' own nodes follow the steps' data in the pool.
        own = 1 + np.flatnonzero(self._own_counts)
        own_counts = self._own_counts[own - 1]
        own_starts = (np.cumsum(own_counts) - own_counts) * (self.n_effects + 1)
        blocks[own, FIRST_NODE] = len(pool) + own_starts
        blocks[own, N_NODES], blocks[own, OWN_NODES] = own_counts, True
        n_pool = len(pool) + len(self._own_rows)

        pairs = np.array(self._pairs, int).reshape(-1, 3)
        tables = [placed(steps[:, 1:]), placed(terms[:, 1:]), blocks, placed(pairs)]
        tables += [np.array(self._columns, int), self.units, self.effect_of]
        lengths = np.array([table.size for table in tables])
        starts = TABLES + 2 * len(tables) + np.cumsum(lengths) - lengths
        header = [n_shared, blocks[:, SLOT_END].max(), self.n_effects, len(self.effect_of)]
        header += [np.diff(blocks[:, TERM_END]).max(), max(1, blocks[:, N_NODES].max())]
        header += [blocks[0, STEP_END] + np.diff(blocks[:, STEP_END]).max(), n_pool]
        parts: list[Any] = [header, np.column_stack([starts, lengths]), *tables]
        integers = np.concatenate([np.ravel(p) for p in parts], dtype=np.uint32, casting="unsafe")
        reals = _aligned(n_pool * WIDTH + sum(rule.size for rule in rules))
        np.concatenate([part.ravel() for part in (pool, self._own_rows, *rules)], out=reals)
        return Program(reals, integers)


def _distinct_rows(rows: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Store each row once, in order of first use: the kernel's speed is set by memory traffic."""
    bits = rows.view(np.uint64)
    odd = np.random.default_rng(0).integers(2**63, size=WIDTH, dtype=np.uint64) * 2 + 1
    index, hashes = pd.factorize(((bits ^ (bits >> 31)) @ odd)[order])
    source = np.empty(len(hashes), int)
    source[index] = order
    pool = rows[source]
    if not (pool.view(np.uint64)[index] == bits[order]).all():  # two rows share a hash
        return np.arange(len(rows)), rows[order]
    return index, pool


def table(program: Program, which: int, width: int) -> np.ndarray:
    start, length = program.integers[TABLES + 2 * which : TABLES + 2 * which + 2]
    return program.integers[start : start + length].astype(int).reshape(-1, width)


def work(program: Program) -> float:
    """Roughly the processor cycles that one gradient takes, to choose between methods."""
    blocks, q = table(program, BLOCKS, SIZE + 1), int(program.integers[N_EFFECTS])
    rows = table(program, TERMS, FOLLOWS + 1)
    by_kind = np.array([1, 0.5, 2, 3, 12, 2, 20])[rows[:, KIND]] * (1 - rows[:, FOLLOWS])
    terms = np.diff(np.r_[0, np.cumsum(by_kind)][blocks[:, TERM_END]])
    per_block = (
        20 * np.diff(blocks[:, STEP_END]) + 40 * q**3 + 50 * q * np.diff(blocks[:, TERM_END])
    )
    return float(
        (per_block + (50 + 8 * q) * (terms + 1) * np.maximum(blocks[1:, N_NODES], 1)).sum()
    )
