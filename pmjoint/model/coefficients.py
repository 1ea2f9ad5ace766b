"""Ask the pool for the free coordinates of a block of coefficients."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pmjoint.components.priors import Horseshoe, Prior, Shrinkage, half_normal, pick
from pmjoint.errors import SpecError
from pmjoint.model.common import CommonTerms
from pmjoint.model.pool import Pool
from pmjoint.pilot.setup import Setup
from pmjoint.priors.blocks import WEAK, Block, Free, Scale

Lines = list[tuple[str, str]]

_CLEARANCE = 2.5  # times an estimate
_FAR = 2.0  # prior SDs


class Requested(NamedTuple):
    """A block's handles, the handles of its estimated scales by name, and its priors in words."""

    handles: list[int]
    scales: dict[str, int]
    lines: Lines


def request_block(pool: Pool, setup: Setup, block: Block, common: CommonTerms) -> Requested:
    starts, information, pull = _estimates(setup, block)
    handles, scales, lines = [], {}, {}
    for j, free in enumerate(block.free):
        prior, group = free.prior, _group(setup, block, j)
        if (earlier := common.earlier(block, j)) is not None:
            handles.append(earlier)
            lines[free.label] = "is common to the causes"
            continue
        if isinstance(prior, Scale):
            if prior not in scales:
                scales[prior] = _request_scale(pool, prior)
            scale: Any = scales[prior]
            if isinstance(prior.prior, Horseshoe):
                scale = (
                    scale,
                    pool.positive(prior.name, Prior("HalfCauchy", beta=1), 1.0),
                    prior.prior.slab,
                )
            handles.append(pool.shrunken(scale, free.unit, information[j], pull[j]))
            lines[free.label] = (
                f"~ Normal(0, {prior.name} × its unit), {prior.name} ~ {prior.prior}"
            )
            continue
        stated = free.stated or str(prior)
        if (limit := _limit(free, starts[j])) < np.inf:
            label = f"{group}[{free.label}]"
            handles.append(pool.tapered(group, label, prior, limit, starts[j], free.unit))
            stated += f", tapering off by ±{limit:g}"
        elif free.link == "identity":
            handles.append(pool.real(group, prior, starts[j], free.unit))
        else:
            start = np.exp(starts[j]) if free.link == "rate" else max(starts[j] + 1, 0.05)
            handles.append(pool.positive(group, prior, start, free.power))
        common.note(block, j, handles[-1])
        lines[free.label] = f"~ {stated}"
    names = [scale.name for scale in scales]
    names = [name + f"_{j + 1}" * (name in names[:j]) for j, name in enumerate(names)]
    return Requested(handles, dict(zip(names, scales.values(), strict=True)), list(lines.items()))


def _limit(free: Free, estimate: float) -> float:
    """Never near the pilot's estimate, and none if the prior would not reach it anyway."""
    limit = max(free.limit, _CLEARANCE * abs(estimate))
    return float(f"{limit:.2g}") if limit < _FAR * WEAK * free.unit else np.inf


def _group(setup: Setup, block: Block, index: int) -> str:
    """The posterior variable that a coordinate belongs to."""
    return next(name for name, at in setup.design.slices.items() if block.positions[index] in at)


def _request_scale(pool: Pool, scale: Scale) -> int:
    prior = scale.prior
    if isinstance(prior, Horseshoe):
        prior = Prior("HalfStudentT", nu=3, sigma=prior.scale)
    elif isinstance(prior, Shrinkage):
        prior = half_normal(prior.scale)
    return pool.positive(scale.name, prior, prior.typical_size())


def _estimates(setup: Setup, block: Block) -> list[np.ndarray]:
    """The pilot's estimates, moved to the coordinates that the priors are on."""
    pilot = setup.pilot
    starts, information, pull = (
        v[block.name].copy() for v in (pilot.free, pilot.information, pilot.pull)
    )
    for j in block.shapes_after_rates:
        starts[j - 1] -= np.log(max(starts[j] + 1, 0.05))
    for marker in setup.design.markers:
        at = [j for j, free in enumerate(block.free) if free.effect in marker.effects.tolist()]
        if at:
            rows = setup.pilot_cholesky[marker.effects]
            factor = np.linalg.cholesky(rows @ rows.T)
            starts[at] = factor.T @ starts[at]
            information[at] /= factor.diagonal() ** 2
            pull[at] = information[at] * starts[at]
    return [starts, information, pull]


def request_sds(
    pool: Pool,
    group: str,
    priors: Mapping[str, Any],
    keys: tuple[str, str],
    labels: list[str],
    scales: Any,
    starts: np.ndarray,
) -> tuple[list[int], Lines]:
    """SDs, half-normal by default. ``keys`` name the user's priors on an SD and on a variance."""
    handles, lines = [], []
    given = zip(*(pick(priors, key, labels) for key in keys), strict=True)
    for label, (on_sd, on_variance), scale, start in zip(
        labels, given, np.atleast_1d(scales), starts, strict=True
    ):
        if on_sd and on_variance:
            raise SpecError(f"Give a prior for {keys[0]!r} or for {keys[1]!r}, not both.")
        prior = on_sd or on_variance or half_normal(scale)
        if isinstance(prior, Shrinkage):
            raise SpecError(f"Shrinkage is for coefficients and associations, not {keys[0]!r}.")
        handles.append(pool.positive(group, prior, start, 2 if on_variance else 1))
        lines.append((f"{keys[bool(on_variance)]}[{label}]", f"~ {prior}"))
    return handles, lines
