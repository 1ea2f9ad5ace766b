"""What the time at risk can tell about a hazard's covariates and its baseline."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from pmjoint.components.baselines import Baseline, Piecewise
from pmjoint.data import some
from pmjoint.data.labels import quoted
from pmjoint.data.periods import ROUNDING
from pmjoint.data.rank import rank_problems
from pmjoint.design.cohort import Cohort
from pmjoint.design.hazards import HazardDesign
from pmjoint.errors import DataError

# A combination of covariates is absorbed if the baseline leaves less than this share of its variance.
_ABSORBED = 1e-9
# Enough times that no smooth basis can imitate a step on all of them.
_EVEN_TIMES = 200


class _Spells(NamedTuple):
    """The stretches (start, stop] of time at risk over which a subject's covariates are constant."""

    start: np.ndarray
    stop: np.ndarray
    stratum: np.ndarray
    covariates: np.ndarray  # (spell, term)

    def take(self, rows: np.ndarray) -> "_Spells":
        return _Spells(*(column[rows] for column in self))


def refuse_absorbed(hazard: HazardDesign, cohort: Cohort) -> None:
    """Raise DataError if some covariates do only what the baseline can do at no cost."""
    spells = _spells(hazard, cohort)
    problems = _collinear_with_strata(hazard, spells)
    if not problems and (terms := _absorbed(hazard, spells, _free_terms(hazard.spec.baseline))):
        problems = [
            f"{_what_is_absorbed(terms)}, so the two cannot be told apart. For an effect that "
            "changes at a cut, make the group and the period 0/1 columns and leave out the period's "
            'own term: "treated + treated:late". Or choose a baseline without that cut or term.'
        ]
    if problems:
        raise DataError(*(f"In the hazard of {hazard.spec.cause!r}: {text}" for text in problems))


def baseline_warnings(hazard: HazardDesign, cohort: Cohort) -> Iterator[str]:
    """A message for each part of the model that only the baseline's prior decides."""
    baseline, cause, spells = hazard.spec.baseline, hazard.spec.cause, _spells(hazard, cohort)
    if isinstance(baseline, Piecewise) and (empty := _empty_pieces(hazard, spells)):
        yield (
            f"Nobody is at risk in the piece {some(map(repr, empty))} of the baseline of {cause!r}, so "
            "the prior decides the rate of that empty piece. Follow-up runs from "
            f"{spells.start.min():g} to {spells.stop.max():g}: consider other cuts."
        )
    if baseline.penalty() is not None and (
        terms := _absorbed(hazard, spells, np.eye(baseline.size()))
    ):
        yield (
            f"In the hazard of {cause!r}: {_what_is_absorbed(terms)}, so only the smoothing prior "
            "tells the two apart."
        )


def _what_is_absorbed(terms: list[str]) -> str:
    subject = f"Term {terms[0]!r}" if len(terms) == 1 else f"A combination of {quoted(terms, 8)}"
    return f"{subject} is the same for everyone at risk at each time, and the baseline absorbs it"


def _spells(hazard: HazardDesign, cohort: Cohort) -> _Spells:
    subject, covariates = cohort.distinct_rows(hazard.formula)
    row, episode = cohort.episodes.of(subject)
    start, stop = cohort.episodes.start[episode], cohort.episodes.stop[episode]
    if hazard.drifts:
        steps = cohort.steps[hazard.formula]
        since = np.where(steps.is_first(), -np.inf, steps.time)
        until = np.where(np.roll(steps.is_first(), -1), np.inf, np.roll(steps.time, -1))
        start, stop = np.maximum(start, since[row]), np.minimum(stop, until[row])
    spells = _Spells(start, stop, hazard.stratum(cohort)[subject[row]], covariates[row])
    is_at_risk = cohort.episodes.is_in(hazard.leaves)[episode]
    # A period that ends at entry overlaps the time at risk by a rounding error.
    return spells.take(is_at_risk & (stop > np.nextafter(start, np.inf)))


