"""The risks to be scored, from a fit or from anyone's table, matched to the outcomes by id."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from pymc.util import RandomState

from pmjoint.accuracy.window import Window
from pmjoint.data import JointData, position_of, some
from pmjoint.errors import DataError, SpecError
from pmjoint.posterior.fit import Fit
from pmjoint.prediction.ids import keys_of, refuse_row_numbers
from pmjoint.prediction.patients import predict_incidence
from pmjoint.prediction.terms import GivenTerms

type Source = xr.DataTree | pd.Series
DRAWS = 400  # the Monte Carlo error of a mean risk is then a twentieth of its posterior SD
_STEPS = 20  # of a fit's risks from landmark to horizon


class Risks(NamedTuple):
    """``values`` maps a cause's position in ``window.causes`` to its risks (subject, time)."""

    window: Window
    times: np.ndarray
    values: dict[int, np.ndarray]


def read_risks(
    source: Any,
    data: JointData,
    landmark: float,
    horizon: float,
    cause: Any,
    periods: pd.DataFrame | None,
    terms: GivenTerms,
    random_seed: RandomState,
    over_time: bool = False,
) -> Risks:
    if not isinstance(data, JointData):
        raise SpecError(f"data must be a JointData with the outcomes, not {type(data).__name__}.")
    is_fit = isinstance(source, xr.DataTree)
    if not is_fit and not isinstance(source, pd.DataFrame if over_time else pd.Series):
        kind = "DataFrame of risks with a column for each time" if over_time else "Series of risks"
        raise SpecError(
            f"Give a fit, or a pandas {kind}, indexed by id. This is a {type(source).__name__}."
        )
    for keyword, value in {"periods": periods, **terms._asdict()}.items():
        if value is not None and not is_fit:
            raise SpecError(f"{keyword}= goes with a fit: these risks are already computed.")
    causes = Fit(source).design.spec.causes if is_fit else data.causes
    window = Window(data, causes, landmark, horizon)
    if cause is None and not is_fit and len(causes) != 1:
        raise SpecError(f"Say which cause these are the risks of, with cause=: {some(causes, 20)}.")
    chosen = list(range(len(causes))) if cause is None else [position_of("cause", cause, causes)]
    for k in chosen:
        window.require_known(k)
    if is_fit:
        times = window.aligned(np.linspace(landmark, horizon, 1 + (_STEPS if over_time else 1))[1:])
        risks = _predicted(source, data, window, times, periods, terms, random_seed)
        return Risks(window, times, {k: risks[:, k] for k in chosen})
    refuse_row_numbers("The risks", source.index, data.ids)
    table = _between(source, window) if over_time else source.to_frame(window.horizon)
    return Risks(window, table.columns.to_numpy(float), {chosen[0]: _joined(table, window.ids)})


def _predicted(
    idata: xr.DataTree,
    data: JointData,
    window: Window,
    times: np.ndarray,
    periods: pd.DataFrame | None,
    terms: GivenTerms,
    random_seed: RandomState,
) -> np.ndarray:
    """Posterior mean risks in the window's order: (subject, cause, time)."""
    risks = predict_incidence(
        idata,
        data.subset(window.rows),
        landmark=window.landmark,
        times=times,
        periods=periods,
        marker_terms=terms.marker_terms,
        hazard_terms=terms.hazard_terms,
        draws=DRAWS,
        average=True,
        random_seed=random_seed,
    )
    return risks.sel(subject=window.ids).transpose("subject", "cause", "time").to_numpy()


def _between(table: pd.DataFrame, window: Window) -> pd.DataFrame:
    times = np.asarray(pd.to_numeric(table.columns, errors="coerce"), float)
    times = window.aligned(times)
    inside = (times > window.landmark) & (times <= window.horizon)
    if np.isnan(times).any() or len(set(times)) < len(times) or window.horizon not in times:
        raise SpecError(
            "The columns of the risks must be distinct times that include the horizon, "
            f"{window.horizon:.12g}. They are {some(table.columns)}."
        )
    return table.set_axis(times, axis=1).loc[:, inside].sort_index(axis=1)


def _joined(table: pd.DataFrame, ids: np.ndarray) -> np.ndarray:
    keys = keys_of(table.index)
    if keys.has_duplicates:
        raise DataError(f"Id {some(table.index[keys.duplicated()])} has more than one risk.")
    rows = keys.get_indexer(keys_of(ids.tolist()))
    if (rows < 0).any():
        raise DataError(
            f"Id {some(np.sort(ids[rows < 0]))} is at risk at the landmark and has no risk. Give "
            "everyone at risk one, or score fewer subjects with data.subset(...)."
        )
    values = table.iloc[rows].apply(pd.to_numeric, errors="coerce").to_numpy(float, na_value=np.nan)
    if (bad := ~((values >= 0) & (values <= 1)).all(axis=1)).any():
        raise DataError(
            f"The risk of id {some(np.sort(ids[bad]))} is blank or outside 0 to 1. Give the "
            "probability of the cause by the horizon, for someone event-free at the landmark."
        )
    return values
