"""The prior of a baseline hazard, which refers to the reference subject."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import linalg

from pmjoint.components.baselines import Piecewise
from pmjoint.components.priors import Prior, key_name, normal, pick
from pmjoint.data import some
from pmjoint.data.outliers import winsorised
from pmjoint.data.rank import rank_problems
from pmjoint.design.cohort import Cohort
from pmjoint.design.hazards import HazardDesign
from pmjoint.design.model import Design
from pmjoint.errors import SpecError
from pmjoint.priors.blocks import (
    LEVEL_SD,
    WEAK,
    Block,
    Free,
    Scale,
    only_prior,
    over_follow_up,
    smooth_coordinates,
    smooth_free,
    smoothing_prior,
)
from pmjoint.priors.spreads import spreads_over_time


def baseline_block(design: Design, cause: int, cohort: Cohort) -> Block:
    hazard = design.hazards[cause]
    baseline = hazard.spec.baseline
    priors = {**baseline.priors, **hazard.spec.priors}
    episodes = cohort.episodes
    share = episodes.possible[:, cause] / np.maximum(episodes.possible.sum(axis=1), 1)
    crude = float(np.log(share.sum() / winsorised(_times_at_risk(hazard, cohort)).sum()))
    level = Free("level", only_prior(priors, "level", normal(crude, LEVEL_SD)), 1.0, crude)
    given = _given(hazard, priors)
    _refuse_unused(hazard, priors, given)
    events, follow_up = winsorised(episodes.stop[share > 0]), over_follow_up(hazard, cohort)
    if _is_local(hazard):
        free, mixing = _local(hazard, events, follow_up, level, priors, any(given))
    else:
        free, mixing = _parametric(hazard, events, follow_up, level, given)
    for j, item in enumerate(given):
        if item is not None:
            free[j] = replace(
                free[j], label=baseline.names()[j], prior=item[0], link=item[1], is_given=True
            )
            if baseline.links()[j] == "rate" != item[1]:
                free[j] = replace(free[j], label=f"log of {free[j].label}")

    strata = hazard.stratum(cohort)[episodes.subject]
    for stratum in range(max(len(hazard.strata), 1)):
        _refuse_flat(hazard, given, episodes.stop[(share == 1) & (strata == stratum)])
    if hazard.strata:
        free = [replace(f, label=f"{name}: {f.label}") for name in hazard.strata for f in free]
        mixing = linalg.block_diag(*[mixing] * len(hazard.strata))
    return Block(f"{hazard.slug}_baseline", design.at(hazard, "baseline"), free, mixing)


def _times_at_risk(hazard: HazardDesign, cohort: Cohort) -> np.ndarray:
    """The total of each subject who is ever in a state that the hazard leaves."""
    episodes = cohort.episodes.take(cohort.episodes.is_in(hazard.leaves))
    return np.add.reduceat(episodes.stop - episodes.start, np.flatnonzero(episodes.is_first()))


def _refuse_unused(hazard: HazardDesign, priors: Mapping[str, Any], given: list[Any]) -> None:
    baseline, whose = hazard.spec.baseline, f"The baseline of {hazard.spec.cause!r}"
    displaced = any(given) if _is_local(hazard) else given[0] is not None
    if displaced and (clash := {"level", "smoothing"} & set(priors)):
        raise SpecError(
            f"{whose} takes independent priors on its terms or a prior on {some(sorted(clash))}, "
            "not both."
        )
    if "smoothing" in priors and baseline.penalty() is None:
        raise SpecError(f"{whose} has nothing to smooth, so it takes no prior on 'smoothing'.")
    if displaced and isinstance(baseline, Piecewise) and baseline.penalty() is not None:
        raise SpecError(f"{whose} takes independent priors on its rates or smooth=True, not both.")


def _is_local(hazard: HazardDesign) -> bool:
    """Whether each coefficient is the log hazard around some time."""
    return hazard.spec.baseline.size() > 1 and bool(hazard.spec.baseline.level().all())


def _given(hazard: HazardDesign, priors: Mapping[str, Any]) -> list[tuple[Prior, str] | None]:
    """The user's prior for each term, and the link through which it acts."""
    baseline = hazard.spec.baseline
    names, links = baseline.names(), baseline.links()
    given: list[Any] = [None] * len(names)
    rates = [j for j, link in enumerate(links) if link == "rate"]
    for key in {key_name(key) for key in priors} & set(baseline.valid_priors()) - {
        "level",
        "smoothing",
    }:
        terms = rates if key in ("rate", "log_rate") else range(len(names))
        terms = [names.index(key)] if key in names and key != "rate" else terms
        for j, prior in zip(terms, pick(priors, key, [names[j] for j in terms]), strict=True):
            if prior is None:
                continue
            if given[j] is not None or not isinstance(prior, Prior):
                raise SpecError(f"The baseline term {names[j]!r} takes exactly one Prior.")
            flat_rate = links[j] == "rate" and prior.distribution == "Flat"
            given[j] = prior, "identity" if key == "log_rate" or flat_rate else links[j]
    return given


