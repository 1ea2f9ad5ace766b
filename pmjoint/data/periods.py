"""Covariates that change over follow-up, given as start-stop rows."""

from typing import Any, NamedTuple

import numpy as np

from pmjoint.data.columns import Problems
from pmjoint.data.ids import join_visits
from pmjoint.data.labels import some
from pmjoint.data.layout import Layout
from pmjoint.data.tables import Rows, absent, as_frame
from pmjoint.data.times import Clock

ROUNDING = 1e-9
"""Two records of one time can differ by this share after a change of unit."""


class Periods(NamedTuple):
    """Rows sorted by subject, then start. Each holds on (start, stop], and they join up."""

    rows: Rows
    start: np.ndarray
    stop: np.ndarray

    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """Each subject's first start and last stop."""
        subjects = np.arange(len(self.rows.ids))
        first, after = (
            np.searchsorted(self.rows.owner, subjects, side) for side in ("left", "right")
        )
        return self.start[first], self.stop[after - 1]

    def of_subjects(self, keep: np.ndarray) -> "Periods":
        kept = keep[self.rows.owner]
        return Periods(self.rows.of_subjects(keep), self.start[kept], self.stop[kept])


def read_periods(
    table: Any, layout: Layout, ids: np.ndarray, clock: Clock, problems: Problems
) -> Periods:
    frame = as_frame(table, "periods", layout.id)
    Problems(
        [*problems, *missing]
        if (missing := absent(frame, [layout.id, layout.start, layout.stop], "periods"))
        else []
    ).check()
    rows = join_visits(frame, layout.id, ids, problems, "periods")
    columns = [rows.column(name, problems) for name in (layout.start, layout.stop)]
    for column in columns:
        column.require("Give every period its times.")
    start, stop = map(clock.read, columns)
    columns[0].report(
        start >= stop, f"is not before {layout.stop!r}", "Remove or correct those periods."
    )
    order = np.lexsort((start, rows.owner))
    rows, start, stop = rows.take(order), start[order], stop[order]
    jump = np.where(np.diff(rows.owner) == 0, start[1:] - stop[:-1], 0)
    for fault, size in ("leave gaps", jump), ("overlap", -jump):
        if (bad := size > ROUNDING * np.abs(start[1:])).any():
            problems.append(
                f"The periods of id {some(np.unique(ids[rows.owner[1:][bad]]))} {fault}. Each must "
                f"have its {layout.start!r} where the one before has its {layout.stop!r}."
            )
    if (none := np.bincount(rows.owner, minlength=len(ids)) == 0).any():
        problems.append(f"The periods table has no rows for id {some(ids[none])}.")
    problems.check()
    return Periods(rows, start, stop)
