"""AUC, ROC, Brier score and calibration of each cause's risk."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pymc.util import RandomState

from pmjoint import parallel
from pmjoint.accuracy.risks import Risks, Source, read_risks
from pmjoint.accuracy.unknown import membership
from pmjoint.accuracy.window import Weights, Window
from pmjoint.arguments import require_count
from pmjoint.data import JointData
from pmjoint.errors import DataWarning
from pmjoint.prediction.terms import GivenTerms, TermValues

_THRESHOLDS = 1_000


def auc(
    risks: Source,
    data: JointData,
    *,
    landmark: float,
    horizon: float,
    cause: Any = None,
    periods: pd.DataFrame | None = None,
    marker_terms: TermValues = None,
    hazard_terms: TermValues = None,
    bootstrap: int = 1_000,
    prob: float = 0.95,
    random_seed: RandomState = 0,
    cores: int | None = None,
) -> pd.DataFrame:
    """The chance that a subject who has the cause by the horizon had a higher risk than one who
    does not. Those with a competing event are among the latter.

    Parameters
    ----------
    risks
        A fit, or a Series indexed by id of each subject's probability of ``cause`` by the horizon.
    data
        The outcomes, and for a fit the visits. Those at risk at the landmark are scored.
    landmark, horizon
        Both count from time zero.
    cause
        For a fit, the default is every cause.
    periods
        For a fit, hazard covariates whose future was known at the landmark, such as a schedule.
        Without it they keep their values at the landmark: the data's later periods are never read.
    marker_terms, hazard_terms
        For a fit with terms of the user's own, their values, as for ``predict_incidence``. The data
        that were fitted need none.
    bootstrap, prob
        The number of replicates, or 0 for none, and the interval's coverage. Risks are held fixed.
    cores
        How many to work on: by default, all that the process may use. The result is the same.

    Returns
    -------
    DataFrame
        A row for each cause, with ``auc``, ``lower``, ``upper``, and the numbers ``at_risk``, of
        ``events`` known to be of that cause, and of events of ``unknown`` cause that may be.
    """
    terms = GivenTerms(marker_terms, hazard_terms)
    with parallel.using(cores):
        read = read_risks(risks, data, landmark, horizon, cause, periods, terms, random_seed)

        def row(k: int, risk: np.ndarray) -> dict[str, Any]:
            curve = _Curve(read.window, k, risk[:, 0])
            return _named("auc", read.window.estimate(curve.area, bootstrap, prob, random_seed))

        return _by_cause(read, row)


def roc(
    risks: Source,
    data: JointData,
    *,
    landmark: float,
    horizon: float,
    cause: Any = None,
    periods: pd.DataFrame | None = None,
    marker_terms: TermValues = None,
    hazard_terms: TermValues = None,
    bootstrap: int = 1_000,
    prob: float = 0.95,
    random_seed: RandomState = 0,
    cores: int | None = None,
) -> pd.DataFrame:
    """The ``sensitivity`` and ``specificity``, with intervals, of calling a risk at or above each
    ``threshold`` positive. Arguments are as for `auc`. At most 1,000 thresholds are listed."""
    terms = GivenTerms(marker_terms, hazard_terms)
    with parallel.using(cores):
        read = read_risks(risks, data, landmark, horizon, cause, periods, terms, random_seed)
        tables = []
        for k, risk in read.values.items():
            curve = _Curve(read.window, k, risk[:, 0])
            last = len(curve.thresholds) - 1
            shown = np.unique(np.linspace(0, last, _THRESHOLDS).round().astype(int))
            rates = partial(curve.rates, shown=shown)
            true, false = read.window.estimate(rates, bootstrap, prob, random_seed).swapaxes(0, 1)
            columns = {"cause": read.window.causes[k], "threshold": curve.thresholds[shown]}
            columns |= _named("sensitivity", true, "sensitivity_")
            columns |= _named("specificity", 1 - false[[0, 2, 1]], "specificity_")
            tables.append(pd.DataFrame(columns))
        return pd.concat(tables, ignore_index=True)


def brier(
    risks: Source,
    data: JointData,
    *,
    landmark: float,
    horizon: float,
    cause: Any = None,
    periods: pd.DataFrame | None = None,
    marker_terms: TermValues = None,
    hazard_terms: TermValues = None,
    bootstrap: int = 1_000,
    prob: float = 0.95,
    random_seed: RandomState = 0,
    cores: int | None = None,
) -> pd.DataFrame:
    """The mean squared error of the risks at the horizon. Arguments and counts are as for `auc`.

    ``null`` is the score of giving everyone the observed incidence, which a useful model beats.
    """
    terms = GivenTerms(marker_terms, hazard_terms)
    with parallel.using(cores):
        read = read_risks(risks, data, landmark, horizon, cause, periods, terms, random_seed)
        return _brier_table("brier", read, np.ones(1), bootstrap, prob, random_seed)


def integrated_brier(
    risks: xr.DataTree | pd.DataFrame,
    data: JointData,
    *,
    landmark: float,
    horizon: float,
    cause: Any = None,
    periods: pd.DataFrame | None = None,
    marker_terms: TermValues = None,
    hazard_terms: TermValues = None,
    bootstrap: int = 1_000,
    prob: float = 0.95,
    random_seed: RandomState = 0,
    cores: int | None = None,
) -> pd.DataFrame:
    """`brier` averaged over time from the landmark to the horizon, by the trapezoid rule.

    ``risks`` is a fit, which is scored at 20 even steps, or a DataFrame indexed by id with a column
    for each time.
    """
    terms = GivenTerms(marker_terms, hazard_terms)
    with parallel.using(cores):
        read = read_risks(
            risks, data, landmark, horizon, cause, periods, terms, random_seed, over_time=True
        )
        # The score is zero at the landmark itself, so that end needs no weight.
        gaps = np.diff(np.r_[landmark, read.times, horizon])
        shares = (gaps[:-1] + gaps[1:]) / (2 * (horizon - landmark))
        return _brier_table("integrated_brier", read, shares, bootstrap, prob, random_seed)


def calibration(
    risks: Source,
    data: JointData,
    *,
    landmark: float,
    horizon: float,
    cause: Any = None,
    periods: pd.DataFrame | None = None,
    marker_terms: TermValues = None,
    hazard_terms: TermValues = None,
    groups: int = 5,
    bootstrap: int = 1_000,
    prob: float = 0.95,
    random_seed: RandomState = 0,
    cores: int | None = None,
) -> pd.DataFrame:
    """The mean ``predicted`` risk and the ``observed`` incidence in equal ``groups`` by risk.

    Equal risks share a group, so there may be fewer. Other arguments are as for `auc`.
    """
    require_count("groups", groups, 1, 1_000)
    terms = GivenTerms(marker_terms, hazard_terms)
    with parallel.using(cores):
        read = read_risks(risks, data, landmark, horizon, cause, periods, terms, random_seed)
        tables = {
            read.window.causes[k]: _calibrated(
                read.window, k, risk[:, 0], groups, bootstrap, prob, random_seed
            )
            for k, risk in read.values.items()
        }
        return pd.concat(tables, names=["cause", "group"]).reset_index()


class _Curve:
    """One sort serves every replicate."""

    def __init__(self, window: Window, cause: int, risk: np.ndarray) -> None:
        self.window, self.case = window, window.cases[:, cause]
        levels, level = np.unique(-risk, return_inverse=True)
        self.thresholds = np.r_[np.inf, -levels]
        self.levels = membership(level + 1, len(self.thresholds))
        weighted = window.at(window.weights(np.ones((1, len(window)))), window.horizon)[0] > 0
        if not self.case.any() or self.case[weighted].all():
            warnings.warn(
                f"{'Every' if self.case.any() else 'No'} subject whose outcome is known has cause "
                f"{window.causes[cause]!r} from {window.landmark:g} to {window.horizon:g}, so its "
                "AUC and ROC curve are undefined. Choose another landmark or horizon.",
                DataWarning,
                stacklevel=2,
            )

    def rates(self, weights: Weights, shown: Any = slice(None)) -> np.ndarray:
        """(replicate, true or false positive rate, threshold)."""
        weight = self.window.at(weights, self.window.horizon)
        mass = np.stack([(weight * side) @ self.levels for side in (self.case, ~self.case)], axis=1)
        above = mass.cumsum(axis=-1)
        with np.errstate(invalid="ignore"):
            return above[..., shown] / above[..., -1:]

    def area(self, weights: Weights) -> np.ndarray:
        return np.trapezoid(*self.rates(weights).swapaxes(0, 1))


def _brier_table(
    name: str, read: Risks, shares: np.ndarray, bootstrap: int, prob: float, seed: RandomState
) -> pd.DataFrame:
    window = read.window

    def row(k: int, risk: np.ndarray) -> dict[str, Any]:
        def scores(weights: Weights) -> np.ndarray:
            total = np.zeros((len(weights.counts), 2))
            for time, share, column in zip(read.times, shares, risk.T, strict=True):
                weight, case = window.at(weights, time), window.cases[:, k] & (window.exit <= time)
                incidence = weight @ case
                total[:, 0] += share * (weight @ (case - column) ** 2)
                total[:, 1] += share * incidence * (1 - incidence)
            return total

        score, null = window.estimate(scores, bootstrap, prob, seed).T
        return _named(name, score) | {"null": null[0]}

    return _by_cause(read, row)


def _calibrated(
    window: Window,
    cause: int,
    risk: np.ndarray,
    groups: int,
    bootstrap: int,
    prob: float,
    seed: RandomState,
) -> pd.DataFrame:
    cuts = np.quantile(risk, np.arange(1, groups) / groups)
    used, group = np.unique(np.searchsorted(cuts, risk), return_inverse=True)
    members, case = membership(group, len(used)), window.cases[:, cause]

    def incidence(weights: Weights) -> np.ndarray:
        weight = window.at(weights, window.horizon)
        with np.errstate(invalid="ignore"):
            return ((weight * case) @ members) / (weight @ members)

    observed, lower, upper = window.estimate(incidence, bootstrap, prob, seed)
    if bootstrap:
        # With no cases, or only cases, every replicate agrees: use the exact binomial bound.
        known = window.at(window.weights(np.ones((1, len(window)))), window.horizon)[0] > 0
        bound = ((1 - prob) / 2) ** (1 / np.maximum(known @ members, 1))
        lower = np.where(observed == 1, bound, lower)
        upper = np.where(observed == 0, 1 - bound, upper)
    sizes = np.bincount(group)
    columns = {"predicted": risk @ members / sizes, **_named("observed", (observed, lower, upper))}
    columns |= {"at_risk": sizes, "events": np.bincount(group[case], minlength=len(used))}
    return pd.DataFrame(columns, index=1 + np.arange(len(used)))


def _named(name: str, estimate: Any, prefix: str = "") -> dict[str, Any]:
    return dict(zip((name, f"{prefix}lower", f"{prefix}upper"), estimate, strict=True))


def _by_cause(read: Risks, row: Callable[[int, np.ndarray], dict[str, Any]]) -> pd.DataFrame:
    window = read.window
    rows = {
        window.causes[k]: row(k, risk)
        | {
            "at_risk": len(window),
            "events": window.cases[:, k].sum(),
            "unknown": window.possible[window.unknown, k].sum(),
        }
        for k, risk in read.values.items()
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("cause")
