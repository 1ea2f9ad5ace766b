"""K-fold cross-validation by subject."""

from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pymc.util import RandomState, get_random_generator

from pmjoint import parallel
from pmjoint.accuracy.metrics import auc, brier
from pmjoint.accuracy.risks import DRAWS
from pmjoint.accuracy.window import Window
from pmjoint.arguments import require_count, require_probability
from pmjoint.data import JointData, label_key
from pmjoint.errors import SpecError
from pmjoint.prediction.patients import predict_incidence
from pmjoint.prediction.plans import read_plan
from pmjoint.spec import JointSpec
from pmjoint.workflows.running import diagnostics, fit_quietly, run_all, seeded, warn_unconverged


class CrossValidation(NamedTuple):
    """``scores`` has a row for each landmark, horizon and cause. ``risks`` has the held-out risks by
    landmark, horizon and id, with a column for each cause. ``folds`` has each id's fold, and
    ``diagnostics`` each finished fit's."""

    scores: pd.DataFrame
    risks: pd.DataFrame
    folds: pd.Series
    diagnostics: pd.DataFrame
    failed: dict[Any, str]


def cross_validate(
    spec: JointSpec,
    data: JointData,
    *,
    landmark: Any,
    horizon: Any,
    periods: pd.DataFrame | None = None,
    folds: int = 5,
    bootstrap: int = 1_000,
    prob: float = 0.95,
    executor: Executor | None = None,
    cores: int | None = None,
    random_seed: RandomState = None,
    progressbar: bool = True,
    **sample_kwargs: Any,
) -> CrossValidation:
    """The AUC and Brier score of risks from fits that never saw the subject.

    ``landmark`` and ``horizon`` are numbers, or lists that pair up; every pair uses the same fits.
    Folds are balanced by outcome, and depend only on the data and the seed. The held-out risks
    are pooled and scored once. If a fold fails, its subjects are left out, with a warning.
    ``periods`` is as for `auc`: only the held-out predictions read it.
    """
    require_count("folds", folds, 2, data.n_subjects)
    require_count("bootstrap", bootstrap, 0, 100_000)
    require_probability(prob)
    windows = _windows(spec, data, landmark, horizon)
    if periods is not None:  # a faulty table fails before any fit
        read_plan(periods, data.subset(np.any(list(windows.values()), axis=0)))
    rng = get_random_generator(random_seed)
    fold = np.empty(data.n_subjects, int)
    fold[np.lexsort((rng.random(len(fold)), data.outcome))] = 1 + np.arange(len(fold)) % folds
    jobs: Any = {
        k: (spec, data, fold == k, windows, periods, sample_kwargs) for k in range(1, folds + 1)
    }
    results = run_all(_held_out, seeded(jobs, rng), executor, progressbar, cores=cores)
    checks = {k: found for k, (_, found) in results.finished.items()}
    warn_unconverged({k: found["converged"] for k, found in checks.items()})

    scored, seed = data.subset(np.isin(fold, list(checks))), int(rng.integers(2**31))
    risks, scores = {}, {}
    for pair in windows:
        risks[pair] = pd.concat(t[pair] for t, _ in results.finished.values() if pair in t)
        for cause in spec.causes:
            if label_key(cause) in map(label_key, scored.causes):
                options = {
                    "cause": cause,
                    "bootstrap": bootstrap,
                    "prob": prob,
                    "random_seed": seed,
                }
                with parallel.using(cores, progressbar):
                    scores[*pair, cause] = _scores(risks[pair][cause], scored, pair, options)
    names = ["landmark", "horizon"]
    return CrossValidation(
        pd.concat(scores, names=[*names, "cause", None]).droplevel(-1),
        pd.concat(risks, names=[*names, data.layout.id]).sort_index(),
        pd.Series(fold, pd.Index(data.ids, name=data.layout.id), name="fold"),
        pd.DataFrame.from_dict(checks, orient="index").rename_axis("fold"),
        results.failed,
    )


def _windows(
    spec: JointSpec, data: JointData, landmark: Any, horizon: Any
) -> dict[Any, np.ndarray]:
    """Who is at risk for each pair of times. A pair that cannot be scored fails before any fit."""
    if np.size(landmark) != np.size(horizon) and 1 not in (np.size(landmark), np.size(horizon)):
        raise SpecError("Give one horizon for each landmark, or one of either for all.")
    at_risk = {}
    for pair in np.broadcast(landmark, horizon):
        window = Window(data, spec.causes, *pair)
        for cause in range(len(spec.causes)):
            window.require_known(cause)
        at_risk[window.landmark, window.horizon] = np.isin(data.ids, window.ids)
    if not at_risk:
        raise SpecError("Give at least one landmark and horizon.")
    return at_risk


def _held_out(
    seed: int,
    spec: JointSpec,
    data: JointData,
    held: np.ndarray,
    windows: dict[Any, np.ndarray],
    periods: pd.DataFrame | None,
    options: dict[str, Any],
) -> tuple[dict[Any, pd.DataFrame], dict[str, Any]]:
    idata = fit_quietly(seed, spec, data.subset(~held), options | {"log_likelihood": False})
    tables = {}
    for (landmark, horizon), at_risk in windows.items():
        if (new := held & at_risk).any():
            risks = predict_incidence(
                idata, data.subset(new), landmark=landmark, times=[horizon], average=True,
                periods=periods, draws=DRAWS, random_seed=seed,
            )  # fmt: skip
            tables[landmark, horizon] = risks.isel(time=0).transpose("subject", "cause").to_pandas()
    return tables, diagnostics(idata)


def _scores(risks: pd.Series, data: JointData, pair: Any, options: dict[str, Any]) -> pd.DataFrame:
    area, error = (
        f(risks, data, landmark=pair[0], horizon=pair[1], **options) for f in (auc, brier)
    )
    return pd.concat(
        [
            area[["auc", "lower", "upper"]].set_axis(["auc", "auc_lower", "auc_upper"], axis=1),
            error.rename(columns={name: f"brier_{name}" for name in ("lower", "upper", "null")}),
        ],
        axis=1,
    )
