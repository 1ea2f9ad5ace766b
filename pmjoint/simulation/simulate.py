"""``simulate``: tables of visits and subjects drawn from a spec or a fit."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from pymc.util import RandomState, get_random_generator

from pmjoint.arguments import choose, require_count, require_kind
from pmjoint.components.baselines import Piecewise
from pmjoint.curves import follow_up
from pmjoint.curves.draws import draw_outcomes, draw_values
from pmjoint.data import Histories, JointData, Layout, label_key
from pmjoint.data.rounding import lower_bound
from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.learning import learn, uncentred
from pmjoint.design.markers import offset_formula
from pmjoint.design.model import Design
from pmjoint.design.reading import read
from pmjoint.design.variables import move_baselines, named_variables
from pmjoint.errors import SpecError
from pmjoint.pilot.setup import prepare
from pmjoint.posterior.fit import Fit
from pmjoint.prediction.terms import GivenTerms, TermValues, fixed_terms, subject_terms
from pmjoint.simulation.tables import Simulation, as_tables
from pmjoint.simulation.truth import given_parameters, prior_draw
from pmjoint.spec import JointSpec, Marker

MAX_SUBJECTS = 5_000_000
_LAYOUT = Layout("id", "time", "event_time")


def simulate(
    source: JointSpec | xr.DataTree,
    subjects: int | pd.DataFrame | JointData,
    parameters: Mapping[str, Any] | None = None,
    *,
    visits: Any = None,
    censoring: Any = None,
    entry: Any = None,
    periods: pd.DataFrame | None = None,
    marker_terms: TermValues = None,
    hazard_terms: TermValues = None,
    masking: float | Mapping[Any, float] = 0.0,
    unknown: Mapping[str, Sequence[Any]] | None = None,
    after_exit: Literal["drop", "keep"] = "drop",
    random_seed: RandomState = None,
) -> Simulation:
    """Draw a data set from a spec or a fit.

    Parameters
    ----------
    source
        A spec or a fit.
    subjects
        A number of subjects, a table of their covariates (all its columns are kept), or a
        ``JointData`` to imitate. That supplies the model's covariates and, by default, visits,
        entry and censoring like its own.
    parameters
        Values under the posterior's names, with baselines at covariates and markers of zero. Left
        out, they are one draw from the fit's posterior, or from the spec's priors; priors take
        their scale from data, so that needs a ``JointData``.
    visits
        Visit times: a list, an array (subject, visit) with NaN for none, or a function
        ``(rng, n)`` that returns one. Or a table of ids, times and covariates that change.
    periods
        A start-stop table of hazard covariates that change. Each subject's last row carries on.
    censoring, entry
        When follow-up ends and starts: a number, an array, a frozen scipy distribution or a
        function ``(rng, n)``. Subjects are drawn on condition that they survive to entry.
    marker_terms, hazard_terms
        Values added to a marker's mean or a cause's log hazard, as for ``predict_incidence``. A fit
        needs those of its own terms, except for a ``JointData`` of its own subjects; they come
        from the same draw as the parameters. A spec takes any. With a spec or with ``parameters``
        they have no chain or draw.
    masking
        The probability that an event's cause is hidden, or a dict of them by cause.
    unknown
        ``{label: [causes]}``, for causes that are hidden only up to a subset.
    after_exit
        Whether visits scheduled after the exit are dropped or kept.
    """
    choose("after_exit", after_exit, ["drop", "keep"])
    rng = get_random_generator(random_seed)
    like = subjects if isinstance(subjects, JointData) else None
    fit = Fit(source) if isinstance(source, xr.DataTree) else None
    spec: Any = fit.design.spec if fit else source
    require_kind("source, if not a fit,", spec, JointSpec, "JointSpec(markers, hazards)")
    table = visits if isinstance(visits, pd.DataFrame) else None
    if like and (table is not None or periods is not None):
        raise SpecError(
            "A JointData brings its own covariates: give no table of visits or periods."
        )
    people = like or _people(table, subjects, periods, fit.design.layout if fit else _LAYOUT)
    n = people.n_subjects
    if like is None and (censoring is None or (visits is None and spec.markers)):
        raise SpecError("Give visits= and censoring=, or a JointData whose follow-up to imitate.")
    limit = None if censoring is None else follow_up.per_subject("censoring", censoring, n, rng)
    starts = None if entry is None else follow_up.per_subject("entry", entry, n, rng)
    if table is not None:
        schedule: Any = Visits(people.visit_subject, people.visit_time, 0 * people.visit_time)
    else:
        schedule = None if visits is None else follow_up.scheduled(visits, n, rng)

    if fit:
        chain, draw = rng.integers(fit.shape)
        design, vector = fit.design, fit.parameters[chain, draw]
    elif like and parameters is None:
        setup = prepare(spec, like)
        design, vector = setup.design, prior_draw(setup, rng)
    elif like:
        design = learn(spec, like)[0]
    elif parameters is None:
        raise SpecError(
            "Drawing from the priors needs a JointData as subjects, to set their scale."
        )
    else:
        design = _design_without_data(spec, people, schedule, starts, limit)
    if parameters is not None:
        vector = move_baselines(design, given_parameters(design, parameters), 1)

    cohort = read(design, people, markers=like is not None)
    given = GivenTerms(marker_terms, hazard_terms)
    if fit and parameters is None:
        offsets = subject_terms(fit, cohort, given, has_outcomes=like is not None).at(chain, draw)
    else:
        offsets = fixed_terms(design, fit, cohort.ids, given).at(0, 0)
    limit = follow_up.censoring_like(cohort, rng) if limit is None else limit
    schedules = [schedule or follow_up.schedule_like(cohort, real, limit) for real in cohort.visits]
    if like:
        pairs = zip(design.spec.markers, schedules, strict=True)
        schedules = [_measurable(marker, cohort, planned) for marker, planned in pairs]
    cohort = cohort if starts is None else cohort.with_entry(starts)
    if (cohort.entry < design.span[0]).any() or (limit < cohort.entry).any():
        raise SpecError(
            f"Every entry must be between the origin, {lower_bound(design.span[0])}, and censoring."
        )
    outcomes = draw_outcomes(design, cohort, vector, limit, rng, offsets)
    if after_exit == "drop":
        schedules = [follow_up.until(planned, outcomes.exit) for planned in schedules]
    measured = draw_values(design, cohort, vector, outcomes.effects, schedules, rng, offsets)
    hidden = rng.random(n) < _masking(spec, masking)[outcomes.cause]
    truth = named_variables(design, move_baselines(design, vector, -1))
    return as_tables(
        design, people, cohort, outcomes, measured, hidden, unknown or {}, truth, after_exit
    )


def _people(visits: Any, subjects: Any, periods: Any, layout: Layout) -> Histories:
    if not hasattr(subjects, "columns"):
        require_count("subjects, if not a table,", subjects, 1, MAX_SUBJECTS)
        subjects = pd.DataFrame({layout.id: 1 + np.arange(subjects)})
    require_kind("A table of subjects", subjects, pd.DataFrame, "polars_frame.to_pandas()")
    if layout.id not in subjects:
        subjects = subjects.assign(**{layout.id: 1 + np.arange(len(subjects))})
    people = Histories(visits, subjects, layout, periods)
    if not np.array_equal(subjects[layout.id], people.ids) and list(
        map(label_key, subjects[layout.id])
    ) != list(map(label_key, people.ids)):
        raise SpecError(
            f"Sort the subjects by {layout.id!r}: arrays of times are matched in that order."
        )
    return people


def _measurable(marker: Marker, cohort: Cohort, visits: Visits) -> Visits:
    """A real subject with no offset was never measured, and is not measured here either."""
    formula = offset_formula(marker)
    if not formula:
        return visits
    known = ~np.isnan(cohort.covariates[formula][visits.subject, 0])
    return Visits(*(column[known] for column in visits))


def _design_without_data(
    spec: JointSpec, people: Histories, schedule: Any, entry: Any, limit: Any
) -> Design:
    span = (spec.origin or 0.0, float(limit.max()))
    if any(isinstance(h.baseline, Piecewise) and h.baseline.cuts is None for h in spec.hazards):
        raise SpecError(
            "With no data there are no event times to cut at: use Piecewise(cuts=[...])."
        )
    if any(getattr(marker.family, "levels", ()) is None for marker in spec.markers):
        raise SpecError("With no data there are no levels to find: use Ordinal(levels=[...]).")
    markers = [m.replace(trajectory=m.trajectory.resolve(schedule.time)) for m in spec.markers]
    hazards = [
        h.replace(baseline=h.baseline.resolve(np.linspace(*span, 101)[1:], *span))
        for h in spec.hazards
    ]
    return uncentred(spec.replace(markers=markers, hazards=hazards), people, span)


def _masking(spec: JointSpec, masking: Any) -> np.ndarray:
    """The probability for each cause, then zero for the censored."""
    chances = np.zeros(len(spec.causes) + 1)
    for cause, chance in (
        masking.items() if isinstance(masking, Mapping) else [(c, masking) for c in spec.causes]
    ):
        if not isinstance(chance, int | float) or not 0 <= chance <= 1:
            raise SpecError(f"masking must be a probability, not {chance!r}.")
        chances[spec.cause_index(cause)] = chance
    return chances
