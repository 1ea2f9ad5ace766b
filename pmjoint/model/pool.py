"""Every prior of a model, gathered into one PyMC variable for each kind of distribution.

Compiling a graph takes far longer than sampling a small model. With the priors pooled, and all
numbers passed as data, most specs have the very same graph, and so share one compiled function.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from pmjoint.components.base import to_record
from pmjoint.components.priors import BOUNDED, POSITIVE, REAL, Prior, normal
from pmjoint.errors import SpecError

PYTHON = pytensor.compile.Mode(linker="py", optimizer=None)
"""For graphs that run once, where compiling would take longer than running."""
ZERO, ONE = -1, -2
"""Handles of the two constants."""
_JITTER = 0.1  # of a natural unit: how far PyMC's jitter of ±1 moves a start
_NO_LIMIT = 2.0**200  # a power of two, so that dividing by it rounds nothing
_AFFINE = {"Cauchy": ("alpha", "beta"), "Laplace": ("mu", "b"), "Logistic": ("mu", "s")}


@contextmanager
def double_precision() -> Iterator[None]:
    """The kernel works in float64, whatever PyTensor is set to for the user's other models."""
    with pytensor.config.change_flags(floatX="float64"):
        yield


def datum(values: Any, dtype: Any = float) -> Any:
    """Numbers as an input of the graph, not a constant, so that compiled code fits any values."""
    return pytensor.shared(np.array(values, dtype, order="C"))


def joined(known: Any, parts: list[tuple[Any, Any]]) -> Any:
    """The numbers ``known``, then each (tensor, shape) flattened, as one vector.

    The gradient of ``pt.concatenate`` takes seconds longer to compile than this does.
    """
    ends = len(known) + np.cumsum([0, *(np.prod(shape) for _, shape in parts)])
    vector = datum(np.r_[known, np.zeros(ends[-1] - len(known))])
    for (part, shape), start, stop in zip(parts, ends, ends[1:], strict=False):
        places = datum(np.arange(start, stop).reshape(shape), int)
        vector = vector[places].inc(part)
    return vector


class _Drawn(NamedTuple):
    """The quantity ``(centre + step × raw) ** power``, where ``raw ~ prior``."""

    prior: Prior
    start: float  # of raw
    positive: bool
    centre: float = 0.0
    step: float = 1.0
    power: float = 1.0


class _Normal(NamedTuple):
    """Normal(mean, scale × unit), where ``scale`` is a handle, or a horseshoe's (τ, λ, slab).

    The quantity is ``limit × tanh(that / limit)``.
    """

    mean: float
    scale: Any
    unit: float
    information: float
    pull: float
    limit: float = _NO_LIMIT

    def centre_and_step(self) -> tuple[float, float]:
        """With no estimated scale, it is ``centre + step × raw``."""
        step = self.unit / np.sqrt(1 + self.information * self.unit**2)
        return self.mean + self.pull * step**2, step


def _location_scale(prior: Prior) -> tuple[str, str, dict[str, float]]:
    location, scale = _AFFINE.get(prior.distribution, ("mu", "sigma"))
    values = dict(prior.parameters)
    precision = values.pop("tau", values.pop("lam", 1.0))
    return location, scale, {location: 0.0, scale: precision**-0.5} | values


def _above_zero(prior: Prior, what: str) -> Prior:
    """The prior of something positive; a normal or flat one is cut at zero."""
    if prior.distribution == "Normal":
        return Prior("TruncatedNormal", _location_scale(prior)[2], lower=0.0)
    if prior.distribution == "Flat":
        return Prior("HalfFlat")
    lower = prior.parameters.get("lower", -(prior.distribution == "TruncatedNormal"))
    if prior.distribution in REAL or lower < 0:
        raise SpecError(f"{what} is positive, so {prior!r} cannot be its prior.")
    return prior


