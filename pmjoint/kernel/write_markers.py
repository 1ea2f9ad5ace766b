"""Write a marker's measurements into a program."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from pmjoint.components import families
from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.drift import search
from pmjoint.design.markers import MarkerDesign
from pmjoint.design.model import Design
from pmjoint.kernel import program as pg
from pmjoint.kernel.lanes import WIDTH
from pmjoint.kernel.units import Units
from pmjoint.quadrature.rules import ragged

_SHARED = np.array([pg.SHARED])


class MarkerWriter:
    """``units`` is (block, lane). Below, ``y`` and other data have one value for each visit."""

    def __init__(
        self,
        writer: pg.ProgramWriter,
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
        self.logs = {name: pg.PARAMETERS + design.at(marker, name) for name in marker.extras}
        sources = pg.PARAMETERS + design.at(marker, "coef")
        covariates = marker.covariates(cohort)[units.subject.ravel()]
        writer.step(writer.blocks, writer.state(marker.first_state), pg.ONE, -marker.centre)
        for column, state in enumerate(marker.state[: len(marker.column_names)]):
            mine = marker.column_of == column
            writer.product(writer.blocks, writer.state(state), sources[mine], covariates[:, mine])
        for state, coefficient in zip(marker.state[::-1], marker.drifting[::-1], strict=False):
            writer.step(writer.blocks, writer.state(state), sources[coefficient], 1.0)

    def write(self) -> None:
        forms = {
            families.Normal: self._normal, families.StudentT: self._student,
            families.Bernoulli: self._binomial,
            families.Poisson: self._poisson, families.NegativeBinomial: self._negative_binomial,
            families.Gamma: self._gamma, families.Beta: self._beta, families.Ordinal: self._ordinal,
        }  # fmt: skip
        forms[type(self.marker.spec.family)](self.visits.value)

    def _number(self, *parts: tuple[Any, float], function: int = pg.IDENTITY) -> int:
        """A shared slot: a function of the sum of (slot, weight) pairs."""
        inner, outer = self.writer.slots(_SHARED, 2) + np.arange(2)
        for source, weight in parts:
            self.writer.step(_SHARED, inner, source, weight)
        if function == pg.IDENTITY:
            return inner
        self.writer.step(_SHARED, outer, inner, 1.0, function)
        return outer

    def _ranges(self, chosen: Any) -> tuple[np.ndarray, np.ndarray]:
        """Among the chosen visits, each unit's first, and one past the last that it has seen."""
        subject, time = self.visits.subject[chosen], self.visits.time[chosen]
        return np.searchsorted(subject, self.units.subject), search(
            subject, time, self.units.subject, self.units.seen, "right"
        )

    def _sums(self, table: np.ndarray) -> np.ndarray:
        """Each unit's sum of ``table`` (visit, column) over the visits that it has seen."""
        running = pd.DataFrame(table, dtype=float, copy=False).groupby(self.visits.subject).cumsum()
        first, stop = self._ranges(slice(None))
        return np.vstack([running, np.zeros(table.shape[1])])[np.where(stop > first, stop - 1, -1)]

    def _constants(self, *parts: tuple[Any, Any]) -> None:
        """Add slot × data to every visit's log density."""
        table = np.column_stack([np.broadcast_to(data, len(self.basis)) for _, data in parts])
        for (source, _), sums in zip(parts, np.moveaxis(self._sums(table), -1, 0), strict=True):
            self.writer.step(self.writer.blocks, self.writer.fixed(pg.CONSTANT), source, sums)

    def _terms(
        self,
        kind: int,
        a: list,
        b: list,
        base: Any = (),
        scale: Any = 1.0,
        shift: Any = 0.0,
        chosen: Any = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A term for each chosen visit, in ``scale × (curve + offset − shift) + base``.

        ``a``, ``b`` and ``base`` are sums of (slot, data) pairs. Returns blocks, b's slots and masks.
        """
        writer, count = self.writer, len(self.basis)
        chosen = np.arange(count) if chosen is None else np.flatnonzero(chosen)
        first, stop = self._ranges(chosen)
        block, turn = ragged(np.zeros(len(first), int), (stop - first).max(axis=1))
        visit = first[block] + turn[:, None]
        mask = visit < stop[block]
        # An idle lane repeats a real visit, so that its discarded value is finite.
        visit = chosen[np.minimum(visit, len(chosen) - 1)]

        def slots(parts: Any) -> np.ndarray:
            made = writer.slots(block)
            for source, data in parts:
                writer.step(block, made, source, np.broadcast_to(data, count)[visit])
            return made

        scale, columns = np.broadcast_to(scale, count), self.marker.state
        loadings = writer.slots(block, len(columns))
        for column in range(len(columns)):
            writer.step(
                block, loadings + column, pg.ONE, (scale * self.basis[:, column])[visit] * mask
            )
        origin, second = slots([(pg.ONE, scale * (self.level - shift)), *base]), slots(b)
        weight = writer.constant(block, mask.reshape(-1, WIDTH))
        writer.terms(
            block, kind, columns, loadings, base=origin, total=slots(a), after=second, event=weight
        )
        return block, second, mask

    def _normal(self, y: np.ndarray) -> None:
        """Exact values need only cross-products, so a gradient costs nothing per visit."""
        writer, marker, log_sigma = self.writer, self.marker, self.logs["sigma"]
        family: Any = marker.spec.family
        side = family.censored(y)
        table = np.column_stack([self.basis, y - self.level]) * (side == 0)[:, None]
        rows, columns = np.triu_indices(table.shape[1])
        sums = self._sums(np.column_stack([table[:, rows] * table[:, columns], side == 0]))
        blocks, constant = writer.blocks, writer.fixed(pg.CONSTANT)
        precision = self._number((log_sigma, -2.0), function=pg.EXP)
        writer.step(
            blocks,
            constant,
            self._number((log_sigma, -1.0), (pg.ONE, -np.log(2 * np.pi) / 2)),
            sums[..., -1],
        )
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
            inverse = self._number((log_sigma, -1.0), function=pg.EXP)
            limits = np.clip(y, *family.limits())
            self._terms(
                pg.CENSORED_NORMAL,
                [],
                [(inverse, marker.spread)],
                (),
                side / marker.spread,
                limits,
                side != 0,
            )

    def _student(self, y: np.ndarray) -> None:
        log_sigma, log_nu, spread = self.logs["sigma"], self.logs["nu"], self.marker.spread
        nu = self._number((log_nu, 1.0), function=pg.EXP)
        width = self._number((log_nu, -1.0), (log_sigma, -2.0), function=pg.EXP)
        self._terms(pg.STUDENT, [(nu, 0.5), (pg.ONE, 0.5)], [(width, spread**2)], (), 1 / spread, y)
        upper, lower = (
            self._number((nu, 0.5), (pg.ONE, half), function=pg.LOG_GAMMA) for half in (0.5, 0)
        )
        constant = self._number(
            (upper, 1), (lower, -1), (log_nu, -0.5), (log_sigma, -1), (pg.ONE, -np.log(np.pi) / 2)
        )
        self._constants((constant, 1.0))

    def _binomial(self, y: np.ndarray) -> None:
        self._terms(pg.BINOMIAL, [(pg.ONE, y)], [(pg.ONE, self.trials)])
        self._constants(
            (pg.ONE, -np.log1p(self.trials) - special.betaln(y + 1, self.trials - y + 1))
        )

    def _poisson(self, y: np.ndarray) -> None:
        self._terms(pg.POISSON, [(pg.ONE, y)], [(pg.ONE, 1.0)])
        self._constants((pg.ONE, -special.gammaln(y + 1)))

    def _negative_binomial(self, y: np.ndarray) -> None:
        shape = self._number((self.logs["shape"], 1.0), function=pg.EXP)
        block, sums, mask = self._terms(
            pg.BINOMIAL, [(pg.ONE, y)], [(pg.ONE, y), (shape, 1.0)], [(self.logs["shape"], -1.0)]
        )
        self.writer.step(block, self.writer.fixed(pg.CONSTANT), sums, mask, pg.LOG_GAMMA)
        self._constants(
            (self._number((shape, 1.0), function=pg.LOG_GAMMA), -1.0),
            (pg.ONE, -special.gammaln(y + 1)),
        )

    def _gamma(self, y: np.ndarray) -> None:
        shape = self._number((self.logs["shape"], 1.0), function=pg.EXP)
        self._terms(pg.POISSON, [(shape, 1.0)], [(shape, 1.0)], (), -1.0, np.log(y))
        scaled, gamma = (self._number((shape, 1.0), function=f) for f in (pg.X_LOG_X, pg.LOG_GAMMA))
        self._constants((scaled, 1.0), (gamma, -1.0), (pg.ONE, -np.log(y)))

    def _beta(self, y: np.ndarray) -> None:
        precision = self._number((self.logs["precision"], 1.0), function=pg.EXP)
        self._terms(pg.BETA, [(precision, special.logit(y))], [(precision, 1.0)])
        gamma = self._number((precision, 1.0), function=pg.LOG_GAMMA)
        self._constants(
            (gamma, 1.0), (precision, np.log1p(-y)), (pg.ONE, -np.log(y) - np.log1p(-y))
        )

    def _ordinal(self, y: np.ndarray) -> None:
        """P(level) = P(above its lower cut) × P(below its upper cut) × (1 − exp(−its gap))."""
        gaps = [self._number((log, 1.0), function=pg.EXP) for log in self.logs["gaps"]]
        for above, chosen in (1, y > 1), (0, y < len(gaps) + 2):
            cut = [(gap, -1.0 * (y - above >= level)) for level, gap in enumerate(gaps, 2)]
            self._terms(pg.BINOMIAL, [(pg.ONE, above)], [(pg.ONE, 1.0)], cut, chosen=chosen)
        rests = [self._number((gap, -1.0), function=pg.EXP) for gap in gaps]
        logs = [self._number((pg.ONE, 1.0), (rest, -1.0), function=pg.LOG) for rest in rests]
        self._constants(*((log, y == level) for level, log in enumerate(logs, 2)))
