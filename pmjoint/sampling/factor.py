"""Γ from any square root of the effects' covariance, as a PyTensor operation."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

from pmjoint.internals import numba_njit, register_funcify_and_cache_key
from pmjoint.sampling.ops import lower_inverse, product

_VERSION = "pmjoint_factor_2"  # part of the key of cached graphs: raise it when this file changes


class LowerFactor(Op):
    """The lower triangular L with LL' = MM', by Gram-Schmidt on the rows of M."""

    __props__ = ()
    gufunc_signature = "(m,m)->(m,m)"

    def make_node(self, matrix: Any) -> Apply:
        matrix = pt.as_tensor_variable(matrix)
        return Apply(self, [matrix], [matrix.type()])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        outputs[0][0] = _lower_factor(inputs[0])

    def infer_shape(self, *args: Any) -> list:
        return args[-1]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list:
        """With M = LQ and S the lower triangle of L'L̄ made symmetric, M̄ = L⁻ᵀSQ."""
        inverse = lower_inverse(outputs[0])
        middle = mirrored(product(outputs[0].T, cotangents[0]))
        return [product(inverse.T, product(middle, product(inverse, inputs[0])))]


class Mirrored(Op):
    """The symmetric matrix with a given lower triangle. ``pt.tril`` takes longer to compile."""

    __props__ = ()

    def make_node(self, matrix: Any) -> Apply:
        return Apply(self, [matrix], [matrix.type()])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        outputs[0][0] = _mirrored(inputs[0])


def _lower_factor(matrix: np.ndarray) -> np.ndarray:
    size, rows, lower = len(matrix), matrix.copy(), np.zeros(matrix.shape)
    for column in range(size):
        for row in range(column, size):
            entry = 0.0
            for k in range(size):
                entry += rows[row, k] * rows[column, k]
            if row == column:
                lower[row, column] = np.sqrt(entry)
                continue
            lower[row, column] = entry / lower[column, column]
            for k in range(size):
                rows[row, k] -= lower[row, column] / lower[column, column] * rows[column, k]
    return lower


def _mirrored(matrix: np.ndarray) -> np.ndarray:
    result = np.empty(matrix.shape)
    for row in range(len(matrix)):
        for column in range(row + 1):
            result[row, column] = result[column, row] = matrix[row, column]
    return result


@register_funcify_and_cache_key(LowerFactor)
def _funcify_factor(op: Op, **kwargs: Any) -> tuple[Callable, str]:
    return numba_njit(_lower_factor, error_model="numpy"), _VERSION


@register_funcify_and_cache_key(Mirrored)
def _funcify_mirrored(op: Op, **kwargs: Any) -> tuple[Callable, str]:
    return numba_njit(_mirrored), f"{_VERSION}_mirrored"


to_lower, mirrored = LowerFactor(), Mirrored()
