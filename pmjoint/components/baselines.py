"""Baseline hazards. Each supplies a basis, and the log hazard is linear in it."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
from scipy import sparse
from scipy.interpolate import BSpline

from pmjoint.arguments import choose, distinct_times, require_count, require_flag
from pmjoint.components.priors import Component
from pmjoint.components.splines import difference_penalty
from pmjoint.data import short
from pmjoint.errors import SpecError

MAX_PIECES = 500
MAX_SPLINE_DF = 50

Reported = Literal["identity", "rate", "shape"]


class Baseline(Component):
    """Base of all baselines. A subclass defines ``basis``.

    Either the basis's first column is all ones, or each of its rows sums to one.
    """

    singular: ClassVar[bool] = False
    """Whether the hazard behaves like a power of time near zero, and needs nodes to match."""
    prior_names: ClassVar[tuple[str, ...]] = ("baseline", "level")

    def resolve(self, event_times: np.ndarray, start: float, end: float) -> Self:
        """A copy with whatever depends on the cause's event times or the follow-up fixed."""
        return self

    def basis(self, time: np.ndarray) -> Any:
        """The terms of the log hazard: (time, term), dense or sparse."""
        raise NotImplementedError(f"{type(self).__name__} must define basis(time).")

    def breaks(self) -> tuple[float, ...]:
        """Times at which the basis has a jump, a corner or a knot."""
        return ()

    def penalty(self) -> np.ndarray | None:
        """The precision, up to an estimated scale, of a smoothing prior on the coefficients."""
        return None

    def size(self) -> int:
        return self.basis(np.ones(1)).shape[1]

    def names(self) -> list[str]:
        """A label for each term."""
        return [f"term {j + 1}" for j in range(self.size())]

    def links(self) -> list[Reported]:
        """How each reported parameter enters: as it is, as its log, or as a Weibull shape."""
        return ["identity"] * self.size()

    def valid_priors(self) -> tuple[str, ...]:
        smoothed = type(self).penalty is not Baseline.penalty
        return self.prior_names + ("smoothing",) * smoothed

    def dense_basis(self, time: np.ndarray) -> np.ndarray:
        basis = self.basis(time)
        return basis.toarray() if sparse.issparse(basis) else np.asarray(basis, float)

    def level(self) -> np.ndarray:
        """The change in the coefficients that raises the log hazard by one at all times."""
        basis = self.dense_basis(np.geomspace(1e-3, 1e5, 50))
        if (basis[:, 0] == 1).all():
            return np.eye(self.size())[0]
        if np.allclose(basis.sum(axis=1), 1):
            return np.ones(self.size())
        raise SpecError(
            f"The basis of {type(self).__name__} needs a first column of ones, or rows that sum to "
            "one, so that the hazard has a free level."
        )


class Exponential(Baseline):
    """A constant hazard. Priors: ``"rate"`` or ``"log_rate"``."""

    prior_names = ("rate", "log_rate")

    def basis(self, time: np.ndarray) -> np.ndarray:
        return np.ones((len(time), 1))

    def names(self) -> list[str]:
        return ["rate"]

    def links(self) -> list[Reported]:
        return ["rate"]


class Weibull(Baseline):
    """h0(t) = rate × shape × t^(shape − 1). Priors: ``"rate"`` or ``"log_rate"``, ``"shape"``."""

    singular = True
    prior_names = ("rate", "log_rate", "shape")

    def basis(self, time: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(time)), np.log(time)])

    def names(self) -> list[str]:
        return ["rate", "shape"]

    def links(self) -> list[Reported]:
        return ["rate", "shape"]


class Gompertz(Baseline):
    """h0(t) = rate × exp(growth × t). Priors: ``"rate"`` or ``"log_rate"``, ``"growth"``."""

    prior_names = ("rate", "log_rate", "growth")

    def basis(self, time: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(time)), time])

    def names(self) -> list[str]:
        return ["rate", "growth"]

    def links(self) -> list[Reported]:
        return ["rate", "identity"]


