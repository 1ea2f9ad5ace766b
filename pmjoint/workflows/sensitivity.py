"""Refit a model under other priors, and see what moves (Pham et al. 2020)."""

import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import pandas as pd
import xarray as xr
from pymc.util import RandomState

from pmjoint.arguments import choose, require_count
from pmjoint.components.priors import Component, key_name
from pmjoint.data import JointData
from pmjoint.errors import SpecError
from pmjoint.posterior.summary import summary
from pmjoint.spec import JointSpec
from pmjoint.workflows.running import diagnostics, fit_quietly, run_all, seeded, warn_unconverged

MAX_ALTERNATIVES = 1_000
REFERENCE = "reference"
# Keys that describe the same quantity: a new prior for one displaces the others.
_RIVALS = [
    {"rate", "log_rate", "level", "smoothing", "baseline"},
    {"sigma", "variance"},
    {"sd", "variance"},
    {"smoothing", "smoothing_variance"},
]


class Sensitivity(NamedTuple):
    """``table`` has a row for each prior and parameter; ``fits`` and ``failed`` are by prior."""

    table: pd.DataFrame
    fits: dict[str, xr.DataTree]
    failed: dict[str, str]


def prior_grid(
    options: Mapping[str, Sequence[Any] | Mapping[str, Any]],
) -> dict[str, dict[str, Any]]:
    """Every combination of priors, named, for ``prior_sensitivity``.

    ``options`` maps each target, such as ``"death.rate"``, to a list of priors or a dict of named ones.
    """
    axes = [
        [
            (target, name, prior)
            for name, prior in (p if isinstance(p, Mapping) else {str(x): x for x in p}).items()
        ]
        for target, p in options.items()
    ]
    cells = list(itertools.islice(itertools.product(*axes), MAX_ALTERNATIVES + 1))
    require_count("The number of combinations", len(cells), 1, MAX_ALTERNATIVES)
    return {
        "; ".join(f"{t}: {name}" for t, name, _ in cell): {t: prior for t, _, prior in cell}
        for cell in cells
    }


def prior_sensitivity(
    spec: JointSpec,
    data: JointData,
    alternatives: Mapping[str, Mapping[str, Any] | JointSpec],
    *,
    prob: float = 0.95,
    executor: Executor | None = None,
    cores: int | None = None,
    random_seed: RandomState = None,
    progressbar: bool = True,
    **sample_kwargs: Any,
) -> Sensitivity:
    """Fit ``spec``, as ``"reference"``, and each named alternative.

    An alternative is a whole spec, or a dict of priors by target. A target is a marker, a cause or
    ``effects``, then a dot and one of its prior names: ``"death.association"``, ``"death.rate"``,
    ``"log_bili.coef[year]"``, ``"effects.sd"``.

    In the table, ``shift`` is the change in the mean from the reference, in the reference's
    posterior SDs, and ``shift_se`` its Monte Carlo error. Alternatives that differ only in their
    numbers share one compiled model.
    """
    if not isinstance(alternatives, Mapping) or REFERENCE in alternatives:
        raise SpecError(
            f"alternatives must be a dict of named sets of priors, none called {REFERENCE!r}."
        )
    require_count("The number of alternatives", len(alternatives), 1, MAX_ALTERNATIVES)
    specs = {REFERENCE: spec} | {
        name: with_priors(spec, given) for name, given in alternatives.items()
    }
    options = {"log_likelihood": False} | sample_kwargs
    jobs: Any = {name: (tried, data, options) for name, tried in specs.items()}
    fits, failed = run_all(
        fit_quietly, seeded(jobs, random_seed), executor, progressbar, cores=cores
    )
    warn_unconverged({name: diagnostics(fit)["converged"] for name, fit in fits.items()})
    tables = {
        name: summary(fit, prob=prob)[["mean", "sd", "lower", "upper", "ess_bulk", "r_hat"]]
        for name, fit in fits.items()
    }
    for name, table in tables.items():
        reference = tables.get(REFERENCE, table[:0]).reindex(table.index)
        variance = sum(t["sd"] ** 2 / t["ess_bulk"] for t in (table, reference)) * (
            name != REFERENCE
        )
        table.insert(4, "shift", (table["mean"] - reference["mean"]) / reference["sd"])
        table.insert(5, "shift_se", variance**0.5 / reference["sd"])
        tables[name] = table.assign(
            **{k: diagnostics(fits[name])[k] for k in ("divergences", "converged")}
        )
    return Sensitivity(pd.concat(tables, names=["prior"]).reset_index(), fits, failed)


