"""The likelihood of some units: its programs, and how finely it must be integrated."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pmjoint.design.cohort import Cohort
from pmjoint.design.model import Design
from pmjoint.kernel import evaluation
from pmjoint.kernel.calls import DENSITY, NONE, at_points, pointwise, sites_at
from pmjoint.kernel.plan import BARE, FAINT, SAMPLED, Plan
from pmjoint.kernel.program import Part, Program
from pmjoint.kernel.translate import site_columns, translate, translate_hazard
from pmjoint.kernel.units import Units
from pmjoint.parallel import each
from pmjoint.quadrature.effects import n_rules
from pmjoint.quadrature.rules import ORDERS

HAZARD_TOLERANCE = 1e-6
"""The relative error allowed in a cumulative hazard."""
_CHECKED_UNITS = 1_000
# The most units in a part. A unit is light if it has one term for each cause, and no others.
_LIGHT_UNITS, _HEAVY_UNITS = 8_192, 2_048
_MOST_VALUES = 10_000_000  # held at once


class Likelihood(NamedTuple):
    """The likelihood of some units of a cohort. ``offsets`` are typical values of any added terms."""

    design: Design
    cohort: Cohort
    units: Units
    offsets: np.ndarray = NONE

    def take(self, index: np.ndarray) -> "Likelihood":
        return self._replace(units=self.units.take(index))

    def part(self, index: np.ndarray) -> "Likelihood":
        """Like ``take``, but it drops the other subjects, whose visits would slow its programs."""
        units = self.units.take(index)
        subjects, renumbered = np.unique(units.subject, return_inverse=True)
        offsets = self.offsets[subjects] if self.offsets.size else NONE
        cohort = self.cohort.take(subjects)
        return Likelihood(self.design, cohort, units._replace(subject=renumbered), offsets)

    def evenly(self, most: int) -> np.ndarray:
        """The units of at most so many evenly spaced subjects."""
        return np.flatnonzero(self.units.subject % -(-len(self.cohort) // most) == 0)

    def program(self, plan: Plan) -> Program:
        runs, has_offsets = self._runs(), bool(self.offsets.size)
        if len(runs) == 1:
            return [Part(runs[0], translate(*self[:3], plan, has_offsets))]

        def write(number: int) -> Part:
            at = runs[number]
            some = self.part(np.arange(at.start, at.stop))
            own = plan.take(at)._replace(tilt=None if number else plan.tilt)
            return Part(at, translate(*some[:3], own, has_offsets, number))

        return each(write, range(len(runs)))

    def _runs(self) -> list[slice]:
        """Of about equal length. The user's added terms come as one array, so need a single run."""
        design, count = self.design, self.units.count
        is_light = design.is_gaussian and all(hazard.is_constant for hazard in design.hazards)
        most = count if self.offsets.size else _LIGHT_UNITS if is_light else _HEAVY_UNITS
        ends = np.linspace(0, count, 1 + -(-count // most)).astype(int).tolist()
        return [slice(start, stop) for start, stop in pairwise(ends)]

    def plan(self, orders: tuple[int, ...], level: int, sites: np.ndarray | None = None) -> Plan:
        return Plan(orders, np.full(self.units.count, level), sites)

    def unit_offsets(self, offsets: np.ndarray) -> np.ndarray:
        return offsets[self.units.subject] if offsets.size else NONE

    def values(self, plan: Plan, points: np.ndarray, column: int = DENSITY) -> np.ndarray:
        """(point, unit), with the effects integrated out."""
        return at_points(self.program(plan), points, self.unit_offsets(self.offsets), column)

    def totals(self, plan: Plan, points: np.ndarray) -> np.ndarray:
        """The log likelihood at each point, with the effects integrated out."""
        return self.totals_of(self.program(plan), points)

    def totals_of(self, program: Program, points: np.ndarray) -> np.ndarray:
        offsets = self.unit_offsets(self.offsets)
        batches = np.array_split(points, -(-len(points) * self.units.count // _MOST_VALUES))
        return np.concatenate(
            [at_points(program, batch, offsets) @ self.units.sign for batch in batches]
        )

    def sites(
        self, program: Program, parameters: np.ndarray, modes: np.ndarray = NONE
    ) -> np.ndarray | None:
        """Each unit's site at those parameters, from a program that has none.

        ``modes`` (unit, effect), if given, says where each search starts, and gets where it ends.
        """
        columns = site_columns(self.design)
        if not len(columns):
            return None
        out = sites_at(program, parameters, self.unit_offsets(self.offsets), columns, modes)
        # A site only places the nodes, so one that overflowed can be left out.
        out[~np.isfinite(out).all(axis=1)] = 0
        return out

    def sited(self, orders: tuple[int, ...], parameters: np.ndarray, level: int) -> Plan:
        return self.plan(
            orders, level, self.sites(self.program(self.plan(orders, BARE)), parameters)
        )

    def cumulative_hazards(
        self,
        orders: tuple[int, ...],
        points: np.ndarray,
        effects: np.ndarray | Sequence[np.ndarray],
        offsets: np.ndarray | None = None,
    ) -> np.ndarray:
        """Over each unit's scored span: (cause, point, unit). Each point has its ``effects`` (b)."""
        count, has_offsets = self.units.count, bool(self.offsets.size)
        result = np.empty((len(self.design.hazards), len(points), count))
        for k, order in enumerate(orders):
            buffers = translate_hazard(self.design, self.cohort, self.units, k, order, has_offsets)
            program = [Part(slice(0, count), buffers)]
            for j, point in enumerate(points):
                added = self.unit_offsets(self.offsets if offsets is None else offsets[j])
                found = pointwise(program, count, point, effects[j], added, evaluation.GIVEN)
                result[k, j] = -found.score
        return result

    def orders(self, points: np.ndarray, tolerance: float = HAZARD_TOLERANCE) -> tuple[int, ...]:
        """The coarsest time grids that agree with much finer ones, for effects drawn at each point."""
        rng = np.random.default_rng(0)
        count = min(self.units.count, _CHECKED_UNITS)
        some = self.part(rng.permutation(self.units.count)[:count])
        plan = some.sited((5,) * len(self.design.hazards), points.mean(axis=0), SAMPLED)
        program, offsets = some.program(plan), some.unit_offsets(some.offsets)
        noise = rng.standard_normal((len(points), count, self.design.n_effects))
        scored = some._replace(units=some.units._replace(middle=some.units.start))
        effects = [
            pointwise(program, count, p, e, offsets).effects
            for p, e in zip(points, noise, strict=True)
        ]

        @cache
        def cumulative(order: int) -> np.ndarray:
            orders = (order,) * len(self.design.hazards)
            return scored.cumulative_hazards(orders, points, effects)

        chosen = np.zeros(len(self.design.hazards), int)
        for order in ORDERS[:-1]:
            coarse, fine = cumulative(order), cumulative(much_finer(order))
            error = np.abs(coarse - fine) / (np.abs(fine) + 1e-12)
            # A tenth of the tolerance leaves room for draws that are further out than these.
            chosen[(chosen == 0) & (error.max(axis=(1, 2)) <= tolerance / 10)] = order
            if chosen.all():
                break
        return tuple(int(order or ORDERS[-1]) for order in chosen)

    def by_difficulty(self, orders: tuple[int, ...], points: np.ndarray) -> np.ndarray:
        """The points, first those at which rules disagree most, as at strong associations."""
        sited = self.sited(orders, points.mean(axis=0), 0)
        if sited.sites is None:
            return points
        gaps = np.abs(self.values(sited, points) - self.values(sited.at(1), points)).sum(axis=1)
        return points[np.argsort(-gaps)]

    def levels(self, plan: Plan, points: np.ndarray, tolerance: float) -> tuple[Plan, np.ndarray]:
        """Give each unit the coarsest rule that agrees with the next, and the error then left."""
        count, top = self.units.count, n_rules(self.design.n_effects) - 1
        if plan.sites is None:
            return self.plan(plan.orders, BARE), np.zeros(count)
        levels, errors, open_units = np.zeros(count, int), np.zeros(count), np.arange(count)

        def values(level: int) -> np.ndarray:
            return self.take(open_units).values(plan.take(open_units).at(level), points)

        # The two smallest rules for many effects both miss the tails, so neither checks the other.
        first = [FAINT, BARE, 0] if self.design.n_effects <= 3 else [BARE, 0, 1]
        coarse = {level: values(level) for level in first}
        for level in range(first[-1] + 1, top + 1):
            fine, settled = values(level), np.zeros(len(open_units), bool)
            for candidate, estimate in coarse.items():
                # The faintest rule errs the same way for everyone, so its errors add up.
                allowed = tolerance * (min(1, 5 / np.sqrt(count)) if candidate == FAINT else 1)
                error = np.nan_to_num(np.abs(estimate - fine).max(axis=0), nan=np.inf)
                levels[open_units[~settled]] = np.where(error <= allowed, candidate, level)[
                    ~settled
                ]
                errors[open_units[~settled]] = error[~settled]
                settled |= error <= allowed
            open_units, coarse = open_units[~settled], {level: fine[:, ~settled]}
            if not len(open_units):
                break
        return plan._replace(levels=levels), errors


def much_finer(order: int) -> int:
    """An order to check that one against. The very next has the same nodes in short intervals."""
    return next((finer for finer in ORDERS if finer >= 2 * order + 3), ORDERS[-1])
