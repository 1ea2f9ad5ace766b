"""The columns that record follow-up itself, which no formula may use as covariates."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from pmjoint.components.associations import Association
from pmjoint.data import Coding, Histories, JointData, label_of
from pmjoint.design.markers import offset_formula, trials_formula
from pmjoint.errors import SpecError
from pmjoint.spec import JointSpec

Role = Literal["marker", "measurement", "trajectory", "hazard", "association", "strata"]

_CHANGING_EFFECTS = (
    "To let a covariate's effect change over follow-up, interact it with a step that is given in "
    "periods=, or make it the strata=. varying= does that for an association, as in "
    'Value("y", varying=True).'
)
_INSTEAD_OF_TIME: dict[Role, str] = {
    "marker": (
        "There it would be a step that stops at the last visit. Time belongs to the trajectory: for "
        '"arm * time", write Marker(name, Linear(by="arm"), "arm"), and for a curve, Spline(3).'
    ),
    "measurement": (
        "It would stop at the last visit. Put what each measurement covers, such as the time since "
        "the visit before, in a column of its own."
    ),
    "trajectory": (
        'by= already interacts its columns with time: write by="arm". For a curve, use Spline(3) or '
        "Polynomial(2)."
    ),
    "hazard": f"A hazard's own course in time is its baseline. {_CHANGING_EFFECTS}",
    "association": "For an association that changes over follow-up, write varying=True.",
    "strata": "For a baseline that changes over follow-up, use Piecewise or SplineHazard.",
}


class _Use(NamedTuple):
    role: Role
    place: str
    columns: Sequence[str]


def refuse_follow_up_columns(spec: JointSpec, data: Histories) -> None:
    """Raise SpecError at a use of the visit time, the exit, or the outcome."""
    endings = _endings(data)
    for role, place, columns in _uses(spec):
        for column in map(label_of, columns):
            is_time = column == label_of(data.layout.time) and _reads_visit_time(role, column, data)
            if is_time and column in endings:
                advice = dict.fromkeys([_INSTEAD_OF_TIME[role], _INSTEAD_OF_TIME["hazard"]])
                raise SpecError(
                    f"{column!r} names both the visit time and {endings[column]}, and neither can "
                    f"be in {place}. {' '.join(advice)}"
                )
            if is_time:
                raise SpecError(
                    f"{column!r} is the visit time, so it cannot be in {place}. "
                    + _INSTEAD_OF_TIME[role]
                )
            if column in endings:
                raise SpecError(
                    f"{column!r} is {endings[column]}, so it cannot be in {place}: it is known only "
                    "afterwards, and would explain the outcome by itself. A marker's course differs "
                    'between groups through its trajectory, as in Linear(by="arm"). '
                    + _CHANGING_EFFECTS
                )


def _endings(data: Histories) -> dict[str, str]:
    """What each column is that tells how or when follow-up ended."""
    endings = {data.layout.event_time: "the exit time"}
    if isinstance(data, JointData):
        endings |= dict.fromkeys(data.outcome_columns, "the outcome")
    if data.periods is not None:
        endings.setdefault(data.layout.stop, "each period's end, which gives away the exit")
    return {label_of(column): what for column, what in endings.items() if column is not None}


def _reads_visit_time(role: Role, column: str, data: Histories) -> bool:
    """Another table may use the visit time's name for something else, such as age at entry."""
    if role in ("marker", "measurement") or column in _endings(data):
        return True
    if role == "hazard" and data.periods is not None and data.periods.rows.has(column):
        return False
    return not data.has_subject_column(column)


def _uses(spec: JointSpec) -> Iterator[_Use]:
    columns_of = Coding.columns_of
    for marker in spec.markers:
        owner = f"the marker {marker.name!r}"
        yield _Use("marker", f"the covariates of {owner}", columns_of(marker.covariates))
        yield _Use("measurement", f"the offset of {owner}", columns_of(offset_formula(marker)))
        yield _Use("measurement", f"the trials of {owner}", columns_of(trials_formula(marker)))
        yield _Use("trajectory", f"the by= of {owner}", columns_of(marker.trajectory.by))
    for hazard in spec.hazards:
        owner = f"the hazard of {hazard.cause!r}"
        yield _Use("hazard", f"the covariates of {owner}", columns_of(hazard.covariates))
        if hazard.strata:
            yield _Use("strata", f"the strata of {owner}", [hazard.strata])
        for link in hazard.links:
            if isinstance(link, Association):
                yield _Use("association", f"a by= in {owner}", columns_of(link.by))
