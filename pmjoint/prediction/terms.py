"""Values of the terms that a user added to a model: the fit's stored draws, or given by label.

A term's *column* is its position among the markers, then the causes.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pmjoint.arguments import choose, require_kind
from pmjoint.data import some
from pmjoint.design.cohort import Cohort
from pmjoint.design.model import Design
from pmjoint.errors import DataError, SpecError
from pmjoint.posterior.fit import Fit
from pmjoint.prediction.ids import keys_of, refuse_row_numbers, why_not_among

type TermValue = float | pd.Series | Mapping[Any, float] | xr.DataArray
type TermValues = Mapping[Any, TermValue] | None

_DRAW_DIMS = ("chain", "draw")
_EVERYONE = slice(None)
_NOUNS = {"chain": "chain", "draw": "draw", "subject": "id", "profile": "profile"}


class GivenTerms(NamedTuple):
    """The two keywords, as the user passed them."""

    marker_terms: TermValues
    hazard_terms: TermValues


class _Term(NamedTuple):
    """``values`` (chain, draw, subject), and where each wanted label is along each of its axes."""

    values: np.ndarray
    chains: np.ndarray
    draws: np.ndarray
    subjects: np.ndarray


class AddedTerms(NamedTuple):
    """Terms by column, for some subjects. Only the draws that are asked for are ever copied."""

    terms: dict[int, _Term]
    n_columns: int

    def at(self, chain: int, draw: int) -> np.ndarray | None:
        """The offsets in one draw, (subject, column), or None if there are no terms."""
        offsets = self._offsets(np.array([chain]), np.array([draw]), _EVERYONE)
        return None if offsets is None else offsets[0, 0]

    def draws(
        self, positions: np.ndarray, subjects: np.ndarray | slice = _EVERYONE
    ) -> np.ndarray | None:
        """The offsets that go with ``Fit.draws``: (chain × position, subject, column)."""
        offsets = self._offsets(_EVERYONE, positions, subjects)
        return None if offsets is None else offsets.reshape(-1, *offsets.shape[2:])

    def _offsets(
        self, chains: np.ndarray | slice, draws: np.ndarray, subjects: np.ndarray | slice
    ) -> np.ndarray | None:
        offsets = None
        for column, term in self.terms.items():
            cells = np.ix_(term.chains[chains], term.draws[draws], term.subjects[subjects])
            values = term.values[cells]
            if offsets is None:
                offsets = np.zeros((*values.shape, self.n_columns))
            offsets[..., column] = values
        return offsets


def subject_terms(fit: Fit, cohort: Cohort, given: GivenTerms, has_outcomes: bool) -> AddedTerms:
    """The given terms, and stored draws of the rest if these are the fit's own subjects.

    ``cohort`` must be whole, not yet cut at a landmark.
    """
    values = _by_column(fit.design, given)
    if missing := _not_given(fit, values):
        if reason := _why_not_stored(fit, cohort, missing, has_outcomes):
            raise _ask_for(fit.design, missing, "subject", reason)
        values |= {column: fit.posterior[_stored_name(fit.design, column)] for column in missing}
    return _aligned(fit.design, values, fit.coords(_all_draws(fit)) | {"subject": cohort.ids})


def profile_terms(fit: Fit, labels: np.ndarray, given: GivenTerms) -> AddedTerms:
    values = _by_column(fit.design, given)
    if missing := _not_given(fit, values):
        raise _ask_for(fit.design, missing, "profile", "a profile has no stored value")
    return _aligned(fit.design, values, fit.coords(_all_draws(fit)) | {"profile": labels})


def fixed_terms(design: Design, fit: Fit | None, ids: np.ndarray, given: GivenTerms) -> AddedTerms:
    """Terms for parameters that are not a posterior draw. With no fit, any terms may be given."""
    values = _by_column(design, given)
    if fit and (missing := _not_given(fit, values)):
        raise _ask_for(design, missing, "subject", "no stored draw goes with parameters=")
    return _aligned(design, values, {"subject": ids})


def _all_draws(fit: Fit) -> np.ndarray:
    return np.arange(fit.shape[1])


def _stored_name(design: Design, column: int) -> str:
    return f"{design.slugs[column]}_added"


def _keyword_and_key(design: Design, column: int) -> tuple[str, str]:
    markers = design.spec.markers
    if column < len(markers):
        return "marker_terms", markers[column].name
    return "hazard_terms", design.spec.causes[column - len(markers)]


def _name(design: Design, column: int) -> str:
    keyword, key = _keyword_and_key(design, column)
    return f"{keyword}[{key!r}]"


def _by_column(design: Design, given: GivenTerms) -> dict[int, TermValue]:
    for keyword, terms in given._asdict().items():
        if terms is not None:
            require_kind(keyword, terms, Mapping, "{name: 0.5}")
    markers, values = [marker.name for marker in design.spec.markers], {}
    for name, value in (given.marker_terms or {}).items():
        choose("marker", name, markers)
        values[markers.index(name)] = value
    for cause, value in (given.hazard_terms or {}).items():
        column = len(markers) + design.spec.cause_index(cause)
        if column in values:
            raise SpecError(f"hazard_terms has the cause {cause!r} twice. Give it once.")
        values[column] = value
    return values


def _not_given(fit: Fit, values: dict[int, TermValue]) -> list[int]:
    """The columns of the fit's terms that have no values. A term that it lacks is refused."""
    design, names = fit.design, fit.record["added_terms"]
    added = [j for j in range(len(design.slugs)) if _stored_name(design, j) in names]
    if strays := [column for column in values if column not in added]:
        known = ", ".join(_name(design, column) for column in added) or "none"
        raise SpecError(
            f"The model was fitted without {_name(design, strays[0])}, so leave it out. "
            f"Its added terms are: {known}."
        )
    return [column for column in added if column not in values]


