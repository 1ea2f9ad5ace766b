"""A target's log density and gradient as one compiled function, reused by models of the same form."""

from collections import deque
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import compile as compile_graph
from pytensor.compile import SharedVariable, get_mode
from pytensor.graph import FunctionGraph, clone_replace, rewrite_graph
from pytensor.graph.basic import equal_computations
from pytensor.graph.traversal import graph_inputs

from pmjoint.errors import FitError
from pmjoint.internals import unwrapped, without_gil
from pmjoint.model.graphs import COMPILING, Tensor, uncollected
from pmjoint.sampling.factor import LowerFactor
from pmjoint.sampling.ops import LowerInverse, Product
from pmjoint.sampling.target import Target


class _Compiled(NamedTuple):
    inputs: list[Tensor]
    logp: Tensor
    function: Callable


class Density(NamedTuple):
    """``function(*coordinates, effects, *data)`` gives the log density, then its gradient in each
    coordinate and in the whitened effects. Those are an empty matrix if they are integrated out."""

    function: Callable
    shared: list[SharedVariable]

    def data(self) -> list[np.ndarray]:
        return [variable.get_value(borrow=True) for variable in self.shared]


# Inferred shapes would double the graph with checks that its operations make anyway.
_MODE = get_mode("NUMBA").excluding("ShapeOpt")
_RECENT: deque[_Compiled] = deque(maxlen=32)


def _same(known: _Compiled, inputs: list[Tensor], logp: Tensor) -> bool:
    types = [[variable.type for variable in group] for group in (known.inputs, inputs)]
    return types[0] == types[1] and equal_computations([known.logp], [logp], known.inputs, inputs)


def _inputs(target: Target) -> tuple[list[Tensor], list[SharedVariable]]:
    values = [*(own.value for own in target.coordinates), target.effects]
    return values, [v for v in graph_inputs([target.logp]) if isinstance(v, SharedVariable)]


def _with_gradient(logp: Tensor, values: list[Tensor]) -> list[Tensor]:
    stable = rewrite_graph(logp, include=["canonicalize", "stabilize"], clone=True)
    return [stable, *pt.grad(stable, values, disconnected_inputs="ignore")]


def compile_density(target: Target) -> Density:
    """Data and prior values are arguments, so a change in them alone compiles nothing."""
    with COMPILING, uncollected():
        values, shared = _inputs(target)
        inputs = [variable.type() for variable in [*values, *shared]]
        logp = clone_replace(target.logp, dict(zip([*values, *shared], inputs, strict=True)))
        for known in _RECENT:
            if _same(known, inputs, logp):
                return Density(known.function, shared)
        outputs = _with_gradient(logp, inputs[: len(values)])
        mode = _MODE if target.route == "kernel" else "NUMBA"
        function = without_gil(compile_graph(inputs, outputs, mode=mode, on_unused_input="ignore"))
        if target.route == "kernel":  # the general route's graph holds the data, and fits no others
            _RECENT.appendleft(_Compiled(inputs, logp, function))
        return Density(function, shared)


def compile_jax_density(target: Target) -> Density:
    """The same through PyTensor's JAX backend, which needs every shape and index as a constant."""
    if find_spec("jax") is None:
        raise FitError("backend='jax' needs the extra: pip install '.[jax]' in a clone of pmjoint.")
    values, shared = _inputs(target)
    size = (
        (len(target.built.setup.cohort), target.design.n_effects)
        if target.design.markers
        else (0, 0)
    )
    shapes = [*(own.start.shape for own in target.coordinates), size]
    sized = [pt.tensor(shape=shape) for shape in shapes]
    fixed = {v: pt.constant(v.get_value()) for v in shared} | dict(zip(values, sized, strict=True))
    with COMPILING:
        logp = _plain_algebra(clone_replace(target.logp, fixed, rebuild_strict=False))
        outputs = _with_gradient(logp, sized)
        function = unwrapped(compile_graph(sized, outputs, mode="JAX", on_unused_input="ignore"))
    return Density(lambda *arguments: list(map(np.asarray, function(*arguments))), [])


def _plain_algebra(output: Tensor) -> Tensor:
    """With PyTensor's own operations for those of pmjoint's that only numba can compile."""
    graph = FunctionGraph(outputs=[output], clone=True, copy_inputs=False)
    for node in graph.toposort():
        first = node.inputs[0]
        match node.op:
            case LowerInverse():
                plain = pt.linalg.solve_triangular(first, pt.identity_like(first), lower=True)
            case LowerFactor():
                plain = pt.linalg.cholesky(first @ first.T)
            case Product():
                plain = pt.dot(*node.inputs)
            case _:
                continue
        graph.replace(node.outputs[0], plain)
    return graph.outputs[0]
