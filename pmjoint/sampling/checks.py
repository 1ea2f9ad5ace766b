"""Say in plain words when the draws cannot be trusted. nutpie checks nothing by itself."""

import numpy as np
import pandas as pd
import xarray as xr

from pmjoint.components.baselines import Piecewise
from pmjoint.data import some
from pmjoint.data.outliers import winsorised
from pmjoint.design.labels import labelled, original
from pmjoint.integration.planning import MAX_BIAS
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.units import whole
from pmjoint.posterior.fit import Fit
from pmjoint.posterior.summary import convergence, labelled_draws
from pmjoint.sampling.modes import may_swap

MAX_RHAT = 1.01
MIN_ESS = 400
_MOST_MASS_LEFT_OUT = 0.03
_NEAR_LIMIT = 0.75  # of the way to it, where the taper has taken an eighth off the prior's density
SWAPS = "So few causes are known that they can swap roles"
SWAP_ADVICE = "Merge some causes, or give priors that tell them apart."
_INTERRUPTED = "Sampling was interrupted, so this fit is partial."

_ADVICE = {
    "_association": "the marker may say too little about each subject: simplify the association",
    "effect_": "use fewer random effects (random=) or Diagonal()",
    "_coef": "look for nearly collinear covariates or levels with no events",
    "_smoothing": "give the smoothing a tighter prior",
}


def diagnose(
    idata: xr.DataTree, users_variables: list[str], partial: bool, has_searched: bool
) -> None:
    """Record the worst R-hat and ESS and the divergences in the posterior's attributes.

    ``problems`` there says what is wrong, and is empty if nothing is. ``has_searched`` is whether
    the sampler looked for modes in which the causes swap roles.
    """
    fit, attrs = Fit(idata), idata["posterior"].attrs
    table = convergence(_checked_draws(fit, users_variables))
    divergences = int(idata["sample_stats"]["diverging"].sum())
    attrs.setdefault("effects", fit.record["effects"])
    attrs.update(
        partial=int(partial),
        max_r_hat=table["r_hat"].max(),
        min_ess_bulk=table["ess_bulk"].min(),
        min_ess_tail=table["ess_tail"].min(),
        divergences=divergences,
        unbounded=", ".join(_unbounded(fit)),
    )
    problems = [_INTERRUPTED] if partial else []
    if idata["posterior"].sizes["chain"] < 2:
        problems.append("One chain cannot show whether the sampler has converged.")
    problems += _mixing_problems(fit, table)
    if divergences:
        problems.append(
            f"{divergences} transitions diverged, so part of the posterior may be missed. Try "
            "target_accept=0.99, then tighter priors or a simpler model." + _outlier_advice(fit)
        )
    if not (bias := attrs.get("quadrature_bias", 0)) <= MAX_BIAS:
        remedy = (
            'Build the model with effects="sampled", and check'
            if attrs["effects"] != "sampled"
            else "Check"
        )
        problems.append(
            f"Quadrature error may move an estimate by up to {bias:.2g} posterior SDs, even with more "
            f"nodes. {remedy} that custom components list their breaks."
        )
    if attrs.get("mass_left_out", 0) > _MOST_MASS_LEFT_OUT:
        problems.append(f"{SWAPS}, and the draws miss some of those ways. {SWAP_ADVICE}")
    elif not has_searched and _may_swap(fit):
        problems.append(
            f"{SWAPS}. pmjoint cannot look for that with terms of your own or with pm.sample's "
            f"keywords, so the draws may show only one way. {SWAP_ADVICE}"
        )
    attrs["problems"] = " ".join(problems)


def _unbounded(fit: Fit) -> list[str]:
    """The associations whose 95% interval runs on to where the default prior tapers off."""
    found = []
    for label, variable, index, limit in fit.record["limits"]:
        shares = np.tanh(fit.element(variable, index) / limit)
        if np.abs(np.quantile(shares, [0.025, 0.975])).max() > _NEAR_LIMIT:
            found.append(label)
    return found


def _may_swap(fit: Fit) -> bool:
    design, cohort = fit.design, fit.cohort
    likelihood = Likelihood(design, cohort, whole(design, cohort), fit.typical_offsets)
    return may_swap(likelihood, fit.orders, fit.parameters[0, -1])


def add_problem(idata: xr.DataTree, problem: str) -> xr.DataTree:
    attrs = idata["posterior"].attrs
    attrs["problems"] = f"{attrs['problems']} {problem}".strip()
    return idata


def note_interrupt(idata: xr.DataTree) -> xr.DataTree:
    attrs = idata["posterior"].attrs
    if not attrs["partial"]:
        attrs.update(partial=1, problems=f"{_INTERRUPTED} {attrs['problems']}".strip())
    return idata


def _checked_draws(fit: Fit, users_variables: list[str]) -> dict[str, np.ndarray]:
    """What ``summary`` reports, and every free variable of the user's, whatever its name or size."""
    draws = labelled_draws(fit)
    for name in users_variables:
        array = fit.posterior[name].transpose("chain", "draw", ...)
        terms = [array[dim].to_numpy() for dim in array.dims[2:]]
        draws |= labelled(fit.design, name, array.to_numpy(), terms)
    # A constant has no diagnostics. But if nothing moved, the sampler is stuck.
    moving = {name: values for name, values in draws.items() if np.ptp(values) > 0}
    return moving or draws


def _mixing_problems(fit: Fit, table: pd.DataFrame) -> list[str]:
    problems = []
    apart = table["r_hat"][table["r_hat"] > MAX_RHAT].sort_values(ascending=False)
    if len(apart):
        problems.append(
            f"The chains disagree about {some(apart.index)}: R-hat is up to {apart.max():.3f}, and "
            f"should be at most {MAX_RHAT}."
        )
    ess = table[["ess_bulk", "ess_tail"]].min(axis=1, skipna=False).fillna(0)
    few = ess[ess < MIN_ESS].sort_values()
    if len(few):
        problems.append(
            f"The draws of {some(few.index)} are worth as few as {few.min():.0f} "
            f"independent ones, and intervals need {MIN_ESS}."
        )
    if problems:
        problems.append(f"Raise draws= and tune=.{_advice(fit, [*few.index, *apart.index][0])}")
    return problems


def _outlier_advice(fit: Fit) -> str:
    """A wild covariate puts a wall in its coefficient's posterior."""
    wild = []
    for hazard in fit.design.hazards:
        rows = fit.cohort.distinct_rows(hazard.formula)[1]
        wild += np.array(hazard.labels)[(winsorised(rows) != rows).any(axis=0)].tolist()
    return f" First check the extreme values of {some(wild)}." if wild else ""


def _advice(fit: Fit, label: str) -> str:
    name = label.partition("[")[0]
    found = [advice for part, advice in _ADVICE.items() if part in name]
    for hazard in fit.design.hazards:
        if name == f"{original(fit.design, hazard.slug)}_baseline":
            baseline = hazard.spec.baseline
            found = ["try a simpler baseline, or give it a tighter prior"]
            if isinstance(baseline, Piecewise) and not baseline.smooth:
                found = ["use fewer pieces, or smooth them with Piecewise(smooth=True)"]
    return f" If that does not help {name}, {found[-1]}." if found else ""
