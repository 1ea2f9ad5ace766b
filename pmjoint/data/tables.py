"""A user's table as a pandas frame whose columns can be found by name."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pmjoint.data.columns import Column, Problems
from pmjoint.data.labels import label_key, label_of, quoted
from pmjoint.errors import DataError

_SEPARATOR = re.compile(r"[;\t|,]")


def as_frame(table: Any, title: str, id: str) -> pd.DataFrame:
    """A pandas or polars table with text column names and its rows numbered from 0."""
    if type(table).__module__.startswith("polars") and hasattr(table, "get_columns"):
        table = pd.DataFrame({series.name: _from_polars(series) for series in table.get_columns()})
    if not isinstance(table, pd.DataFrame):
        raise DataError(
            f"The {title} table must be a pandas or polars DataFrame, not {type(table).__name__}. "
            "Read a file with pandas.read_csv or pandas.read_excel first."
        )
    if id in table.index.names and id not in table.columns:
        table = table.reset_index(level=id)
    return table.set_axis([str(name) for name in table.columns], axis=1).reset_index(drop=True)


def _from_polars(series: Any) -> Any:
    # Not to_pandas(): it needs pyarrow, rounds long ids that have blanks among them,
    # and orders a Categorical's levels by first appearance.
    dtype = series.dtype
    if dtype.is_float() or (dtype.is_integer() and not series.null_count()):
        return series.to_numpy()
    if type(dtype).__name__ == "Enum":
        return pd.Categorical(series.to_list(), categories=dtype.categories.to_list())
    return pd.Series(series.to_list(), dtype=None if dtype.is_temporal() else object)


def find(frame: pd.DataFrame, name: str) -> pd.Series | None:
    """The column of that name, stray spaces aside."""
    matches = [i for i, column in enumerate(frame.columns) if label_of(column) == label_of(name)]
    if len(matches) > 1:
        raise DataError(f"{len(matches)} columns are named {name!r}. Rename or drop all but one.")
    return frame.iloc[:, matches[0]] if matches else None


def absent(frame: pd.DataFrame, names: Iterable[str | None], title: str) -> list[str]:
    """A message for the named columns that the table lacks, with the likely cause."""
    missing = [name for name in names if name is not None and find(frame, name) is None]
    if not missing:
        return []
    return [
        f"The {title} table has no column {quoted(missing)}. "
        f"Its columns are {quoted(frame.columns)}.{_misread(frame, missing)}"
    ]


def _misread(frame: pd.DataFrame, missing: list[str]) -> str:
    def mentions(cell: Any) -> bool:
        parts = {label_key(part.strip('" ')) for part in _SEPARATOR.split(str(cell))}
        return any(label_key(name) in parts for name in missing)

    if similar := [name for name in frame.columns if label_key(name) in map(label_key, missing)]:
        return f" Letter case counts in column names: write {quoted(similar)}."
    for header in frame.columns:
        if (separator := _SEPARATOR.search(header)) and mentions(header):
            return f" The columns were not split: read the file with sep={separator[0]!r}."
    if any(map(mentions, frame.head(20).to_numpy(dtype=object).ravel())):
        return " The header is among the rows: skip the lines above it with skiprows=."
    if all(header.startswith("Unnamed:") for header in frame.columns[1:]):
        return " The file may have been misread: check sep=, and skiprows= for a title."
    return ""


@dataclass(frozen=True)
class Rows:
    """A table whose row ``r`` belongs to subject ``ids[owner[r]]``."""

    title: str
    frame: pd.DataFrame
    ids: np.ndarray
    owner: np.ndarray

    def has(self, name: str) -> bool:
        return find(self.frame, name) is not None

    def column(self, name: str, problems: Problems) -> Column:
        values = find(self.frame, name)
        if values is None:
            raise DataError(*problems, *absent(self.frame, [name], self.title))
        return Column(name, values, self.ids, self.owner, problems)

    def take(self, rows: np.ndarray) -> "Rows":
        """The rows at those positions, as a copy."""
        frame = self.frame.take(rows).reset_index(drop=True)
        return replace(self, frame=frame, owner=self.owner[rows])

    def of_subjects(self, keep: np.ndarray) -> "Rows":
        """The rows of the masked subjects, with subjects renumbered."""
        rows = self.take(np.flatnonzero(keep[self.owner]))
        return replace(rows, ids=self.ids[keep], owner=(np.cumsum(keep) - 1)[rows.owner])
