"""How far the known events tell the causes apart."""

import itertools

from pmjoint.design.cohort import Cohort

_UNKNOWN_PER_KNOWN = 2  # with fewer, the known events' log-concave likelihood prevails


def confusable_pairs(cohort: Cohort) -> list[tuple[int, int]]:
    """The pairs of causes that few events tell apart."""
    is_known = cohort.possible.sum(axis=1) == 1
    known, hidden = cohort.possible[is_known].sum(axis=0), cohort.possible[~is_known].astype(int)
    together = hidden.T @ hidden
    pairs = itertools.combinations(range(len(known)), 2)
    return [(a, b) for a, b in pairs if together[a, b] > _UNKNOWN_PER_KNOWN * known[[a, b]].min()]
