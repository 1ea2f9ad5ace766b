"""Write a marker's measurements into a program.

Each family has a *form*: a method that splits a visit's log density into a term, which depends on
the curve, and constants, which do not. In their formulas, μ is the curve plus the marker's offset.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from pmjoint.components import families
from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.drift import search
from pmjoint.design.markers import MarkerDesign
from pmjoint.design.model import Design
from pmjoint.design.ranges import ragged
from pmjoint.kernel.lanes import WIDTH
from pmjoint.kernel.program import ONE, PARAMETERS, ZERO, Function, Kind
from pmjoint.kernel.units import Units
from pmjoint.kernel.writer import SHARED, Predictor, ProgramWriter, Slots

_SHARED = np.array([SHARED])
Part = tuple[Slots, ArrayLike]
"""A slot times data: one number, or one for each visit."""


def write_state(
    writer: ProgramWriter, design: Design, marker: MarkerDesign, cohort: Cohort, units: Units
) -> None:
    """The fixed part of the marker's state. ``units`` is (block, lane)."""
    sources = PARAMETERS + design.at(marker, "coef")
    covariates = marker.covariates(cohort)[units.subject.ravel()]
    writer.step(writer.blocks, writer.state(marker.first_state), ONE, -marker.centre)
    for column, state in enumerate(marker.state[: len(marker.column_names)]):
        mine = marker.column_of == column
        writer.product(writer.blocks, writer.state(state), sources[mine], covariates[:, mine])
    for state, coefficient in zip(marker.state[::-1], marker.drifting[::-1], strict=False):
        writer.step(writer.blocks, writer.state(state), sources[coefficient], 1.0)


