"""DIC and WAIC of the survival part (Sheikh et al. 2021, equations 4.3 to 4.8), and comparisons."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import arviz_stats
import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.utils import ELPDData

from pmjoint import parallel
from pmjoint.arguments import choose
from pmjoint.data import label_key, some
from pmjoint.errors import FitError, SpecError
from pmjoint.posterior.fit import Fit
from pmjoint.posterior.leave_one_out import KEYWORDS, leave_one_out
from pmjoint.posterior.scores import GROUPS, Score

Penalty = Literal["paper", "variance"]
_BLOCK = 2_000  # subjects at a time, so that no copy of a large group is made


def _group(idata: xr.DataTree, score: str) -> xr.DataArray:
    choose("score", score, GROUPS)
    name, ids = GROUPS[score], Fit(idata).cohort.ids
    if name not in idata.children or idata[name].attrs.get("score") != score:
        raise FitError(
            f"This fit has no {score} log-likelihood. Use add_log_likelihood(fit, {score!r})."
        )
    array = idata[name]["joint" if score == "joint" else "survival"]
    if not np.array_equal(array["subject"], ids):
        raise FitError(f"The subjects of the group {name!r} have been reordered or cut.")
    return array.transpose("chain", "draw", "subject")


def _pointwise_waic(idata: xr.DataTree, score: str, penalty: str) -> tuple[np.ndarray, np.ndarray]:
    """Each subject's log predictive density and penalty."""
    choose("penalty", penalty, ["paper", "variance"])
    array = _group(idata, score).to_numpy()
    draws, parts = array.reshape(-1, array.shape[-1]), []
    for start in range(0, draws.shape[1], _BLOCK):
        block = draws[:, start : start + _BLOCK]
        top = block.max(axis=0)
        lppd = top + np.log(np.exp(block - top).mean(axis=0))
        parts.append(
            [
                lppd,
                2 * (lppd - block.mean(axis=0))
                if penalty == "paper"
                else block.var(axis=0, ddof=1),
            ]
        )
    lppd, effective = np.concatenate(parts, axis=1)
    return lppd, effective


def _se_of_sum(terms: np.ndarray) -> float:
    return float(np.sqrt(len(terms)) * terms.std(ddof=1))


def waic(
    idata: xr.DataTree, *, score: Score = "conditional", penalty: Penalty = "paper"
) -> pd.Series:
    """WAIC on the deviance scale, lower being better, with ``se``, ``lppd`` and ``p_waic``.

    The paper's penalty is 2(log E L − E log L); ``"variance"`` is the variance of log L.
    """
    lppd, effective = _pointwise_waic(idata, score, penalty)
    terms = -2 * (lppd - effective)
    return pd.Series(
        {
            "waic": terms.sum(),
            "se": _se_of_sum(terms),
            "lppd": lppd.sum(),
            "p_waic": effective.sum(),
        }
    )


def dic(idata: xr.DataTree) -> pd.Series:
    """DIC of the survival part, lower being better, with its effective parameter count ``p_d``.

    ``deviance`` plugs in the posterior means of the reference subject's baseline rates and of each
    subject's linear predictor.
    """
    mean = -2 * float(_group(idata, "conditional").to_numpy().sum(axis=-1).mean())
    plug_in = -2 * float(idata["log_likelihood_plug_in"]["survival"].sum())
    return pd.Series(
        {
            "dic": 2 * mean - plug_in,
            "p_d": mean - plug_in,
            "deviance": plug_in,
            "mean_deviance": mean,
        }
    )


def delta_dic(joint: xr.DataTree, null: xr.DataTree) -> pd.Series:
    """The null model's DIC minus the joint model's: positive when the markers help."""
    require_same_outcomes({"joint": joint, "null": null})
    a, b = dic(joint), dic(null)
    return pd.Series({
        "delta": b["dic"] - a["dic"], "dic_joint": a["dic"], "dic_null": b["dic"],
        "p_joint": a["p_d"], "p_null": b["p_d"],
    })  # fmt: skip


def delta_waic(
    joint: xr.DataTree, null: xr.DataTree, *, penalty: Penalty = "paper"
) -> pd.DataFrame:
    """The null model's WAIC minus the joint model's, with a standard error paired by subject.

    The ``conditional`` row is the paper's. Its effects have seen each subject's outcome, so it is
    optimistic. The ``sequential`` row scores real predictions from the visits so far.
    """
    require_same_outcomes({"joint": joint, "null": null})
    rows = {}
    for score in "conditional", "sequential":
        (lppd, p), (null_lppd, null_p) = (
            _pointwise_waic(fit, score, penalty) for fit in (joint, null)
        )
        a, b = -2 * (lppd - p), -2 * (null_lppd - null_p)
        rows[score] = {
            "delta": (b - a).sum(), "se": _se_of_sum(b - a), "waic_joint": a.sum(),
            "waic_null": b.sum(), "p_joint": p.sum(), "p_null": null_p.sum(),
        }  # fmt: skip
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("score")


