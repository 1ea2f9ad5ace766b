"""Simulation studies, summarised as Morris, White and Crowther (2019) advise."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pymc.util import RandomState, get_random_generator

from pmjoint import parallel
from pmjoint.arguments import choose, require_count, require_probability
from pmjoint.errors import SpecError
from pmjoint.integration.planning import Method
from pmjoint.posterior.scores import GROUPS, Score
from pmjoint.simulation.tables import Simulation
from pmjoint.spec import JointSpec
from pmjoint.workflows.claims import claim
from pmjoint.workflows.replicates import Analysis, Protocol, fit_replicate
from pmjoint.workflows.running import run_all, warn_unconverged
from pmjoint.workflows.store import Store

MAX_REPLICATES = 100_000


class Study(NamedTuple):
    """What ``simulation_study`` returns."""

    table: pd.DataFrame
    """By model and parameter. It has ``truth``, ``mean``, then ``bias``, ``empirical_sd``,
    ``posterior_sd`` and ``coverage``, each with its Monte Carlo error, and the counts of fits."""
    estimates: pd.DataFrame
    """By model, replicate and parameter. ``rank`` is the share of draws below the truth."""
    fits: pd.DataFrame
    """The diagnostics, the criteria and the seconds taken, by model and replicate."""
    failed: dict[tuple[str, int], str]
    """The error of each (model, replicate) that gave no fit."""


def simulation_study(
    scenario: Callable[..., Simulation],
    models: Analysis | Mapping[str, Analysis],
    replicates: int,
    *,
    path: str | os.PathLike | None = None,
    scores: Score | Sequence[Score] = ("sequential", "conditional"),
    prob: float = 0.95,
    effects: Method = "auto",
    executor: Executor | None = None,
    cores: int | None = None,
    random_seed: RandomState = None,
    progressbar: bool = True,
    **sample_kwargs: Any,
) -> Study:
    """Draw many data sets, fit each model to each, and measure bias and coverage.

    Parameters are matched to the truth by their labels in ``summary``, with baselines at covariates
    of zero. Fits that miss the convergence checks stay in the table, and are counted there.

    Parameters
    ----------
    scenario
        A ``Scenario``, or any function that takes ``random_seed=`` and returns a ``Simulation``.
    models
        A spec, or a dict of them by name. In place of a spec, a function may take the ``Simulation``
        and return a model, so as to change the data first or to add PyMC terms.
    replicates
        The number of data sets. Every model sees the same ones.
    path
        A file that takes each fit's results as soon as it ends. The same call then resumes, or
        extends the study to more replicates or models. Failed fits are tried again.
    scores
        The log-likelihoods whose WAIC to report, with the paper's penalty. ``"conditional"`` brings
        DIC too. ``()`` skips the criteria, which is about twice as fast.
    prob
        The probability of the highest-density intervals whose coverage is measured.
    effects
        As in ``build_model``, for the models that are specs. A function builds its own.
    executor
        Runs the fits side by side. Results do not depend on it.
    cores
        For each fit and all that goes with it: by default all, or one on an executor.
    **sample_kwargs
        Passed to ``sample``.
    """
    models = dict(models) if isinstance(models, Mapping) else {"model": models}
    if not callable(scenario):
        raise SpecError(
            "scenario must be like Scenario(spec, 500, truth, visits=..., censoring=...)."
        )
    if not models or not all(
        isinstance(name, str) and (isinstance(model, JointSpec) or callable(model))
        for name, model in models.items()
    ):
        raise SpecError('models must be a spec, or a dict of them such as {"joint": spec}.')
    require_count("replicates", replicates, 1, MAX_REPLICATES)
    require_probability(prob)
    wanted = sorted({scores} if isinstance(scores, str) else set(scores))
    for score in wanted:
        choose("score", score, GROUPS)

    seed = int(get_random_generator(random_seed).integers(2**63))
    with closing(Store(path)) as store:
        if random_seed is None and "seed" in store:
            seed = store["seed"]
        protocol = Protocol(scenario, seed, list(wanted), prob, effects, sample_kwargs)
        if path is not None:
            with parallel.using(cores, progressbar):
                claim(store, protocol, models)
        jobs = {
            (name, replicate): (protocol, model, replicate)
            for replicate in range(1, replicates + 1)
            for name, model in models.items()
        }
        finished, failed = run_all(fit_replicate, jobs, executor, progressbar, store, cores)

    order = {name: j for j, name in enumerate(models)}
    keys, names = sorted(finished, key=lambda key: order[key[0]]), ["model", "replicate"]
    index = pd.MultiIndex.from_tuples(keys, names=names)
    fits = pd.DataFrame([finished[key]["fit"] for key in keys], index)
    tables = [pd.DataFrame(finished[key]["estimates"]).set_index("parameter") for key in keys]
    estimates = pd.concat(tables, keys=keys, names=names)
    warn_unconverged({f"{name} {number}": ok for (name, number), ok in fits["converged"].items()})
    return Study(performance(estimates, fits, failed), estimates, fits, failed)


def performance(estimates: pd.DataFrame, fits: pd.DataFrame, failed: Mapping) -> pd.DataFrame:
    truth = estimates["truth"]
    # A spline's term has a truth only in the replicates whose knots are the true ones.
    usual = truth.groupby(["model", "parameter"]).transform("mean").fillna(0)
    rows = estimates.assign(
        error=estimates["mean"] - truth,
        # Where the truth varies between replicates, its own spread is not the estimate's.
        centred=estimates["mean"] - truth.fillna(usual),
        covered=truth.between(estimates["lower"], estimates["upper"]).where(truth.notna()),
        unconverged=~fits["converged"].reindex(estimates.index.droplevel("parameter")).to_numpy(),
    ).astype({"covered": float})
    by = rows.groupby(["model", "parameter"], sort=False)
    n, spread, coverage = by.size(), by["centred"].std(), by["covered"].mean()
    table = pd.DataFrame({
        "truth": by["truth"].mean(), "mean": by["mean"].mean(),
        "bias": by["error"].mean(), "bias_mcse": by["error"].sem(),
        "empirical_sd": spread, "empirical_sd_mcse": spread / np.sqrt(2 * (n - 1)),
        "posterior_sd": by["sd"].mean(), "posterior_sd_mcse": by["sd"].sem(),
        "coverage": coverage,
        "coverage_mcse": np.sqrt(coverage * (1 - coverage) / by["covered"].count()),
        "fits": n, "unconverged": by["unconverged"].sum(),
    })  # fmt: skip
    failures = [name for name, _ in failed]
    return table.assign(failed=[failures.count(name) for name, _ in table.index])
