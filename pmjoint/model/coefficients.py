"""Enter the free coordinates of a block of coefficients in the table of priors."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pmjoint.components.priors import Horseshoe, Prior, Shrinkage, half_normal, pick
from pmjoint.errors import SpecError
from pmjoint.model.common import CommonTerms
from pmjoint.model.quantities import Quantities, Shrinking
from pmjoint.pilot.setup import Setup
from pmjoint.priors.blocks import WEAK, Block, Free, Scale

_CLEARANCE = 2.5  # times an estimate
_FAR = 2.0  # prior SDs


class Line(NamedTuple):
    """A prior in words, and a quantity that it is about."""

    label: str
    text: str
    handle: int


class Requested(NamedTuple):
    """A block's handles, the handles of its estimated scales by name, and its priors in words."""

    handles: list[int]
    scales: dict[str, int]
    lines: list[Line]


def request_block(table: Quantities, setup: Setup, block: Block, common: CommonTerms) -> Requested:
    starts, information, pull = _estimates(setup, block)
    scales = _request_scales(table, block)
    handles, lines = [], {}
    for j, free in enumerate(block.free):
        prior, group = free.prior, _group(setup, block, j)
        if (handle := common.earlier(block, j)) is not None:
            text = "is common to the causes"
        elif isinstance(prior, Scale):
            shrinking = Shrinking(scales[prior], None, np.inf, information[j], pull[j])
            if isinstance(prior.prior, Horseshoe):
                owner, cauchy = table.rows[scales[prior]].group, Prior("HalfCauchy", beta=1)
                local = table.positive(owner, free.label, cauchy, 1.0, role="local")
                shrinking = shrinking._replace(local=local, slab=prior.prior.slab)
            handle = table.shrunken(group, free.label, free.unit, shrinking)
            text = f"~ Normal(0, {prior.name} × its unit), {prior.name} ~ {prior.prior}"
        else:
            handle, text = _request_plain(table, group, free, prior, starts[j])
            common.note(block, j, handle)
        handles.append(handle)
        lines[free.label] = Line(free.label, text, handle)
    table.join_tapered(handles)
    named = {table.rows[handle].group: handle for handle in scales.values()}
    return Requested(handles, named, list(lines.values()))


def _request_plain(
    table: Quantities, group: str, free: Free, prior: Prior, start: float
) -> tuple[int, str]:
    text = f"~ {free.stated or prior}"
    if (limit := _limit(free, start)) < np.inf:
        handle = table.tapered(group, free.label, prior, start, free.unit, limit)
        return handle, f"{text}, tapering off by ±{limit:.3g}"
    if free.link == "identity":
        return table.real(group, free.label, prior, start, free.unit), text
    start = np.exp(start) if free.link == "rate" else max(start + 1, 0.05)
    return table.positive(group, free.label, prior, start, free.power), text


def _limit(free: Free, estimate: float) -> float:
    """Never near the pilot's estimate, and none if the prior would not reach it anyway."""
    units = max(free.limit, _CLEARANCE * abs(estimate)) / free.unit
    # Rounding keeps the last digits of the pilot, which vary between machines, out of the prior.
    return round(units, 1) * free.unit if units < _FAR * WEAK else np.inf


def _group(setup: Setup, block: Block, index: int) -> str:
    """The posterior variable that a coordinate belongs to."""
    return next(name for name, at in setup.design.slices.items() if block.positions[index] in at)


def _request_scales(table: Quantities, block: Block) -> dict[Scale, int]:
    scales = list(dict.fromkeys(free.prior for free in block.free if isinstance(free.prior, Scale)))
    names, handles = [scale.name for scale in scales], {}
    for j, scale in enumerate(scales):
        prior = scale.prior
        if isinstance(prior, Horseshoe):
            prior = Prior("HalfStudentT", nu=3, sigma=prior.scale)
        elif isinstance(prior, Shrinkage):
            prior = half_normal(prior.scale)
        name = f"{scale.name}_{j + 1}" if scale.name in names[:j] else scale.name
        handles[scale] = table.positive(name, name, prior, prior.typical_size())
    return handles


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
    table: Quantities,
    group: str,
    role: str,
    priors: Mapping[str, Prior | Shrinkage],
    keys: tuple[str, str],
    labels: list[str],
    scales: np.ndarray,
    starts: np.ndarray,
) -> list[Line]:
    """SDs, half-normal by default. ``keys`` name the user's priors on an SD and on a variance."""
    lines = []
    given = zip(*(pick(priors, key, labels) for key in keys), strict=True)
    for label, (on_sd, on_variance), scale, start in zip(
        labels, given, scales, starts, strict=True
    ):
        if on_sd and on_variance:
            raise SpecError(f"Give a prior for {keys[0]!r} or for {keys[1]!r}, not both.")
        prior = on_sd or on_variance or half_normal(scale)
        if isinstance(prior, Shrinkage):
            raise SpecError(f"Shrinkage is for coefficients and associations, not {keys[0]!r}.")
        handle = table.positive(group, label, prior, start, 2 if on_variance else 1, role)
        lines.append(Line(f"{keys[bool(on_variance)]}[{label}]", f"~ {prior}", handle))
    return lines
