"""What a data set holds, as rows of a heading and a text, for terminals and notebooks."""

from html import escape

import numpy as np

from pmjoint.data.columns import Column, Problems
from pmjoint.data.outcomes import Outcomes
from pmjoint.data.tables import Rows
from pmjoint.errors import DataError

Facts = list[tuple[str, str]]


def visit_facts(visits: Rows, time: np.ndarray, late: np.ndarray, after_exit: str) -> Facts:
    counts = np.bincount(visits.owner, minlength=len(visits.ids))
    facts = [("Subjects", f"{len(counts):,}"), ("Visits", f"{counts.sum():,}")]
    if counts.any():
        facts.append(("Visits per subject", _spread(counts)))
    repeats = (np.diff(visits.owner) == 0) & (np.diff(time) == 0)
    unusual = {
        "Subjects without visits": (counts == 0).sum() if counts.any() else 0,
        "Visits at a repeated time": repeats.sum(),
        f"Visits after exit, {'dropped' if after_exit == 'drop' else 'kept'}": late.sum(),
    }
    return facts + [(heading, f"{count:,}") for heading, count in unusual.items() if count]


def follow_up_facts(entry: np.ndarray | None, exit: np.ndarray, unit: str | None) -> Facts:
    unit = f" ({unit})" if unit else ""
    if entry is None:
        return [(f"Follow-up{unit}", _spread(exit))]
    return [(f"Entry{unit}", _spread(entry)), (f"Follow-up{unit}", _spread(exit - entry))]


def outcome_facts(outcomes: Outcomes) -> Facts:
    groups: dict[str, list[str]] = {"Events": [], "Unknown cause": [], "Censored": []}
    for ending, count in outcomes.counts().items():
        group = (
            "Unknown cause" if ending.is_unknown else "Events" if ending.is_event else "Censored"
        )
        either = f" ({' or '.join(ending.candidates)})" if ending.candidates else ""
        groups[group].append(f"{ending.label}{either}: {count:,}")
    return [(heading, ", ".join(counts) or "none") for heading, counts in groups.items()]


def blank_facts(tables: list[Rows]) -> Facts:
    facts = []
    for rows in tables:
        counts = []
        for name, values in rows.frame.items():
            try:
                blank = Column(str(name), values, rows.ids, rows.owner, Problems()).blank
            except DataError:  # A column of lists does no harm until a model uses it.
                continue
            if blank.any():
                counts.append(f"{name}: {blank.sum():,}")
        if counts:
            facts.append((f"Missing in {rows.title}", ", ".join(counts)))
    return facts


def _spread(values: np.ndarray) -> str:
    return f"median {np.median(values):.4g}, from {values.min():.4g} to {values.max():.4g}"


def as_text(title: str, facts: Facts) -> str:
    width = max(len(heading) for heading, _ in facts)
    return "\n".join([title, *(f"  {heading:<{width}}  {text}" for heading, text in facts)])


def as_html(title: str, facts: Facts) -> str:
    left = 'style="text-align: left"'
    rows = "".join(
        f"<tr><th {left}>{escape(heading)}</th><td {left}>{escape(text)}</td></tr>"
        for heading, text in facts
    )
    return f"<table><caption {left}>{escape(title)}</caption>{rows}</table>"
