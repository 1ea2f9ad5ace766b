"""Hazards at any times, for subjects whose effects are known."""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import softmax

from pmjoint.design.arrays import Array, inner, namespace
from pmjoint.design.cohort import Cohort
from pmjoint.design.hazards import NO_COLUMN, HazardDesign
from pmjoint.design.model import Design
from pmjoint.design.ranges import ragged
from pmjoint.quadrature.rules import Grid, split

_DRAWS_AT_ONCE = 20


def predictors(
    design: Design,
    cause: int,
    cohort: Cohort,
    parameters: Array,
    states: Array,
    offsets: Array | None = None,
) -> tuple[Array, Array]:
    """A log hazard's constant (..., subject), and its features' weights (..., subject, feature)."""
    hazard = design.hazards[cause]
    centred = cohort.covariates[hazard.formula] - hazard.means[hazard.formula]
    constant = parameters[..., design.at(hazard, "coef")] @ centred.T
    if offsets is not None:
        constant += offsets[..., len(design.markers) + cause]
    columns, terms = hazard.feature_index
    # A feature multiplies one column of the state, or none.
    reads = np.arange(len(design.effect_of))[:, None] == columns
    weights = states @ reads.astype(float) + (columns == NO_COLUMN)
    return constant, weights * parameters[..., None, design.piece_parameters(hazard)[terms]]


class HazardBasis(NamedTuple):
    """What a log hazard multiplies its coefficients by, at an array of times."""

    baseline: np.ndarray | sparse.sparray  # (flattened times, coefficient)
    features: np.ndarray  # (*times, feature)

    @classmethod
    def at(
        cls, hazard: HazardDesign, cohort: Cohort, subjects: np.ndarray, time: np.ndarray
    ) -> Self:
        """``subjects`` broadcasts against ``time``, and says whose each time is."""
        owner = np.broadcast_to(subjects, time.shape).ravel()
        baseline = hazard.baseline(time.ravel(), hazard.stratum(cohort)[owner])
        features = hazard.features(time.ravel(), hazard.modifiers(cohort, owner))
        return cls(baseline, features.reshape(*time.shape, features.shape[1]))

    def log_hazard(self, baseline: Array, constant: Array, weights: Array) -> Array:
        """(..., *times), from the baseline's coefficients (..., coefficient) and the ``predictors``.

        Those must broadcast against the times.
        """
        logs = self._log_baseline(baseline) + constant
        return logs + self.linked(weights) if self.features.size else logs

    def linked(self, weights: Array) -> Array:
        """The associations' part of the log hazard."""
        return inner(weights, self.features)

    def _log_baseline(self, coefficients: Array) -> Array:
        shape = self.features.shape[:-1]
        if isinstance(coefficients, np.ndarray) and coefficients.ndim == 1:
            return (self.baseline @ coefficients).reshape(shape)
        # A sparse matrix multiplies neither a graph nor a stack of draws.
        terms, values = _nonzeros(self.baseline)
        return inner(coefficients[..., terms.reshape(*shape, -1)], values.reshape(*shape, -1))


def log_hazard(
    design: Design,
    cause: int,
    cohort: Cohort,
    times: np.ndarray,
    parameters: Array,
    states: Array,
    offsets: Array | None = None,
) -> Array:
    """At each subject's own ``times`` (subject, time): (..., subject, time)."""
    hazard = design.hazards[cause]
    basis = HazardBasis.at(hazard, cohort, np.arange(len(cohort))[:, None], times)
    baseline = parameters[..., design.at(hazard, "baseline")]
    constant, weights = predictors(design, cause, cohort, parameters, states, offsets)
    return basis.log_hazard(baseline, constant[..., None], weights[..., None, :])


