"""``az.loo``'s result, computed for blocks of subjects side by side."""

from dataclasses import replace

import arviz_stats
import numpy as np
import xarray as xr
from arviz_stats.utils import ELPDData

from pmjoint import parallel
from pmjoint.posterior.pareto import log_sum_exp, smoothed_weights

KEYWORDS = {"pointwise", "var_name", "reff"}
"""Those of ``az.loo`` that ``leave_one_out`` takes."""
_NUMBERS_AT_ONCE = 400_000


def leave_one_out(
    tree: xr.DataTree,
    pointwise: bool | None = None,
    var_name: str | None = None,
    reff: float | None = None,
) -> ELPDData:
    """``tree`` has one log-likelihood (chain, draw, subject), and the posterior at those draws."""
    (group,) = tree["log_likelihood"].data_vars.values()
    values = group.to_numpy().reshape(-1, group.sizes["subject"])
    n_draws, n_subjects = values.shape
    efficiency = _efficiency(tree) if reff is None else reff
    weights = np.empty((n_subjects, n_draws))
    shapes, left_out, fitted = np.empty((3, n_subjects))
    step = max(_NUMBERS_AT_ONCE // n_draws, 1)

    def fill(first: int) -> None:
        rows = slice(first, first + step)
        block = np.ascontiguousarray(values[:, rows].T)
        weights[rows], shapes[rows] = smoothed_weights(block, efficiency)
        left_out[rows] = log_sum_exp(weights[rows] + block)
        fitted[rows] = log_sum_exp(block) - np.log(n_draws)

    parallel.each(fill, range(0, n_subjects, step), "Leaving each subject out")
    by_subject = group.transpose("subject", "chain", "draw")
    log_weights = by_subject.copy(data=weights.reshape(by_subject.shape))
    labelled = by_subject.isel(chain=0, draw=0, drop=True)
    pareto_k, elpd_i = labelled.copy(data=shapes), labelled.copy(data=left_out)

    # ArviZ makes the result, with its warnings, from the few subjects who decide those.
    worst = np.nan_to_num(shapes, nan=-np.inf).argmax()
    few = {"subject": np.unique([0, n_subjects - 1, worst])}
    result = arviz_stats.loo(
        xr.DataTree.from_dict({"log_likelihood": group.isel(few).to_dataset()}),
        pointwise=pointwise,
        var_name=var_name,
        reff=efficiency,
        log_weights=log_weights.isel(few),
        pareto_k=pareto_k.isel(few),
    )
    elpd, se, p_loo, _ = elpd_i.azstats.loo_summary(labelled.copy(data=fitted - left_out))
    result = replace(
        result, elpd=elpd, se=se, p=p_loo, n_data_points=n_subjects, log_weights=log_weights
    )
    return result if result.elpd_i is None else replace(result, elpd_i=elpd_i, pareto_k=pareto_k)


def _efficiency(tree: xr.DataTree) -> float:
    """The mean effective sample size for each draw. ArviZ takes a single chain's to be one."""
    posterior = tree["posterior"].to_dataset()
    if posterior.sizes["chain"] == 1:
        return 1.0
    sizes = arviz_stats.ess(posterior, method="mean")
    mean = np.concatenate([size.to_numpy().ravel() for size in sizes.values()]).mean()
    return float(mean / (posterior.sizes["chain"] * posterior.sizes["draw"]))
