"""What a program costs to run. It is counted and not timed, so that a seed fixes every choice."""

import numpy as np

from pmjoint.kernel.program import Kind, Program, Tables, read

# Processor cycles for one block, as measured.
_AT_EACH_NODE = {
    Kind.HAZARD: 13,
    Kind.SITE: 20,
    Kind.LOG_RATE: 80,
    Kind.LOG_ODDS: 130,
    Kind.BETA: 650,
    Kind.STUDENT: 120,
    Kind.CENSORED_NORMAL: 350,
    Kind.BINARY: 40,
}
_NODE, _STEP, _BLOCK = 110, 25, 1_200


def work(program: Program) -> float:
    """Roughly the processor cycles that one gradient takes."""
    return sum(_work(read(part.buffers)) for part in program)


def _work(tables: Tables) -> float:
    blocks, terms, q = tables.blocks, tables.terms, int(tables.header.n_effects)

    def by_block(values: np.ndarray) -> np.ndarray:
        running = np.r_[0, np.cumsum(values)]
        return running[blocks["end_term"]] - running[blocks["first_term"]]

    n_steps = (blocks["end_step"] - blocks["first_step"]).astype(int)
    once = _BLOCK + 40 * q**3 + _STEP * n_steps + (110 + 20 * q) * by_block(np.ones(len(terms)))
    leads = terms["follows"] == 0
    costs = np.array([_AT_EACH_NODE[kind] for kind in Kind])[terms["kind"]]
    at_nodes = (_NODE + by_block(costs * leads)) * np.maximum(blocks["n_nodes"], 1)
    at_lines = (35 + 8 * q) * by_block(leads) * (blocks["n_lines"] + 1)
    return float((once + at_nodes + at_lines).sum())
