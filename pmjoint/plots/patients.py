"""One patient's history beside their predicted risks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from pymc.util import RandomState

from pmjoint.data import Histories, label_key, some
from pmjoint.data.rounding import snapped
from pmjoint.design.reading import coded_visits
from pmjoint.errors import SpecError
from pmjoint.plots import style
from pmjoint.posterior.fit import Fit
from pmjoint.prediction.patients import predict_incidence, predict_marker
from pmjoint.prediction.terms import TermValues
from pmjoint.prediction.tidy import tidy

_POINTS = 50


def prediction(
    idata: xr.DataTree,
    visits: Any,
    subjects: Any = None,
    *,
    landmark: float,
    horizon: float,
    id: Any = None,
    marker: str | None = None,
    periods: pd.DataFrame | None = None,
    marker_terms: TermValues = None,
    hazard_terms: TermValues = None,
    prob: float = 0.95,
    random_seed: RandomState = 0,
    axes: Any = None,
) -> np.ndarray:
    """A marker's measurements and curve up to the landmark, and each cause's risk from then to the
    horizon, on two axes.

    ``visits``, ``subjects``, ``periods``, ``marker_terms`` and ``hazard_terms`` are as for
    ``pj.predict_incidence``. If they hold several patients, ``id`` says which.
    """
    return prediction_updates(
        idata, visits, subjects, landmarks=[landmark], horizon=horizon, id=id, marker=marker,
        periods=periods, marker_terms=marker_terms, hazard_terms=hazard_terms, prob=prob,
        random_seed=random_seed, axes=axes,
    )[0]  # fmt: skip


def prediction_updates(
    idata: xr.DataTree,
    visits: Any,
    subjects: Any = None,
    *,
    landmarks: Sequence[float],
    horizon: float,
    id: Any = None,
    marker: str | None = None,
    periods: pd.DataFrame | None = None,
    marker_terms: TermValues = None,
    hazard_terms: TermValues = None,
    prob: float = 0.95,
    random_seed: RandomState = 0,
    axes: Any = None,
) -> np.ndarray:
    """A row of `prediction` for each landmark, on common scales. The axes are (landmark, 2)."""
    fit = Fit(idata)
    name, layout = fit.marker(marker).spec.name, fit.design.layout
    has_record = isinstance(visits, Histories)
    everyone = visits if has_record else Histories(visits, subjects, layout, periods)
    patient = _one(everyone, id)
    if not len(landmarks) or not max(landmarks) < horizon:
        raise SpecError("Every landmark must be before the horizon. Both count from time zero.")
    size = (3.6, 3.0 if len(landmarks) == 1 else 2.0)
    axes = style.panels(axes, len(landmarks), 2, size, sharex="col", sharey="col")
    _, time, value = coded_visits(patient, fit.marker(marker).spec)
    for (history, future), landmark in zip(axes, landmarks, strict=True):
        options: Any = {"landmark": landmark, "periods": periods, "random_seed": random_seed}
        options |= {"marker_terms": marker_terms, "hazard_terms": hazard_terms}
        seen = snapped(time, landmark, fit.design.span[1]) <= landmark
        first = snapped(time.min(initial=fit.design.span[0]), landmark, fit.design.span[1])
        past = np.unique(np.linspace(first, landmark, _POINTS))
        curve = predict_marker(idata, patient, times=past, marker=name, **options)
        _history(history, tidy(curve, prob), time[seen], value[seen])
        history.set_ylabel(style.plain(name))
        ahead = np.linspace(landmark, horizon, _POINTS)
        risks = tidy(predict_incidence(idata, patient, times=ahead, **options), prob)
        for k, (cause, rows) in enumerate(risks.groupby("cause", sort=False)):
            style.band(future, rows["time"], rows, k, style.plain(cause))
        future.set_ylabel("Cumulative incidence")
        history.set_title(f"Visits up to {landmark:g}", loc="left", size="medium")
        future.set_title(f"Risk if event-free at {landmark:g}", loc="left", size="medium")
        for ax in history, future:
            ax.axvline(landmark, color=style.GREY, linewidth=0.8, linestyle=":")
    if len(past) == 1 == len(landmarks):
        history.set_xticks(past)
    top = min(max(ax.get_ylim()[1] for ax in axes[:, 1]), 1)
    for ax in axes[:, 1]:
        ax.set_ylim(0, top)
    for ax in axes[-1]:
        ax.set_xlabel(style.time_label(layout.time_unit))
    style.legend(axes[-1, 1], loc="upper left")
    return axes


def _history(ax: Axes, curve: Any, time: np.ndarray, value: np.ndarray) -> None:
    ax.fill_between(curve["time"], curve["lower"], curve["upper"], color="0.88", linewidth=0)
    ax.plot(curve["time"], curve["mean"], color=style.GREY)
    if len(curve) == 1:  # a landmark at the first visit
        ax.vlines(curve["time"], curve["lower"], curve["upper"], "0.88", linewidth=8, zorder=1)
    ax.plot(time, value, "ko", markersize=4)


def _one(patients: Histories, id: Any) -> Histories:
    if id is None and patients.n_subjects == 1:
        return patients
    chosen = np.array([label_key(known) == label_key(id) for known in patients.ids.tolist()])
    if not chosen.any():
        raise SpecError(f"id= must name one of these patients: {some(patients.ids)}.")
    return patients.subset(chosen)