class MarkerWriter:
    """``units`` is (block, lane). Below, ``y`` and other data have one value for each visit."""

    def __init__(
        self,
        writer: ProgramWriter,
        design: Design,
        marker: MarkerDesign,
        cohort: Cohort,
        visits: Visits,
        units: Units,
    ) -> None:
        self.writer, self.marker, self.visits, self.units = writer, marker, visits, units
        self.basis = marker.basis(cohort, visits.subject, visits.time)
        self.trials = marker.trials(cohort, visits.subject, visits.time)
        self.level = marker.centre + marker.offset(cohort, visits.subject, visits.time)
        self.logs = {name: PARAMETERS + design.at(marker, name) for name in marker.extras}

    def write(self) -> None:
        forms = {
            families.Normal: self._normal,
            families.StudentT: self._student,
            families.Bernoulli: self._binomial,
            families.Poisson: self._poisson,
            families.NegativeBinomial: self._negative_binomial,
            families.Gamma: self._gamma,
            families.Beta: self._beta,
            families.Ordinal: self._ordinal,
        }
        forms[type(self.marker.spec.family)](self.visits.value)

    def _number(self, *parts: Part, function: Function = Function.IDENTITY) -> int:
        """A shared slot: a function of the sum of the parts."""
        inner, outer = self.writer.slots(_SHARED, 2) + np.arange(2)
        for source, weight in parts:
            self.writer.step(_SHARED, inner, source, weight)
        if function == Function.IDENTITY:
            return inner
        self.writer.step(_SHARED, outer, inner, 1.0, function)
        return outer

    def _ranges(self, chosen: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """Among the chosen visits, each unit's first, and one past the last that it has seen."""
        subject, time = self.visits.subject[chosen], self.visits.time[chosen]
        first = np.searchsorted(subject, self.units.subject)
        return first, search(subject, time, self.units.subject, self.units.seen, "right")

    def _sums(self, table: np.ndarray) -> np.ndarray:
        """Each unit's sum of ``table`` (column, visit) over the visits that it has seen."""
        if (self.units.seen == np.inf).all():
            owner, count = self.visits.subject, self.units.subject.max() + 1
            sums = np.column_stack([np.bincount(owner, column, count) for column in table])
            return sums[self.units.subject]
        first, stop = self._ranges(slice(None))
        running = (
            pd.DataFrame(table.T, dtype=float, copy=False).groupby(self.visits.subject).cumsum()
        )
        return np.vstack([running, np.zeros(len(table))])[np.where(stop > first, stop - 1, -1)]

    def _constants(self, *parts: Part) -> None:
        """Add slot × data to every visit's log density."""
        table = np.array([np.broadcast_to(data, len(self.basis)) for _, data in parts])
        for (source, _), sums in zip(parts, np.moveaxis(self._sums(table), -1, 0), strict=True):
            self.writer.step(self.writer.blocks, self.writer.constant_slot, source, sums)

    def _terms(
        self,
        kind: Kind,
        *,
        a: Sequence[Part] = (),
        b: Sequence[Part] = (),
        scale: ArrayLike = 1.0,
        shift: np.ndarray | float = 0.0,
        plus: Sequence[Part] = (),
        where: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A term in η = scale × (μ − shift) + plus, for each visit or for those in ``where``.

        ``a``, ``b`` and ``plus`` are sums of parts. Returns the terms' blocks, b's slots and masks.
        """
        writer, count = self.writer, len(self.basis)
        chosen = np.arange(count) if where is None else np.flatnonzero(where)
        first, stop = self._ranges(chosen)
        block, turn = ragged(np.zeros(len(first), int), (stop - first).max(axis=1))
        visit = first[block] + turn[:, None]
        mask = visit < stop[block]
        # An idle lane repeats a real visit, so that its discarded value is finite.
        visit = chosen[np.minimum(visit, len(chosen) - 1)]

        def slots(parts: Sequence[Part]) -> np.ndarray:
            if not parts:
                return np.full(len(block), ZERO)
            made = writer.slots(block)
            for source, data in parts:
                writer.step(block, made, source, np.broadcast_to(data, count)[visit])
            return made

        scale, columns = np.broadcast_to(scale, count), self.marker.state
        loadings = writer.slots(block, len(columns))
        for column in range(len(columns)):
            writer.step(
                block, loadings + column, ONE, (scale * self.basis[:, column])[visit] * mask
            )
        intercepts = slots([(ONE, scale * (self.level - shift)), *plus])
        b_slots = slots(b)
        mask_slots = writer.holding(block, mask.reshape(-1, WIDTH))
        predictor = Predictor(columns, loadings, len(columns), intercepts)
        writer.measurement_terms(block, kind, predictor, slots(a), b_slots, mask_slots)
        return block, b_slots, mask

    def _normal(self, y: np.ndarray) -> None:
        """−(y − μ)² / 2σ² − log σ − log(2π) / 2; or log Φ(±(μ − limit) / σ) beyond a limit.

        Exact values need only cross-products, so a gradient costs nothing per visit.
        """
        writer, marker, log_sigma = self.writer, self.marker, self.logs["sigma"]
        family = marker.spec.family
        assert isinstance(family, families.Normal)
        side = family.censored(y)
        table = np.vstack([self.basis.T, y - self.level]) * (side == 0)
        rows, columns = np.triu_indices(len(table))
        sums = self._sums(np.vstack([table[rows] * table[columns], side == 0]))
        blocks, constant = writer.blocks, writer.constant_slot
        precision = self._number((log_sigma, -2.0), function=Function.EXP)
        normaliser = self._number((log_sigma, -1.0), (ONE, -np.log(2 * np.pi) / 2))
        writer.step(blocks, constant, normaliser, sums[..., -1])
        for j, (row, column) in enumerate(zip(rows, columns, strict=True)):
            if row == len(marker.state):
                writer.step(blocks, constant, precision, -sums[..., j] / 2)
            elif column == len(marker.state):
                writer.step(blocks, writer.linear(marker.state[row]), precision, sums[..., j])
            else:
                entry = writer.quadratic(blocks, marker.state[row], marker.state[column])
                writer.step(blocks, entry, precision, sums[..., j])
        if side.any():
            # Predictors are in units of the marker's spread, as the search for the mode expects.
            inverse = self._number((log_sigma, -1.0), function=Function.EXP)
            limits = np.clip(y, *family.limits())
            self._terms(
                Kind.CENSORED_NORMAL,
                b=[(inverse, marker.spread)],
                scale=side / marker.spread,
                shift=limits,
                where=side != 0,
            )

    def _student(self, y: np.ndarray) -> None:
        """−a log(1 + (μ − y)² / νσ²) + log Γ(a) − log Γ(ν / 2) − log(πνσ²) / 2; a = (ν + 1) / 2."""
        log_sigma, log_nu, spread = self.logs["sigma"], self.logs["nu"], self.marker.spread
        nu = self._number((log_nu, 1.0), function=Function.EXP)
        width = self._number((log_nu, -1.0), (log_sigma, -2.0), function=Function.EXP)
        a = [(nu, 0.5), (ONE, 0.5)]
        self._terms(Kind.STUDENT, a=a, b=[(width, spread**2)], scale=1 / spread, shift=y)
        upper = self._number(*a, function=Function.LOG_GAMMA)
        lower = self._number((nu, 0.5), function=Function.LOG_GAMMA)
        constant = self._number(
            (upper, 1), (lower, -1), (log_nu, -0.5), (log_sigma, -1), (ONE, -np.log(np.pi) / 2)
        )
        self._constants((constant, 1.0))

    def _binomial(self, y: np.ndarray) -> None:
        """y μ − n log(1 + e^μ) + log C(n, y), for n trials."""
        if (self.trials == 1).all():
            self._terms(Kind.BINARY, scale=1 - 2 * y)
            return
        self._terms(Kind.LOG_ODDS, a=[(ONE, y)], b=[(ONE, self.trials)])
        log_choices = -np.log1p(self.trials) - special.betaln(y + 1, self.trials - y + 1)
        self._constants((ONE, log_choices))

    def _poisson(self, y: np.ndarray) -> None:
        """y μ − e^μ − log y!"""
        self._terms(Kind.LOG_RATE, a=[(ONE, y)], b=[(ONE, 1.0)])
        self._constants((ONE, -special.gammaln(y + 1)))

    def _negative_binomial(self, y: np.ndarray) -> None:
        """y η − (y + k) log(1 + e^η) + log Γ(y + k) − log Γ(k) − log y!; η = μ − log k, shape k."""
        log_shape = self.logs["shape"]
        shape = self._number((log_shape, 1.0), function=Function.EXP)
        block, y_plus_shape, mask = self._terms(
            Kind.LOG_ODDS, a=[(ONE, y)], b=[(ONE, y), (shape, 1.0)], plus=[(log_shape, -1.0)]
        )
        self.writer.step(block, self.writer.constant_slot, y_plus_shape, mask, Function.LOG_GAMMA)
        log_gamma = self._number((shape, 1.0), function=Function.LOG_GAMMA)
        self._constants((log_gamma, -1.0), (ONE, -special.gammaln(y + 1)))

    def _gamma(self, y: np.ndarray) -> None:
        """k η − k e^η + k log k − log Γ(k) − log y; η = log y − μ, shape k."""
        shape = self._number((self.logs["shape"], 1.0), function=Function.EXP)
        self._terms(Kind.LOG_RATE, a=[(shape, 1.0)], b=[(shape, 1.0)], scale=-1.0, shift=np.log(y))
        k_log_k = self._number((shape, 1.0), function=Function.X_LOG_X)
        log_gamma = self._number((shape, 1.0), function=Function.LOG_GAMMA)
        self._constants((k_log_k, 1.0), (log_gamma, -1.0), (ONE, -np.log(y)))

    def _beta(self, y: np.ndarray) -> None:
        """With precision φ and p = expit(μ), the term is φ p logit y − log Γ(φ p) − log Γ(φ (1 − p)).

        The constants are log Γ(φ) + (φ − 1) log(1 − y) − log y.
        """
        precision = self._number((self.logs["precision"], 1.0), function=Function.EXP)
        self._terms(Kind.BETA, a=[(precision, special.logit(y))], b=[(precision, 1.0)])
        log_gamma = self._number((precision, 1.0), function=Function.LOG_GAMMA)
        self._constants(
            (log_gamma, 1.0), (precision, np.log1p(-y)), (ONE, -np.log(y) - np.log1p(-y))
        )

    def _ordinal(self, y: np.ndarray) -> None:
        """P(level) = P(above its lower cut) × P(below its upper cut) × (1 − exp(−its gap))."""
        gaps = [self._number((log, 1.0), function=Function.EXP) for log in self.logs["gaps"]]
        for above, has_cut in (1, y > 1), (0, y < len(gaps) + 2):
            sign = 1.0 - 2 * above
            cut = [(gap, -sign * (y - above >= level)) for level, gap in enumerate(gaps, 2)]
            self._terms(Kind.BINARY, scale=sign, plus=cut, where=has_cut)
        rests = [self._number((gap, -1.0), function=Function.EXP) for gap in gaps]
        logs = [self._number((ONE, 1.0), (rest, -1.0), function=Function.LOG) for rest in rests]
        self._constants(*((log, y == level) for level, log in enumerate(logs, 2)))
