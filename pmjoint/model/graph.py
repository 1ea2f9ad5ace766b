"""The kernel's likelihood as an ordinary PyTensor graph, for backends that cannot call numba."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import normal_lcdf
from pytensor.graph import FunctionGraph

from pmjoint.errors import SpecError
from pmjoint.kernel import program as pg
from pmjoint.kernel.lanes import WIDTH
from pmjoint.model.factor import LowerFactor
from pmjoint.model.ops import JointLikelihood, LowerInverse, Product

_FUNCTIONS = [lambda x: x, pt.exp, pt.log, pt.gammaln, lambda x: x * pt.log(x)]
_MEASUREMENTS = {
    pg.POISSON: lambda eta, a, b: a * eta - b * pt.exp(eta),
    pg.BINOMIAL: lambda eta, a, b: a * eta - b * pt.softplus(eta),
    pg.BETA: lambda eta, a, b: (
        a * pt.sigmoid(eta) - sum(pt.gammaln(b * pt.sigmoid(x)) for x in (eta, -eta))
    ),
    pg.STUDENT: lambda eta, a, b: -a * pt.log1p(b * eta**2),
    pg.CENSORED_NORMAL: lambda eta, a, b: normal_lcdf(0, 1, b * eta),
}


def without_kernels(output: Any) -> Any:
    """``output``, whose data must be constants, with pmjoint's own operations written out."""
    graph = FunctionGraph(outputs=[output], clone=True, copy_inputs=False)
    for node in graph.toposort():
        if isinstance(node.op, JointLikelihood):
            program = pg.Program(*(variable.data for variable in node.inputs[3:]))
            graph.replace(node.outputs[0], log_likelihood(program, *node.inputs[:3]))
        elif isinstance(node.op, LowerInverse):
            matrix = node.inputs[0]
            inverse = pt.linalg.solve_triangular(matrix, pt.identity_like(matrix), lower=True)
            graph.replace(node.outputs[0], inverse)
        elif isinstance(node.op, LowerFactor):
            graph.replace(node.outputs[0], pt.linalg.cholesky(node.inputs[0] @ node.inputs[0].T))
        elif isinstance(node.op, Product):
            graph.replace(node.outputs[0], pt.dot(*node.inputs))
    return graph.outputs[0]


def _run_steps(slots: Any, size: int, steps: np.ndarray, pool: np.ndarray) -> Any:
    """All the steps whose sources are ready run together."""
    stage = np.zeros(size, int)
    while (stage[steps[:, pg.TARGET]] <= stage[steps[:, pg.SOURCE]]).any():
        np.maximum.at(stage, steps[:, pg.TARGET], stage[steps[:, pg.SOURCE]] + 1)
    kinds = len(_FUNCTIONS) * stage[steps[:, pg.SOURCE]] + steps[:, pg.FUNCTION]
    for kind in np.unique(kinds):
        target, source, data, _ = steps[kinds == kind].T
        slots = slots[target].inc(pool[data] * _FUNCTIONS[kind % len(_FUNCTIONS)](slots[source]))
    return slots