def with_priors(spec: JointSpec, priors: Mapping[str, Any] | JointSpec) -> JointSpec:
    if isinstance(priors, JointSpec):
        return priors
    if not isinstance(priors, Mapping):
        raise SpecError(
            'Each alternative is a spec, or a dict such as {"death.association": Prior(...)}.'
        )
    names = [marker.name for marker in spec.markers]
    owners = [*names, *spec.causes, "effects"]
    changes: dict[str, dict[str, Any]] = {}
    for target, prior in priors.items():
        owner = max((o for o in owners if str(target).startswith(f"{o}.")), key=len, default=target)
        choose("start of a target, before its dot,", owner, [o for o in owners if o != target])
        if owners.count(owner) > 1:
            raise SpecError(f"{owner!r} names two parts of this model: give a whole spec instead.")
        changes.setdefault(owner, {})[target[len(owner) + 1 :]] = prior
    for owner, new in changes.items():
        if owner == "effects":
            spec = spec.replace(covariance=_updated(spec.covariance, new))
        elif owner in names:
            marker = _updated(spec.markers[names.index(owner)], new)
            parts = {
                name: _updated(getattr(marker, name), new, keep=False)
                for name in ("trajectory", "family")
            }
            spec = spec.with_marker(owner, priors=marker.priors, **parts)
        else:
            hazard = _updated(spec.hazards[spec.cause_index(owner)], new)
            links = [
                link.replace(
                    priors=_without(
                        link.priors, {"coef", "star"} if "association" in new else set()
                    )
                )
                for link in hazard.links
            ]
            spec = spec.with_hazard(
                owner,
                priors=hazard.priors,
                baseline=_updated(hazard.baseline, new, keep=False),
                association=links,
            )
    return spec


def _without(priors: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {key: prior for key, prior in priors.items() if key_name(key) not in names}


def _updated(component: Component, new: dict[str, Any], keep: bool = True) -> Any:
    """Drop the priors that ``new`` displaces, and if ``keep`` add ``new``."""
    whole = {key for key in new if key == key_name(key)}
    displaced = whole.union(*(rivals for rivals in _RIVALS if rivals & whole))
    # The level and the smoothing are two halves of one prior, and do not displace each other.
    displaced -= {"level", "smoothing"} - whole if whole & {"level", "smoothing"} else set()
    return component.replace(priors=_without(component.priors, displaced) | (new if keep else {}))


def masking_sensitivity(
    spec: JointSpec,
    data: JointData,
    cause: Any,
    odds: Sequence[float] = (0.25, 0.5, 2, 4),
    **options: Any,
) -> Sensitivity:
    """Refit with events of ``cause`` at other relative odds of being masked than the rest.

    The data say next to nothing about those odds, so the question is how far they must be from 1
    to change a conclusion. The result is that of ``prior_sensitivity``, which takes the
    ``options``, with an ``odds`` column; the reference has odds of 1.
    """
    cause = spec.causes[spec.cause_index(cause)]
    values = {REFERENCE: 1.0} | {f"odds {o}": o for o in odds if o != 1}
    specs = {
        name: spec.replace(masking={**spec.masking, cause: value}) for name, value in values.items()
    }
    result = prior_sensitivity(specs.pop(REFERENCE), data, specs, **options)
    result.table.insert(1, "odds", result.table["prior"].map(values))
    result.table.attrs["cause"] = cause
    return result