def loo(
    idata: xr.DataTree,
    *,
    score: Literal["sequential", "joint"] = "sequential",
    cores: int | None = None,
    **kwargs: Any,
) -> ELPDData:
    """``az.loo`` of either score, with the relative efficiency of the draws that were scored.

    ``az.loo`` itself divides the whole posterior's effective sample size by the group's draws. For
    a thinned group that overstates the efficiency, so Pareto's k is fitted to too short a tail and
    raises false alarms. Other keywords go to ``az.loo``.
    """
    choose("score for loo", score, ["sequential", "joint"])
    compute = leave_one_out if kwargs.keys() <= KEYWORDS else arviz_stats.loo
    with parallel.using(cores):
        return compute(_scored_draws(idata, score), **kwargs)


def _scored_draws(idata: xr.DataTree, score: str) -> xr.DataTree:
    """A score as the ``log_likelihood`` group, beside the posterior at those draws only."""
    group, posterior = _group(idata, score), idata["posterior"].to_dataset()
    scored = {dim: np.isin(posterior[dim], group[dim]) for dim in ("chain", "draw")}
    if any(kept.sum() != group.sizes[dim] for dim, kept in scored.items()):
        raise FitError(
            f"The {score} log-likelihood has draws that the posterior lacks. Use "
            f"add_log_likelihood(fit, {score!r}) again."
        )
    return xr.DataTree.from_dict(
        {"posterior": posterior.isel(scored), "log_likelihood": group.to_dataset()}
    )


def compare(
    fits: Mapping[str, xr.DataTree],
    *,
    score: Literal["sequential", "joint"] = "sequential",
    cores: int | None = None,
    **kwargs: Any,
) -> pd.DataFrame:
    """``az.compare``, after checking that the fits score the same subjects and outcomes.

    ``"sequential"`` compares predictions of the outcome, between any markers or none. ``"joint"``
    compares whole models of the same measurements. Each fit is scored as by ``loo``. Other keywords
    go to ``az.compare``.
    """
    choose("score for compare", score, ["sequential", "joint"])
    if not isinstance(fits, Mapping) or len(fits) < 2:
        raise SpecError(
            'compare takes a dict of two or more fits, such as {"joint": a, "null": b}.'
        )
    require_same_outcomes(fits, markers=score == "joint")

    def scored(fit: xr.DataTree) -> ELPDData:
        result = loo(fit, score=score, cores=cores, pointwise=True, var_name=kwargs.get("var_name"))
        # ArviZ would copy the weights, which are as large as the group, and never read them.
        return replace(result, log_weights=None)  # type: ignore[call-arg]

    results = {name: scored(fit) for name, fit in fits.items()}
    return arviz_stats.compare(results, **{"round_to": "none"} | kwargs)


def require_same_outcomes(fits: Mapping[str, xr.DataTree], markers: bool = False) -> None:
    (first_name, first), *others = ((name, Fit(idata)) for name, idata in fits.items())
    for name, other in others:
        if problem := _difference(first, other, markers):
            raise FitError(f"The fits {first_name!r} and {name!r} cannot be compared: {problem}.")


def _difference(first: Fit, second: Fit, markers: bool) -> str:
    a, b = first.cohort, second.cohort
    if not np.array_equal(a.ids, b.ids):
        return (
            f"only one has the subjects {some(np.setxor1d(a.ids.astype(str), b.ids.astype(str)))}"
        )
    if bool(first.design.spec.masking) != bool(second.design.spec.masking):
        return "only one scores which causes were masked. Give the other masking odds of 1"
    units = {fit.design.layout.time_unit for fit in (first, second)} - {None}
    if len(units) > 1:
        return f"their times are in {' and '.join(sorted(map(str, units)))}"
    causes = [[label_key(cause) for cause in fit.design.spec.causes] for fit in (first, second)]
    if sorted(causes[0]) != sorted(causes[1]):
        return "their causes are " + ", and ".join(
            some(f.design.spec.causes) for f in (first, second)
        )
    moved = ~(np.isclose(a.exit, b.exit, 1e-9, 0) & np.isclose(a.entry, b.entry, 1e-9, 0))
    if moved.any():
        return f"the follow-up of id {some(a.ids[moved])} differs, perhaps in its unit"
    changed = (a.possible[:, np.argsort(causes[0])] != b.possible[:, np.argsort(causes[1])]).any(
        axis=1
    )
    if changed.any():
        return f"the outcome of id {some(a.ids[changed])} differs"
    tables = [
        sorted(np.column_stack(visits).tobytes() for visits in c.visits) for c in (a, b) if markers
    ]
    return (
        "the joint score needs the same measurements in both"
        if markers and tables[0] != tables[1]
        else ""
    )
