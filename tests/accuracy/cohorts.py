"""Outcomes whose true risks are known without any of pmjoint's models."""

import numpy as np
import pandas as pd

import pmjoint as pj


def outcomes(time, cause, entry=None, unknown=None):
    """Ids count from 1, and "none" is censored."""
    table = pd.DataFrame({"time": np.asarray(time), "cause": np.asarray(cause), "entry": entry})
    return pj.JointData(
        None,
        table.assign(id=table.index + 1),
        id="id",
        event_time="time",
        cause="cause",
        censored="none",
        unknown=unknown,
        entry_time=None if entry is None else "entry",
    )


def simulated(n):
    """Three constant hazards. The risks are the true ones of cause "a", from time 1 to 5."""
    rng = np.random.default_rng(0)
    rates = np.exp(rng.normal(size=(n, 1)) * [1.2, 0.5, -0.5]) * [0.1, 0.08, 0.04]
    latent, limit = rng.exponential(1 / rates), rng.exponential(8, n)
    time, cause = latent.min(axis=1), np.array(["a", "b", "c"])[latent.argmin(axis=1)]
    table = pd.DataFrame({"true_time": time, "true_cause": cause, "time": np.minimum(time, limit)})
    table["cause"] = np.where(time <= limit, cause, "none")
    total = rates.sum(axis=1)
    return pd.Series(rates[:, 0] / total * -np.expm1(-4 * total), table.index.to_numpy() + 1), table