def _collinear_with_strata(hazard: HazardDesign, spells: _Spells) -> list[str]:
    if not hazard.labels:
        return []
    others = np.unique(spells.stratum)[1:]
    names = [f"stratum {code + 1} of {hazard.spec.strata}" for code in others]
    matrix = np.hstack([spells.stratum[:, None] == others, spells.covariates])
    problems = rank_problems(matrix, [*names, *hazard.labels])
    return [f"{text} Only the time at risk counts." for text in problems]


def _free_terms(baseline: Baseline) -> np.ndarray:
    """The combinations of the baseline's terms that no penalty holds back: (term, combination)."""
    penalty = baseline.penalty()
    return np.eye(baseline.size()) if penalty is None else linalg.null_space(penalty)


def _absorbed(hazard: HazardDesign, spells: _Spells, free: np.ndarray) -> list[str]:
    """The covariates in any combination that equals a baseline throughout the time at risk.

    The covariates are made orthonormal over that time. The squared length of a unit combination's
    projection on the baselines is then the share of its variance that they explain.
    """
    if not hazard.labels:
        return []
    duration = spells.stop - spells.start
    root = np.sqrt(duration)[:, None]
    centred = root * (spells.covariates - np.average(spells.covariates, axis=0, weights=duration))
    orthonormal, triangle = np.linalg.qr(centred / np.linalg.norm(centred, axis=0))
    spells = spells._replace(covariates=orthonormal / root)
    explained = sum(
        _explained(hazard.spec.baseline, free, spells.take(spells.stratum == code))
        for code in np.unique(spells.stratum)
    )
    shares, combinations = np.linalg.eigh(explained)
    weights = np.abs(np.linalg.solve(triangle, combinations[:, shares > 1 - _ABSORBED]))
    involved = (weights > 1e-4 * weights.max(axis=0)).any(axis=1)
    return [hazard.labels[term] for term in np.flatnonzero(involved)]


def _explained(baseline: Baseline, free: np.ndarray, spells: _Spells) -> np.ndarray:
    """The cross-products of the covariates' projections on one stratum's baseline: (term, term)."""
    even = np.linspace(spells.start.min(), spells.stop.max(), _EVEN_TIMES)
    edges = np.unique(np.r_[spells.start, spells.stop, baseline.breaks(), even])
    ones = np.ones((len(spells.start), 1))
    totals = _time_at_risk(spells, np.hstack([ones, spells.covariates]), edges)
    occupied = totals[:, 0] > 0
    time, totals = (edges[:-1] + np.diff(edges) / 2)[occupied], totals[occupied]

    basis = sparse.csr_array(baseline.basis(time))
    gram = free.T @ (basis.T @ basis.multiply(totals[:, :1])).toarray() @ free
    cross = free.T @ (basis.T @ totals[:, 1:])
    scale = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))[:, None]
    cross = cross / scale
    return cross.T @ linalg.pinvh(gram / scale / scale.T, rtol=1e-12) @ cross


def _time_at_risk(spells: _Spells, values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The integral of each column of ``values``, summed over the spells, between each two edges.

    The spells' own ends must be among the ``edges``.
    """
    jumps = np.zeros((len(edges), values.shape[1]))
    np.add.at(jumps, np.searchsorted(edges, spells.start), values)
    np.subtract.at(jumps, np.searchsorted(edges, spells.stop), values)
    return jumps.cumsum(axis=0)[:-1] * np.diff(edges)[:, None]


def _empty_pieces(hazard: HazardDesign, spells: _Spells) -> list[str]:
    cuts = hazard.spec.baseline.breaks()
    # As pieces close on the right, a spell that starts at a cut is not in the piece before it.
    first = np.searchsorted(cuts, spells.start * (1 + ROUNDING), "right")
    last = np.searchsorted(cuts, spells.stop, "left")
    jumps = np.zeros((max(len(hazard.strata), 1), len(cuts) + 2))
    np.add.at(jumps, (spells.stratum, np.minimum(first, last)), 1)
    np.subtract.at(jumps, (spells.stratum, last + 1), 1)
    counts = jumps.cumsum(axis=1)[:, :-1].ravel()
    return [hazard.baseline_labels[piece] for piece in np.flatnonzero(counts == 0)]
