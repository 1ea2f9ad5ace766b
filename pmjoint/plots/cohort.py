"""The data before any model (Sheikh et al. 2021, figures 1 and 2)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from pymc.util import RandomState, get_random_generator

from pmjoint.arguments import require_count
from pmjoint.checks.covariates import outcome_labels
from pmjoint.data import JointData, position_of
from pmjoint.design.reading import measurements
from pmjoint.plots import style


def _groups(data: JointData, order: Sequence[Any]) -> list[tuple[str, np.ndarray, str]]:
    """Each outcome's title, subjects and colour. The censored are grey."""
    groups, events = [], 0
    first = [data.causes[position_of("cause", cause, data.causes)] for cause in order]
    censored = [label for label in outcome_labels(data) if label in data.outcome[~data.is_event]]
    for label in dict.fromkeys([*censored, *first, *outcome_labels(data)]):
        rows = np.flatnonzero(data.outcome == label)
        is_event = bool(data.is_event[rows[0]])
        title = f"{style.plain(label)} (n = {len(rows):,})"
        groups.append((title, rows, style.colour(events) if is_event else style.GREY))
        events += is_event
    return groups


def trajectories(
    data: JointData,
    marker: str,
    *,
    per_outcome: int = 20,
    order: Sequence[Any] = (),
    random_seed: RandomState = 0,
    axes: Any = None,
) -> np.ndarray:
    """A panel for each outcome, with the measurements of ``per_outcome`` subjects chosen at random.

    A dotted line runs from the last measurement to the exit: × for an event, ○ for censoring.
    ``order=spec.causes`` gives the causes the places and colours that they have in a fit's figures.
    """
    require_count("per_outcome", per_outcome, 1, 10_000)
    visits, groups = measurements(data, marker), _groups(data, order)
    axes = style.panels(axes, 1, len(groups), (2.7, 3.0), sharex=True, sharey=True)[0]
    rng = get_random_generator(random_seed)
    for ax, (title, rows, colour) in zip(axes, groups, strict=True):
        for subject in rng.permutation(np.intersect1d(rows, visits.subject))[:per_outcome]:
            time, value = (column[visits.subject == subject] for column in visits[1:])
            look = {"color": colour, "linewidth": 0.8, "alpha": 0.8}
            ax.plot(time, value, marker=".", markersize=2.5, **look)
            exit, last = data.exit[subject], value[max((time <= data.exit[subject]).sum() - 1, 0)]
            ax.plot(
                [min(time[-1], exit), exit], [last, last], ":", markevery=[1], markersize=4,
                marker="x" if data.is_event[subject] else "o", fillstyle="none", **look,
            )  # fmt: skip
        ax.set(title=title, xlabel=style.time_label(data.layout.time_unit))
    axes[0].set_ylabel(style.plain(marker))
    return axes


def visit_counts(
    data: JointData, marker: str | None = None, *, order: Sequence[Any] = (), ax: Axes | None = None
) -> Axes:
    """For each outcome, the distribution of the number of visits, or of one marker's measurements."""
    subject = data.visit_subject if marker is None else measurements(data, marker).subject
    counts, groups = np.bincount(subject, minlength=data.n_subjects), _groups(data, order)
    ax, width = style.panel(ax, (6.4, 3.4)), 0.84 / len(groups)
    for index, (title, rows, colour) in enumerate(groups):
        values, sizes = np.unique(counts[rows], return_counts=True)
        shift = (index - (len(groups) - 1) / 2) * width
        ax.bar(values + shift, 100 * sizes / len(rows), width, color=colour, label=title)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    what = "visits" if marker is None else f"measurements of {style.plain(marker)}"
    ax.set(xlabel=f"Number of {what}", ylabel="Subjects with that outcome (%)")
    style.legend(ax)
    return ax
