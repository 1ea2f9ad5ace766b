"""Collect a program's steps and terms, and pack them into its buffers."""

from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from pmjoint.kernel import program as pg
from pmjoint.kernel.lanes import WIDTH
from pmjoint.kernel.program import ONE, PARAMETERS, ZERO, Function, Kind, Program

Slots = int | np.ndarray
"""One slot for all rows, or one for each."""

SHARED = -1
"""The block number of steps that run once for all blocks."""
_OWN = 2**30  # marks a block's own slots until the number of shared ones is known
_TERM_SLOTS = (
    "intercept",
    "common",
    "first_loading",
    "total",
    "after",
    "event",
    "pull",
    "a",
    "b",
    "mask",
)


class Predictor(NamedTuple):
    """η = intercept + common + loadings @ state[columns[:n_columns]], with a row for each term."""

    columns: np.ndarray
    first_loading: Slots
    n_columns: int | np.ndarray
    intercept: Slots = ZERO
    common: Slots = ZERO


@dataclass
class ProgramWriter:
    """Writes all blocks at once: ``block`` gives each row's block, and other arguments broadcast."""

    units: np.ndarray  # (block, lane); a short block repeats a unit
    sizes: np.ndarray  # real units in each block
    n_parameters: int
    effect_of: np.ndarray  # each state column's effect, or n_effects for none
    n_effects: int
    n_offsets: int = 0
    _steps: list[np.ndarray] = field(default_factory=list)  # (row, block/target/source/function)
    _data: list[np.ndarray] = field(default_factory=list)
    _terms: list[np.ndarray] = field(default_factory=list)
    _term_blocks: list[np.ndarray] = field(default_factory=list)
    _columns: list[int] = field(default_factory=list)
    _pairs: list[tuple[int, int, int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.blocks = np.arange(len(self.units))
        self._n_pairs = np.zeros(len(self.units), int)
        self._own_counts = np.zeros(len(self.units), int)
        self._own_rows = np.empty((0, WIDTH))
        # The next free slot of each block. The last is the shared one, so that SHARED indexes it.
        self._next = np.full(len(self.units) + 1, _OWN)
        self._next[SHARED] = PARAMETERS + self.n_parameters
        self.constant_slot = self.common_slots()
        self.censored_slot = self.common_slots()
        self.weight_slot = self.common_slots()
        self.first_state_slot = self.common_slots(len(self.effect_of))
        self.first_linear_slot = self.common_slots(len(self.effect_of))
        self.first_offset_slot = self.common_slots(self.n_offsets)

    def state(self, column: int) -> int:
        return self.first_state_slot + column

    def linear(self, column: int) -> int:
        return self.first_linear_slot + column

    def offset(self, index: int) -> int:
        return self.first_offset_slot + index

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
        target: Slots,
        source: Slots,
        data: ArrayLike,
        function: Function = Function.IDENTITY,
    ) -> None:
        """Add ``data * function(source)`` to ``target``; ``data`` is a number or (row, lane).

        Steps run in the order written. The gradient needs a slot to be complete before it is read.
        """
        table = np.column_stack(np.broadcast_arrays(block, target, source, int(function)))
        rows = np.broadcast_to(np.asarray(data, float), (len(table), WIDTH))
        used = rows.any(axis=1)
        self._steps.append(table[used])
        self._data.append(rows[used])

    def product(
        self,
        block: np.ndarray,
        target: Slots,
        sources: np.ndarray,
        matrix: np.ndarray | sparse.sparray,
    ) -> None:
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

    def holding(self, block: np.ndarray, data: np.ndarray) -> np.ndarray:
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
        self._n_pairs[block] = len(self._pairs)
        return slot

    def hazard_terms(
        self,
        block: np.ndarray,
        predictor: Predictor,
        parallel: bool,
        total: Slots = ZERO,
        after: Slots = ZERO,
        event: Slots = ZERO,
    ) -> None:
        """Add ``total`` e^η to the cumulative hazard, and ``event`` e^η to the hazard at exit.

        Of the first, ``after`` e^η is scored. ``parallel`` says that all terms with this
        ``predictor.common`` read the effects in the same way, so can share one pass over the nodes.
        """
        terms = self._new_terms(block, Kind.HAZARD, predictor)
        terms["total"], terms["after"], terms["event"] = total, after, event
        terms["follows"] = parallel

    def site_terms(self, block: np.ndarray, predictor: Predictor, pull: Slots) -> None:
        """Add η (η / 2 − ``pull``) to the log density."""
        terms = self._new_terms(block, Kind.SITE, predictor)
        terms["pull"] = pull

    def measurement_terms(
        self, block: np.ndarray, kind: Kind, predictor: Predictor, a: Slots, b: Slots, mask: Slots
    ) -> None:
        """Add ``mask`` times the kind's function of η, ``a`` and ``b`` to the log density."""
        terms = self._new_terms(block, kind, predictor)
        terms["a"], terms["b"], terms["mask"] = a, b, mask

    def _new_terms(self, block: np.ndarray, kind: Kind, predictor: Predictor) -> np.ndarray:
        terms = np.zeros(len(block), pg.TERM)
        terms["kind"] = kind
        terms["intercept"] = predictor.intercept
        terms["common"] = predictor.common
        terms["first_loading"] = predictor.first_loading
        terms["first_column"] = len(self._columns)
        terms["n_columns"] = predictor.n_columns
        self._columns += list(predictor.columns)
        self._terms.append(terms)
        self._term_blocks.append(block)
        return terms

    def own_nodes(self, blocks: np.ndarray, counts: np.ndarray, nodes: np.ndarray) -> None:
        """Give each lane of those blocks its own rule, in place of the block's.

        ``nodes`` is (node, effects + log weight, lane), with ``counts`` nodes for each block.
        """
        self._own_counts[blocks] = counts
        self._own_rows = nodes.reshape(-1, WIDTH)

    def finish(self, rules: list[np.ndarray], rule_of: np.ndarray) -> Program:
        """Pack the buffers. A rule is (node, effects + log weight); one with no nodes samples."""
        blocks = np.zeros(len(self.blocks), pg.BLOCK)
        blocks["n_units"] = self.sizes
        blocks["end_slot"] = self._placed(self._next[:SHARED])
        blocks["n_pairs"] = self._n_pairs
        steps, step_blocks, data = self._step_table()
        blocks["first_step"], blocks["end_step"] = self._spans(step_blocks)
        terms, term_blocks = self._term_table()
        blocks["first_term"], blocks["end_term"] = self._spans(term_blocks)

        counts = np.array([len(rule) for rule in rules])
        strides, bounds = zip(*map(_lines, rules), strict=True)
        sizes = np.array([len(bound) for bound in bounds])
        own = self._own_counts > 0
        own_starts = len(data) + _starts(self._own_counts) * (self.n_effects + 1)
        own_bounds = np.arange(self._own_counts.max() + 1)  # each such node is a line
        blocks["own_nodes"] = own
        blocks["n_nodes"] = np.where(own, self._own_counts, counts[rule_of])
        blocks["first_node"] = np.where(own, own_starts, _starts(counts + 1)[rule_of] + 1)
        blocks["first_bound"] = np.where(own, sizes.sum(), _starts(sizes)[rule_of])
        blocks["n_lines"] = np.where(own, self._own_counts, sizes[rule_of] - 1)

        pairs = np.array(self._pairs, pg.PAIR)
        pairs["slot"] = self._placed(pairs["slot"])
        tables = {
            "steps": steps.view(np.uint32),
            "terms": terms.view(np.uint32),
            "blocks": blocks.view(np.uint32),
            "pairs": pairs.view(np.uint32),
            "columns": np.array(self._columns, np.uint32),
            "bounds": np.concatenate([*bounds, own_bounds]).astype(np.uint32),
            "units": self.units.ravel().astype(np.uint32),
            "effect_of": self.effect_of.astype(np.uint32),
        }
        header = self._header(blocks, len(data) + len(self._own_rows))
        lengths = np.array([len(table) for table in tables.values()])
        for name, start in zip(tables, pg.HEADER_LENGTH + _starts(lengths), strict=True):
            header[f"{name}_at"] = start
        integers = np.concatenate([header.view(np.uint32), *tables.values()])

        strided = chain.from_iterable(zip(strides, rules, strict=True))
        parts = [part.ravel() for part in (data, self._own_rows, *strided)]
        reals = np.concatenate(parts, out=_aligned(sum(map(len, parts))))
        return Program(reals, integers)

    def _placed(self, slots: Slots) -> np.ndarray:
        """The slots' final numbers, with a block's own after the shared ones."""
        return np.where(slots >= _OWN, slots - _OWN + self._next[SHARED], slots)

    def _spans(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each block's first row, and one past its last, in a table that is sorted by block."""
        return np.searchsorted(block, self.blocks), np.searchsorted(block, self.blocks, "right")

    def _step_table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The steps in order of block, their blocks, and their rows of data."""
        block, target, source, function = np.concatenate(self._steps).T
        order = np.argsort(block, kind="stable")
        steps = np.zeros(len(order), pg.STEP)
        steps["target"] = self._placed(target[order])
        steps["source"] = self._placed(source[order])
        steps["function"] = function[order]
        steps["data_row"], data = _distinct_rows(np.concatenate(self._data), order)
        return steps, block[order], data

    def _term_table(self) -> tuple[np.ndarray, np.ndarray]:
        """The terms in order of block, and their blocks."""
        block = np.concatenate(self._term_blocks)
        order = np.argsort(block, kind="stable")
        # NumPy copies records field by field, so they are joined as plain integers.
        joined = np.concatenate([terms.view(np.uint32) for terms in self._terms])
        terms, block = joined.view(pg.TERM).take(order), block[order]
        for name in _TERM_SLOTS:
            terms[name] = self._placed(terms[name])
        # The first of a hazard's terms in a block has none to follow.
        continues = np.zeros(len(terms), bool)
        continues[1:] = (np.diff(block) == 0) & (np.diff(terms["common"]) == 0)
        terms["follows"] &= continues
        return terms, block

    def _header(self, blocks: np.ndarray, n_data_rows: int) -> np.ndarray:
        header = np.zeros(1, pg.HEADER)
        header["n_effects"] = self.n_effects
        header["n_offsets"] = self.n_offsets
        header["n_shared_steps"] = blocks["first_step"][0]
        header["n_shared_slots"] = self._next[SHARED]
        header["n_data_rows"] = n_data_rows
        header["constant_slot"] = self._placed(self.constant_slot)
        header["censored_slot"] = self._placed(self.censored_slot)
        header["weight_slot"] = self._placed(self.weight_slot)
        header["first_state_slot"] = self._placed(self.first_state_slot)
        header["first_linear_slot"] = self._placed(self.first_linear_slot)
        header["first_offset_slot"] = self._placed(self.first_offset_slot)
        header["max_slots"] = blocks["end_slot"].max()
        header["max_steps"] = (blocks["end_step"] - blocks["first_step"]).max()
        header["max_terms"] = (blocks["end_term"] - blocks["first_term"]).max()
        header["max_nodes"] = max(blocks["n_nodes"].max(), 1)
        return header


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def _lines(rule: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stride after a rule's heaviest node, and the bounds of the lines that repeat it."""
    if len(rule) < 2:  # sampled effects count as one node
        return np.zeros(rule.shape[1]), np.arange(2)
    moves = np.diff(rule, axis=0)
    stride = moves[rule[:-1, -1].argmax()]
    is_break = np.abs(moves - stride)[:, :-1].max(axis=1) > 1e-13
    return stride, np.concatenate([[0], 1 + np.flatnonzero(is_break), [len(rule)]])


def _aligned(size: int) -> np.ndarray:
    """An array that starts on a cache line, so that no vector load straddles two."""
    buffer = np.empty(size + 8)
    start = -buffer.ctypes.data % 64 // 8
    return buffer[start : start + size]


def _distinct_rows(rows: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Store each row once, in order of first use: the kernel's speed is set by memory traffic."""
    bits = rows.view(np.uint64)
    odd = np.random.default_rng(0).integers(2**63, size=WIDTH, dtype=np.uint64) * 2 + 1
    index, hashes = pd.factorize(((bits ^ (bits >> 31)) @ odd)[order])
    source = np.empty(len(hashes), int)
    source[index] = order
    distinct = rows[source]
    if not (distinct.view(np.uint64)[index] == bits[order]).all():  # two rows share a hash
        return np.arange(len(rows)), rows[order]
    return index, distinct
