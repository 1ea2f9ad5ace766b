"""Priors of the families' own parameters, and of the odds that a cause is masked."""

import numpy as np
from scipy import special

from pmjoint.components.priors import Prior, normal, pick
from pmjoint.design.cohort import Cohort
from pmjoint.design.markers import MarkerDesign
from pmjoint.design.model import Design
from pmjoint.errors import DataError, SpecError
from pmjoint.priors.blocks import WEAK, Block, Free


def family_blocks(design: Design, marker: MarkerDesign) -> list[Block]:
    priors, blocks = {**marker.spec.family.priors, **marker.spec.priors}, []
    for name, extra in marker.extras.items():
        labels, free = extra.labels or [marker.spec.name], []
        squared = pick(priors, "variance", labels) if name == "sigma" else [None] * len(labels)
        for label, given, on_variance in zip(
            labels, pick(priors, name, labels), squared, strict=True
        ):
            if given and on_variance:
                raise SpecError("Give a prior for 'sigma' or for 'variance', not both.")
            if not isinstance(prior := given or on_variance or extra.prior, Prior):
                raise SpecError(f"Shrinkage is for coefficients and associations, not {name!r}.")
            key, power = ("variance", 2) if on_variance else (name, 1)
            free.append(
                Free(f"{key}[{label}]", prior, 0.3, np.log(extra.start), "rate", power=power)
            )
        blocks.append(
            Block(f"{marker.slug}_{name}", design.at(marker, name), free, np.eye(len(free)))
        )
    return blocks


def masking_block(design: Design, cohort: Cohort) -> Block:
    """The log odds of being masked: a common level, plus the log of each cause's relative odds."""
    spec, sizes = design.spec, cohort.episodes.possible.sum(axis=1)
    if not (sizes > 1).any():
        raise DataError("The spec has masking odds, but no event in the data has an unknown cause.")
    crude = float(special.logit((sizes > 1).sum() / (sizes > 0).sum()))
    free = [Free("log odds, at relative odds of 1", normal(crude, WEAK), 1.0, crude)]
    columns, fixed = [np.ones(len(spec.causes))], np.zeros(len(spec.causes))
    for cause, odds in spec.masking.items():
        if isinstance(odds, Prior):
            free.append(
                Free(f"relative odds[{cause}]", odds, 0.2, np.log(odds.typical_size()), "rate")
            )
            columns.append(np.eye(len(spec.causes))[spec.cause_index(cause)])
        else:
            fixed[spec.cause_index(cause)] = np.log(odds)
    return Block(
        "masking_odds", design.slices["masking_odds"], free, np.column_stack(columns), fixed
    )