def _local(
    hazard: HazardDesign,
    events: np.ndarray,
    follow_up: np.ndarray,
    level: Free,
    priors: Any,
    independent: bool,
) -> tuple[list[Free], np.ndarray]:
    basis = hazard.spec.baseline.dense_basis(events)
    size, penalty = basis.shape[1], hazard.spec.baseline.penalty()
    if independent:
        return [replace(level, label=name) for name in hazard.spec.baseline.names()], np.eye(size)
    if penalty is None:
        directions, sds = smooth_coordinates(basis, np.eye(size) - 1 / size)
        pieces = [
            Free("terms", normal(0, WEAK * sd), sd, stated=f"Normal(level, {WEAK})")
            for sd in sds[1:]
        ]
        return [level, *pieces], directions
    directions, sds = smooth_coordinates(basis, penalty)
    scale = Scale(f"{hazard.slug}_smoothing", only_prior(priors, "smoothing", smoothing_prior(1)))
    curves = hazard.spec.baseline.dense_basis(follow_up) @ directions
    return smooth_free("", level, curves, sds, scale, 1.0), directions


def _parametric(
    hazard: HazardDesign, events: np.ndarray, follow_up: np.ndarray, level: Free, given: list[Any]
) -> tuple[list[Free], np.ndarray]:
    baseline = hazard.spec.baseline
    if baseline.penalty() is not None:
        raise SpecError(f"{type(baseline).__name__} has a penalty, so its rows must sum to one.")

    def terms(time: np.ndarray) -> np.ndarray:
        return baseline.dense_basis(time)[:, 1:]

    if problems := rank_problems(terms(follow_up), baseline.names()[1:]):
        raise SpecError(f"Over this follow-up, in {baseline!r}: {' '.join(problems)}")
    free, centring = [level], np.eye(baseline.size())
    spreads = spreads_over_time(terms, follow_up, events)
    for name, link, spread in zip(baseline.names()[1:], baseline.links()[1:], spreads, strict=True):
        if link == "shape":
            # The shape multiplies log t, which hardly varies when time zero is far away.
            spread = min(float(spread), 1.0)
            prior = Prior("Gamma", alpha=1.5, beta=0.5 * spread)
            free.append(Free(name, prior, 0.3 / spread, link=link))
        else:
            free.append(Free(name, normal(0, WEAK / spread), 1 / spread))
    if given[0] is None:
        centring[0] = baseline.dense_basis(events).mean(axis=0)
    return free, np.linalg.inv(centring)


def _refuse_flat(hazard: HazardDesign, given: list[Any], event_times: np.ndarray) -> None:
    baseline = hazard.spec.baseline
    informed = baseline.dense_basis(event_times).any(axis=0)
    flat = np.array([item is not None and item[0].distribution == "Flat" for item in given])
    if (flat & ~informed).any():
        raise SpecError(
            f"A flat prior leaves the baseline of {hazard.spec.cause!r} improper: no event of known "
            f"cause falls in {some(np.array(baseline.names())[flat & ~informed])}. Use fewer "
            "pieces or a proper prior."
        )
