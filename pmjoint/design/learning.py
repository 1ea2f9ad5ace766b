"""Fix a spec's knots, cuts, codings and reference subject from the training data."""

import warnings
from dataclasses import replace

import numpy as np

from pmjoint.arguments import require_count, require_kind
from pmjoint.components.associations import Association
from pmjoint.components.baselines import Piecewise
from pmjoint.components.families import Ordinal
from pmjoint.components.linearity import require_linear
from pmjoint.data import Coding, Histories, JointData, changes, label_of, some
from pmjoint.data.outliers import winsorised
from pmjoint.data.rank import rank_problems
from pmjoint.data.rounding import upper_bound
from pmjoint.design.at_risk import baseline_warnings, refuse_absorbed
from pmjoint.design.cohort import Cohort, Visits
from pmjoint.design.follow_up_columns import refuse_follow_up_columns
from pmjoint.design.hazards import HazardDesign
from pmjoint.design.markers import MarkerDesign, offset_formula, trials_formula
from pmjoint.design.model import Design, formulas, offset_formulas
from pmjoint.design.reading import coded_visits, read
from pmjoint.errors import DataError, DataWarning, SpecError
from pmjoint.spec import Hazard, JointSpec, Marker

MAX_BASELINE_TERMS = 1_000


def uncentred(spec: JointSpec, data: Histories, span: tuple[float, float]) -> Design:
    """A design whose reference subject has every term at zero. ``spec`` must be resolved."""
    # These are not the spec's own checks, which a saved fit must pass again to be opened.
    refuse_follow_up_columns(spec, data)
    _refuse_nonlinear(spec, span)
    changing, trials = _changing(spec, data), set(map(trials_formula, spec.markers))
    columns = [
        c for text in formulas(spec) if text not in changing for c in Coding.columns_of(text)
    ]
    frame, codings = data.subject_covariates(dict.fromkeys(columns)), {}
    strata = data.settled_covariates(hazard.strata for hazard in spec.hazards if hazard.strata)
    for text in formulas(spec):
        if text in offset_formulas(spec):
            codings[text] = Coding(text, levels={}, states={})
            continue
        rows = (
            changes(data, Coding.columns_of(text), changing[text]).frame
            if text in changing
            else frame
        )
        codings[text] = Coding.learn(text, rows, isinstance(data, JointData) and text not in trials)
    return Design(
        spec,
        data.layout,
        codings,
        {text: np.zeros(len(coding.names)) for text, coding in codings.items()},
        {name: tuple(map(label_of, strata[name].factorize(sort=True)[1])) for name in strata},
        ((0.0, 1.0),) * len(spec.markers),
        tuple((0.0,) * len(hazard.links) for hazard in spec.hazards),
        span,
        changing,
    )


def _refuse_nonlinear(spec: JointSpec, span: tuple[float, float]) -> None:
    trajectories = {marker.name: marker.trajectory for marker in spec.markers}
    time = np.linspace(*span, 201)[1:]
    for hazard in spec.hazards:
        for link in hazard.links:
            if isinstance(link, Association):
                require_linear(link, trajectories[link.marker], time)


def _changing(spec: JointSpec, data: Histories) -> dict[str, str]:
    """Markers' covariates may change between visits, and hazards' between periods."""
    periods = data.periods.rows if data.periods else None
    dated = [t for t in formulas(spec) if periods and any(map(periods.has, Coding.columns_of(t)))]
    markers, hazards = (
        [str(part.covariates) for part in parts] for parts in (spec.markers, spec.hazards)
    )
    links = [
        link for hazard in spec.hazards for link in hazard.links if isinstance(link, Association)
    ]
    interactions = [str(part.by) for part in [*links, *(m.trajectory for m in spec.markers)]]  # type: ignore[attr-defined]
    misplaced = [text for text in dated if text in markers + interactions]
    misplaced += [str(m.covariates) for m in spec.markers if offset_formula(m) in dated]
    if misplaced:
        raise SpecError(
            f"{misplaced[0]!r} reads the periods, which only a hazard's covariates may. A marker's "
            "changing covariates go in the visits."
        )
    visited = [text for text in markers if any(map(data.varies, Coding.columns_of(text)))]
    for text in set(visited) & {*hazards, *interactions}:
        raise DataError(
            f"{text!r} changes between visits, which a marker's covariates may, but is also used "
            "where it must not change. Give its starting value another column, or use periods=."
        )
    trials = filter(None, map(trials_formula, spec.markers))
    per_visit = [*visited, *trials, *offset_formulas(spec)]
    return dict.fromkeys(per_visit, "visits") | dict.fromkeys(dated, "periods")


