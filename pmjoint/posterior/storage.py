"""Fits as netCDF files. Nothing is pickled, and opening a file runs none of its content."""

import os
from pathlib import Path

import xarray as xr

from pmjoint.design.record import FORMAT_VERSION, RECORD
from pmjoint.errors import FitError, SpecError, StorageError
from pmjoint.posterior.fit import Fit
from pmjoint.posterior.replacing import replacing
from pmjoint.posterior.summary import reported_names


def save(idata: xr.DataTree, path: str | os.PathLike, *, patient_data: bool = True) -> None:
    """Write a fit to a netCDF file. If that fails, any old file at ``path`` is left whole.

    A save that is killed leaves a hidden file beside ``path``, until the next save to that path.

    A fit holds every subject's id, covariates, visits and outcome. With ``patient_data=False`` the
    file keeps only the population parameters and the model's description: enough for ``summary``
    and for predictions about new patients.
    """
    fit, path = Fit(idata), Path(path).expanduser().resolve()
    tree = idata.copy()
    if not patient_data:
        # Only what is known to be safe is kept, since the user's own variables may be per patient.
        tree = xr.DataTree.from_dict({
            "posterior": _alone(fit.posterior, reported_names(fit, own_only=True)),
            "sample_stats": idata["sample_stats"].to_dataset() if "sample_stats" in idata else None,
            "constant_data": _alone(idata["constant_data"].to_dataset(), [RECORD]),
        })  # fmt: skip
    tree.attrs = {**tree.attrs, "pmjoint_format": FORMAT_VERSION}
    try:
        with replacing(path) as temporary:
            tree.to_netcdf(temporary, engine="h5netcdf")
    except (OSError, TypeError, ValueError) as error:
        raise StorageError(f"Could not save the fit to {path}: {error}") from error


def _alone(data: xr.Dataset, names: list[str]) -> xr.Dataset:
    """Those variables with no coordinate but their own."""
    return data[names].reset_coords(drop=True)


def load(path: str | os.PathLike) -> xr.DataTree:
    """Read a fit that ``save`` wrote. Classes of any custom components must be defined first."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise StorageError(f"There is no file {path}.")
    try:
        idata = xr.load_datatree(path, engine="h5netcdf", phony_dims="access")
        Fit(idata).parameters  # noqa: B018 (reads the record and checks the draws against it)
    except StorageError:
        raise
    except SpecError as error:
        raise StorageError(f"Cannot open {path}: {error}") from error
    except (
        OSError,
        FitError,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        RuntimeError,
    ) as error:
        raise StorageError(
            f"{path} is not a whole pmjoint fit: it is truncated, damaged or made by something else."
        ) from error
    return idata
