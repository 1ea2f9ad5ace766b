"""The shape in time of a marker's mean: an intercept plus the columns of a basis."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np

from pmjoint.arguments import choose, distinct_times, require_count, require_flag
from pmjoint.components.priors import Component
from pmjoint.components.splines import natural_cardinal
from pmjoint.data import check_formula, short
from pmjoint.errors import DataError, SpecError

MAX_KNOTS = 30
MAX_DEGREE = 5


class Trajectory(Component):
    """Base of all trajectories. A subclass defines ``basis``, and ``derivative`` for ``Slope``.

    ``by`` is a formula or list of columns that interact with the time terms. ``random`` says which
    time terms vary between subjects: ``"all"``, how many of the first, or a list of positions
    from 0. The intercept always varies.
    """

    by: str | Sequence[str] = dataclasses.field(default="", kw_only=True)
    random: Literal["all"] | int | Sequence[int] = dataclasses.field(default="all", kw_only=True)
    prior_names = ("coef",)

    def __post_init__(self) -> None:
        self.normalise("by", check_formula(self.by))
        super().__post_init__()

    def resolve(self, times: np.ndarray) -> Self:
        """A copy with whatever depends on the visit times, such as knots, fixed in its fields."""
        return self

    def basis(self, time: np.ndarray) -> np.ndarray:
        """The time terms, without the intercept: (time, term)."""
        raise NotImplementedError(f"{type(self).__name__} must define basis(time).")

    def derivative(self, time: np.ndarray) -> np.ndarray:
        """The slope of ``basis``, which ``Slope`` needs."""
        raise SpecError(f"Slope needs {type(self).__name__} to define derivative(time).")

    def integral(self, time: np.ndarray) -> np.ndarray:
        """The integral of ``basis`` from 0. By default numerical, between the ``breaks``."""
        nodes, weights = np.polynomial.legendre.leggauss(32)
        # Crowding the nodes toward each start copes with terms like sqrt(t) and fast decays.
        share = (nodes + 1) / 2
        nodes, weights = share**3, 1.5 * share**2 * weights
        result = np.zeros_like(self.basis(time))
        edges = [0.0, *(edge for edge in self.breaks() if edge > 0), np.inf]
        for low, high in itertools.pairwise(edges):
            length = np.clip(time, low, high) - low
            for node, weight in zip(nodes, weights, strict=True):
                result += (weight * length)[:, None] * self.basis(low + node * length)
        return result

    def breaks(self) -> tuple[float, ...]:
        """Times at which the basis has a jump, a corner or a knot."""
        return ()

    def names(self, time: str) -> list[str]:
        """A label for each term, given the name of the time column."""
        return [f"{time} term {j + 1}" for j in range(self.size())]

    def size(self) -> int:
        return self.basis(np.ones(1)).shape[1]

    def n_penalised(self) -> int:
        """How many of the last time terms are penalised."""
        return 0

    def fixed_terms(self) -> list[int]:
        """The time terms that have a population coefficient."""
        return list(range(self.size()))

    def random_terms(self) -> list[int]:
        free = self.size() - self.n_penalised()
        if self.random == "all":
            chosen = list(range(free))
        elif isinstance(self.random, tuple):
            chosen = sorted(set(self.random))
            for term in chosen:
                require_count("Each position in random", term, 0, free - 1)
        else:
            require_count('random, if not "all" or a list,', self.random, 0, free)
            chosen = list(range(int(self.random)))  # type: ignore[arg-type]
        return chosen + list(range(free, self.size()))


class _Powers(Trajectory):
    """Powers of time, then truncated powers of the highest degree at the ``breaks``."""

    def highest(self) -> int:
        raise NotImplementedError

    def _terms(self, time: np.ndarray, shift: int) -> tuple[np.ndarray, np.ndarray]:
        knots = np.array(self.breaks())
        powers = np.r_[np.arange(1, self.highest() + 1), np.full(len(knots), self.highest())]
        past = time[:, None] - knots
        terms = [np.ones((len(time), 0))]
        terms += [time[:, None] ** int(power + shift) for power in powers[: self.highest()]]
        terms += [(past > 0) * past ** (self.highest() + shift)] if len(knots) else []
        return np.hstack(terms), powers

    def basis(self, time: np.ndarray) -> np.ndarray:
        return self._terms(time, 0)[0]

    def derivative(self, time: np.ndarray) -> np.ndarray:
        terms, powers = self._terms(time, -1)
        return terms * powers

    def integral(self, time: np.ndarray) -> np.ndarray:
        terms, powers = self._terms(time, 1)
        return (terms - self._terms(np.zeros(1), 1)[0]) / (powers + 1)

    def names(self, time: str) -> list[str]:
        powers = [time if p == 1 else f"{time}^{p}" for p in range(1, self.highest() + 1)]
        return powers + [f"{time} past {knot}" for knot in short(self.breaks())]


class Intercept(_Powers):
    """A level for each subject that does not change in time."""

    def check(self) -> None:
        if self.by:
            raise SpecError("Intercept has no time terms for by=. Use the marker's covariates.")

    def valid_priors(self) -> tuple[str, ...]:
        return ()

    def highest(self) -> int:
        return 0


class Linear(_Powers):
    """A line for each subject: intercept and slope."""

    def highest(self) -> int:
        return 1


class Polynomial(_Powers):
    """1, t, ..., t^degree for each subject."""

    degree: int = 2

    def check(self) -> None:
        require_count("degree", self.degree, 1, MAX_DEGREE)

    def highest(self) -> int:
        return self.degree


class PenalizedSpline(_Powers):
    """The subject-specific spline of Pham et al. (2020): a polynomial plus (t − κ)₊^degree terms.

    ``knots`` is a count, placed at quantiles of the visit times, or a list. Each subject's knot
    coefficients are normal around zero, and their SD is the smoothing parameter. ``variance`` is
    ``"shared"`` for one SD, ``"per_knot"`` for one each, or ``"correlated"`` to put them under the
    spec's covariance with the other effects. With ``population=True`` the mean curve has penalised
    knot terms too; otherwise it is the polynomial, as in the paper.

    Priors: ``"smoothing"`` or ``"smoothing_variance"``, ``"population_smoothing"`` and ``"coef"``.
    """

    knots: int | Sequence[float] = 8
    degree: int = 1
    variance: Literal["shared", "per_knot", "correlated"] = "shared"
    population: bool = False

    def check(self) -> None:
        require_count("degree", self.degree, 1, MAX_DEGREE)
        choose("variance", self.variance, ["shared", "per_knot", "correlated"])
        require_flag("population", self.population)
        if isinstance(self.knots, tuple):
            self.normalise("knots", distinct_times("knots", self.knots, MAX_KNOTS))
        count = len(self.knots) if isinstance(self.knots, tuple) else self.knots
        require_count("The number of knots", count, 1, MAX_KNOTS)

    def valid_priors(self) -> tuple[str, ...]:
        own = ("smoothing", "smoothing_variance") * (self.variance != "correlated")
        return ("coef", *own, *("population_smoothing",) * self.population)

    def resolve(self, times: np.ndarray) -> Self:
        if not isinstance(self.knots, int):
            return self
        return self.replace(knots=_quantile_knots(times, self.knots, self)[1:-1])

    def highest(self) -> int:
        return self.degree

    def breaks(self) -> tuple[float, ...]:
        return tuple(self.knots)  # type: ignore[arg-type]

    def n_penalised(self) -> int:
        return len(self.breaks())

    def fixed_terms(self) -> list[int]:
        return list(range(self.size() if self.population else self.degree))


class Spline(Trajectory):
    """A natural cubic spline with ``df`` time terms, linear beyond its outer knots.

    The first term is time itself, and each other is the curve's departure from that line at one
    inner knot. So ``Spline(4, random=1)`` is a curved mean with random intercepts and slopes.
    ``knots``, the outer two included, default to quantiles of the visit times.
    """

    df: int = 3
    knots: Sequence[float] | None = None

    def check(self) -> None:
        if self.knots is not None:
            self.normalise("knots", distinct_times("knots", self.knots, MAX_KNOTS + 1))
            self.normalise("df", len(self.knots) - 1)
        require_count("df, which is one less than the number of knots,", self.df, 2, MAX_KNOTS)

    def resolve(self, times: np.ndarray) -> Self:
        return self if self.knots else self.replace(knots=_quantile_knots(times, self.df - 1, self))

    def breaks(self) -> tuple[float, ...]:
        return tuple(self.knots or ())

    def basis(self, time: np.ndarray) -> np.ndarray:
        return np.column_stack([time, natural_cardinal(self.breaks())(time)[:, 1:-1]])

    def derivative(self, time: np.ndarray) -> np.ndarray:
        return np.column_stack([time**0, natural_cardinal(self.breaks())(time, 1)[:, 1:-1]])

    def integral(self, time: np.ndarray) -> np.ndarray:
        area = natural_cardinal(self.breaks()).antiderivative()
        return np.column_stack([time**2 / 2, (area(time) - area(0.0))[:, 1:-1]])

    def names(self, time: str) -> list[str]:
        return [time, *(f"{time} bend at {knot}" for knot in short(self.breaks()[1:-1]))]


def _quantile_knots(times: np.ndarray, inner: int, trajectory: Any) -> tuple[float, ...]:
    """Outer and inner knots. Quantiles of the distinct times cannot coincide."""
    distinct = np.unique(times)
    if len(distinct) < inner + 2:
        raise DataError(
            f"{trajectory!r} needs at least {inner + 2} distinct visit times, and there are "
            f"{len(distinct)}. Use fewer knots."
        )
    return tuple(np.quantile(distinct, np.linspace(0, 1, inner + 2)))


class Curve:
    """A trajectory's basis with the intercept's column first: what an association reads."""

    def __init__(self, trajectory: Trajectory) -> None:
        self._trajectory = trajectory

    def value(self, time: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(time)), self._trajectory.basis(time)])

    def slope(self, time: np.ndarray) -> np.ndarray:
        return np.column_stack([np.zeros(len(time)), self._trajectory.derivative(time)])

    def area(self, time: np.ndarray) -> np.ndarray:
        """The integral of ``value`` from time zero."""
        return np.column_stack([time, self._trajectory.integral(time)])

    def breaks(self) -> tuple[float, ...]:
        return tuple(self._trajectory.breaks())
