"""The model's free variables: which quantities each holds, and what it is called."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from pmjoint.design.model import Design
from pmjoint.design.reporting import dimension, reported_terms
from pmjoint.design.variables import reported, variable_labels
from pmjoint.model.quantities import Quantity
from pmjoint.model.requests import Requests

_TRANSFORMED = ("untapered", "squared", "partial", "z")


class Variate(NamedTuple):
    """A free variable. Its ``terms`` are None for a single number.

    One that ``is_reported`` is a parameter itself. The others are named after the one they make.
    """

    name: str
    handles: list[int]
    terms: list[str] | None
    is_reported: bool

    @property
    def dims(self) -> str | None:
        return dimension(self.name) if self.terms else None


def variates_of(design: Design, requests: Requests) -> list[Variate]:
    """One for each group, role and kind of distribution."""
    rows = requests.table.rows
    kinds: dict[tuple, list[int]] = {}
    for handle, row in enumerate(rows):
        is_horseshoe = row.shrinking is not None and row.shrinking.local is not None
        kind = row.group, row.role, row.prior.distribution, *sorted(row.prior.parameters)
        kinds.setdefault((*kind, is_horseshoe, handle in requests.stars), []).append(handle)
    terms = reported_terms(design) | dict.fromkeys(requests.scales)
    variates, used = [], Counter[str]()
    for handles in kinds.values():
        if name := _parameter(design, requests, handles):
            variates.append(Variate(name, handles, terms[name], True))
            continue
        name, labels = _name([rows[handle] for handle in handles], handles[0] in requests.stars)
        used[name] += 1
        name = name if used[name] == 1 else f"{name}_{used[name]}"
        variates.append(Variate(name, handles, labels, False))
    return variates


def _name(rows: list[Quantity], is_star: bool) -> tuple[str, list[str] | None]:
    group, label, role = rows[0][:3]
    if len(rows) == 1 and group.endswith("_baseline") and label.isidentifier():
        return f"{group}_{label}", None
    counts, seen, labels = Counter(row.label for row in rows), Counter[str](), []
    for row in rows:
        seen[row.label] += 1
        labels.append(row.label if counts[row.label] == 1 else f"{row.label} {seen[row.label]}")
    return f"{group}_star_{role}" if is_star else f"{group}_{role}", labels


def _parameter(design: Design, requests: Requests, handles: list[int]) -> str | None:
    """The reported variable whose values are exactly these variates, if there is one."""
    group, _, role = requests.table.rows[handles[0]][:3]
    if role in _TRANSFORMED:
        return None
    if group in requests.scales:
        return group if handles == [requests.scales[group]] else None
    if group == "effect_sd" and requests.covariance:
        sds = requests.covariance.sd_handles
        return group if sds is not None and sds.tolist() == handles else None
    for hazard, stars in zip(design.hazards, requests.stars, strict=True):
        effects = [effect for link in hazard.shared for effect in link.marker.effects]
        if group == f"{hazard.slug}_association" and stars[effects].tolist() == handles:
            return f"{group}_star"
    if group not in variable_labels(design) or len(design.slices[group]) != len(handles):
        return None
    at, values = design.slices[group], 0.5 + np.sqrt(np.arange(len(requests.table.rows)))
    part = (
        requests.plain[at] @ values + requests.logged[at] @ np.log(values) + requests.constant[at]
    )
    with np.errstate(all="ignore"):
        is_same = np.allclose(reported(design, group, part), values[handles], 1e-12, 0)
    return group if is_same else None
