"""How each subject's follow-up ended: censored, by a known cause, or by an unknown one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pmjoint.data.columns import Column
from pmjoint.data.labels import key_order, label_key, label_of, listed, quoted, some
from pmjoint.errors import DataError, SpecError

MAX_LABELS = 100
_YES_OR_NO = "event= takes 1/0, True/False or yes/no; pass other labels as cause=, with censored=."


@dataclass(frozen=True)
class Ending:
    """One way to leave the study. An unknown cause may be limited to the ``candidates``."""

    label: str
    is_event: bool
    is_unknown: bool = False
    candidates: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outcomes:
    """Subject ``i`` left by ``endings[codes[i]]``, as read from ``column``."""

    column: str
    endings: tuple[Ending, ...]
    codes: np.ndarray

    def each(self, field: str) -> np.ndarray:
        """A field of every subject's ending."""
        return np.array([getattr(ending, field) for ending in self.endings])[self.codes]

    def counts(self) -> dict[Ending, int]:
        """The endings that occur, with their numbers of subjects."""
        counts = np.bincount(self.codes, minlength=len(self.endings))
        return {ending: int(n) for ending, n in zip(self.endings, counts, strict=True) if n}

    @property
    def causes(self) -> tuple[str, ...]:
        known = [e.label for e in self.counts() if e.is_event and not e.is_unknown]
        return tuple(sorted(known, key=lambda label: key_order(label_key(label))))

    def subset(self, keep: np.ndarray) -> "Outcomes":
        return replace(self, codes=self.codes[keep])

    def possible(self, causes: Sequence[Any], ids: np.ndarray, require_events: bool) -> np.ndarray:
        keys = [label_key(cause) for cause in causes]
        if len(set(keys)) < len(keys):
            raise SpecError(f"Two hazards have the same cause among {quoted(causes)}.")
        table = np.zeros((len(self.endings), len(keys)), dtype=bool)
        problems = []
        found = f"Causes found: {quoted(self.causes)}."
        for ending in self.counts():
            if not ending.is_event:
                continue
            code = self.endings.index(ending)
            named = ending.candidates if ending.is_unknown else (ending.label,)
            allowed = [label_key(label) for label in named] or keys
            table[code] = [key in allowed for key in keys]
            if unmodelled := [label for label in named if label_key(label) not in keys]:
                problems.append(
                    f"Cause {quoted(unmodelled)} of column {self.column!r} (id "
                    f"{some(ids[self.codes == code])}) has no hazard. {found} Hazards: "
                    f"{quoted(causes)}. Add a hazard, or declare it with censored= or unknown=."
                )
        seen = {label_key(cause) for cause in self.causes}
        if require_events and (eventless := [c for c in causes if label_key(c) not in seen]):
            censoring = [ending.label for ending in self.counts() if not ending.is_event]
            problems.append(
                f"Hazard {quoted(eventless)} has no event of known cause in column "
                f"{self.column!r}. {found} Read as censored: {quoted(censoring)}."
            )
        if problems:
            raise DataError(*problems)
        return table[self.codes]


def read_outcomes(
    cause: Column | None, event: Column | None, censored: Any, unknown: Any
) -> Outcomes:
    """Outcomes from a column of causes, a yes/no column, or both."""
    censoring = {label_key(label) for label in listed(censored)}
    candidates = _candidates(unknown)
    if both := censoring & set(candidates):
        raise SpecError(f"{quoted(both)} cannot be in both censored= and unknown=.")
    if cause is not None:
        return _by_cause(cause, event, censoring, candidates)
    if event is None:
        raise SpecError("Name the outcome's column: cause= for labels, or event= for yes/no.")
    if candidates or censoring - {"0", "no"}:
        raise SpecError(f"censored= and unknown= are labels of the cause= column. {_YES_OR_NO}")
    endings = (Ending("censored", is_event=False), Ending("event", is_event=True))
    return Outcomes(event.name, endings, (_happened(event) == 1).astype(np.int64))


def _by_cause(
    cause: Column, event: Column | None, censoring: set[str], candidates: dict[str, tuple[str, ...]]
) -> Outcomes:
    labels = cause.labels()
    if len(labels.categories) > MAX_LABELS:
        raise DataError(
            *cause.problems,
            f"Column {cause.name!r} has {len(labels.categories):,} different labels "
            f"({quoted(labels.categories, 3)}), and cause= may have {MAX_LABELS}. Group them.",
        )
    endings = [
        Ending(label, key not in censoring, key in candidates, candidates.get(key, ()))
        for label, key in zip(labels.categories, map(label_key, labels.categories), strict=True)
    ]
    blank_censored, blank_unknown = len(endings), len(endings) + 1
    endings += [Ending("censored", False), Ending("unknown", True, True, candidates.get("", ()))]
    blank = blank_unknown if "" in candidates else blank_censored
    codes = np.where(cause.blank, blank, labels.codes.astype(np.float64))
    if event is not None:
        happened = _happened(event)[cause.owner]
        if "" not in censoring:
            codes[cause.blank & (happened == 1)] = blank_unknown
        codes[cause.blank & (happened == 0)] = blank_censored
        is_event = np.array([ending.is_event for ending in endings])[codes.astype(int)]
        cause.report(
            is_event & (happened == 0),
            f"names a cause where {event.name!r} says no event",
            "Correct one of the two, or declare the label with censored=.",
            show=True,
        )
        cause.report(
            ~is_event & (happened == 1),
            f"says censored where {event.name!r} says an event",
            "Correct one of the two, or pass censored=None if that label is a real cause.",
            show=True,
        )
    elif "" not in censoring and "" not in candidates:
        cause.require(
            'A blank could mean censored or an unknown cause. Declare it with censored="" or '
            'unknown="", or name a yes/no column as event=.'
        )
        codes[cause.blank] = np.nan
    single = np.nan_to_num(cause.per_subject(codes), nan=blank_censored).astype(np.int64)
    # A blank and a written "censored" are one ending.
    distinct = tuple(dict.fromkeys(endings))
    return Outcomes(cause.name, distinct, np.array([distinct.index(e) for e in endings])[single])


def _happened(event: Column) -> np.ndarray:
    event.require()
    flags = event.numbers(remedy=_YES_OR_NO)
    other = ~np.isnan(flags) & (flags != 0) & (flags != 1)
    event.report(other, "is neither yes nor no", _YES_OR_NO, show=True)
    return event.per_subject(np.where(other, np.nan, flags))


def _candidates(unknown: Any) -> dict[str, tuple[str, ...]]:
    """The causes that each unknown label's key may stand for; empty means any."""
    if not isinstance(unknown, Mapping):
        return {label_key(label): () for label in listed(unknown)}
    if empty := [label for label, causes in unknown.items() if not listed(causes)]:
        raise SpecError(f"unknown= lists no possible cause for {quoted(empty)}.")
    return {
        label_key(label): tuple(map(label_of, listed(causes))) for label, causes in unknown.items()
    }
