"""Prior sensitivity without refitting, by power scaling (Kallioinen et al. 2024)."""

import warnings

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_stats import psense

from pmjoint import parallel
from pmjoint.arguments import choose
from pmjoint.components.base import from_record
from pmjoint.model.graphs import PYTHON
from pmjoint.posterior.fit import Fit
from pmjoint.posterior.scores import GROUPS, MIN_DRAWS, add_log_likelihood
from pmjoint.posterior.summary import labelled_draws

_THRESHOLD = 0.05
_DRAWS = 2_000
_MOST_NUMBERS = 100_000_000  # subjects × draws of the joint score: 0.8 GB
ADDED_PRIORS, ADDED_LIKELIHOODS = "log_prior_added", "log_likelihood_added"
"""The groups in which ``sample`` keeps the log densities of what the user added to a model."""


def log_priors(fit: Fit) -> xr.Dataset:
    """The log density of the priors as stated, by variable. As is usual for power scaling, it
    leaves out the densities of random effects and of terms whose scale is itself estimated."""
    totals: dict[str, np.ndarray] = {}
    kinds: dict[tuple, list] = {}
    for group, record, raw, index, centre, step, power in fit.record["priors"]:
        if raw in fit.idata["constant_data"]:  # held at a value since the record was made
            continue
        prior, values = from_record(record), (centre + step * fit.element(raw, index)) ** power
        kinds.setdefault((prior.distribution, *prior.parameters), []).append((group, prior, values))
    for (distribution, *keys), rows in kinds.items():
        parameters = {key: [prior.parameters[key] for _, prior, _ in rows] for key in keys}
        density = pm.logp(
            getattr(pm, distribution).dist(**parameters), np.stack([r[2] for r in rows], axis=-1)
        )
        for (group, *_), logp in zip(
            rows, np.moveaxis(density.eval(mode=PYTHON), -1, 0), strict=True
        ):
            totals[group] = totals.get(group, 0) + logp
    coords = fit.coords(np.arange(fit.shape[1]))
    ours = xr.Dataset({name: (list(coords), values) for name, values in totals.items()}, coords)
    return _with_added(ours, fit, ADDED_PRIORS)


def _with_added(densities: xr.Dataset, fit: Fit, group: str) -> xr.Dataset:
    if group not in fit.idata.children:
        return densities
    return densities.merge(fit.idata[group].to_dataset(), join="left")


def power_scaling(
    idata: xr.DataTree, priors: list[str] | None = None, *, cores: int | None = None
) -> pd.DataFrame:
    """How much each parameter moves when the priors, or the likelihood, are raised to a power near 1.

    ``prior`` and ``likelihood`` are ArviZ's ``psense`` values. Above 0.05 in both, prior and data
    conflict; in the prior alone, the data say little. ``priors`` limits the scaling to some
    variables' priors, such as ``["death_association"]``. In a fit made by ``sample``, your own
    variables and each ``pm.Potential`` count as priors, and your own observed variables as data.

    ``likelihood`` uses the fit's joint score. Without one it scores 2,000 draws, and above 50,000
    subjects fewer, down to 400.
    """
    fit = Fit(idata)
    log_prior = log_priors(fit)
    for name in priors or ():
        choose("variable with a prior", name, list(log_prior))
    if GROUPS["joint"] not in idata.children:
        n_scored = min(max(_MOST_NUMBERS // len(fit.cohort), MIN_DRAWS), _DRAWS)
        with parallel.using(cores):
            idata = add_log_likelihood(idata, "joint", draws=n_scored)
    # Skipping blanks, of which there are none, would copy the whole group.
    joint = idata[GROUPS["joint"]].to_dataset().sum("subject", skipna=False)
    total = _with_added(joint, fit, ADDED_LIKELIHOODS)
    draws = {label: values for label, values in labelled_draws(fit).items() if np.ptp(values) > 0}
    values = xr.DataArray(
        list(draws.values()),
        {"parameter": list(draws), **log_prior.coords},
        ["parameter", "chain", "draw"],
    )
    posterior = values.transpose("chain", "draw", ...).to_dataset(name="value")
    columns = {}
    for kind, group in (
        ("prior", log_prior[priors or list(map(str, log_prior))]),
        ("likelihood", total),
    ):
        tree = xr.DataTree.from_dict(
            {"posterior": posterior.sel(draw=group["draw"]), f"log_{kind}": group}
        )
        is_flat = not np.ptp(sum(array.to_numpy() for array in group.values()))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "DataTree.ds", FutureWarning)  # from inside ArviZ
            columns[kind] = 0.0 if is_flat else psense(tree, group=kind)["value"].to_series()
    table = pd.DataFrame(columns)
    moved = table > _THRESHOLD
    table["diagnosis"] = np.select(
        [moved["prior"] & moved["likelihood"], moved["prior"]],
        ["prior-data conflict", "weak likelihood"],
        "",
    )
    return table
