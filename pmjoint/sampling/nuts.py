"""Run nutpie in a whitened space, and assemble the DataTree that ``pm.sample`` would."""

import time
from typing import Any

import numpy as np
import nutpie
import pymc as pm
import xarray as xr
from nutpie.compiled_pyfunc import from_pyfunc
from pymc.backends.arviz import patch_nutpie_idata

from pmjoint.build.model import EFFECTS, likelihood_input
from pmjoint.errors import FitError
from pmjoint.posterior.fit import Fit
from pmjoint.sampling.density import evaluate_variables
from pmjoint.sampling.space import Space


def run_nuts(space: Space, draws: int, **options: Any) -> tuple[np.ndarray, xr.Dataset, float]:
    """Whitened draws (chain, draw, dimension) without the effects, their statistics, and seconds."""
    kept = space.n_kept
    compiled = from_pyfunc(
        len(space.start),
        lambda: space.log_density,
        lambda *seeds: lambda z: {"z": z[:kept]},
        [np.dtype(float)],
        [(kept,)],
        ["z"],
        make_initial_point_fn=space.initial_point,
    )
    started = time.perf_counter()
    try:
        trace = nutpie.sample(compiled, draws=draws, save_warmup=False, **options)
    except RuntimeError as error:
        raise FitError(
            f"The sampler could not run: {str(error).splitlines()[0]} Check any priors or terms that "
            "you added, or pass initvals=."
        ) from None
    seconds = time.perf_counter() - started
    if "z" not in trace.get("posterior", ()) or not trace.posterior.sizes["draw"]:
        raise KeyboardInterrupt  # nutpie swallows it, and there is nothing to return yet
    z, stats = trace.posterior["z"].to_numpy(), trace.sample_stats.to_dataset()
    # After an interrupt chains differ in length. Keep the rectangle with the most draws.
    lengths = np.isfinite(z).all(axis=2).sum(axis=1)
    length = max(lengths, key=lambda length: length * (lengths >= length).sum())
    chains = np.flatnonzero(lengths >= length)
    stats = stats.isel(chain=chains, draw=slice(length)).assign_coords(chain=np.arange(len(chains)))
    # Text statistics hold None, which netCDF cannot.
    stats = stats.drop_vars([name for name, values in stats.items() if values.dtype == object])
    return z[chains, :length], stats, seconds


def assemble(
    model: pm.Model, space: Space, z: np.ndarray, stats: xr.Dataset, seconds: float
) -> xr.DataTree:
    variables = [v for v in [*model.deterministics, *model.free_RVs] if v.name != EFFECTS]
    *values, used = evaluate_variables(
        model, [*variables, likelihood_input(model)], space.values(z.reshape(-1, z.shape[-1]))
    )
    posterior = xr.Dataset(coords={dim: stats[dim] for dim in ("chain", "draw")})
    for name, array in zip([variable.name for variable in variables], values, strict=True):
        dims = model.named_vars_to_dims.get(name) or [None] * (array.ndim - 1)
        dims = [dim or f"{name}_dim_{j}" for j, dim in enumerate(dims)]
        posterior[name] = (
            ("chain", "draw", *dims),
            array.reshape(*z.shape[:2], *array.shape[1:]).copy(),
        )
        for dim, size in zip(dims, array.shape[1:], strict=True):
            posterior.coords[dim] = np.array(model.coords.get(dim) or range(size))
    posterior.attrs["sample_dims"] = ["chain", "draw"]
    idata = xr.DataTree.from_dict({"posterior": posterior, "sample_stats": stats})
    patch_nutpie_idata(idata, model, sampling_time=seconds)
    if not np.allclose(
        Fit(idata).parameters.reshape(used.shape),
        used,
        rtol=1e-6,
        atol=1e-6 * used.std(axis=0) + 1e-9,
    ):
        raise FitError(
            "The model's named parameters are not the ones that its likelihood uses, as happens after "
            "pm.do. To hold a parameter at a value, give it a narrow prior."
        )
    return idata
