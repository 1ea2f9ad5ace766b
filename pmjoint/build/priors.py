"""Priors as PyMC variables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from pmjoint.components.priors import BOUNDED, REAL, Horseshoe, Prior, Shrinkage, half_normal, pick
from pmjoint.design.priors import Block, Scale
from pmjoint.errors import SpecError

PYTHON = pytensor.compile.Mode(linker="py", optimizer=None)
"""For graphs that run once, where compiling would take longer than running."""
_JITTER = 0.1  # of a natural unit: how far PyMC's jitter of ±1 moves a start

# The names of each real-valued distribution's location and scale.
_AFFINE = {"Cauchy": ("alpha", "beta"), "Laplace": ("mu", "b"), "Logistic": ("mu", "s")}


def datum(values: Any, dtype: Any = float) -> Any:
    """Numbers as an input of the graph, not a constant, so that compiled code fits any values."""
    return pytensor.shared(np.array(values, dtype, order="C"))


def started(variable: Any, start: np.ndarray, scale: Any = 1.0) -> Any:
    """Tell ``sample`` a good start for a variable, and its rough scale, once transformed."""
    variable.tag.start = np.broadcast_arrays(start, scale)
    return variable


def _standardised(prior: Prior, centre: float, step: float) -> Prior:
    """The prior of z, where centre + step × z has the given one."""
    if prior.distribution == "Flat":
        return prior
    location, scale = _AFFINE.get(prior.distribution, ("mu", "sigma"))
    values = dict(prior.parameters)
    precision = values.pop("tau", values.pop("lam", 1.0))
    values[location] = (values.get(location, 0.0) - centre) / step
    values[scale] = values.get(scale, precision**-0.5) / step
    return Prior(prior.distribution, values)


def _above_zero(prior: Prior, what: str) -> Prior:
    """The prior of something positive; a normal or flat one is cut at zero."""
    if prior.distribution == "Normal":
        return Prior("TruncatedNormal", {"mu": 0.0, **prior.parameters, "lower": 0.0})
    if prior.distribution == "Flat":
        return Prior("HalfFlat")
    if prior.distribution in REAL or (
        prior.distribution in BOUNDED
        and prior.parameters.get("lower", -(prior.distribution == "TruncatedNormal")) < 0
    ):
        raise SpecError(f"{what} is positive, so {prior!r} cannot be its prior.")
    return prior


def _unused(name: str) -> str:
    taken = pm.modelcontext(None).named_vars
    return next(n for j in range(len(taken) + 1) if (n := name + f"_{j + 1}" * (j > 0)) not in taken)


def _in_order(parts: list[Any], positions: list[list[int]]) -> Any:
    order = np.argsort(np.concatenate(positions))
    joined = pt.concatenate(parts) if len(parts) > 1 else parts[0]
    return joined if (np.diff(order) == 1).all() else joined[datum(order, int)]


def draw(
    name: str, priors: Sequence[Prior], starts: Any, units: Any = 1.0, positive: Any = False
) -> Any:
    """A vector with those priors: one variable ``{name}_raw`` for each kind of distribution."""
    starts, units, positive = np.broadcast_arrays(starts, units, positive, np.empty(len(priors)))[:3]
    priors = [_above_zero(p, name) if above else p for p, above in zip(priors, positive, strict=True)]
    steps, groups = _JITTER * units, {}  # type: ignore[var-annotated]
    for j, prior in enumerate(priors):
        if prior.distribution in REAL:
            priors[j] = prior = _standardised(prior, starts[j], steps[j])
        groups.setdefault((prior.distribution, *sorted(prior.parameters)), []).append(j)
    parts = []
    for (distribution, *keys), at in groups.items():
        values = {key: datum([priors[j].parameters[key] for j in at]) for key in keys}
        shape = {} if keys else {"shape": len(at)}
        variable = getattr(pm, distribution)(_unused(f"{name}_raw"), **values, **shape)
        if distribution in REAL:
            variable = datum(starts[at]) + datum(steps[at]) * started(variable, np.zeros(len(at)))
        elif distribution not in BOUNDED:
            started(variable, np.log(np.where(starts[at] > 0, starts[at], steps[at])), _JITTER)
        else:
            transform = pm.modelcontext(None).rvs_to_transforms[variable]
            guess = transform.forward(starts[at], *variable.owner.inputs) if transform else pt.constant(starts[at])
            with np.errstate(all="ignore"):
                started(variable, np.nan_to_num(guess.eval(mode=PYTHON), posinf=0, neginf=0), _JITTER)
        parts.append(variable)
    return _in_order(parts, list(groups.values()))


def sd_priors(
    priors: Mapping[str, Any], names: tuple[str, str], labels: list[str], scales: Any
) -> list[tuple[Prior, bool]]:
    """For each SD, the prior and whether it is on the variance. ``names`` are the two keys."""
    chosen = []
    for on_sd, on_variance, scale in zip(
        *(pick(priors, name, labels) for name in names), np.atleast_1d(scales), strict=True
    ):
        if on_sd and on_variance:
            raise SpecError(f"Give a prior for {names[0]!r} or for {names[1]!r}, not both.")
        if isinstance(on_sd or on_variance, Shrinkage):
            raise SpecError(f"Shrinkage is for coefficients and associations, not {names[0]!r}.")
        chosen.append((on_sd or on_variance or half_normal(scale), on_variance is not None))
    return chosen


def draw_sds(name: str, priors: list[tuple[Prior, bool]], starts: np.ndarray) -> Any:
    power = np.array([1.0 + on_variance for _, on_variance in priors])
    values = draw(name, [prior for prior, _ in priors], starts**power, positive=True)
    return values if (power == 1).all() else values ** datum(1 / power)


def _prior_sds(scale: Scale, units: np.ndarray) -> Any:
    prior, model = scale.prior, pm.modelcontext(None)
    if isinstance(prior, Prior):
        shared, start = prior, prior.typical_size()
    elif isinstance(prior, Horseshoe):
        shared, start = Prior("HalfStudentT", nu=3, sigma=prior.scale), prior.scale
    else:
        shared, start = half_normal(prior.scale), prior.scale / 2
    sds = pm.Deterministic(_unused(scale.name), draw(scale.name, [shared], start, positive=True)[0], model=model)
    if isinstance(prior, Horseshoe):
        local = draw(f"{scale.name}_local", [Prior("HalfCauchy", beta=1)] * len(units), 1.0)
        sds = ((sds * local) ** -2 + datum(prior.slab) ** -2) ** -0.5
    return sds * datum(units)


def _whitened(name: str, sds: Any, information: np.ndarray, pull: np.ndarray) -> Any:
    """x ~ Normal(0, sds), through a z that is roughly standard normal given ``sds`` and the data.

    The data's log likelihood is taken as ``pull × x − information × x² / 2``. With no information
    this is the non-centred form and with much the centred one, so neither funnel arises.
    """
    ratio = pt.sqrt(1 + datum(information) * sds**2)
    shift = datum(pull) * sds / ratio
    z = started(pm.Normal(_unused(f"{name}_raw"), -shift, ratio), np.zeros(len(pull)))
    return sds / ratio * (z + shift)


def draw_block(block: Block, starts: np.ndarray, information: np.ndarray, pull: np.ndarray) -> Any:
    """The block's free coordinates."""
    groups: dict[Scale | None, list[int]] = {}
    for j, free in enumerate(block.free):
        groups.setdefault(free.prior if isinstance(free.prior, Scale) else None, []).append(j)
    parts = []
    for scale, at in groups.items():
        units = np.array([block.free[j].unit for j in at])
        if scale is not None:
            parts.append(_whitened(block.name, _prior_sds(scale, units), information[at], pull[at]))
            continue
        links = np.array([block.free[j].link for j in at])
        rate, shape = links == "rate", links == "shape"
        natural = np.where(rate, np.exp(starts[at] * rate), np.maximum(starts[at] + 1, 0.05))
        priors: list[Any] = [block.free[j].prior for j in at]
        values = draw(block.name, priors, np.where(rate | shape, natural, starts[at]), units, rate | shape)
        if rate.any():
            values = pt.log(values) if rate.all() else pt.where(rate, pt.log(pt.where(rate, values, 1)), values)
        parts.append(values - shape if shape.any() else values)
    return _in_order(parts, list(groups.values()))


def mixed(block: Block, free: Any) -> Any:
    identity = np.array_equal(block.mixing, np.eye(len(block.free)))
    return free if identity else datum(block.mixing) @ free


def block_lines(block: Block) -> list[tuple[str, str]]:
    """The block's priors in words."""
    lines = {}
    for free in block.free:
        prior = free.prior
        if isinstance(prior, Scale):
            source = f"{prior.name} ~ {prior.prior}"
            lines[free.label] = f"~ Normal(0, τ × unit), with τ = {source}"
        elif free.label.endswith("deviations"):
            lines[free.label] = "~ Normal(0, 2.5) for each term's departure from the level"
        else:
            lines[free.label] = f"~ {prior}"
    return list(lines.items())