def learn(spec: JointSpec, data: JointData) -> tuple[Design, Cohort]:
    require_kind("spec", spec, JointSpec, "JointSpec(markers, hazards)")
    require_kind("data", data, JointData, "JointData(visits, subjects, ...)")
    possible = data.possible(spec.causes)
    known = possible & ~data.is_unknown[:, None]
    span = (_origin(spec, data), float(data.exit.max()))
    markers = [_resolved(marker, data) for marker in spec.markers]
    hazards = [
        hazard.replace(baseline=hazard.baseline.resolve(data.exit[known[:, k]], *span))
        for k, hazard in enumerate(spec.hazards)
    ]
    design = uncentred(spec.replace(markers=markers, hazards=hazards), data, span)
    cohort = _with_every_offset(spec, read(design, data))

    curves = {
        marker.spec.name: (marker, visits, _mean_state(marker, cohort, visits))
        for marker, visits in zip(design.markers, cohort.visits, strict=True)
    }

    def reference(link: object) -> float:
        if not isinstance(link, Association):
            return 0.0
        marker, visits, state = curves[link.marker]
        return float(
            link.lagged_features(marker.curve, winsorised(visits.time)).mean(axis=0) @ state
        )

    working = [marker.working(cohort, visits) for marker, visits, _ in curves.values()]
    design = replace(
        design,
        means={text: winsorised(rows).mean(axis=0) for text, rows in cohort.covariates.items()},
        centres=tuple(
            (float(y.mean()), marker.family.spread(y))
            for marker, y in zip(markers, working, strict=True)
        ),
        references=tuple(tuple(map(reference, hazard.links)) for hazard in hazards),
    )
    for k, (given, hazard) in enumerate(zip(spec.hazards, design.hazards, strict=True)):
        require_count(
            "The number of baseline terms", len(hazard.baseline_labels), 1, MAX_BASELINE_TERMS
        )
        refuse_absorbed(hazard, cohort)
        _warn_of_empty_time(hazard, cohort)
        coding = design.codings[hazard.formula]
        frame = changes(data, coding.columns, "periods" if hazard.drifts else "").frame
        if hazard.drifts:
            frame = frame.take(
                cohort.steps[hazard.formula].row(np.arange(len(cohort)), cohort.exit)
            )
        levels = coding.factor_levels(frame)
        _warn_of_thin_data(given, hazard.spec, levels, known[:, k])
    return design, cohort


def _with_every_offset(spec: JointSpec, cohort: Cohort) -> Cohort:
    """Replicates measure subjects who never were, so one who lacks an offset gets the average."""
    covariates = dict(cohort.covariates)
    for text in offset_formulas(spec):
        covariates[text] = np.nan_to_num(covariates[text], nan=np.nanmean(covariates[text]))
    return replace(cohort, covariates=covariates)


def _origin(spec: JointSpec, data: JointData) -> float:
    earliest = 0.0 if data.entry is None else float(data.entry.min())
    if spec.origin is not None and not 0 <= spec.origin <= earliest:
        raise SpecError(
            f"origin must lie between 0 and the earliest entry, {upper_bound(earliest)}."
        )
    return earliest if spec.origin is None else float(spec.origin)


def _resolved(marker: Marker, data: JointData) -> Marker:
    if isinstance(marker.family, Ordinal):
        labels = sorted(set(data.marker_labels(marker.name)) - {None})
        marker = marker.replace(family=marker.family.resolve(labels))
    visits = coded_visits(data, marker)
    if len(np.unique(marker.family.bracket(visits.value)[1])) < 2:
        raise DataError(f"The marker {marker.name!r} has fewer than two distinct values.")
    return marker.replace(trajectory=marker.trajectory.resolve(visits.time))


def _mean_state(marker: MarkerDesign, cohort: Cohort, visits: Visits) -> np.ndarray:
    """The least-squares curve at the mean covariates. Refuses terms that data cannot tell apart."""
    matrix = marker.matrix(cohort, visits)
    plain = np.flatnonzero(marker.column_of < marker.n_plain)[1:]
    labels = [marker.labels[j] for j in plain]
    if problems := rank_problems(matrix[:, plain], labels):
        raise DataError(*(f"In the marker {marker.spec.name!r}: {text}" for text in problems))
    working = marker.working(cohort, visits)
    if offset_formula(marker.spec) and np.ptp(working) == 0:
        raise DataError(f"The marker {marker.spec.name!r} is constant once its offset is removed.")
    coef = np.zeros(len(marker.labels))
    coef[np.r_[0, plain]] = least_squares(matrix[:, plain], working)
    typical = marker.covariates(cohort)[visits.subject].mean(axis=0)
    typical[marker.drifting] = matrix[:, marker.drifting].mean(axis=0)
    return np.bincount(marker.column_of, coef * typical, minlength=len(marker.column_names))


def least_squares(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The intercept and coefficients."""
    means, scale = matrix.mean(axis=0), matrix.std(axis=0)
    standard = (matrix - means) / scale
    slopes = np.linalg.lstsq(standard.T @ standard, standard.T @ values)[0] / scale
    return np.r_[values.mean() - means @ slopes, slopes]


def _warn_of_empty_time(hazard: HazardDesign, cohort: Cohort) -> None:
    for message in baseline_warnings(hazard, cohort):
        warnings.warn(message, DataWarning, stacklevel=5)


def _warn_of_thin_data(
    given: Hazard, resolved: Hazard, levels: dict[str, np.ndarray], events: np.ndarray
) -> None:
    if empty := [level for level, rows in levels.items() if not events[rows].any()]:
        warnings.warn(
            f"No subject with {some(empty)} has a known event of {given.cause!r}, so the prior "
            "decides that hazard ratio. Consider merging levels.",
            DataWarning,
            stacklevel=5,
        )
    asked = given.baseline.n if isinstance(given.baseline, Piecewise) else None
    if asked is not None and (used := resolved.baseline.size()) < asked:
        warnings.warn(
            f"The baseline of {given.cause!r} uses {used} pieces, not {asked}: its events fall on "
            "too few distinct times for more.",
            DataWarning,
            stacklevel=5,
        )
