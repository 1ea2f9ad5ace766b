"""Small tools for PyTensor graphs."""

import gc
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.logprob.abstract import MeasurableOp
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph import Apply, FunctionGraph, rewrite_graph, vectorize_graph
from pytensor.graph.rewriting.basic import dfs_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.rewriting.subtensor import local_blockwise_inc_subtensor

type Tensor = pt.TensorVariable

PYTHON = pytensor.compile.Mode(linker="py", optimizer=None)
"""For graphs that run once, where compiling would take longer than running."""
COMPILING = threading.RLock()
"""PyTensor's and PyMC's global state is not made for threads."""
_UNLOOP = dfs_rewriter(local_blockwise_inc_subtensor)  # spares a Python loop over the draws


class _Mark(TypeCastingOp):
    """Does nothing, but survives ``copy`` and ``pm.do``, and so shows what those have changed."""

    __props__ = ("variable",)

    def __init__(self, variable: str) -> None:
        self.variable = variable

    def make_node(self, tensor: Tensor) -> Apply:
        return Apply(self, [tensor], [tensor.type()])

    def infer_shape(self, node: Apply, shapes: list) -> list:
        return shapes

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list:
        return cotangents


class Read(_Mark):
    """Where the likelihood takes a variable. ``pm.do`` may put anything there, under any name."""


class Made(_Mark):
    """On a deterministic, as pmjoint defined it."""


def sources_of(output: Tensor) -> set[str]:
    """The names of the random variables, data and ``Made`` deterministics that it depends on."""
    sources = set()
    for variable in ancestors([output]):
        op = variable.owner and variable.owner.op
        is_data = op is None and isinstance(variable, pt.TensorVariable)
        if isinstance(op, Made):
            sources.add(op.variable)
        elif variable.name and (isinstance(op, MeasurableOp) or is_data):
            sources.add(variable.name)
    return sources


def reads_of(outputs: Iterable[Tensor]) -> dict[str, Tensor]:
    """What stands behind each ``Read`` in those graphs."""
    nodes = (variable.owner for variable in ancestors(outputs) if variable.owner)
    return {node.op.variable: node.inputs[0] for node in nodes if isinstance(node.op, Read)}


def unchecked(output: Tensor) -> Tensor:
    """The same graph without its assertions."""
    graph = FunctionGraph(outputs=[output], clone=True, copy_inputs=False)
    for node in graph.toposort():
        if isinstance(node.op, CheckAndRaise) and node in graph.apply_nodes:
            graph.replace(node.outputs[0], node.inputs[0])
    return graph.outputs[0]


@contextmanager
def double_precision() -> Iterator[None]:
    """The kernel works in float64, whatever PyTensor is set to for the user's other models."""
    with pytensor.config.change_flags(floatX="float64"):
        yield


@contextmanager
def uncollected() -> Iterator[None]:
    """Graphs have so many objects that Python would search the whole heap for garbage as they grow.

    With PyMC imported each search takes a fifth of a second, which is long beside a small fit.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def evaluate_batched(variables: list[Tensor], inputs: dict[Tensor, np.ndarray]) -> list[np.ndarray]:
    """Any graph for each row of its inputs. It runs in NumPy: compiling would take longer."""
    with COMPILING:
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
