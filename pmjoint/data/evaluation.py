"""The values of a formula's factors on the rows of a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pmjoint.data.columns import MOST_NUMBERED_LABELS, WRITTEN_NUMBER, Column, Problems
from pmjoint.data.expressions import Expression
from pmjoint.data.labels import quoted, some
from pmjoint.data.levels import level_codes
from pmjoint.data.tables import absent, find

MAX_LEVELS = 200


class Evaluator:
    """Evaluates factors with the transforms' ``states``, and collects the ``problems`` met."""

    def __init__(
        self,
        frame: pd.DataFrame,
        ids: Any,
        columns: Sequence[str],
        states: dict[str, tuple[float, ...]],
    ) -> None:
        self.states = states
        self.problems = Problems(absent(frame, columns, "covariates"))
        self.problems.check()
        rows = np.arange(len(frame))
        self._ids: np.ndarray = rows if ids is None else np.asarray(ids)
        self._noun = "row" if ids is None else "id"
        self._columns = {
            name: Column(name, find(frame, name), self._ids, rows, self.problems, self._noun)
            for name in columns
        }
        for column in self._columns.values():
            column.require()

    def learn_levels(self, factor: Expression) -> tuple[str, ...] | None:
        """A factor's levels with the reference first, or None if it is numeric."""
        if factor.column is None:
            return None
        column = self._columns[factor.column]
        if not factor.is_factor and column.covariate().dtype.kind == "f":
            return None
        if not factor.is_factor:
            self.problems += column.undeclared_twins()
        levels = list(column.levels().categories)
        if len(levels) == 1:
            self.problems.append(f"Term {column.name!r} is constant ({quoted(levels)}). Remove it.")
        numbered = [level for level in levels if WRITTEN_NUMBER.fullmatch(level)]
        if len(numbered) > MOST_NUMBERED_LABELS and not factor.is_factor:
            self.problems.append(
                f"Column {column.name!r} is categorical, but its levels are numbers "
                f"({quoted(numbered, 3)}). Write C({factor.text}) if they are groups, or convert "
                "it with .astype(float) if they are measurements."
            )
        elif len(levels) > MAX_LEVELS:
            self.problems.append(
                f"Column {column.name!r} has {len(levels):,} levels ({quoted(levels, 3)}), and a "
                f"factor may have {MAX_LEVELS}. Merge levels, or convert it to numbers."
            )
        if factor.reference is not None:
            reference = level_codes([factor.reference], levels)[0]
            if reference >= 0:
                levels.insert(0, levels.pop(reference))
            else:
                self.problems.append(
                    f"The reference in {factor.text} is not among the levels {quoted(levels)}."
                )
        return tuple(levels)

    def indicators(self, factor: Expression, levels: Sequence[str]) -> np.ndarray:
        """1 where a row has a level, else 0: (row, level)."""
        column = self._columns[str(factor.column)]
        codes, texts = column.distinct
        level = level_codes(texts, levels)[codes]
        column.report(
            (level < 0) & ~column.blank,
            "has a level that the fitted data did not have",
            f"The fitted levels are {quoted(levels)}.",
            show=True,
        )
        return (level[:, None] == np.arange(len(levels))).astype(np.float64)

    def numbers(self, part: Expression, *, learn: bool = False) -> np.ndarray:
        """Values (row,), or (row, width) for a basis. ``learn`` fills in the transforms' states."""
        if part.column is not None:
            return self._columns[part.column].numbers()
        if part.number is not None:
            return np.full(len(self._ids), part.number)
        arguments = [self.numbers(argument, learn=learn) for argument in part.arguments]
        # These rows are reported already. A comparison must not turn their NaN into False.
        failed = np.isnan(arguments).any(axis=0)
        with np.errstate(all="ignore"):
            if part.function is not None:
                values = part.function(*arguments).astype(np.float64)
            else:
                values = self._transform(part, arguments[0], learn and not failed.any())
        if values is None:
            return np.full((len(failed), part.width) if part.width else len(failed), np.nan)
        infinite = ~np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
        self.check_finite(part.text, infinite & ~failed)
        values[infinite | failed] = np.nan
        return values

    def _transform(self, part: Expression, x: np.ndarray, learn: bool) -> np.ndarray | None:
        assert part.transform is not None
        if learn:
            state = part.transform.learn(x)
            if part.transform.accepts(state):
                self.states[part.text] = tuple(state.tolist())
            else:
                self.problems.append(
                    f"Term {part.text!r} needs more distinct values than its column has, or has "
                    "knots that coincide or lie outside the data. Simplify it, or give knots=."
                )
        if part.text not in self.states:
            return None
        return part.transform.apply(x, np.array(self.states[part.text]))

    def check_finite(self, name: str, infinite: np.ndarray) -> None:
        if infinite.any():
            self.problems.append(
                f"Term {name!r} is infinite or undefined for {self._noun} "
                f"{some(self._ids[infinite])}. Correct those values, or change the formula."
            )
