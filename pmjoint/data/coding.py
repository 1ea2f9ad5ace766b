"""Covariates as a numeric matrix, coded for new patients exactly as for the fitted ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from pmjoint.data.columns import Problems
from pmjoint.data.contrasts import Product, full_rank_products
from pmjoint.data.evaluation import Evaluator
from pmjoint.data.expressions import Expression
from pmjoint.data.formula import check_formula, terms_of
from pmjoint.data.labels import quoted
from pmjoint.data.levels import level_key
from pmjoint.data.rank import rank_problems
from pmjoint.errors import DataError, SpecError

MAX_COLUMNS = 1_000


@dataclass(frozen=True)
class Coding:
    """A formula with what it learnt from the training data. Make one with `learn`.

    ``levels`` holds each factor's levels, reference first, and ``states`` each transform's
    centre or knots, both by the text of that part of the formula. An ``offset()`` has no
    coefficient, so it is no part of the coding.
    """

    formula: str
    levels: dict[str, tuple[str, ...]]
    states: dict[str, tuple[float, ...]]

    def __hash__(self) -> int:
        return hash(self.formula)

    @staticmethod
    def columns_of(formula: str | Sequence[str]) -> tuple[str, ...]:
        """The data columns that a formula needs."""
        parts = _parts(check_formula(formula, allow_offset=True))
        return tuple(dict.fromkeys(part.column for part in parts if part.column is not None))

    @classmethod
    def learn(
        cls, formula: str | Sequence[str], frame: pd.DataFrame, estimable: bool = True
    ) -> "Coding":
        """Learn levels, knots and centres; if ``estimable``, refuse constant or collinear terms."""
        formula = check_formula(formula, allow_offset=True)
        factors = _factors(formula)
        if factors and not len(frame):
            raise DataError(f"There are no rows to learn the covariates {formula!r} from.")
        evaluator = Evaluator(frame, None, cls.columns_of(formula), {})
        levels = {}
        for factor in factors:
            if (found := evaluator.learn_levels(factor)) is None:
                evaluator.numbers(factor, learn=True)
            else:
                levels[factor.text] = found
        evaluator.problems.check()
        coding = cls(formula, levels, evaluator.states)
        names = coding.names
        Problems(rank_problems(coding.apply(frame), names) if estimable else []).check()
        return coding

    @property
    def columns(self) -> tuple[str, ...]:
        return self.columns_of(self.formula)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """One label per matrix column, such as ``age:sex[female]``. There is no intercept."""
        labels = [[self._labels(part, group) for part in group.parts] for group in self._products]
        self._limit_columns(sum(math.prod(map(len, group)) for group in labels))
        names = pd.Index([":".join(parts) for group in labels for parts in product(*group)])
        if names.has_duplicates:
            raise SpecError(
                f"{self.formula!r} gives the term {quoted(names[names.duplicated()])} twice."
            )
        return tuple(names)

    @cached_property
    def _products(self) -> list[Product]:
        terms = terms_of(self.formula)
        factors = {factor for factor in _factors(self.formula) if factor.text in self.levels}
        for term in terms:
            # Each subset of a term's factors needs a column, and there may be too many to list.
            self._limit_columns(2 ** len(factors.intersection(term)) - 1)
        return list(full_rank_products(terms, factors))

    def _limit_columns(self, count: int) -> None:
        if count > MAX_COLUMNS:
            raise SpecError(f"{self.formula!r} gives more than {MAX_COLUMNS:,} coefficients.")

    def _labels(self, factor: Expression, group: Product) -> list[str]:
        name = factor.column or factor.text
        if factor.text in self.levels:
            first = 0 if factor in group.with_reference else 1
            return [f"{name}[{level}]" for level in self.levels[factor.text][first:]]
        return [f"{name}[{k + 1}]" for k in range(factor.width)] if factor.width else [name]

    def apply(self, frame: pd.DataFrame, ids: Any = None) -> np.ndarray:
        """The float64 matrix (row, name). ``ids``, one per row, are only for messages."""
        evaluator = Evaluator(frame, ids, self.columns, self.states)
        matrix = self._matrix(evaluator, len(frame))
        evaluator.problems.check()
        for name, values in zip(self.names, matrix.T, strict=True):
            evaluator.check_finite(name, ~np.isfinite(values))
        evaluator.problems.check()
        return matrix

    def apply_where_defined(self, frame: pd.DataFrame) -> np.ndarray:
        """`apply` for numeric terms, with NaN instead of an error where one has no value."""
        return self._matrix(Evaluator(frame, None, self.columns, self.states), len(frame))

    def _matrix(self, evaluator: Evaluator, n_rows: int) -> np.ndarray:
        blocks = {
            factor: evaluator.indicators(factor, self.levels[factor.text])
            if factor.text in self.levels
            else evaluator.numbers(factor).reshape(n_rows, factor.width or 1)
            for factor in _factors(self.formula)
        }
        columns = []
        for group in self._products:
            parts = [blocks[f].T[-len(self._labels(f, group)) :] for f in group.parts]
            with np.errstate(over="ignore", invalid="ignore"):
                columns += [math.prod(factors) for factors in product(*parts)]
        return np.column_stack(columns) if columns else np.empty((n_rows, 0))

    def factor_levels(self, frame: pd.DataFrame) -> dict[str, np.ndarray]:
        """A row mask for each level of each factor or 0/1 column, keyed ``"column = level"``."""
        evaluator = Evaluator(frame, None, self.columns, self.states)
        masks = {}
        for factor in _factors(self.formula):
            name = factor.column or factor.text
            if levels := self.levels.get(factor.text):
                for level, rows in zip(levels, evaluator.indicators(factor, levels).T, strict=True):
                    masks[f"{name} = {level}"] = rows == 1
            elif not factor.width and np.isin(values := evaluator.numbers(factor), (0, 1)).all():
                masks |= {f"{name} = {level}": values == level for level in (0, 1)}
        evaluator.problems.check()
        return masks

    def to_record(self) -> dict[str, Any]:
        return {
            "formula": self.formula,
            "levels": {text: list(levels) for text, levels in self.levels.items()},
            "states": {text: list(state) for text, state in self.states.items()},
        }

    @classmethod
    def from_record(cls, record: Any) -> "Coding":
        """Rebuild a coding; SpecError if the record is malformed or its formula not allowed."""
        match record:
            case {"formula": str(formula), "levels": dict(levels), "states": dict(states)}:
                formula = check_formula(formula, allow_offset=True)
                if _valid_levels(formula, levels) and _valid_states(formula, states):
                    coding = cls(
                        formula,
                        {text: tuple(values) for text, values in levels.items()},
                        {text: tuple(values) for text, values in states.items()},
                    )
                    if coding.names or not terms_of(formula):
                        return coding
        raise SpecError("The record of a covariate coding is malformed.")


def _factors(formula: str) -> list[Expression]:
    return list(dict.fromkeys(factor for term in terms_of(formula) for factor in term))


def _parts(formula: str) -> list[Expression]:
    return [part for factor in _factors(formula) for part in factor.walk()]


def _is_list(values: Any, kind: type) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


def _valid_levels(formula: str, levels: dict[Any, Any]) -> bool:
    required = {factor.text for factor in _factors(formula) if factor.is_factor}
    allowed = {factor.text for factor in _factors(formula) if factor.column is not None}
    return required <= set(levels) <= allowed and all(
        _is_list(labels, str) and 2 <= len(set(map(level_key, labels)) - {""}) == len(labels)
        for labels in levels.values()
    )


def _valid_states(formula: str, states: dict[Any, Any]) -> bool:
    transforms = {part.text: part.transform for part in _parts(formula) if part.transform}
    return set(states) == set(transforms) and all(
        _is_list(states[text], float) and transform.accepts(np.array(states[text]))
        for text, transform in transforms.items()
    )