@dataclass
class Pool:
    """Ask for quantities, then ``emit`` once. ``values[at(handle)]`` is then a quantity's tensor."""

    _items: list[_Drawn | _Normal] = field(default_factory=list)
    _stated: list[tuple[str, int, Prior, float]] = field(default_factory=list)
    _tapered: dict[int, str] = field(default_factory=dict)

    def _add(self, item: _Drawn | _Normal) -> int:
        self._items.append(item)
        return len(self._items) - 1

    def real(self, group: str, prior: Prior, start: float, unit: float) -> int:
        """``group`` names the variable that it belongs to, and ``unit`` is its natural size."""
        step = _JITTER * unit
        self._stated.append((group, len(self._items), prior, 1.0))
        if prior.distribution not in REAL:
            start = start if start > 0 or prior.distribution in BOUNDED else step
            return self._add(_Drawn(prior, start, False))
        location, scale, values = _location_scale(prior)
        if prior.distribution == "Normal":
            information = max(step**-2 - values["sigma"] ** -2, 0)
            pull = (start - values["mu"]) * (information + values["sigma"] ** -2)
            return self._add(_Normal(values["mu"], ONE, values["sigma"], information, pull))
        values[location], values[scale] = (values[location] - start) / step, values[scale] / step
        standard = prior if prior.distribution == "Flat" else Prior(prior.distribution, values)
        return self._add(_Drawn(standard, 0.0, False, start, step))

    def tapered(
        self, group: str, label: str, prior: Prior, limit: float, start: float, unit: float
    ) -> int:
        """As flat around zero as that normal prior, but with no mass beyond ±``limit``."""
        # The 2 undoes the curvature of tanh's Jacobian.
        sd = (prior.parameters["sigma"] ** -2 + 2 * limit**-2) ** -0.5
        handle = self.real(group, normal(0, sd), limit * np.arctanh(start / limit), unit)
        self._items[handle] = self._normal(handle)._replace(limit=limit)
        self._tapered[handle] = label
        return handle

    def _normal(self, handle: int) -> _Normal:
        item = self._items[handle]
        assert isinstance(item, _Normal)
        return item

    def positive(self, group: str, prior: Prior, start: float, power: float = 1.0) -> int:
        """A quantity whose ``power`` has the prior: 2 for an SD with a prior on its variance."""
        prior, raw_power = _above_zero(prior, group), power
        self._stated.append((group, len(self._items), prior, power))
        values = prior.parameters
        # These two are powers of a gamma variable, so need no variable of their own.
        if prior.distribution == "HalfNormal":
            rate = _location_scale(prior)[2]["sigma"] ** -2 / 2
            prior, raw_power = Prior("Gamma", alpha=0.5, beta=rate), 2 * power
        elif prior.distribution == "InverseGamma" and set(values) == {"alpha", "beta"}:
            prior, raw_power = Prior("Gamma", values), -power
        return self._add(_Drawn(prior, start**raw_power, True, power=1 / raw_power))

    def correlation(self, eta: float, n_later: int, start: float) -> int:
        """A partial correlation under LKJ(eta), in a column with ``n_later`` effects below it."""
        # The density of the correlation matrix itself is the product of these, with no Jacobian.
        stated = Prior("Beta", alpha=float(eta), beta=float(eta))
        self._stated.append(("effect_corr", len(self._items), stated, 1.0))
        shape = float(eta + (n_later - 1) / 2)
        prior = Prior("Beta", alpha=shape, beta=shape)
        return self._add(_Drawn(prior, (start + 1) / 2, False, -1.0, 2.0))

    def shrunken(self, scale: Any, unit: float, information: float, pull: float) -> int:
        """Normal(0, scale × unit), where the data's log likelihood is about
        ``pull × x − information × x² / 2``."""
        return self._add(_Normal(0.0, scale, unit, information, pull))

    def emit(self) -> None:
        groups: dict[tuple, list[int]] = {}
        for handle, item in enumerate(self._items):
            if isinstance(item, _Drawn):
                key = (not item.positive, item.prior.distribution, *sorted(item.prior.parameters))
                groups.setdefault(key, []).append(handle)
        self._raw: dict[int, tuple[str, int]] = {}
        logs, reals, positive, real = [], [], [], []
        for (is_real, *_), handles in sorted(groups.items()):
            items: list[Any] = [self._items[handle] for handle in handles]
            raw = self._variable(handles, items)
            if is_real:
                centre, step = datum([i.centre for i in items]), datum([i.step for i in items])
                reals.append((centre + step * raw, len(items)))
                real += handles
            else:
                logs.append((pt.log(raw) * datum([item.power for item in items]), len(items)))
                positive += handles
        self._order = [ZERO, ONE, *positive]
        parts = [(pt.exp(log), size) for log, size in logs]
        if normals := [h for h, item in enumerate(self._items) if isinstance(item, _Normal)]:
            reals.append((self._normals(normals, joined([0, 1], parts)), len(normals)))
        self._order += [*real, *normals]
        self._logs = {handle: len(self._order) + j for j, handle in enumerate(positive)}
        self.values = joined([0, 1], [*parts, *reals, *logs])
        self.size = len(self._order) + len(positive)

    def at(self, handles: Any) -> np.ndarray:
        position = np.zeros(len(self._items) + 2, int)
        position[self._order] = np.arange(len(self._order))
        return position[handles]

    def log_at(self, handle: int) -> int:
        """The position of a positive quantity's logarithm."""
        return self._logs[handle]

    def _register(self, kind: str, handles: list[int], make: Any) -> Any:
        taken = pm.modelcontext(None).named_vars
        names = (f"{kind.lower()}_raw" + f"_{j + 1}" * (j > 0) for j in range(len(taken) + 1))
        name = next(name for name in names if name not in taken)
        self._raw |= {handle: (name, j) for j, handle in enumerate(handles)}
        return make(name)

    def _variable(self, handles: list[int], items: list[_Drawn]) -> Any:
        kind = items[0].prior.distribution
        values = {
            key: datum([i.prior.parameters[key] for i in items])
            for key in sorted(items[0].prior.parameters)
        }
        shape = {} if values else {"shape": len(items)}
        raw = self._register(kind, handles, lambda name: getattr(pm, kind)(name, **values, **shape))
        starts = np.array([item.start for item in items])
        transform = pm.modelcontext(None).rvs_to_transforms[raw]
        with np.errstate(all="ignore"):
            if kind in POSITIVE:
                starts = np.log(starts)
            elif transform is not None:
                starts = transform.forward(pt.constant(starts), *raw.owner.inputs).eval(mode=PYTHON)
        # A start outside a bounded prior falls back to the middle of its range.
        raw.tag.start = np.nan_to_num(starts, posinf=0, neginf=0), 1.0 if kind in REAL else _JITTER
        return raw

    def _normals(self, handles: list[int], scales: Any) -> Any:
        """Each is drawn through a z that is roughly standard normal given its scale and the data.

        With no information that is the non-centred form and with much the centred one, so neither
        kind of funnel arises.
        """
        items = (self._items[handle] for handle in handles)
        mean, scale, unit, information, pull, limit = zip(*items, strict=True)
        sds = scales[datum(self.at([s[0] if isinstance(s, tuple) else s for s in scale]), int)]
        if any(isinstance(s, tuple) for s in scale):
            local, slab = zip(
                *(s[1:] if isinstance(s, tuple) else (ONE, np.inf) for s in scale), strict=True
            )
            sds = (
                (sds * scales[datum(self.at(list(local)), int)]) ** -2 + datum(slab) ** -2
            ) ** -0.5
        sds = sds * datum(unit)
        ratio = pt.sqrt(1 + datum(information) * sds**2)
        shift = datum(pull) * sds / ratio
        raw = self._register("Normal", handles, lambda name: pm.Normal(name, -shift, ratio))
        raw.tag.start = np.zeros(len(handles)), 1.0
        limits = datum(limit)
        return limits * pt.tanh((datum(mean) + sds / ratio * (raw + shift)) / limits)

    def stated_priors(self) -> list[list[Any]]:
        """For power scaling: [group, prior, raw variable, index, centre, step, power], such that
        ``(centre + step × raw) ** power`` has that prior."""
        rows = []
        for group, handle, prior, power in self._stated:
            item = self._items[handle]
            if isinstance(item, _Normal):
                affine = [*item.centre_and_step(), 1.0]
            elif group == "effect_corr":
                affine = [0.0, 1.0, 1.0]
            else:
                affine = [item.centre, item.step, item.power * power]
            rows.append([group, to_record(prior), *self._raw[handle], *map(float, affine)])
        return rows

    def limits(self) -> list[list[Any]]:
        """[label, raw variable, index, centre, step] for each tapered quantity, which has come
        ``tanh(centre + step × raw)`` of the way to its limit."""
        rows = []
        for handle, label in self._tapered.items():
            item = self._normal(handle)
            affine = [float(value / item.limit) for value in item.centre_and_step()]
            rows.append([label, *self._raw[handle], *affine])
        return rows
