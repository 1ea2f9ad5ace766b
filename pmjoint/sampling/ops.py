"""The compiled kernel, and a little linear algebra, as PyTensor operations."""

from functools import cache
from typing import Any

import llvmlite.binding
import numba
import numpy as np
import pytensor.tensor as pt
from numba.core import cgutils
from pytensor.gradient import disconnected_type, grad_not_implemented
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

from pmjoint.internals import numba_njit, register_funcify_and_cache_key
from pmjoint.kernel import evaluation
from pmjoint.kernel.calls import gradient
from pmjoint.kernel.lanes import SOURCE_HASH
from pmjoint.kernel.program import Buffers, Part

# Part of the key of every cached graph that holds these operations: raise it when they change.
_VERSION = f"pmjoint_2_{SOURCE_HASH}"


class JointLikelihood(Op):
    """(parameters, effects, offsets, reals, integers) to the log density and its three gradients."""

    __props__ = ()

    def make_node(self, *inputs: Any) -> Apply:
        inputs = tuple(map(pt.as_tensor_variable, inputs))
        return Apply(self, inputs, [pt.dscalar(), *(value.type() for value in inputs[:3])])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        program = [Part(slice(None), Buffers(*inputs[3:]))]
        for output, value in zip(outputs, gradient(program, *inputs[:3]), strict=True):
            output[0] = np.asarray(value)

    def infer_shape(self, *args: Any) -> list:
        return [(), *args[-1][:3]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True] * 4] * 3 + [[False] * 4] * 2

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list:
        changes = [cotangents[0] * output for output in outputs[1:]]
        if any(cotangent.type != disconnected_type for cotangent in cotangents[1:]):
            changes = [grad_not_implemented(self, j, inputs[j]) for j in range(3)]
        return [*changes, disconnected_type(), disconnected_type()]


@cache
def _kernel_by_symbol() -> Any:
    """A call to the kernel by name. A plain call would recompile it into every model's graph."""
    vector, matrix = numba.float64[::1], numba.float64[:, ::1]
    types = (numba.int64, vector, matrix, matrix, vector, numba.uint32[::1], vector, *[matrix] * 3)
    evaluation.evaluate.compile(types)
    compiled = evaluation.evaluate.overloads[types]
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    llvmlite.binding.add_symbol(_VERSION, address)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.call_conv.get_function_type(numba.float64, types)
        function = cgutils.get_or_insert_function(builder.module, kind, _VERSION)
        values = [
            context.get_constant(numba.int64, evaluation.GRADIENT),
            *cgutils.unpack_tuple(builder, args[0]),
        ]
        status, result = context.call_conv.call_function(
            builder, function, numba.float64, types, values
        )
        with builder.if_then(status.is_error, likely=False):
            context.call_conv.return_status_propagate(builder, status)
        return result

    return numba.extending.intrinsic(lambda context, arrays: (numba.float64(arrays), emit))


@register_funcify_and_cache_key(JointLikelihood)
def _funcify_likelihood(op: Op, **kwargs: Any) -> tuple[Any, str]:
    call = _kernel_by_symbol()

    @numba_njit
    def joint_likelihood(
        parameters: Any, effects: Any, offsets: Any, reals: Any, integers: Any
    ) -> Any:
        d_parameters, d_effects = np.empty(parameters.shape), np.empty(effects.shape)
        d_offsets, density = np.empty(offsets.shape), np.empty(())
        density[()] = call((
            np.ascontiguousarray(parameters), np.ascontiguousarray(effects),
            np.ascontiguousarray(offsets), np.ascontiguousarray(reals),
            np.ascontiguousarray(integers), d_parameters, d_offsets, d_effects, d_offsets,
        ))  # fmt: skip
        return density, d_parameters, d_effects, d_offsets

    return joint_likelihood, _VERSION


class LowerInverse(Op):
    """The inverse of a lower triangular matrix. LAPACK's takes seconds longer to compile."""

    __props__ = ()
    gufunc_signature = "(m,m)->(m,m)"
    gufunc_spec = ("numpy.linalg.inv", 1, 1)

    def make_node(self, matrix: Any) -> Apply:
        matrix = pt.as_tensor_variable(matrix)
        return Apply(self, [matrix], [matrix.type()])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        outputs[0][0] = _lower_inverse(inputs[0])

    def infer_shape(self, *args: Any) -> list:
        return args[-1]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list:
        return [-product(product(outputs[0].T, cotangents[0]), outputs[0].T)]


def _lower_inverse(matrix: np.ndarray) -> np.ndarray:
    inverse = np.zeros(matrix.shape)
    for row in range(len(matrix)):
        for column in range(row + 1):
            entry = 1.0 if row == column else 0.0
            for k in range(column, row):
                entry -= matrix[row, k] * inverse[k, column]
            inverse[row, column] = entry / matrix[row, row]
    return inverse


@register_funcify_and_cache_key(LowerInverse)
def _funcify_inverse(op: Op, **kwargs: Any) -> tuple[Any, str]:
    return numba_njit(_lower_inverse, error_model="numpy"), f"{_VERSION}_inverse"


class Product(Op):
    """A product of small matrices. BLAS's takes seconds longer to compile."""

    __props__ = ()
    gufunc_signature = "(m,k),(k,n)->(m,n)"
    gufunc_spec = ("numpy.matmul", 2, 1)

    def make_node(self, left: Any, right: Any) -> Apply:
        return Apply(
            self, [left, right], [pt.matrix(shape=(left.type.shape[0], right.type.shape[1]))]
        )

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        outputs[0][0] = inputs[0] @ inputs[1]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list:
        return [self(cotangents[0], inputs[1].T), self(inputs[0].T, cotangents[0])]


@register_funcify_and_cache_key(Product)
def _funcify_product(op: Op, **kwargs: Any) -> tuple[Any, str]:
    @numba_njit
    def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        result = np.empty((len(left), right.shape[1]))
        for row in range(len(left)):
            for column in range(right.shape[1]):
                entry = 0.0
                for k in range(len(right)):
                    entry += left[row, k] * right[k, column]
                result[row, column] = entry
        return result

    return product, f"{_VERSION}_product"


lower_inverse, product = LowerInverse(), Product()
