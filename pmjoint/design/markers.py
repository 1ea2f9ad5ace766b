"""A marker's coefficients, effects and matrices."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pmjoint.components.families import Extra, Normal
from pmjoint.components.trajectories import Curve
from pmjoint.data import Coding, check_formula, some
from pmjoint.data.formula import offsets_of
from pmjoint.data.labels import quoted
from pmjoint.design.arrays import Array, inner
from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.drift import Drift
from pmjoint.errors import DataError
from pmjoint.spec import Marker


@dataclass(frozen=True)
class MarkerDesign:
    """A subject's curve is ``centre + curve.value(t) @ state``.

    Each population coefficient adds itself, times a covariate, to one column of the state, and
    each random effect adds itself to one. If the covariates change between visits (``drifts``),
    further columns hold their coefficients, and their basis is the change since the first visit.

    A measurement's linear predictor is the curve plus the ``offset``. That is data and no part of
    the state, which is all that a hazard reads.
    """

    spec: Marker
    slug: str
    time: str
    codings: dict[str, Coding]
    centre: float
    spread: float
    drifts: bool
    first_state: int
    first_effect: int

    @cached_property
    def curve(self) -> Curve:
        return Curve(self.spec.trajectory)

    @cached_property
    def column_names(self) -> list[str]:
        return ["Intercept", *self.spec.trajectory.names(self.time)]

    @cached_property
    def state(self) -> np.ndarray:
        return self.first_state + np.arange(len(self.column_names) + len(self.drifting))

    @cached_property
    def drifting(self) -> np.ndarray:
        """The coefficients of covariates that change."""
        count = len(self.codings[str(self.spec.covariates)].names) * self.drifts
        return 1 + len(self.spec.trajectory.fixed_terms()) + np.arange(count)

    @cached_property
    def extras(self) -> dict[str, Extra]:
        return self.spec.family.extras(self.spread)

    @property
    def is_gaussian(self) -> bool:
        return self.spec.family.replace(priors={}) == Normal()

    def basis(self, cohort: Cohort, subjects: np.ndarray, time: np.ndarray) -> np.ndarray:
        """The weights on the state's columns at each subject's time."""
        if not self.drifts:
            return self.curve.value(time)
        drift = Drift(cohort.steps[str(self.spec.covariates)], subjects)
        return np.hstack([self.curve.value(time), drift.value(time)])

    def trials(self, cohort: Cohort, subjects: np.ndarray, time: np.ndarray) -> np.ndarray:
        if formula := trials_formula(self.spec):
            return cohort.carried(formula, subjects, time)[:, 0]
        return np.full(len(time), getattr(self.spec.family, "trials", 1), float)

    def offset(self, cohort: Cohort, subjects: np.ndarray, time: np.ndarray) -> np.ndarray:
        """The offset of each subject's latest visit by that time, or else of their first."""
        formula = offset_formula(self.spec)
        if not formula:
            return np.zeros(len(time))
        offset = cohort.carried(formula, subjects, time)[:, 0]
        if (unknown := np.isnan(offset)).any():
            raise DataError(
                f"The offset of {self.spec.name!r} needs {quoted(self.codings[formula].columns)}, "
                f"which gives it no value for id {some(cohort.ids[subjects[unknown]])}. Give that "
                "at a visit, or as a column of the subjects or profiles."
            )
        return offset

    def working(self, cohort: Cohort, visits: Visits) -> np.ndarray:
        """The measurements roughly on the curve's scale, and so net of the offset."""
        at = cohort, visits.subject, visits.time
        return self.spec.family.working(visits.value, self.trials(*at)) - self.offset(*at)

    @cached_property
    def random(self) -> np.ndarray:
        """The columns that have a random effect."""
        return np.array([0, *(1 + term for term in self.spec.trajectory.random_terms())])

    @cached_property
    def effects(self) -> np.ndarray:
        return self.first_effect + np.arange(len(self.random))

    @cached_property
    def effect_labels(self) -> list[str]:
        return [f"{self.spec.name}: {self.column_names[column]}" for column in self.random]

    @cached_property
    def n_plain(self) -> int:
        """The columns before the penalised ones."""
        return len(self.column_names) - self.spec.trajectory.n_penalised()

    @cached_property
    def _terms(self) -> list[tuple[str, int]]:
        names, trajectory = self.column_names, self.spec.trajectory
        terms = [(names[c], c) for c in [0, *(1 + term for term in trajectory.fixed_terms())]]
        terms += [(name, 0) for name in self.codings[str(self.spec.covariates)].names]
        by = self.codings[str(trajectory.by)].names
        return terms + [(f"{names[c]}:{name}", c) for name in by for c in range(1, self.n_plain)]

    @property
    def labels(self) -> list[str]:
        return [label for label, _ in self._terms]

    @cached_property
    def column_of(self) -> np.ndarray:
        """The column that each coefficient adds to."""
        return np.array([column for _, column in self._terms])

    def covariates(self, cohort: Cohort) -> np.ndarray:
        """What each coefficient is multiplied by: (subject, coefficient)."""
        ones = np.ones((len(cohort), 1 + len(self.spec.trajectory.fixed_terms())))
        by = cohort.covariates[str(self.spec.trajectory.by)]
        main = cohort.covariates[str(self.spec.covariates)]
        return np.hstack([ones, main, np.repeat(by, self.n_plain - 1, axis=1)])

    def matrix(self, cohort: Cohort, visits: Visits) -> np.ndarray:
        """The usual fixed-effects matrix: (visit, coefficient)."""
        basis = self.basis(cohort, visits.subject, visits.time)
        matrix = self.covariates(cohort)[visits.subject] * basis[:, self.column_of]
        matrix[:, self.drifting] += basis[:, len(self.column_names) :]
        return matrix

    def curves(
        self, cohort: Cohort, states: Array, subjects: np.ndarray, time: np.ndarray
    ) -> Array:
        """Curve plus offset, (..., visit), from all the ``states`` (..., subject, column)."""
        return self.own_curves(cohort, states[..., self.state], subjects, time)

    def own_curves(
        self, cohort: Cohort, states: Array, subjects: np.ndarray, time: np.ndarray
    ) -> Array:
        """The same, from this marker's ``states`` alone."""
        level = self.centre + self.offset(cohort, subjects, time)
        return inner(states.take(subjects, axis=-2), self.basis(cohort, subjects, time)) + level

    def states(
        self, cohort: Cohort, coef: Array, effects: Array, added: Array | None = None
    ) -> Array:
        """(..., subject, column) from ``coef`` (..., coefficient) and all ``effects``.

        ``added`` (..., subject) is a term of the user's, which moves the whole curve.
        """
        columns = np.eye(len(self.state))
        states = self.covariates(cohort) @ (coef[..., None] * columns[self.column_of])
        states += effects[..., self.effects] @ columns[self.random] - self.centre * columns[0]
        if self.drifts:
            states += coef[..., None, self.drifting] @ columns[len(self.column_names) :]
        if added is not None:
            states += added[..., None] * columns[0]
        return states


def trials_formula(marker: Marker) -> str:
    """A column of binomial trials is read like a covariate that changes between visits."""
    trials = getattr(marker.family, "trials", 1)
    return check_formula([trials]) if isinstance(trials, str) else ""


def offset_formula(marker: Marker) -> str:
    """The sum of a marker's offsets, as a formula of one term; "" if it has none."""
    parts = [f"({part.text})" for part in offsets_of(str(marker.covariates))]
    # Formulas are keys, and the zero keeps this one apart from a covariate such as I(log(days)).
    return f"I({' + '.join(['0', *parts])})" if parts else ""
