"""The table of a model's priors: a row for each number that has a prior of its own.

The model's named variables and the sampler's pooled ones are both made from it.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from pmjoint.components.priors import BOUNDED, REAL, Prior, normal
from pmjoint.design.arrays import Array, namespace
from pmjoint.errors import SpecError
from pmjoint.model.graphs import Tensor

ZERO = -1
"""Stands for a constant zero among *handles*, which are positions in the table."""
JITTER = 0.1
"""Of a natural unit: how far PyMC's jitter of ±1 moves a start."""
NO_LIMIT = 2.0**200
"""A power of two, so that dividing by it rounds nothing."""
_AFFINE = {"Cauchy": ("alpha", "beta"), "Laplace": ("mu", "b"), "Logistic": ("mu", "s")}


class Shrinking(NamedTuple):
    """A prior SD that is estimated: the quantity ``scale``, or for a horseshoe τ, λ and the slab.

    The data's log likelihood in the shrunken x is about ``pull × x − information × x² / 2``.
    """

    scale: int
    local: int | None
    slab: float
    information: float
    pull: float


class Quantity(NamedTuple):
    """A number, and the *variate* that has its ``prior``: itself, or a plain function of it.

    ``group`` names the variable that it belongs to, and ``role`` how the variate differs from that.
    ``start`` is a first guess at the variate, and ``unit`` is the number's natural size.
    """

    group: str
    label: str
    role: str
    prior: Prior
    start: float
    unit: float = 1.0
    is_positive: bool = False
    power: float = 1.0
    limit: float = NO_LIMIT
    shrinking: Shrinking | None = None
    stated: Prior | None = None
    """The prior for power scaling, if not ``prior``."""


class Source(Protocol):
    """Quantities as tensors, and the algebra to combine them with."""

    def take(self, handles: np.ndarray) -> Tensor: ...
    def constant(self, values: np.ndarray) -> Tensor: ...
    def product(self, left: Tensor, right: Tensor) -> Tensor: ...
    def lower_inverse(self, matrix: Tensor) -> Tensor: ...


def location_scale(prior: Prior) -> tuple[str, str, dict[str, float]]:
    """The names of those two parameters, and all parameters with those two among them."""
    location, scale = _AFFINE.get(prior.distribution, ("mu", "sigma"))
    values = dict(prior.parameters)
    precision = values.pop("tau", values.pop("lam", 1.0))
    return location, scale, {location: 0.0, scale: precision**-0.5} | values


def _above_zero(prior: Prior, what: str) -> Prior:
    """The prior of something positive; a normal or flat one is cut at zero."""
    if prior.distribution == "Normal":
        return Prior("TruncatedNormal", location_scale(prior)[2], lower=0.0)
    if prior.distribution == "Flat":
        return Prior("HalfFlat")
    lower = prior.parameters.get("lower", -(prior.distribution == "TruncatedNormal"))
    if prior.distribution in REAL or lower < 0:
        raise SpecError(f"{what} is positive, so {prior!r} cannot be its prior.")
    return prior


def horseshoe_sd(scale: Array, local: Array, slab: Array) -> Array:
    return ((scale * local) ** -2 + slab**-2) ** -0.5


def tapered(variate: Array, limit: Array) -> Array:
    return limit * namespace(variate).tanh(variate / limit)


@dataclass
class Quantities:
    """Each method adds a row, and returns its handle."""

    rows: list[Quantity] = field(default_factory=list)

    def _add(self, quantity: Quantity) -> int:
        self.rows.append(quantity)
        return len(self.rows) - 1

    def real(
        self, group: str, label: str, prior: Prior, start: float, unit: float, role: str = "centred"
    ) -> int:
        if prior.distribution not in REAL + BOUNDED and start <= 0:
            start = JITTER * unit
        return self._add(Quantity(group, label, role, prior, start, unit))

    def tapered(
        self, group: str, label: str, prior: Prior, start: float, unit: float, limit: float
    ) -> int:
        """As flat around zero as that normal prior, but with no mass beyond ±``limit``."""
        # The 2 undoes the curvature of tanh's Jacobian.
        sd = (prior.parameters["sigma"] ** -2 + 2 * limit**-2) ** -0.5
        start = limit * np.arctanh(start / limit)
        return self._add(
            Quantity(group, label, "untapered", normal(0, sd), start, unit, limit=limit)
        )

    def join_tapered(self, handles: list[int]) -> None:
        """Let normal priors with no limit share a variable with tapered ones of their group."""
        groups = {self.rows[h].group for h in handles if self.rows[h].role == "untapered"}
        for handle in handles:
            row = self.rows[handle]
            if row.group in groups and (row.role, row.prior.distribution) == ("centred", "Normal"):
                self.rows[handle] = row._replace(role="untapered")

    def positive(
        self, group: str, label: str, prior: Prior, start: float, power: int = 1, role: str = ""
    ) -> int:
        """A number whose ``power`` has the prior: 2 for an SD with a prior on its variance."""
        prior, role = _above_zero(prior, group), "squared" if power == 2 else role or "positive"
        return self._add(
            Quantity(group, label, role, prior, start**power, is_positive=True, power=power)
        )

    def correlation(self, label: str, eta: float, n_later: int, start: float) -> int:
        """A partial correlation under LKJ(eta), in a column with ``n_later`` effects below it.

        Its variate is (1 + it) / 2.
        """
        shape = float(eta + (n_later - 1) / 2)
        prior = Prior("Beta", alpha=shape, beta=shape)
        # The density of the correlation matrix itself is the product of these, with no Jacobian.
        stated = Prior("Beta", alpha=float(eta), beta=float(eta))
        return self._add(
            Quantity("effect_corr", label, "partial", prior, (start + 1) / 2, stated=stated)
        )

    def shrunken(self, group: str, label: str, unit: float, shrinking: Shrinking) -> int:
        """Normal(0, estimated SD × unit). Its variate is standard normal."""
        return self._add(Quantity(group, label, "z", normal(0, 1), 0.0, unit, shrinking=shrinking))

    def _prior_sds(self, rows: list[Quantity], source: Source) -> Array:
        parts = [row.shrinking for row in rows if row.shrinking]
        sds = source.take(np.array([part.scale for part in parts]))
        if parts[0].local is not None:
            local = source.take(np.array([part.local for part in parts]))
            sds = horseshoe_sd(sds, local, np.array([part.slab for part in parts]))
        return sds * np.array([row.unit for row in rows])

    def from_variates(self, handles: list[int], variates: Array, source: Source) -> Array:
        """The numbers themselves. The ``handles`` all have one role."""
        rows = [self.rows[handle] for handle in handles]
        match rows[0].role:
            case "untapered":
                return tapered(variates, np.array([row.limit for row in rows]))
            case "squared":
                return variates**0.5
            case "partial":
                return 2 * variates - 1
            case "z":
                return variates * self._prior_sds(rows, source)
        return variates
