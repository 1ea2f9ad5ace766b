"""Changes of variable that let PyMC's own samplers start, whatever the data's units.

They jitter each start by ±1, which for a slope per day would overflow every hazard.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from pmjoint.design.arrays import inner
from pmjoint.integration.modes import Whitening
from pmjoint.model.graphs import Tensor


class Scaled(Transform):
    name, ndim_supp = "scaled", 0

    def __init__(self, step: np.ndarray) -> None:
        self.step = step

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return value / self.step

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return value * self.step

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return pt.zeros_like(value) + np.log(self.step)


class Whitened(Transform):
    """Each subject's effects in units of their own uncertainty, which is found on first use."""

    name, ndim_supp = "whitened", 1

    def __init__(self, find: Callable[[], Whitening]) -> None:
        self._find = find

    @cached_property
    def _whitening(self) -> Whitening:
        return self._find()

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        mean, root = self._whitening
        return inner((value - mean)[..., None, :], np.linalg.inv(root))

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        mean, root = self._whitening
        return inner(value[..., None, :], root) + mean

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return pt.zeros_like(value[..., 0]) + np.linalg.slogdet(self._whitening.root)[1]
