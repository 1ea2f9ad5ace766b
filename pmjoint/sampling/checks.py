"""Say in plain words when the draws cannot be trusted. nutpie checks nothing by itself."""

import numpy as np
import pandas as pd
import xarray as xr

from pmjoint.data import some
from pmjoint.numerics.planning import MAX_BIAS
from pmjoint.posterior.fit import Fit
from pmjoint.posterior.summary import convergence

MAX_RHAT = 1.01
MIN_ESS = 400

_ADVICE = {
    "_baseline": "use fewer pieces, or smooth them with Piecewise(smooth=True)",
    "_association": "the marker may say too little about each subject: simplify the association",
    "effect_": "use fewer random effects (random=) or Diagonal()",
    "_coef": "look for nearly collinear covariates or levels with no events",
    "_smoothing": "give the smoothing a tighter prior",
}


def diagnose(idata: xr.DataTree, partial: bool) -> None:
    """Record the worst R-hat and ESS and the divergences in the posterior's attributes.

    ``problems`` there says what is wrong, and is empty if nothing is.
    """
    table = convergence(idata)
    divergences = int(idata["sample_stats"]["diverging"].sum())
    attrs = idata["posterior"].attrs
    attrs.update(effects=Fit(idata).record["effects"], partial=int(partial))
    attrs.update(
        max_r_hat=table["r_hat"].max(),
        min_ess_bulk=table["ess_bulk"].min(),
        divergences=divergences,
    )
    problems = []
    if partial:
        problems.append("Sampling was interrupted, so this fit is partial.")
    if idata["posterior"].sizes["chain"] < 2:
        problems.append("One chain cannot show whether the sampler has converged.")
    apart = table["r_hat"][table["r_hat"] > MAX_RHAT].sort_values(ascending=False)
    if len(apart):
        problems.append(
            f"The chains disagree about {some(apart.index)}: R-hat is up to {apart.max():.3f}, and "
            f"should be at most {MAX_RHAT}."
        )
    few = table["ess_bulk"][~(table["ess_bulk"] >= MIN_ESS)].sort_values()
    if len(few):
        problems.append(
            f"The draws of {some(few.index)} are worth as few as {np.nan_to_num(few.min()):.0f} "
            f"independent ones, and intervals need {MIN_ESS}."
        )
    if len(apart) or len(few):
        problems.append(f"Raise draws= and tune=.{_advice(pd.Index([*few.index, *apart.index]))}")
    if divergences:
        problems.append(
            f"{divergences} transitions diverged, so part of the posterior may be missed. Try "
            "target_accept=0.99, then tighter priors or a simpler model."
        )
    if not (bias := attrs.get("quadrature_bias", 0)) <= MAX_BIAS:
        problems.append(
            f"Quadrature error may move an estimate by up to {bias:.2g} posterior SDs, even with more "
            'nodes. Build the model with effects="sampled", and check that custom components list '
            "their breaks."
        )
    attrs["problems"] = " ".join(problems)


def _advice(labels: pd.Index) -> str:
    name = labels[0].partition("[")[0]
    found = [advice for part, advice in _ADVICE.items() if part in name]
    return f" If that does not help {name}, {found[-1]}." if found else ""
