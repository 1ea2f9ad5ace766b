"""How a marker enters a hazard."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from pmjoint.arguments import require_count, require_flag, require_positive
from pmjoint.components.priors import Component
from pmjoint.components.trajectories import Curve
from pmjoint.data import check_formula

MAX_VARYING = 20


class Link(Component):
    """Anything that a hazard accepts as its ``association``."""

    marker: str
    prior_names: ClassVar[tuple[str, ...]] = ("coef",)


class SharedEffects(Link):
    """α'b: the subject's random effects for the marker act on the log hazard (Sheikh et al. 2021).

    It is sampled as α* = Γ'α, the coefficients of standardised effects, with α* ~ Normal(0, 2.5).
    Priors: ``"star"`` for α*, or ``"coef"`` for α.
    """

    prior_names = ("coef", "star")


class Association(Link):
    """Base of the associations with a marker's curve. A subclass defines ``features``.

    ``lag`` reads the curve that much earlier, but never before time zero. ``by`` is a formula or
    list of columns that the coefficient interacts with. ``varying`` lets the coefficient change
    smoothly over follow-up: ``True``, or the number of even knots of its penalised natural spline.
    Such a coefficient multiplies the distance from the reference subject's value.

    Priors: ``"coef"``, and ``"smoothing"`` when it varies.
    """

    lag: float = dataclasses.field(default=0.0, kw_only=True)
    by: str | Sequence[str] = dataclasses.field(default="", kw_only=True)
    varying: bool | int = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        self.normalise("by", check_formula(self.by))
        super().__post_init__()
        require_positive("lag", self.lag, zero=True)
        if not isinstance(self.varying, bool):
            require_count("varying, if not True or False,", self.varying, 3, MAX_VARYING)

    def valid_priors(self) -> tuple[str, ...]:
        return self.prior_names + ("smoothing",) * bool(self.varying)

    def features(self, curve: Curve, time: np.ndarray) -> np.ndarray:
        """What acts on the hazard, as weights on the curve's coefficients: (time, column).

        It must be linear in what ``curve`` returns, which are weights too, not the marker's values.
        """
        raise NotImplementedError(f"{type(self).__name__} must define features(curve, time).")

    def breaks(self, curve: Curve) -> tuple[float, ...]:
        """Times at which the features have a jump, a corner or a knot."""
        return curve.breaks()

    def details(self) -> list[str]:
        """What tells this association from others of its class, in its label."""
        own = [name for name in self.field_names() if name not in Association.field_names()]
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        changed = [name for name in [*own, "lag"] if getattr(self, name) != defaults[name]]
        return [f"{name}={getattr(self, name)}" for name in changed]

    def label(self) -> str:
        return f"{type(self).__name__.lower()}({', '.join([self.marker, *self.details()])})"

    def n_knots(self) -> int:
        return 6 if self.varying is True else int(self.varying)

    def lagged_features(self, curve: Curve, time: np.ndarray) -> np.ndarray:
        return np.asarray(self.features(curve, np.maximum(time - self.lag, 0)), float)

    def lagged_breaks(self, curve: Curve) -> tuple[float, ...]:
        return (self.lag, *(time + self.lag for time in self.breaks(curve)))


class Value(Association):
    """α m(t): the marker's current mean, free of measurement error."""

    def features(self, curve: Curve, time: np.ndarray) -> np.ndarray:
        return curve.value(time)


class Slope(Association):
    """α m'(t): the exact rate of change of the marker's mean."""

    def features(self, curve: Curve, time: np.ndarray) -> np.ndarray:
        return curve.slope(time)


class Area(Association):
    """α ∫m: the area under the marker's mean since time zero, or over the last ``window``.

    With ``average=True`` it is divided by the length of that span, as JMbayes2's ``area`` is.
    """

    window: float | None = None
    average: bool = False

    def check(self) -> None:
        if self.window is not None:
            require_positive("window", self.window)
        require_flag("average", self.average)

    def features(self, curve: Curve, time: np.ndarray) -> np.ndarray:
        start = np.maximum(time - (self.window or np.inf), 0)
        area = curve.area(time) - curve.area(start)
        if not self.average:
            return area
        # Over a vanishing span the difference is all rounding, and the middle value is exact.
        length = (time - start)[:, None]
        brief = length <= 1e-6 * max(np.abs(curve.breaks()), default=0)
        return np.where(brief, curve.value((time + start) / 2), area / np.where(brief, 1, length))

    def breaks(self, curve: Curve) -> tuple[float, ...]:
        ends = [time + self.window for time in (0, *curve.breaks())] if self.window else []
        return (*curve.breaks(), *ends)
