"""Arrays of draws as tables."""

import pandas as pd
import xarray as xr

from pmjoint.arguments import require_kind, require_probability


def tidy(array: xr.DataArray, prob: float = 0.95) -> pd.DataFrame:
    """One row for each cell of a prediction, with its ``mean`` and an equal-tailed interval.

    An array made with ``average=True`` has no draws, and so no interval.
    """
    require_kind("array", array, xr.DataArray, "predict_incidence(...)")
    require_probability(prob)
    dims = [dim for dim in ("chain", "draw") if dim in array.dims]
    columns = {"mean": array.mean(dims, skipna=False)}
    if dims:
        bounds = array.quantile([(1 - prob) / 2, (1 + prob) / 2], dims, skipna=False).drop_vars(
            "quantile"
        )
        columns |= {"lower": bounds[0], "upper": bounds[1]}
    cells = columns["mean"]
    table = (
        xr.Dataset(columns)
        .expand_dims([] if cells.dims else "row")
        .to_dataframe(cells.dims or ["row"])
    )
    return table.reset_index(drop=not cells.dims)[
        [*cells.dims, *(c for c in cells.coords if c not in cells.dims), *columns]
    ]