def _nonzeros(basis: np.ndarray | sparse.sparray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's columns and values, padded with zeros. A baseline may have a hundred pieces."""
    rows = sparse.csr_array(basis)
    row, entry = ragged(rows.indptr[:-1], rows.indptr[1:])
    shape, place = (rows.shape[0], np.diff(rows.indptr).max()), entry - rows.indptr[row]
    columns, values = np.zeros(shape, int), np.zeros(shape)
    columns[row, place], values[row, place] = rows.indices, rows.data
    return columns, values


def log_hazards(
    design: Design,
    cohort: Cohort,
    time: np.ndarray,
    parameters: Array,
    effects: Array,
    offsets: Array | None = None,
) -> Array:
    """At one time for each subject: (..., subject, cause)."""
    states = design.states(cohort, parameters, effects, offsets)
    logs = [
        log_hazard(design, cause, cohort, time[:, None], parameters, states, offsets)
        for cause in range(len(design.hazards))
    ]
    return namespace(*logs).concatenate(logs, axis=-1)


def masking_logs(design: Design, possible: np.ndarray, parameters: Array) -> Array:
    """The log chance that an event of each cause is recorded as each row of ``possible`` was.

    It is (..., *rows, cause), and −inf for causes that are ruled out.
    """
    shape = (1,) * (parameters.ndim - 1) + possible.shape
    logs = np.where(possible, 0.0, -np.inf).reshape(shape)
    if not design.spec.masking:
        return logs
    odds = parameters[..., np.array(design.slices["masking_odds"], ndmin=possible.ndim)]
    is_masked = possible.sum(axis=-1, keepdims=True) > 1
    return odds * is_masked - namespace(odds).logaddexp(0, odds) + logs


def cause_chances(
    design: Design,
    cohort: Cohort,
    parameters: np.ndarray,
    effects: np.ndarray,
    offsets: np.ndarray | None = None,
) -> np.ndarray:
    """The probability that each subject left by each cause, over the draws: (subject, cause)."""
    ended, chances = cohort.possible.any(axis=1), np.zeros(cohort.possible.shape)
    # The censored may have left at time zero, where a hazard need not be finite.
    time = np.where(ended, cohort.exit, design.span[1])
    logs = log_hazards(design, cohort, time, parameters, effects, offsets)
    logs += masking_logs(design, cohort.possible, parameters)
    chances[ended] = softmax(logs[:, ended], axis=-1).mean(axis=0)
    return chances


class SubjectHazard(NamedTuple):
    """One cause's hazard for each subject: the baseline, a constant, and weighted features."""

    hazard: HazardDesign
    cohort: Cohort
    baseline: np.ndarray
    constant: np.ndarray
    weights: np.ndarray

    @classmethod
    def means(
        cls,
        design: Design,
        cohort: Cohort,
        parameters: np.ndarray,
        effects: np.ndarray,
        offsets: np.ndarray | None = None,
    ) -> list[Self]:
        """For each cause, the hazard whose log is the mean over the draws; there may be just one."""
        constants: list[Any] = [0.0] * len(design.hazards)
        weights = constants.copy()
        for rows in np.array_split(
            np.arange(len(parameters)), -(-len(parameters) // _DRAWS_AT_ONCE)
        ):
            added = None if offsets is None else offsets[rows]
            states = design.states(cohort, parameters[rows], effects[rows], added)
            for k in range(len(design.hazards)):
                constant, weight = predictors(design, k, cohort, parameters[rows], states, added)
                constants[k] += constant.sum(axis=0) / len(parameters)
                weights[k] += weight.sum(axis=0) / len(parameters)
        baselines = [
            parameters[:, design.at(hazard, "baseline")].mean(axis=0) for hazard in design.hazards
        ]
        parts: Any = zip(design.hazards, baselines, constants, weights, strict=True)
        return [cls(hazard, cohort, *rest) for hazard, *rest in parts]

    def log_hazard(self, subjects: np.ndarray, time: np.ndarray) -> np.ndarray:
        """``time`` is (..., subject), or (..., 1) for times that all of ``subjects`` share."""
        if self.hazard.is_personal:
            time = np.broadcast_to(time, (*time.shape[:-1], len(subjects)))
        basis = HazardBasis.at(self.hazard, self.cohort, subjects[: time.shape[-1]], time)
        return basis.log_hazard(self.baseline, self.constant[subjects], self.weights[subjects])

    def integral(
        self, grid: Grid, interval: Any, subjects: np.ndarray, start: np.ndarray, stop: np.ndarray
    ) -> np.ndarray:
        """The cumulative hazard over the part of each (start, stop] that is in an interval.

        ``interval`` is one for all, or one for each subject.
        """
        low, high = grid.edges[interval], grid.edges[interval + 1]
        start, stop = np.clip(start, low, high), np.clip(stop, low, high)
        if self.hazard.drifting:
            span, start, stop = split(
                self.hazard.personal_breaks(self.cohort), subjects, start, stop
            )
            return np.bincount(
                span,
                self._smooth(
                    grid,
                    np.broadcast_to(interval, len(subjects))[span],
                    subjects[span],
                    start,
                    stop,
                ),
                len(subjects),
            )
        return self._smooth(grid, interval, subjects, start, stop)

    def _smooth(
        self, grid: Grid, interval: Any, subjects: np.ndarray, start: np.ndarray, stop: np.ndarray
    ) -> np.ndarray:
        low, high = grid.edges[interval], grid.edges[interval + 1]
        result, count = np.zeros(len(subjects)), np.max(grid.counts[interval], initial=1)[None]
        whole = (start == low) & (stop == high) & (np.ndim(interval) == 0)
        part = ~whole & (stop > start)
        for rows, ends in (whole, np.s_[:1]), (part, np.s_[:]):
            if rows.any():
                _, times, weights = grid.nodes(
                    start[rows][None, ends], stop[rows][None, ends], count
                )
                with np.errstate(over="ignore"):
                    result[rows] = (weights * np.exp(self.log_hazard(subjects[rows], times))).sum(0)
        return result

    def cumulative(self, grid: Grid, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """Over the part of each subject's (start, stop] in which they are at risk."""
        spans = self.cohort.episodes.time_in(self.hazard.leaves, np.arange(len(stop)), start, stop)
        parts = [self.integral(grid, j, *spans) for j in range(len(grid.counts))]
        return np.bincount(spans.row, np.sum(parts, axis=0), len(stop))
