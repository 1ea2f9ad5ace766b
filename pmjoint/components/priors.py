"""Priors that replace the defaults, and the base of every component that takes them."""

import dataclasses
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import pymc as pm

from pmjoint.arguments import choose, require_positive
from pmjoint.components.base import FrozenMap, Part
from pmjoint.errors import SpecError

REAL = ("Normal", "StudentT", "Cauchy", "Laplace", "Logistic", "SkewNormal", "Flat")
POSITIVE = (
    "HalfNormal", "HalfStudentT", "HalfCauchy", "Exponential", "Gamma", "InverseGamma",
    "LogNormal", "Weibull", "HalfFlat",
)  # fmt: skip
BOUNDED = ("Uniform", "Beta", "TruncatedNormal", "Triangular")


class Prior(Part):
    """A PyMC distribution by name, in the units of the user's data.

    ``Prior("Normal", mu=0, sigma=1)``, ``Prior("InverseGamma", alpha=2, beta=1)``, ``Prior("Flat")``.
    """

    distribution: str
    parameters: Mapping[str, float]

    def __init__(self, distribution: str, parameters: Any = (), **values: float) -> None:
        self.normalise("distribution", distribution)
        self.normalise("parameters", dict(parameters) | values)
        self.__post_init__()

    @classmethod
    def check_keywords(cls, keywords: Iterable[str]) -> None:
        """Keywords belong to the distribution, and are checked against it."""

    def check(self) -> None:
        choose("distribution for a Prior", self.distribution, REAL + POSITIVE + BOUNDED)
        named = inspect.signature(getattr(pm, self.distribution).dist).parameters.values()
        valid = [p.name for p in named if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        for name, value in self.parameters.items():
            choose(f"parameter of {self.distribution}", name, valid)
            if not isinstance(value, int | float) or not np.isfinite(value):
                raise SpecError(f"{name} of a {self.distribution} prior must be one finite number.")
            is_scale = name in ("sigma", "tau", "nu", "lam", "scale", "b", "s", "beta")
            if is_scale or (name == "alpha" and self.distribution not in REAL):
                require_positive(f"{name} of a {self.distribution} prior", value)
        if self.parameters.get("lower", -np.inf) >= self.parameters.get("upper", np.inf):
            raise SpecError(f"{self!r} needs lower below upper.")
        if not (self.distribution in ("Normal", "HalfNormal") and "tau" not in self.parameters):
            try:
                getattr(pm, self.distribution).dist(**self.parameters)
            except (TypeError, ValueError) as error:
                raise SpecError(f"{self!r} is incomplete: {error}") from None

    def typical_size(self) -> float:
        """A rough first guess at a positive quantity with this prior."""
        values = self.parameters
        if self.distribution == "Gamma" and "beta" in values:
            return values["alpha"] / values["beta"]
        if self.distribution == "InverseGamma" and "beta" in values:
            return values["beta"] / (values["alpha"] + 1)
        if self.distribution == "LogNormal":
            return float(np.exp(values.get("mu", 0)))
        return 0.5 * values.get("sigma", values.get("upper", 1 / values.get("lam", 1)))

    def __str__(self) -> str:
        values = ", ".join(f"{name}={value:.4g}" for name, value in self.parameters.items())
        return f"{self.distribution}({values})"

    def __repr__(self) -> str:
        values = "".join(f", {name}={value!r}" for name, value in self.parameters.items())
        return f"Prior({self.distribution!r}{values})"


def normal(mu: float, sigma: float) -> Prior:
    return Prior("Normal", mu=float(mu), sigma=float(sigma))


def half_normal(sigma: float) -> Prior:
    return Prior("HalfNormal", sigma=float(sigma))


class Shrinkage(Part):
    """A prior that coefficients share. It acts per SD of each term, so it is free of units."""

    scale: float = 1.0

    def check(self) -> None:
        require_positive("scale", self.scale)


class Ridge(Shrinkage):
    """Standardised coefficients ~ Normal(0, τ), with τ ~ HalfNormal(``scale``)."""


class Horseshoe(Shrinkage):
    """The regularised horseshoe of Piironen and Vehtari (2017), on standardised coefficients.

    Each is Normal(0, s) with 1/s² = 1/(τλ)² + 1/``slab``², λ ~ HalfCauchy(1) and
    τ ~ HalfStudentT(3, ``scale``). Small coefficients shrink to zero and large ones hardly move.
    """

    scale: float = 0.1
    slab: float = 2.5

    def check(self) -> None:
        super().check()
        require_positive("slab", self.slab)


class Component(Part):
    """A part that takes ``priors={"name": Prior(...), "name[term]": Prior(...)}``."""

    priors: Mapping[str, Prior | Shrinkage] = dataclasses.field(default=FrozenMap(), kw_only=True)
    prior_names: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.priors, Mapping):
            raise SpecError('priors must be a dict, such as {"coef": Prior("Normal", sigma=1)}.')
        for key, prior in self.priors.items():
            choose(f"prior name for {type(self).__name__}", key_name(key), self.valid_priors())
            if not isinstance(prior, Prior | Shrinkage):
                raise SpecError(f'The prior {key!r} must be like Prior("Normal", mu=0, sigma=1).')

    def valid_priors(self) -> tuple[str, ...]:
        return self.prior_names


def key_name(key: str) -> str:
    """``"coef"`` of ``"coef[age]"``."""
    return str(key).partition("[")[0]


def pick(priors: Mapping[str, Any], name: str, labels: Iterable[str]) -> list[Any]:
    """The user's prior for each label, or None. ``name[label]`` wins over ``name``."""
    keys = [f"{name}[{label}]" for label in labels]
    for key in priors:
        if key_name(key) == name:
            choose("prior name", key, [name, *keys])
    return [priors.get(key, priors.get(name)) for key in keys]
