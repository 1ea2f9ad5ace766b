"""Simulated numbers as the tables that a user would have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from pmjoint.components.families import Ordinal
from pmjoint.curves.draws import Outcomes
from pmjoint.data import Histories, JointData, changes, label_key
from pmjoint.data.changing import Changes
from pmjoint.data.offsets import offset_changes
from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.drift import Steps
from pmjoint.design.model import Design, offset_formulas
from pmjoint.design.reading import steady_columns
from pmjoint.errors import SpecError
from pmjoint.simulation.truth import true_values


@dataclass(frozen=True, repr=False)
class Simulation:
    """Simulated tables, and the truth behind them.

    ``subjects`` has the covariates, the event time, ``cause`` ("censored", "unknown" or a cause)
    and ``true_cause``. ``parameters`` are under the posterior's names, with baselines at zero.
    """

    visits: pd.DataFrame
    subjects: pd.DataFrame
    periods: pd.DataFrame | None
    effects: pd.DataFrame
    parameters: dict[str, np.ndarray]
    _arguments: dict[str, Any]
    _design: Design

    @cached_property
    def truth(self) -> pd.Series:
        """The true value for each row of ``summary(fit, baseline_at="zero")``."""
        return true_values(self._design, self.parameters)

    @cached_property
    def data(self) -> JointData:
        """The tables, ready for ``build_model``."""
        return JointData(self.visits, self.subjects, periods=self.periods, **self._arguments)

    def __repr__(self) -> str:
        return f"Simulation({len(self.subjects):,} simulated subjects, {len(self.visits):,} visits)"


def as_tables(
    design: Design,
    people: Histories,
    cohort: Cohort,
    outcomes: Outcomes,
    measured: list[Visits],
    hidden: np.ndarray,
    subsets: Mapping[str, Sequence[Any]],
    truth: dict[str, np.ndarray],
    after_exit: str,
) -> Simulation:
    layout, delayed = design.layout, bool(cohort.entry.any())
    time, exit = layout.time or "time", layout.event_time or "event_time"
    entry = layout.entry_time or "entry_time" if delayed else None
    # A formula that reads the periods may read columns that never change too.
    mixed = _changing_columns(design, "periods")
    dated = [name for name in mixed if people.periods and people.periods.rows.has(name)]
    steady = [*steady_columns(design), *(name for name in mixed if name not in dated)]
    covariates = people.subject_covariates(dict.fromkeys(steady))
    taken = {label_key(cause) for cause in design.spec.causes}
    censored, unknown = (label + "_" * (label in taken) for label in ("censored", "unknown"))
    true_cause = np.array([*design.spec.causes, censored])[outcomes.cause]
    hidden_as = [unknown] * len(design.hazards) + [censored]
    for label, causes in subsets.items():
        for k in map(design.spec.cause_index, causes):
            if hidden_as[k] != unknown:
                raise SpecError(
                    f"The cause {design.spec.causes[k]!r} is in two subsets of unknown."
                )
            hidden_as[k] = label
    own = {layout.id: cohort.ids, **({entry: cohort.entry} if entry else {}), exit: outcomes.exit}
    own |= {
        "cause": np.where(hidden, np.array(hidden_as)[outcomes.cause], true_cause),
        "true_cause": true_cause,
    }
    if clash := set(own) & set(covariates):
        raise SpecError(f"simulate writes a column {clash.pop()!r}: rename that covariate.")
    # Other models may need a table's other columns. A JointData's hold the real outcomes.
    used = [*own, *covariates, time, *dated, *(marker.name for marker in design.spec.markers)]
    others = None
    if not isinstance(people, JointData):
        others = people.subjects.drop(columns=used, errors="ignore")
    subjects = pd.concat([pd.DataFrame(own), covariates, others], axis=1)

    sources = [offset_changes(people, design.codings[t]) for t in offset_formulas(design.spec)]
    if changing := _changing_columns(design, "visits"):
        sources.append(changes(people, changing, "visits"))
    frames = [
        pd.DataFrame(
            {
                layout.id: cohort.ids[visits.subject],
                time: visits.time,
                marker.name: _as_recorded(marker, visits.value),
            }
            | _carried(sources, visits)
        )
        for marker, visits in zip(design.spec.markers, measured, strict=True)
    ] or [pd.DataFrame(columns=[layout.id, time])]
    if all(frame.iloc[:, :2].equals(frames[0].iloc[:, :2]) for frame in frames[1:]):
        table = pd.concat([frames[0], *(frame.iloc[:, 2] for frame in frames[1:])], axis=1)
    else:
        table = pd.concat(frames).sort_values([layout.id, time], kind="stable", ignore_index=True)
    arguments: dict[str, Any] = {
        "id": layout.id,
        "time": time,
        "event_time": exit,
        "entry_time": entry,
        "cause": "cause",
    }
    arguments |= {
        "censored": censored,
        "unknown": {unknown: design.spec.causes, **subsets} if subsets else unknown,
        "time_unit": layout.time_unit,
        "after_exit": after_exit,
        "start": layout.start,
        "stop": layout.stop,
    }
    effects = pd.DataFrame(
        outcomes.effects, pd.Index(cohort.ids, name=layout.id), design.effect_labels
    )
    return Simulation(
        table,
        subjects,
        _periods(design, people, dated, outcomes.exit),
        effects,
        truth,
        arguments,
        design,
    )


def _as_recorded(marker: Any, values: np.ndarray) -> np.ndarray:
    if isinstance(marker.family, Ordinal):
        return np.array(marker.family.levels)[values.astype(int) - 1]
    return values


def _changing_columns(design: Design, source: str) -> list[str]:
    """The columns of the covariates, offsets aside, that change in the visits or the periods."""
    texts = [text for text, where in design.changing.items() if where == source]
    codings = [design.codings[text] for text in texts if text not in offset_formulas(design.spec)]
    return list(dict.fromkeys(column for coding in codings for column in coding.columns))


def _carried(sources: list[Changes], visits: Visits) -> dict[str, ExtensionArray]:
    """The columns that change between visits, at the simulated ones."""
    columns: dict[str, ExtensionArray] = {}
    for subject, time, frame in sources:
        rows = Steps(subject, time, np.empty(0)).row(visits.subject, visits.time)
        columns |= {str(name): values.array.take(rows) for name, values in frame.items()}
    return columns


def _periods(
    design: Design, people: Histories, columns: list[str], exit: np.ndarray
) -> pd.DataFrame | None:
    """The given periods, with each subject's last one carried on to their exit."""
    if not columns:
        return None
    (subject, time, frame), layout = changes(people, columns, "periods"), design.layout
    start = np.nextafter(time, -np.inf)
    stop = np.where(np.diff(subject, append=-1) == 0, np.roll(start, -1), exit[subject])
    frame = frame.assign(**{layout.id: people.ids[subject], layout.start: start, layout.stop: stop})
    return frame[start < exit[subject]].reset_index(drop=True)
