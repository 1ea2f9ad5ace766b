"""A model's log density and gradient as one compiled function, reused by models of the same form."""

import threading
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import compile as compile_graph
from pytensor.compile import SharedVariable, get_mode
from pytensor.graph import clone_replace, rewrite_graph, vectorize_graph
from pytensor.graph.basic import equal_computations
from pytensor.graph.rewriting.basic import dfs_rewriter
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.rewriting.subtensor import local_blockwise_inc_subtensor

from pmjoint.errors import FitError
from pmjoint.model.builders import EFFECTS, effects_input
from pmjoint.model.graph import without_kernels
from pmjoint.model.pool import PYTHON


class _Compiled(NamedTuple):
    inputs: list[Any]
    logp: Any
    function: Callable


# Inferred shapes would double the graph with checks that its operations make anyway.
_MODE = get_mode("NUMBA").excluding("ShapeOpt")
_UNLOOP = dfs_rewriter(local_blockwise_inc_subtensor)  # spares a Python loop over the draws
_RECENT: deque[_Compiled] = deque(maxlen=32)
_COMPILING = threading.Lock()  # PyTensor's and PyMC's global state is not made for threads


@dataclass(frozen=True)
class Density:
    """``function(*values, effects, *data)`` gives the log density, then its gradient in each value
    and in the whitened effects. Those are an empty matrix if the program integrates them out."""

    function: Callable
    shared: list[Any]

    def data(self) -> list[np.ndarray]:
        return [variable.get_value(borrow=True) for variable in self.shared]


def _same(known: _Compiled, inputs: list[Any], logp: Any) -> bool:
    types = [[variable.type for variable in group] for group in (known.inputs, inputs)]
    return types[0] == types[1] and equal_computations([known.logp], [logp], known.inputs, inputs)


def _graph(model: pm.Model) -> tuple[Any, list[Any], list[Any]]:
    """The log density, its values and its data: one graph, whichever way the effects are treated."""
    free = [variable for variable in model.free_RVs if variable.name != EFFECTS]
    logp = model.logp([*free, *model.observed_RVs, *model.potentials])
    effects = effects_input(model)
    values = [*(model.rvs_to_values[v] for v in free), model.rvs_to_values.get(effects, effects)]
    inputs = graph_inputs([logp])
    return logp, values, [v for v in inputs if isinstance(v, SharedVariable) and v not in values]


def compile_density(model: pm.Model) -> Density:
    """Data and prior values are arguments, so a change in them alone compiles nothing."""
    with _COMPILING:
        logp, values, shared = _graph(model)
        inputs = [variable.type() for variable in [*values, *shared]]
        logp = clone_replace(logp, dict(zip([*values, *shared], inputs, strict=True)))
        for known in _RECENT:
            if _same(known, inputs, logp):
                return Density(known.function, shared)
        stable = rewrite_graph(logp, include=["canonicalize", "stabilize"], clone=True)
        outputs = [stable, *pt.grad(stable, inputs[: len(values)], disconnected_inputs="ignore")]
        with model:
            compiled = compile_graph(inputs, outputs, mode=_MODE, on_unused_input="ignore")
        function = compiled.vm.jit_fn
        function.targetoptions["nogil"] = True  # so that chains run side by side
        _RECENT.appendleft(_Compiled(inputs, logp, function))
        return Density(function, shared)


def compile_jax_density(model: pm.Model) -> Density:
    """The same through JAX, with the kernel written out as a graph and the data as constants."""
    if find_spec("jax") is None:
        raise FitError("backend='jax' needs the extra: pip install '.[jax]' in a clone of pmjoint.")
    logp, values, shared = _graph(model)
    compiled: list[Any] = [(), None]

    def function(*arguments: Any) -> list[np.ndarray]:
        data = arguments[len(values) :]
        if list(map(id, data)) != list(map(id, compiled[0])):  # first call, or new nodes
            constants = {v: pt.constant(d) for v, d in zip(shared, data, strict=True)}
            sized = [pt.tensor(shape=a.shape) for a in arguments[: len(values)]]  # JAX needs shapes
            fixed = constants | dict(zip(values, sized, strict=True))
            plain = without_kernels(clone_replace(logp, fixed, rebuild_strict=False))
            with _COMPILING, model:
                outputs = [plain, *pt.grad(plain, sized, disconnected_inputs="ignore")]
                compiled[:] = (
                    data,
                    compile_graph(sized, outputs, mode="JAX", on_unused_input="ignore").vm.jit_fn,
                )
        return list(map(np.asarray, compiled[1](*arguments[: len(values)])))

    return Density(function, shared)


def evaluate_variables(
    model: pm.Model, variables: list[Any], values: dict[str, np.ndarray]
) -> list[np.ndarray]:
    """Variables for all draws at once, from the value variables (draw, ...)."""
    with _COMPILING:
        outputs = model.replace_rvs_by_values(variables)
    return evaluate_batched(
        outputs, {v: values[v.name] for v in model.value_vars if v.name in values}
    )


def evaluate_batched(variables: list[Any], inputs: dict[Any, np.ndarray]) -> list[np.ndarray]:
    """Any graph for each row of its inputs. It runs in NumPy: compiling would take longer."""
    with _COMPILING:
        batched = {v: pt.tensor(shape=(None, *v.type.shape), dtype=v.dtype) for v in inputs}
        outputs = rewrite_graph(
            vectorize_graph(variables, batched), include=(), custom_rewrite=_UNLOOP, clone=True
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "More than one multi-output")
            function = pytensor.function(
                list(batched.values()),
                outputs,
                mode=PYTHON,
                on_unused_input="ignore",
                accept_inplace=True,
            )
    count = len(next(iter(inputs.values())))
    results = function(*(values.astype(v.dtype, copy=False) for v, values in inputs.items()))
    return [
        np.broadcast_to(result, (count, *result.shape[result.ndim - variable.ndim :]))
        for variable, result in zip(variables, results, strict=True)
    ]
