"""The distribution of a measurement around its subject's curve."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor
from scipy import special

from pmjoint.arguments import require_count
from pmjoint.components.priors import Component, Prior, half_normal
from pmjoint.data import label_of
from pmjoint.data.levels import level_key
from pmjoint.data.outliers import winsorised
from pmjoint.errors import SpecError

MAX_LEVELS = 50
_LEAST_SPREAD = {"log": 2.0, "logit": 3.0}
_LARGEST_LOG_COUNT = 30.0  # NumPy cannot draw counts far beyond it
Values = dict[str, np.ndarray]
Tensors = dict[str, Tensor]


class Extra(NamedTuple):
    """A positive parameter of a family: its default prior, and the ``rule`` for that in words; a first
    guess; and any terms."""

    prior: Prior
    rule: str
    start: float
    labels: list[str] | None = None


def _stats() -> Any:
    from scipy import stats  # slow to import, and fitting does not need it

    return stats


def _shape(spread: float, start: float) -> Extra:
    """For a shape whose inverse is about a variance on the log scale: Normal's prior on sigma."""
    prior = Prior("InverseGamma", alpha=0.5, beta=0.08 / spread**2)
    return Extra(prior, "InverseGamma(0.5, 0.08 / var(y))", start)


class Family(Component):
    """Base of the families. The curve, and so every association, is on the scale of ``link``."""

    link: ClassVar[str] = "identity"
    support: ClassVar[str] = "any number"

    def allows(self, values: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return np.isfinite(values)

    def working(self, values: np.ndarray, trials: np.ndarray) -> np.ndarray:
        """The values roughly on the link's scale, which sets the default priors and first guesses."""
        return values

    def spread(self, working: np.ndarray) -> float:
        """How far curves may lie apart on the link's scale, which sets the default priors."""
        return float(working.std())

    def extras(self, spread: float) -> dict[str, Extra]:
        return {}

    def variable(self, eta: Tensor, extras: Tensors, trials: np.ndarray) -> Tensor:
        """The measurements as an unnamed PyMC distribution, such as ``pm.Normal.dist(...)``."""
        raise NotImplementedError

    def observed(self, values: np.ndarray) -> np.ndarray:
        """The recorded values as that distribution takes them."""
        return values

    def distribution(self, eta: np.ndarray, extras: Values, trials: np.ndarray) -> Any:
        """A frozen scipy distribution, or something with its ``rvs``, ``logcdf`` and ``logsf``."""
        raise NotImplementedError

    def mean(self, eta: np.ndarray, extras: Values, trials: np.ndarray) -> np.ndarray:
        inverse: dict[str, Any] = {"identity": np.asarray, "log": np.exp, "logit": special.expit}
        return trials * inverse[self.link](eta)

    def draw(
        self, rng: np.random.Generator, eta: np.ndarray, extras: Values, trials: np.ndarray
    ) -> np.ndarray:
        return np.asarray(
            self.distribution(eta, extras, trials).rvs(np.shape(eta), random_state=rng), float
        )

    def bracket(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The interval (low, high] of outcomes that each recorded value stands for."""
        return values, values


class Normal(Family):
    """Normal errors with one SD. Priors: ``"sigma"`` or ``"variance"``.

    ``lower`` and ``upper`` are detection limits: a value at or beyond one is censored there.
    """

    lower: float | None = None
    upper: float | None = None
    prior_names = ("sigma", "variance")

    def check(self) -> None:
        given = [limit for limit in (self.lower, self.upper) if limit is not None]
        if (
            not all(isinstance(x, int | float) and np.isfinite(x) for x in given)
            or np.diff(given).min(initial=1) <= 0
        ):
            raise SpecError("Detection limits must be finite numbers, with lower below upper.")

    def censored(self, values: np.ndarray) -> np.ndarray:
        """−1 at or below the lower limit, 1 at or above the upper, and otherwise 0."""
        lower, upper = self.limits()
        # Logarithms of one limit, taken in two programs, may differ in their last digits.
        near = 1e-9 * np.nan_to_num(np.abs([lower, upper]), posinf=0)
        return 1 * (values >= upper - near[1]) - (values <= lower + near[0])

    def limits(self) -> tuple[float, float]:
        return (
            -np.inf if self.lower is None else self.lower,
            np.inf if self.upper is None else self.upper,
        )

    def working(self, values: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return np.clip(values, *self.limits())

    def spread(self, working: np.ndarray) -> float:
        # A normal variable's SD shrinks by about this much when so much of it is censored.
        seen = max(float((self.censored(working) == 0).mean()), 0.01)
        return float(working.std()) / seen**0.75

    def extras(self, spread: float) -> dict[str, Extra]:
        return {"sigma": Extra(half_normal(2.5 * spread), "HalfNormal(2.5 sd(y))", spread / 2)}

    def variable(self, eta: Tensor, extras: Tensors, trials: np.ndarray) -> Tensor:
        errors = pm.Normal.dist(eta, extras["sigma"])
        if self.lower is None and self.upper is None:
            return errors
        return pm.Censored.dist(errors, self.lower, self.upper)

    def observed(self, values: np.ndarray) -> np.ndarray:
        (lower, upper), side = self.limits(), self.censored(values)
        return np.select([side < 0, side > 0], [lower, upper], values)

    def distribution(self, eta: np.ndarray, extras: Values, trials: np.ndarray) -> Any:
        return _stats().norm(eta, extras["sigma"])

    def draw(
        self, rng: np.random.Generator, eta: np.ndarray, extras: Values, trials: np.ndarray
    ) -> np.ndarray:
        return np.clip(rng.normal(eta, extras["sigma"]), *self.limits())

    def bracket(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        side, values = self.censored(values), np.clip(values, *self.limits())
        return np.where(side < 0, -np.inf, values), np.where(side > 0, np.inf, values)


class StudentT(Family):
    """Errors with heavy tails. Priors: ``"sigma"`` (the scale) or ``"variance"``, and ``"nu"``."""

    prior_names = ("sigma", "variance", "nu")

    def working(self, values: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return winsorised(values)

    def extras(self, spread: float) -> dict[str, Extra]:
        return Normal().extras(spread) | {
            "nu": Extra(Prior("Gamma", alpha=2, beta=0.1), "Gamma(2, 0.1)", 8.0)
        }

    def variable(self, eta: Tensor, extras: Tensors, trials: np.ndarray) -> Tensor:
        return pm.StudentT.dist(extras["nu"], mu=eta, sigma=extras["sigma"])

    def distribution(self, eta: np.ndarray, extras: Values, trials: np.ndarray) -> Any:
        return _stats().t(extras["nu"], eta, extras["sigma"])


class _Counts(Family):
    link = "log"
    support = "a whole number from 0 up"

    def allows(self, values: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return (values >= 0) & (values % 1 == 0)

    def working(self, values: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return np.log(values + 0.5)

    def spread(self, working: np.ndarray) -> float:
        # Values that are nearly all zero hardly vary, however far apart their curves lie.
        return max(float(working.std()), _LEAST_SPREAD[self.link])

    def bracket(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return values - 1, values


class Bernoulli(_Counts):
    """Yes or no, with a logit link; or the successes in ``trials``, a number or a visit column."""

    trials: int | str = 1
    link = "logit"
    support = "a whole number from 0 to its trials"

    def check(self) -> None:
        if not isinstance(self.trials, str):
            require_count("trials, if not a column,", self.trials, 1, 10**9)

    def allows(self, values: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return super().allows(values, trials) & (values <= trials) & (trials % 1 == 0)

    def working(self, values: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return np.log((values + 0.15) / (trials - values + 0.15))

    def variable(self, eta: Tensor, extras: Tensors, trials: np.ndarray) -> Tensor:
        if (trials == 1).all():
            return pm.Bernoulli.dist(logit_p=eta)
        return pm.Binomial.dist(np.rint(trials).astype(int), logit_p=eta)

    def distribution(self, eta: np.ndarray, extras: Values, trials: np.ndarray) -> Any:
        return _stats().binom(np.rint(trials).astype(int), special.expit(eta))


class Poisson(_Counts):
    """Counts, with a log link."""

    def variable(self, eta: Tensor, extras: Tensors, trials: np.ndarray) -> Tensor:
        return pm.Poisson.dist(pt.exp(pt.minimum(eta, _LARGEST_LOG_COUNT)))

    def distribution(self, eta: np.ndarray, extras: Values, trials: np.ndarray) -> Any:
        return _stats().poisson(np.exp(np.minimum(eta, 40)))


class NegativeBinomial(_Counts):
    """Counts with mean μ and variance μ + μ²/``shape``, with a log link. Priors: ``"shape"``."""

    prior_names = ("shape",)

    def extras(self, spread: float) -> dict[str, Extra]:
        return {"shape": _shape(spread, 3.0)}

    def variable(self, eta: Tensor, extras: Tensors, trials: np.ndarray) -> Tensor:
        mean = pt.exp(pt.minimum(eta, _LARGEST_LOG_COUNT))
        return pm.NegativeBinomial.dist(mu=mean, alpha=extras["shape"])

    def distribution(self, eta: np.ndarray, extras: Values, trials: np.ndarray) -> Any:
        shape = extras["shape"]
        return _stats().nbinom(shape, special.expit(np.log(shape) - np.minimum(eta, 30)))


class Gamma(Family):
    """Positive values with mean μ and variance μ²/``shape``, with a log link. Priors: ``"shape"``."""

    link = "log"
    support = "above 0"
    prior_names = ("shape",)

    def allows(self, values: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return values > 0

    def working(self, values: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return np.log(values)

    def extras(self, spread: float) -> dict[str, Extra]:
        return {"shape": _shape(spread, 3 / spread**2)}

    def variable(self, eta: Tensor, extras: Tensors, trials: np.ndarray) -> Tensor:
        return pm.Gamma.dist(extras["shape"], extras["shape"] * pt.exp(-eta))

    def distribution(self, eta: np.ndarray, extras: Values, trials: np.ndarray) -> Any:
        return _stats().gamma(extras["shape"], scale=np.exp(eta) / extras["shape"])


class Beta(Family):
    """Proportions with mean μ and variance μ(1 − μ)/(1 + ``precision``), with a logit link.

    Priors: ``"precision"``.
    """

    link = "logit"
    support = "between 0 and 1, both excluded"
    prior_names = ("precision",)

    def allows(self, values: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return (values > 0) & (values < 1)

    def working(self, values: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return special.logit(values)

    def extras(self, spread: float) -> dict[str, Extra]:
        prior = Prior("InverseGamma", alpha=0.5, beta=0.32 / spread**2)
        return {"precision": Extra(prior, "InverseGamma(0.5, 0.32 / var(y))", 2 + 12 / spread**2)}

    def variable(self, eta: Tensor, extras: Tensors, trials: np.ndarray) -> Tensor:
        return pm.Beta.dist(*(extras["precision"] * pt.sigmoid(sign * eta) for sign in (1, -1)))

    def distribution(self, eta: np.ndarray, extras: Values, trials: np.ndarray) -> Any:
        return _stats().beta(*(extras["precision"] * special.expit(sign * eta) for sign in (1, -1)))

    def draw(
        self, rng: np.random.Generator, eta: np.ndarray, extras: Values, trials: np.ndarray
    ) -> np.ndarray:
        return np.clip(super().draw(rng, eta, extras, trials), 1e-300, 1 - 1e-16)


class _Ordered(NamedTuple):
    """``logits`` (..., cut) is the log odds of lying at or under each level but the last."""

    logits: np.ndarray

    @property
    def below(self) -> np.ndarray:
        return special.expit(self.logits)

    def rvs(self, size: Any, random_state: np.random.Generator) -> np.ndarray:
        return 1 + (random_state.random(size)[..., None] > self.below).sum(axis=-1)

    def logcdf(self, values: np.ndarray) -> np.ndarray:
        return special.log_expit(self._logit(values))

    def logsf(self, values: np.ndarray) -> np.ndarray:
        return special.log_expit(-self._logit(values))

    def _logit(self, values: np.ndarray) -> np.ndarray:
        end = np.full_like(self.logits[..., :1], np.inf)
        padded = np.concatenate([-end, self.logits, end], axis=-1)
        return np.take_along_axis(padded, values.astype(int)[..., None], -1)[..., 0]


class Ordinal(_Counts):
    """Ordered levels with proportional odds: P(level ≤ l) = expit(cutpoint_l − curve).

    ``levels`` gives them from lowest to highest; numbers need not be listed. They count from 1 in
    results. The first cutpoint is 0, since the curve has an intercept. Priors: ``"gaps"``, the
    distances between cutpoints.
    """

    levels: Sequence[Any] | None = None
    link = "logit"
    prior_names = ("gaps",)

    def check(self) -> None:
        if self.levels is not None:
            self.normalise("levels", tuple(map(label_of, self.levels)))
            require_count("The number of levels", len(self.levels), 3, MAX_LEVELS)
            if len(set(map(level_key, self.levels))) < len(self.levels):
                raise SpecError(f"Ordinal has a level twice: {self.levels}.")

    def resolve(self, labels: Sequence[str]) -> Self:
        if self.levels is not None:
            return self
        try:
            return self.replace(levels=sorted(labels, key=float))
        except ValueError as error:
            if isinstance(error, SpecError):
                raise
            raise SpecError(
                f"Give the order of {list(labels)}, as in Ordinal(levels=[...])."
            ) from None

    def working(self, values: np.ndarray, trials: np.ndarray) -> np.ndarray:
        return 2 * (values - 1.5)

    def extras(self, spread: float) -> dict[str, Extra]:
        return {
            "gaps": Extra(
                half_normal(2.5 * spread),
                "HalfNormal(2.5 sd(y))",
                2.0,
                list(self.levels or ())[1:-1],
            )
        }

    def variable(self, eta: Tensor, extras: Tensors, trials: np.ndarray) -> Tensor:
        cutpoints = pt.concatenate([np.zeros(1), extras["gaps"].cumsum()])
        return pm.OrderedLogistic.dist(eta, cutpoints)

    def observed(self, values: np.ndarray) -> np.ndarray:
        return values - 1  # PyMC counts levels from 0

    def distribution(self, eta: np.ndarray, extras: Values, trials: np.ndarray) -> _Ordered:
        cuts = np.cumsum(extras["gaps"], axis=-1)
        cuts = np.concatenate([0 * cuts[..., :1], cuts], axis=-1)
        return _Ordered(cuts - np.asarray(eta)[..., None])

    def mean(self, eta: np.ndarray, extras: Values, trials: np.ndarray) -> np.ndarray:
        return 1 + (1 - self.distribution(eta, extras, trials).below).sum(axis=-1)
