"""A hazard's coefficients and matrices."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pmjoint.components.associations import Association, Link
from pmjoint.components.splines import natural_cardinal
from pmjoint.data import Coding, short
from pmjoint.design.cohort import Cohort
from pmjoint.design.drift import Drift, one_step
from pmjoint.design.effects import Group
from pmjoint.design.episodes import START
from pmjoint.design.markers import MarkerDesign
from pmjoint.spec import Hazard

NO_COLUMN = -1


class Piece(NamedTuple):
    """Adds ``values @ association[terms]`` to the log hazard, times the state's ``column`` if any."""

    column: int
    terms: np.ndarray
    values: np.ndarray


class LinkDesign(NamedTuple):
    """One association: its marker, the state columns that it reads, and its coefficients."""

    link: Link
    marker: MarkerDesign
    columns: np.ndarray
    terms: np.ndarray
    labels: list[str]


@dataclass(frozen=True)
class HazardDesign:
    """log h(t) = baseline(t) + (z − z̄)·coef + pieces(t), so the baseline is the reference subject's.

    ``means`` holds each formula's mean row, and ``references`` each association's typical value.
    ``leaves`` has the states of the episodes in which a subject is at risk of this cause.
    """

    spec: Hazard
    slug: str
    codings: dict[str, Coding]
    means: dict[str, np.ndarray]
    references: tuple[float, ...]
    strata: tuple[str, ...]
    markers: dict[str, MarkerDesign]
    group: Group
    span: tuple[float, float]
    drifts: bool
    leaves: tuple[int, ...] = (START,)

    @property
    def formula(self) -> str:
        return str(self.spec.covariates)

    @property
    def labels(self) -> list[str]:
        return list(self.codings[self.formula].names)

    @cached_property
    def baseline_labels(self) -> list[str]:
        names = self.spec.baseline.names()
        return [f"{stratum}: {name}" for stratum in self.strata for name in names] or names

    @cached_property
    def level(self) -> np.ndarray:
        """The change in the baseline's coefficients that raises the log hazard by one."""
        return np.tile(self.spec.baseline.level(), max(len(self.strata), 1))

    @cached_property
    def links(self) -> list[LinkDesign]:
        designs, first = [], 0
        for link in self.spec.links:
            marker = self.markers[link.marker]
            if isinstance(link, Association):
                columns, label = marker.state, link.label()
                labels = [f"{label} at {t}" for t in short(self._knots(link))] or [label]
                labels += [f"{label}:{name}" for name in self.codings[str(link.by)].names]
            else:
                columns, labels = self.group.bare_columns(link.marker), marker.effect_labels
            designs.append(
                LinkDesign(link, marker, columns, first + np.arange(len(labels)), labels)
            )
            first += len(labels)
        return designs

    @property
    def association_labels(self) -> list[str]:
        return [label for link in self.links for label in link.labels]

    @property
    def shared(self) -> list[LinkDesign]:
        """The shared-effects associations."""
        return [link for link in self.links if not isinstance(link.link, Association)]

    def _knots(self, link: Association) -> tuple[float, ...]:
        return tuple(np.linspace(*self.span, link.n_knots()))

    def varying_basis(self, link: Association, time: np.ndarray) -> np.ndarray:
        if not link.varying:
            return np.ones((len(time), 1))
        return natural_cardinal(self._knots(link))(np.clip(time, *self.span))

    def stratum(self, cohort: Cohort) -> np.ndarray:
        return cohort.strata[self.spec.strata] if self.spec.strata else np.zeros(len(cohort), int)

    def baseline(self, time: np.ndarray, stratum: np.ndarray) -> Any:
        """The baseline's basis, in each row's stratum: (time, coefficient), dense or sparse."""
        basis = self.spec.baseline.basis(time)
        if not self.strata:
            return basis
        rows = sparse.csr_array(basis)
        columns = rows.indices + np.repeat(stratum, np.diff(rows.indptr)) * basis.shape[1]
        shape = (len(time), len(self.baseline_labels))
        return sparse.csr_array((rows.data, columns, rows.indptr), shape=shape)

    def pieces(self, time: np.ndarray, covariates: dict[Any, Any]) -> list[Piece]:
        """The associations at those times. ``covariates`` are the ``modifiers`` of their subjects.

        Terms count the associations, and then the coefficients of covariates that change.
        """
        pieces = []
        if self.drifts:
            terms = len(self.association_labels) + np.arange(len(self.labels))
            pieces.append(Piece(NO_COLUMN, terms, covariates["drift", self.formula].value(time)))
        for (link, marker, columns, terms, _), reference in zip(
            self.links, self.references, strict=True
        ):
            if not isinstance(link, Association):
                ones = np.ones((len(time), 1))
                pieces += [Piece(c, terms[[j]], ones) for j, c in enumerate(columns)]
                continue
            features = link.lagged_features(marker.curve, time)
            if marker.drifts:
                drift = covariates["drift", str(marker.spec.covariates)]
                features = np.hstack([features, link.lagged_features(drift, time)])
            weights = typical = self.varying_basis(link, time)
            if by := str(link.by):
                weights = np.hstack([weights, covariates[by]])
                typical = np.hstack([typical, np.tile(self.means[by], (len(time), 1))])
            centred = weights * features[:, :1] * marker.centre - typical * reference
            pieces.append(Piece(NO_COLUMN, terms, centred))
            pieces += [Piece(c, terms, weights * features[:, [j]]) for j, c in enumerate(columns)]
        return pieces

    def features(self, time: np.ndarray, covariates: dict[Any, Any]) -> np.ndarray:
        """The pieces side by side: (time, feature)."""
        values = [piece.values for piece in self.pieces(time, covariates)]
        return np.hstack([np.empty((len(time), 0)), *values])

    @cached_property
    def feature_index(self) -> np.ndarray:
        """The state column and the association's term that multiply each feature: (2, feature)."""
        pairs = [(piece.column, term) for piece in self._probed for term in piece.terms]
        return np.array(pairs, int).reshape(-1, 2).T

    def modifiers(self, cohort: Cohort, subjects: np.ndarray) -> dict[Any, Any]:
        """The covariates that ``pieces`` needs, for those subjects."""
        drifts = {("drift", text): Drift(cohort.steps[text], subjects) for text in self.drifting}
        return {by: cohort.covariates[by][subjects] for by in self.interactions} | drifts

    @cached_property
    def drifting(self) -> dict[str, list[float]]:
        """The formulas whose changes reach this hazard, and how long after a change it is rough."""
        delays = {self.formula: [0.0]} if self.drifts else {}
        for link, marker, *_ in self.links:
            if isinstance(link, Association) and marker.drifts:
                jump: Any = one_step(1, 1.0, 1)
                delays.setdefault(str(marker.spec.covariates), []).extend(link.lagged_breaks(jump))
        return {formula: sorted(set(after)) for formula, after in delays.items()}

    def personal_breaks(self, cohort: Cohort) -> tuple[np.ndarray, np.ndarray]:
        """Sorted (subject, time) at which a subject's own covariates make the hazard rough."""
        found = [np.empty(0, complex)]
        for formula, delays in self.drifting.items():
            steps = cohort.steps[formula]
            later = ~steps.is_first()
            found += [steps.subject[later] + 1j * (steps.time[later] + delay) for delay in delays]
        pairs = np.unique(np.concatenate(found))
        return pairs.real.astype(int), pairs.imag

    @property
    def is_personal(self) -> bool:
        """Whether the baseline's basis or the pieces differ between subjects."""
        return bool(self.strata or self.interactions or self.drifting)

    @cached_property
    def interactions(self) -> list[str]:
        return [
            str(link.by) for link in self.spec.links if isinstance(link, Association) and link.by
        ]

    @cached_property
    def breaks(self) -> np.ndarray:
        """Every time at which the log hazard is not smooth."""
        times = list(self.spec.baseline.breaks())
        for link, marker, *_ in self.links if not self.is_constant else ():
            if isinstance(link, Association):
                times += [*link.lagged_breaks(marker.curve), *self._knots(link)]
        return np.unique(times)

    @cached_property
    def _probed(self) -> list[Piece]:
        time = np.r_[np.geomspace(1e-6, 1, 30), np.linspace(0.01, 4, 170)] * self.span[1]
        covariates: dict[Any, Any] = {
            by: np.ones((200, len(self.means[by]))) for by in self.interactions
        }
        for formula in self.drifting:
            covariates["drift", formula] = one_step(len(self.means[formula]), self.span[1] / 2, 200)
        return self.pieces(time, covariates)

    @cached_property
    def is_constant(self) -> bool:
        """Whether the associations are constant in time, so that H factorises."""
        return all((piece.values == piece.values[0]).all() for piece in self._probed)

    @cached_property
    def changing_columns(self) -> np.ndarray:
        """The state columns whose weight in the log hazard changes with time."""
        changing = [p.column for p in self._probed if (p.values != p.values[0]).any()]
        return np.setdiff1d(np.array(changing, int), NO_COLUMN)

    @property
    def is_stepped(self) -> bool:
        """Whether the hazard is flat between its breaks, so that one node integrates it exactly."""
        return self.is_constant and set(self.spec.baseline.links()) == {"rate"}

    @cached_property
    def columns(self) -> np.ndarray:
        """The state columns that the hazard reads."""
        return np.unique([p.column for p in self._probed if p.column != NO_COLUMN]).astype(int)

    def reference_shift(self, coef: np.ndarray, association: np.ndarray) -> np.ndarray:
        """The reference subject's log hazard, less that of a subject whose terms are all zero."""
        shift = coef @ self.means[self.formula]
        for (link, _, _, terms, _), reference in zip(self.links, self.references, strict=True):
            if isinstance(link, Association):
                # A varying coefficient is defined around the reference, and so adds nothing here.
                typical = np.r_[
                    np.zeros(link.n_knots()) if link.varying else 1, self.means[str(link.by)]
                ]
                shift = shift + association[..., terms] @ typical * reference
        return shift
