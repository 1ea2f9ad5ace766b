"""All that pmjoint's Python code takes from the private parts of PyMC, PyTensor and nutpie.

``pyproject.toml`` stops each of them at the last minor version that was tested. The compiled code also
extends numba, in ``kernel/lanes.py`` and ``sampling/ops.py``.
"""

from collections.abc import Callable

from nutpie.compiled_pyfunc import from_pyfunc  # samples a density that is compiled already
from pymc.distributions.custom import CustomDistRV  # pm.CustomDist leaks a class for each model
from pymc.distributions.distribution import _support_point as support_point
from pymc.logprob.abstract import _logprob as logprob
from pytensor.compile import Function
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

__all__ = [
    "CustomDistRV",
    "from_pyfunc",
    "logprob",
    "numba_njit",
    "register_funcify_and_cache_key",
    "support_point",
    "unwrapped",
    "without_gil",
]


def unwrapped(function: Function) -> Callable:
    """The code that numba or JAX compiled. PyTensor's wrapper holds the GIL, and one set of inputs."""
    return function.vm.jit_fn


def without_gil(function: Function) -> Callable:
    """The same from numba, such that chains can run it side by side."""
    function.vm.jit_fn.targetoptions["nogil"] = True
    return unwrapped(function)
