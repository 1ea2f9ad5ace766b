"""Formulas are written once, and run on NumPy's arrays or on PyTensor's."""

from types import ModuleType

import numpy as np
import pytensor.tensor as pt

type Array = np.ndarray | pt.TensorVariable


def namespace(*arrays: Array | None) -> ModuleType:
    """PyTensor if any of them is part of a graph, and otherwise NumPy."""
    return pt if any(isinstance(array, pt.TensorVariable) for array in arrays) else np


def inner(first: Array, second: Array) -> Array:
    """The sum of products along the last axis."""
    if namespace(first, second) is np:
        return np.einsum("...j,...j->...", first, second)  # spares an array of the products
    return (first * second).sum(axis=-1)
