"""The label of each parameter in a table, such as ``death_coef[age]``."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from pmjoint.design.model import Design

_OURS = re.compile(
    r"coef|sigma|nu|shape|precision|gaps|baseline|association(_star)?"
    r"|(association_\d+_|population_)?smoothing|(coef_)?(ridge|horseshoe)(_\d+)?"
)


def owner(design: Design, name: str) -> str:
    """The slug of the marker or cause that a variable belongs to, if any."""
    slugs = [slug for slug in design.slugs if _OURS.fullmatch(name.removeprefix(f"{slug}_"))]
    return max((slug for slug in slugs if name.startswith(f"{slug}_")), key=len, default="")


def original(design: Design, slug: str) -> str:
    """The user's label, unless a marker and a cause share it and need their slugs to differ."""
    labels = [*(marker.name for marker in design.spec.markers), *design.spec.causes]
    label = labels[design.slugs.index(slug)]
    return label if labels.count(label) == 1 else slug


def labelled(
    design: Design, name: str, values: np.ndarray, terms: Sequence[Any]
) -> dict[str, np.ndarray]:
    """A variable's elements by label. ``terms`` names the positions on each of its last axes."""
    slug, elements = owner(design, name), {}
    stem = original(design, slug) + name.removeprefix(slug) if slug else name
    for index in np.ndindex(*map(len, terms)):
        inside = ", ".join(str(term[j]) for term, j in zip(terms, index, strict=True))
        elements[stem + f"[{inside}]" * bool(index)] = values[..., *index]
    return elements
