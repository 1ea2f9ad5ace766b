"""Labelled arrays of draws, and the checks on what is asked of them."""

import math
from typing import Any

import numpy as np
import xarray as xr

from pmjoint.errors import SpecError

MAX_OUTPUT = 250_000_000
"""The most numbers in one result: 2 GB."""


def as_times(times: Any) -> np.ndarray:
    try:
        kind = np.asarray(times).dtype.kind
        values = np.atleast_1d(np.asarray(times, float))
    except (TypeError, ValueError):
        kind, values = "", np.empty(0)
    if kind in "mM" or values.ndim != 1 or not len(values) or not np.isfinite(values).all():
        raise SpecError("times must be one or more finite numbers, in the fit's unit of time.")
    return values


def empty_draws(coords: dict[str, Any], advice: str) -> xr.DataArray:
    shape = [len(labels) for labels in coords.values()]
    if math.prod(shape) > MAX_OUTPUT:
        sizes = " × ".join(f"{len(labels):,} {dim}s" for dim, labels in coords.items())
        raise SpecError(f"{sizes} is more than the limit of {MAX_OUTPUT:,} numbers. {advice}")
    return xr.DataArray(np.empty(shape), coords, list(coords))
