"""A model's priors, gathered into one variable for each kind of distribution.

Compiling a graph takes far longer than sampling a small model. With the priors pooled, and all
numbers passed as data, most specs have the very same graph, and so share one compiled function.
Each pooled variable is also centred and scaled by the pilot fit.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike, DTypeLike

from pmjoint.components.priors import REAL, Prior
from pmjoint.design.arrays import Array, namespace
from pmjoint.model.graphs import PYTHON, Tensor, unchecked
from pmjoint.model.quantities import (
    JITTER,
    NO_LIMIT,
    ZERO,
    Quantity,
    horseshoe_sd,
    location_scale,
    tapered,
)
from pmjoint.sampling.ops import lower_inverse, product

ONE = -2
"""Like ``ZERO``, the handle of a constant."""


def datum(values: ArrayLike, dtype: DTypeLike = float) -> Tensor:
    """Numbers as an input of the graph, not a constant, so that compiled code fits any values."""
    return pytensor.shared(np.array(values, dtype, order="C"))


def joined(known: list[float], parts: Sequence[tuple[Tensor, int | tuple[int, ...]]]) -> Tensor:
    """The numbers ``known``, then each (tensor, shape) flattened, as one vector.

    The gradient of ``pt.concatenate`` takes seconds longer to compile than this does.
    """
    ends = len(known) + np.cumsum([0, *(np.prod(shape) for _, shape in parts)])
    vector = datum(np.r_[known, np.zeros(ends[-1] - len(known))])
    for (part, shape), start, stop in zip(parts, ends, ends[1:], strict=False):
        places = datum(np.arange(start, stop).reshape(shape), int)
        vector = vector[places].inc(part)
    return vector


class Coordinates(NamedTuple):
    """An unconstrained input of the density, with a first guess at its mode and its width."""

    value: Tensor
    start: np.ndarray
    scale: float
    is_constrained: bool


class _Drawn(NamedTuple):
    """The quantity ``(centre + step × raw) ** power``, where ``raw ~ prior``."""

    prior: Prior
    start: float  # of raw
    positive: bool
    centre: float = 0.0
    step: float = 1.0
    power: float = 1.0


class _Normal(NamedTuple):
    """Normal(mean, scale × unit), tapered at ``limit``. ``scale`` and ``local`` are handles."""

    mean: float
    unit: float
    information: float
    pull: float
    limit: float = NO_LIMIT
    scale: int = ONE
    local: int = ONE
    slab: float = np.inf


def _pooled(row: Quantity) -> _Drawn | _Normal:
    if shrinking := row.shrinking:
        scale, local, slab, information, pull = shrinking
        local = ONE if local is None else local
        return _Normal(0.0, row.unit, information, pull, NO_LIMIT, scale, local, slab)
    if row.role == "partial":
        return _Drawn(row.prior, row.start, False, -1.0, 2.0)
    return _positive(row) if row.is_positive else _real(row)


def _real(row: Quantity) -> _Drawn | _Normal:
    prior, step = row.prior, JITTER * row.unit
    if prior.distribution not in REAL:
        return _Drawn(prior, row.start, False)
    location, scale, values = location_scale(prior)
    if prior.distribution == "Normal":
        mean, sd = values["mu"], values["sigma"]
        information = max(step**-2 - sd**-2, 0)
        pull = (row.start - mean) * (information + sd**-2)
        return _Normal(mean, sd, information, pull, row.limit)
    values[location], values[scale] = (values[location] - row.start) / step, values[scale] / step
    standard = prior if prior.distribution == "Flat" else Prior(prior.distribution, values)
    return _Drawn(standard, 0.0, False, row.start, step)


def _positive(row: Quantity) -> _Drawn:
    """The half-normal and inverse gamma are powers of a gamma, so need no variable of their own."""
    prior, power = row.prior, 1
    if prior.distribution == "HalfNormal":
        rate = location_scale(prior)[2]["sigma"] ** -2 / 2
        prior, power = Prior("Gamma", alpha=0.5, beta=rate), 2
    elif prior.distribution == "InverseGamma" and set(prior.parameters) == {"alpha", "beta"}:
        prior, power = Prior("Gamma", prior.parameters), -1
    return _Drawn(prior, row.start**power, True, power=1 / (power * row.power))


def _stand_in(row: Quantity) -> _Drawn | _Normal:
    """For a quantity that nothing reads: any proper prior that is easy to sample."""
    if row.role == "partial":
        return _pooled(row)
    if row.is_positive:
        return _Drawn(Prior("Gamma", alpha=20, beta=20), 1.0, True)
    return _Normal(0.0, 1.0, 0.0, 0.0)


class Pool:
    """The quantities of ``rows`` as functions of a few ``coordinates``, whose density is ``logp``.

    Only the handles in ``used`` get their own priors.
    """

    def __init__(self, rows: list[Quantity], used: set[int]) -> None:
        self._items = [_pooled(row) if h in used else _stand_in(row) for h, row in enumerate(rows)]
        for handle, item in enumerate(self._items):
            if isinstance(item, _Normal) and not {item.scale, item.local} <= {ONE, *used}:
                # The real scale is the user's, so this one says nothing about the posterior.
                self._items[handle] = item._replace(information=0.0, pull=0.0)
        self._rows = rows
        self.coordinates: list[Coordinates] = []
        with pm.Model(model=None) as model:
            values = self._emit()
        (self.values,), self.logp = model.replace_rvs_by_values([values]), model.logp()
        # A Prior checks these parameters itself, and PyMC's checks take over a second to compile.
        drawn = [item.prior for item in self._items if isinstance(item, _Drawn)]
        if all(set(prior.parameters) <= {"alpha", "beta"} for prior in drawn):
            self.logp = unchecked(self.logp)

    def _emit(self) -> Tensor:
        groups: dict[tuple, list[int]] = {}
        for handle, item in enumerate(self._items):
            if isinstance(item, _Drawn):
                key = (not item.positive, item.prior.distribution, *sorted(item.prior.parameters))
                groups.setdefault(key, []).append(handle)
        logs, reals, positive, real = [], [], [], []
        for (is_real, *_), handles in sorted(groups.items()):
            items = [item for h in handles if isinstance(item := self._items[h], _Drawn)]
            raw = self._variable(items)
            if is_real:
                centre, step = datum([i.centre for i in items]), datum([i.step for i in items])
                reals.append((centre + step * raw, len(items)))
                real += handles
            else:
                logs.append((pt.log(raw) * datum([item.power for item in items]), len(items)))
                positive += handles
        self._order = [ZERO, ONE, *positive]
        parts = [(pt.exp(log), size) for log, size in logs]
        normals = {h: item for h, item in enumerate(self._items) if isinstance(item, _Normal)}
        if normals:
            reals.append(
                (self._normals(list(normals.values()), joined([0, 1], parts)), len(normals))
            )
        self._order += [*real, *normals]
        self.log_places = {handle: len(self._order) + j for j, handle in enumerate(positive)}
        self.size = len(self._order) + len(positive)
        return joined([0, 1], [*parts, *reals, *logs])

    def at(self, handles: ArrayLike) -> np.ndarray:
        """Positions in ``values``, which ends with the logs of the positive quantities."""
        position = np.zeros(len(self._items) + 2, int)
        position[self._order] = np.arange(len(self._order))
        return position[np.asarray(handles)]

    def take(self, handles: np.ndarray) -> Tensor:
        return self.values[datum(self.at(handles), int)]

    def constant(self, values: np.ndarray) -> Tensor:
        return datum(values)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return product(left, right)

    def lower_inverse(self, matrix: Tensor) -> Tensor:
        return lower_inverse(matrix)

    def variates(self, handles: list[int], values: Array) -> Array:
        """The inverse of ``Quantities.from_variates``, from the pool's ``values`` (..., position)."""
        rows, own = [self._rows[handle] for handle in handles], values[..., self.at(handles)]
        match rows[0].role:
            case "untapered":
                limits = np.array([row.limit for row in rows])
                return limits * namespace(own).arctanh(own / limits)
            case "squared":
                return own**2
            case "partial":
                return (own + 1) / 2
            case "z":
                items = [item for h in handles if isinstance(item := self._items[h], _Normal)]
                return own / _prior_sds(items, lambda at: values[..., self.at(at)], np.array)
        return own

    def _register(self, make: Callable[[str], Tensor], start: np.ndarray, scale: float) -> Tensor:
        model = pm.modelcontext(None)
        raw = make(f"pooled_{len(self.coordinates)}")
        transform = model.rvs_to_transforms[raw]
        with np.errstate(all="ignore"):
            if transform is not None and transform.name == "log":
                start = np.log(start)
            elif transform is not None:
                start = transform.forward(pt.constant(start), *raw.owner.inputs).eval(mode=PYTHON)
        # A start outside a bounded prior falls back to the middle of its range.
        start = np.nan_to_num(start, posinf=0, neginf=0)
        value = model.rvs_to_values[raw]
        self.coordinates.append(Coordinates(value, start, scale, transform is not None))
        return raw

    def _variable(self, items: list[_Drawn]) -> Tensor:
        kind, keys = items[0].prior.distribution, sorted(items[0].prior.parameters)
        values = {key: datum([item.prior.parameters[key] for item in items]) for key in keys}
        shape = {} if values else {"shape": len(items)}
        return self._register(
            lambda name: getattr(pm, kind)(name, **values, **shape),
            np.array([item.start for item in items]),
            1.0 if kind in REAL else JITTER,
        )

    def _normals(self, items: list[_Normal], scales: Tensor) -> Tensor:
        """Each is drawn through a z that is roughly standard normal given its scale and the data.

        With no information that is the non-centred form and with much the centred one, so neither
        kind of funnel arises.
        """
        sds = _prior_sds(items, lambda at: scales[datum(self.at(at), int)], datum)
        ratio = pt.sqrt(1 + datum([item.information for item in items]) * sds**2)
        shift = datum([item.pull for item in items]) * sds / ratio
        raw = self._register(lambda name: pm.Normal(name, -shift, ratio), np.zeros(len(items)), 1.0)
        untapered = datum([item.mean for item in items]) + sds / ratio * (raw + shift)
        return tapered(untapered, datum([item.limit for item in items]))


def _prior_sds(
    items: list[_Normal], take: Callable[[list[int]], Array], constant: Callable[[list], Array]
) -> Array:
    sds = take([item.scale for item in items])
    if any(item.local != ONE for item in items):
        local = take([item.local for item in items])
        sds = horseshoe_sd(sds, local, constant([item.slab for item in items]))
    return sds * constant([item.unit for item in items])