def _why_not_stored(fit: Fit, cohort: Cohort, columns: list[int], has_outcomes: bool) -> str:
    if any(_stored_name(fit.design, column) not in fit.posterior for column in columns):
        return "the fit has no stored draws, as when it is saved with patient_data=False"
    if not has_outcomes:
        return "subjects that are not in a JointData count as new, whatever their ids"
    return "" if cohort is fit.cohort else why_not_among(cohort, fit.cohort)


def _ask_for(design: Design, columns: list[int], dim: str, reason: str) -> SpecError:
    names = " and ".join(_name(design, column) for column in columns)
    keyword, key = _keyword_and_key(design, columns[0])
    return SpecError(
        f"This needs values for the model's own {names}: {reason}. Pass each as in "
        f"{keyword}={{{key!r}: value}}, where value is {_forms(dim)}."
    )


def _forms(dim: str) -> str:
    return f"a number, a Series or dict by {_NOUNS[dim]}, or a DataArray by chain, draw and {dim}"


def _aligned(
    design: Design, values: dict[int, TermValue], wanted: dict[str, np.ndarray]
) -> AddedTerms:
    """``wanted`` has the labels of any chains and draws, and last those of subjects or profiles."""
    terms = {j: _term(_name(design, j), value, wanted) for j, value in values.items()}
    return AddedTerms(terms, len(design.slugs))


def _term(name: str, value: TermValue, wanted: dict[str, np.ndarray]) -> _Term:
    *_, member = wanted
    array = _as_array(name, value, member, wanted[member])
    if strays := [dim for dim in array.dims if dim not in wanted]:
        advice = f"It may have only {', '.join(wanted)}: rename it, or select from it."
        if strays[0] in _DRAW_DIMS:
            advice = "These parameters are not a posterior draw: select one value, or average."
        raise SpecError(f"{name} has the dimension {strays[0]!r}. {advice}")
    dims = (*_DRAW_DIMS, member)
    # With no posterior there is one chain of one draw.
    positions = [_positions(name, array, dim, wanted.get(dim, np.zeros(1))) for dim in dims]
    whole = array.variable.set_dims(dims).to_numpy()
    try:
        term = _Term(np.asarray(whole, float), *positions)
    except (TypeError, ValueError):
        raise DataError(f"{name} has values that are not numbers. Give numbers.") from None
    finite = np.isfinite(term.values)[term.chains].all(axis=0)[term.draws].all(axis=0)
    if (bad := ~finite[term.subjects]).any():
        raise DataError(
            f"{name} is blank or not finite for {_NOUNS[member]} {some(wanted[member][bad])}. "
            "Give a finite number for each, in every draw."
        )
    return term


def _as_array(name: str, value: TermValue, member: str, labels: np.ndarray) -> xr.DataArray:
    if isinstance(value, Real):
        return xr.DataArray(value)
    if isinstance(value, xr.DataArray):
        _refuse_counted_subjects(name, value, labels)
        if "draw" in value.dims and "chain" in value.coords and "chain" not in value.dims:
            return value.expand_dims("chain")  # one chain's draws do not go with another's
        return value
    if not isinstance(value, pd.Series | Mapping):
        raise SpecError(
            f"{name} must be {_forms(member)}. It is a {type(value).__name__}, which has no labels."
        )
    if member == "subject" and isinstance(value, pd.Series):
        refuse_row_numbers(f"The values of {name}", value.index, labels)
    numbers = np.fromiter((np.nan if v is pd.NA else v for _, v in value.items()), object)
    return xr.DataArray(numbers, {member: np.fromiter(value.keys(), object)}, member)


def _refuse_counted_subjects(name: str, array: xr.DataArray, ids: np.ndarray) -> None:
    """A DataArray that is made from a table's column takes its row numbers as labels."""
    index = array.indexes.get("subject")
    if isinstance(index, pd.RangeIndex) and 0 in index and 0 not in ids.tolist():
        raise DataError(
            f"The subjects of {name} count from 0, like row numbers. Label them with a list of "
            "their ids, as in .assign_coords(subject=subjects['id'].tolist())."
        )


def _positions(name: str, array: xr.DataArray, dim: str, labels: np.ndarray) -> np.ndarray:
    """Where each label is along a dimension. An array without it has one value for all."""
    if dim not in array.dims:
        return np.zeros(len(labels), int)
    noun = _NOUNS[dim]
    if dim not in array.indexes:
        raise SpecError(
            f"The dimension {dim!r} of {name} has no labels, so its order would be a guess. "
            f"Add them with .assign_coords({dim}=...)."
        )
    index = array.indexes[dim]
    keys = keys_of(index)
    if keys.has_duplicates:
        raise DataError(
            f"{name} has {noun} {some(index[keys.duplicated()])} more than once. Give it once."
        )
    positions = keys.get_indexer(keys_of(labels))
    if (positions < 0).any():
        advice = f"Give one for every {noun}."
        if dim in _DRAW_DIMS:
            advice = "Compute it from the whole of this fit's posterior."
        raise DataError(f"{name} has no value for {noun} {some(labels[positions < 0])}. {advice}")
    return positions
