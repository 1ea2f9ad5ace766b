"""Choose each cause's number of pieces by survival-only DIC (Sheikh et al. 2021, table 7)."""

import itertools
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import pandas as pd
from pymc.util import RandomState

from pmjoint.arguments import require_count
from pmjoint.components.baselines import Piecewise
from pmjoint.data import JointData
from pmjoint.errors import SpecError
from pmjoint.posterior.criteria import dic
from pmjoint.posterior.fit import Fit
from pmjoint.posterior.scores import add_log_likelihood
from pmjoint.spec import JointSpec
from pmjoint.workflows.running import diagnostics, fit_quietly, run_all, seeded, warn_unconverged

MAX_GRID = 1_000


class PieceSelection(NamedTuple):
    """``table`` has a row for each combination, best first, and ``spec`` has the best one."""

    table: pd.DataFrame
    spec: JointSpec
    failed: dict[Any, str]


def select_pieces(
    spec: JointSpec,
    data: JointData,
    pieces: Sequence[int] | Mapping[Any, Sequence[int]],
    *,
    executor: Executor | None = None,
    cores: int | None = None,
    random_seed: RandomState = None,
    progressbar: bool = True,
    **sample_kwargs: Any,
) -> PieceSelection:
    """Fit the survival-only model for every combination of ``pieces``, and rank them by DIC.

    ``pieces`` lists the counts to try for every ``Piecewise`` cause, or is a dict of lists by
    cause. Unknown causes tie the hazards together, so each combination is one fit. Differences in
    DIC below 2 or so are within Monte Carlo error.
    """
    if not isinstance(pieces, Mapping):
        pieces = {h.cause: pieces for h in spec.hazards if isinstance(h.baseline, Piecewise)}
    grid = {spec.causes[spec.cause_index(cause)]: list(counts) for cause, counts in pieces.items()}
    if not grid or not all(
        isinstance(spec.hazards[spec.cause_index(c)].baseline, Piecewise) for c in grid
    ):
        raise SpecError("select_pieces is for causes whose baseline is Piecewise.")
    require_count("The number of combinations", math.prod(map(len, grid.values())), 1, MAX_GRID)
    specs = {}
    for counts in itertools.product(*grid.values()):
        specs[counts] = spec
        for cause, n in zip(grid, counts, strict=True):
            baseline = spec.hazards[spec.cause_index(cause)].baseline.replace(n=n, cuts=None)
            specs[counts] = specs[counts].with_hazard(cause, baseline=baseline)
    jobs: Any = {
        counts: (tried.survival_only(), data, sample_kwargs) for counts, tried in specs.items()
    }
    results = run_all(_score, seeded(jobs, random_seed), executor, progressbar, cores=cores)
    warn_unconverged({counts: row["converged"] for counts, row in results.finished.items()})
    index = pd.MultiIndex.from_tuples(list(results.finished), names=list(grid))
    table = pd.DataFrame(list(results.finished.values()), index).sort_values("dic", kind="stable")
    table.insert(1, "above_best", table["dic"] - table["dic"].iloc[0])
    return PieceSelection(table, specs[table.index[0]], results.failed)


def _score(seed: int, spec: JointSpec, data: JointData, options: dict[str, Any]) -> dict[str, Any]:
    idata = fit_quietly(seed, spec, data, options | {"log_likelihood": False})
    fit = Fit(idata)
    # DIC's Monte Carlo error decides close calls, so use every draw that memory allows.
    draws = max(400, 50_000_000 // len(fit.cohort))
    scored = dic(add_log_likelihood(idata, "conditional", draws=draws, random_seed=seed))
    used = tuple(hazard.baseline.size() for hazard in fit.design.spec.hazards)
    return {"dic": scored["dic"], "p_d": scored["p_d"], "pieces_used": used, **diagnostics(idata)}
