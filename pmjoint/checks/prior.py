"""Draws from a model's priors, in the shape of a fit, so that the checks can take either."""

import numpy as np
import pymc as pm
import xarray as xr

from pmjoint.design.record import RECORD
from pmjoint.design.reporting import free_entries
from pmjoint.errors import SpecError
from pmjoint.model.built import Inventory
from pmjoint.model.graphs import PYTHON, double_precision
from pmjoint.posterior.fit import Fit
from pmjoint.sampling.assembly import labelled_posterior, with_data


def fit_or_prior(source: xr.DataTree | pm.Model, draws: int, rng: np.random.Generator) -> Fit:
    if not (isinstance(source, pm.Model) and RECORD in source.named_vars):
        return Fit(source)
    inventory = Inventory(source)
    inventory.check()
    read = inventory.read
    try:
        with double_precision():
            drawn = pm.draw(list(read.values()), draws, random_seed=rng, mode=PYTHON)
    except NotImplementedError:
        raise SpecError(
            "A flat prior cannot be drawn from. Give the model proper priors."
        ) from None
    values = dict(zip(read, drawn, strict=True))
    if "effect_chol" in values:
        values["effect_chol"] = values["effect_chol"][
            :, *free_entries(inventory.design, "effect_chol")
        ]
    posterior = labelled_posterior(inventory, values, (1, draws)).assign_attrs(is_prior=1)
    return Fit(with_data(xr.DataTree.from_dict({"posterior": posterior}), inventory))