def log_likelihood(program: pg.Program, parameters: Any, effects: Any, offsets: Any) -> Any:
    """The same number as ``kernel.evaluate``, for sampled effects."""
    n_shared, q, n_state = (
        int(program.integers[i]) for i in (pg.N_SHARED, pg.N_EFFECTS, pg.N_STATE)
    )
    steps, terms = pg.table(program, pg.STEPS, 4), pg.table(program, pg.TERMS, pg.FOLLOWS + 1)
    blocks, pairs = pg.table(program, pg.BLOCKS, pg.SIZE + 1), pg.table(program, pg.PAIRS, 3)
    columns, effect_of = (pg.table(program, which, 1)[:, 0] for which in (pg.COLUMNS, pg.EFFECT_OF))
    units = pg.table(program, pg.UNITS, WIDTH)
    pool = program.reals[: program.integers[pg.N_POOL] * WIDTH].reshape(-1, WIDTH)
    if q and blocks[:, pg.N_NODES].any():
        raise SpecError(
            'This backend needs build_model(..., effects="sampled"), and under delayed entry also '
            'JointSpec(..., entry="from_entry").'
        )

    # Here every block keeps its own slots, end to end after the shared ones.
    sizes, everyone = blocks[1:, pg.SLOT_END] - n_shared, np.arange(len(units))
    shift = np.cumsum(sizes) - sizes

    def at(slot: Any, block: np.ndarray) -> np.ndarray:
        return np.where(slot < n_shared, slot, slot + shift[block])

    def local(first: int, count: int) -> np.ndarray:
        return at(n_shared + first + np.arange(count), everyone[:, None])

    n_first = blocks[0, pg.STEP_END]
    shared = pt.zeros(n_shared)[pg.ONE : pg.PARAMETERS + parameters.shape[0]].set(
        pt.concatenate([[1.0], parameters])
    )
    shared = _run_steps(pt.tile(shared[:, None], (1, WIDTH)), n_shared, steps[:n_first], pool)
    slots = pt.concatenate([shared, pt.zeros((int(sizes.sum()), WIDTH))])
    if not isinstance(offsets, pt.TensorConstant):
        first = at(n_shared + pg.STATE + 2 * n_state, everyone)
        slots = slots[first[:, None] + pt.arange(offsets.shape[1])].set(
            offsets[units].swapaxes(1, 2)
        )
    own, block = steps[n_first:].copy(), np.repeat(everyone, np.diff(blocks[:, pg.STEP_END]))
    own[:, :2] = at(own[:, :2], block[:, None])
    slots = _run_steps(slots, n_shared + sizes.sum(), own, pool)

    # Arrays are now (block, lane, ...).
    state, linear = (slots[local(pg.STATE + s * n_state, n_state)].swapaxes(1, 2) for s in (0, 1))
    density = slots[local(pg.CONSTANT, 1)[:, 0]]
    if q:
        used = np.arange(len(pairs)) < blocks[1:, pg.N_PAIRS, None]
        entries = slots[np.where(used, at(pairs[:, 2], everyone[:, None]), pg.ZERO)].swapaxes(1, 2)
        placing = np.eye(q + 1)[effect_of, :q]
        slope = linear - (entries * state[..., pairs[:, 1]]) @ np.eye(n_state)[pairs[:, 0]]
        cells = (placing[pairs[:, 0], :, None] * placing[pairs[:, 1], None]).reshape(len(pairs), -1)
        factor = parameters[-q * q :].reshape((q, q))
        lower = pt.linalg.cholesky(
            (entries @ cells).reshape((len(units), WIDTH, q, q)) + factor.T @ factor
        )
        centre = pt.linalg.solve_triangular(lower, slope @ placing, lower=True, b_ndim=1)
        noise = effects[units]
        density += ((slope + linear) * state).sum(-1) / 2 + (centre**2 - noise**2).sum(-1) / 2
        density += (
            pt.log(pt.diagonal(factor) / pt.diagonal(lower, axis1=2, axis2=3)).sum(-1)
            - q * np.log(2 * np.pi) / 2
        )
        state += (
            pt.linalg.solve_triangular(lower.mT, centre + noise, lower=False, b_ndim=1) @ placing.T
        )

    block = np.repeat(everyone, np.diff(blocks[:, pg.TERM_END]))
    eta = slots[at(terms[:, pg.BASE], block)] + slots[at(terms[:, pg.OFFSET], block)]
    for c in range(terms[:, pg.N_COLUMNS].max()):
        has = c < terms[:, pg.N_COLUMNS]
        loading = slots[np.where(has, at(terms[:, pg.LOADINGS] + c, block), pg.ZERO)]
        eta += (
            loading
            * state.swapaxes(1, 2)[block, columns[np.where(has, terms[:, pg.FIRST_COLUMN] + c, 0)]]
        )
    at_exit = slots[local(pg.CENSORED, 1)[:, 0]]
    for kind in np.unique(terms[:, pg.KIND]):
        rows = np.flatnonzero(terms[:, pg.KIND] == kind)
        x, own = eta[rows], block[rows]
        total, after, event = (
            slots[at(terms[rows, f], own)] for f in (pg.TOTAL, pg.AFTER, pg.EVENT)
        )
        if kind == pg.HAZARD:
            density = density[own].inc(-total * pt.exp(x))
            at_exit = at_exit[own].inc(event * pt.exp(x))
        else:
            value = (
                x * (x / 2 - total)
                if kind == pg.SITE
                else event * _MEASUREMENTS[kind](x, total, after)
            )
            density = density[own].inc(value)
    return (slots[local(pg.WEIGHT, 1)[:, 0]] * (density + pt.log(at_exit))).sum()
