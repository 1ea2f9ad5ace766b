"""The two distributions that PyMC lacks: a subject's outcome, and an entrant's effects.

Both read the likelihood's vector, in which the parts that no hazard needs are zero.
"""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.raise_op import CheckAndRaise

from pmjoint.curves.draws import draw_events, drawing_grids
from pmjoint.curves.follow_up import censoring_like
from pmjoint.curves.outcomes import outcome_log_likelihood
from pmjoint.curves.survivors import effects_at_entry
from pmjoint.design.cohort import Cohort
from pmjoint.design.model import Design
from pmjoint.internals import CustomDistRV, logprob, support_point
from pmjoint.model.entry import Selection
from pmjoint.model.graphs import Tensor

_unchanged = CheckAndRaise(
    ValueError, "A joint model's outcomes cannot be swapped: build it again."
)


def outcomes_of(cohort: Cohort) -> np.ndarray:
    """A row for each subject: the exit time, then a 1 for each cause that may have acted."""
    return np.column_stack([cohort.exit, cohort.possible])


def random_variable(op: CustomDistRV, *inputs: Tensor | np.ndarray) -> Tensor:
    return op(*inputs, rng=pt.random.shared_rng(seed=None), return_next_rng=True)[1]


@dataclass(frozen=True, eq=False, repr=False)
class Outcomes:
    """The subjects whose outcomes are modelled, and the orders of the hazards' time grids."""

    design: Design
    cohort: Cohort
    orders: tuple[int, ...]


class Survival(CustomDistRV):
    """(vector, effects, offsets, outcomes) to a row like ``outcomes_of``'s for each subject."""

    name, dtype, signature = "survival", "float64", "(p),(q),(k),(m)->(m)"
    _print_name = ("Survival", "\\operatorname{Survival}")
    __props__ = (*CustomDistRV.__props__, "outcomes")

    def __init__(self, outcomes: Outcomes, **options: object) -> None:
        super().__init__(**options)
        self.outcomes = outcomes

    def rng_fn(self, rng: np.random.Generator, *inputs: np.ndarray) -> np.ndarray:
        design, cohort = self.outcomes.design, self.outcomes.cohort
        vector, effects, offsets = _one_cohort(cohort, *inputs[:3])
        drawn = draw_events(
            design, cohort, vector, effects, censoring_like(cohort, rng), rng, offsets
        )
        causes = np.arange(len(design.hazards))
        return np.column_stack([drawn.exit, drawn.cause[:, None] == causes])


class EntrantEffects(CustomDistRV):
    """(vector, Γ, offsets) to each subject's effects, given no event before their entry."""

    name, dtype, signature = "entrant_effects", "float64", "(p),(q,q),(k)->(q)"
    _print_name = ("MvNormalGivenEntry", "\\operatorname{MvNormalGivenEntry}")
    __props__ = (*CustomDistRV.__props__, "selection")

    def __init__(self, selection: Selection, **options: object) -> None:
        super().__init__(**options)
        self.selection = selection

    def rng_fn(self, rng: np.random.Generator, *inputs: np.ndarray) -> np.ndarray:
        design, cohort = self.selection.design, self.selection.cohort
        vector, factor, offsets = _one_cohort(cohort, *inputs[:3])
        vector = vector.copy()
        vector[design.slices["precision"]] = np.tril(np.linalg.inv(factor[0])).ravel()
        grids = drawing_grids(design, cohort.exit.max())
        return effects_at_entry(design, cohort, vector, grids, rng, offsets, may_be_absurd=True)


def _one_cohort(
    cohort: Cohort, vector: np.ndarray, other: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if vector.shape[:-1] != (1,) or offsets.shape[:-1] != (len(cohort),):
        raise ValueError(
            "A joint model draws for its own subjects. For others use pmjoint.simulate."
        )
    return vector[0], other, offsets


@logprob.register(Survival)
def _survival_logp(op: Survival, values: list[Tensor], *inputs: Tensor, **kwargs: object) -> Tensor:
    """The time nodes were placed for the recorded outcomes, so no others will do."""
    _, _, vector, effects, offsets, recorded = inputs
    design, cohort, orders = op.outcomes.design, op.outcomes.cohort, op.outcomes.orders
    logp = outcome_log_likelihood(design, cohort, orders, vector[0], effects, offsets)
    return _unchanged(logp, pt.all(pt.eq(values[0], recorded)))


@logprob.register(EntrantEffects)
def _entrant_logp(
    op: EntrantEffects, values: list[Tensor], *inputs: Tensor, **kwargs: object
) -> Tensor:
    (effects,), (_, _, vector, factor, offsets) = values, inputs
    everyone = pm.MvNormal.dist(np.zeros(op.selection.design.n_effects), chol=factor[0])
    ratio = op.selection.log_ratio(vector[0], factor[0], effects, offsets)
    return pm.logp(everyone, effects) + ratio


@support_point.register(EntrantEffects)
def _entrant_support_point(op: EntrantEffects, rv: Tensor, *inputs: Tensor) -> Tensor:
    return pt.zeros((len(op.selection.cohort), op.selection.design.n_effects))