class Piecewise(Baseline):
    """A rate for each of ``n`` pieces. Pieces close on the right, and the last never ends.

    Cuts are ``cuts``, or else quantiles of the cause's event times: equally spaced ones, or with
    ``rule="bisection"`` those of repeated halving, so that more pieces only ever add cuts. A piece
    that would hold no event is merged. By default the log rates are Normal(level, 2.5); with
    ``smooth=True`` they follow a random walk whose step size is estimated.

    Priors: ``"level"`` and ``"smoothing"``, or independent ones through ``"rate"`` or ``"log_rate"``.
    """

    n: int | None = None
    cuts: Sequence[float] | None = None
    rule: Literal["quantile", "bisection"] = "quantile"
    smooth: bool = False
    prior_names = ("rate", "log_rate", "level")

    def check(self) -> None:
        choose("rule", self.rule, ["quantile", "bisection"])
        require_flag("smooth", self.smooth)
        if (self.n is None) == (self.cuts is None):
            raise SpecError("Give Piecewise either a number of pieces or cuts=[...].")
        if self.cuts is None:
            require_count("The number of pieces", self.n, 1, MAX_PIECES)
            return
        cuts = distinct_times("cuts", self.cuts, MAX_PIECES - 1)
        if cuts and cuts[0] < 0:
            raise SpecError(f"Cuts cannot be negative: {cuts[0]}.")
        self.normalise("cuts", tuple(cut for cut in cuts if cut > 0))

    def valid_priors(self) -> tuple[str, ...]:
        return self.prior_names + ("smoothing",) * self.smooth

    def resolve(self, event_times: np.ndarray, start: float, end: float) -> Self:
        if self.n is None:
            return self
        levels = np.arange(1, self.n) / self.n
        if self.rule == "bisection":
            event_times, whole = np.unique(event_times), 2 ** int(np.log2(self.n))
            halves = (2 * np.arange(self.n - whole) + 1) / (2 * whole)
            levels = np.r_[np.arange(1, whole) / whole, halves]
        cuts = np.sort(np.quantile(event_times, levels))
        # With ties or few events some pieces would hold none; each joins the next.
        before, first = np.unique(
            np.searchsorted(np.sort(event_times), cuts, "right"), return_index=True
        )
        return self.replace(n=None, cuts=cuts[first[before < len(event_times)]])

    def breaks(self) -> tuple[float, ...]:
        return tuple(self.cuts or ())

    def basis(self, time: np.ndarray) -> Any:
        piece = np.searchsorted(self.breaks(), time, side="left")
        layout = (np.ones(len(time)), piece, np.arange(len(time) + 1))
        return sparse.csr_array(layout, shape=(len(time), len(self.breaks()) + 1))

    def penalty(self) -> np.ndarray | None:
        return difference_penalty(self.size(), 1) if self.smooth and self.cuts else None

    def names(self) -> list[str]:
        edges = short([0, *self.breaks(), np.inf])
        return [f"{low} to {high}" for low, high in itertools.pairwise(edges)]

    def links(self) -> list[Reported]:
        return ["rate"] * self.size()


class SplineHazard(Baseline):
    """A log hazard of ``df`` B-splines on even knots, with a penalty on second differences.

    The smoothing is estimated, and shrinks toward a Gompertz hazard. ``span`` defaults to the
    follow-up; outside it the hazard stays at its last value. Priors: ``"level"``, ``"smoothing"``.
    """

    df: int = 9
    degree: int = 3
    span: Sequence[float] | None = None

    def check(self) -> None:
        require_count("degree", self.degree, 1, 5)
        require_count("df", self.df, max(3, self.degree + 1), MAX_SPLINE_DF)
        if self.span is not None:
            self.normalise("span", distinct_times("span", self.span, 2))
            require_count("The number of distinct times in span", len(self.span), 2, 2)

    def resolve(self, event_times: np.ndarray, start: float, end: float) -> Self:
        return self if self.span else self.replace(span=(start, end))

    def breaks(self) -> tuple[float, ...]:
        start, end = self.span or ()
        return tuple(np.linspace(start, end, self.df - self.degree + 1))

    def basis(self, time: np.ndarray) -> Any:
        inner = np.array(self.breaks())
        beyond = (inner[1] - inner[0]) * np.arange(1, self.degree + 1)
        knots = np.r_[inner[0] - beyond[::-1], inner, inner[-1] + beyond]
        if not len(time):
            return np.zeros((0, self.df))
        # The times are already inside, and scipy's own check of that is slow.
        inside = np.clip(time, inner[0], inner[-1])
        return BSpline.design_matrix(inside, knots, self.degree, extrapolate=True)

    def penalty(self) -> np.ndarray:
        return difference_penalty(self.df, 2)

    def names(self) -> list[str]:
        return [f"spline {j + 1}" for j in range(self.df)]
