"""Rules for the effects when the data leave an association loose.

Sites that suit one value of it then put the nodes far off at another. So these sites ignore the
hazards, and a dense lattice follows them instead.
"""

import numpy as np

from pmjoint.integration.modes import heavy_markers
from pmjoint.integration.planning import thrifty_orders
from pmjoint.integration.totals import Totals
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import DENSE, Plan, ladder

_ROUGH_LEVELS = {1: DENSE + 4, 2: DENSE}  # by the number of effects: about 60 nodes


def suits(likelihood: Likelihood) -> bool:
    design = likelihood.design
    is_read = any(len(hazard.columns) for hazard in design.hazards)
    return is_read and design.n_effects in _ROUGH_LEVELS and not heavy_markers(design)


def rough_plan(likelihood: Likelihood, orders: tuple[int, ...], centre: np.ndarray) -> Plan:
    """A coarse lattice, which is enough to find the posterior's shape."""
    design, unlinked = likelihood.design, centre.copy()
    for hazard in design.hazards:
        unlinked[design.at(hazard, "association")] = 0
    return likelihood.sited(orders, unlinked, _ROUGH_LEVELS[design.n_effects])


def loose_plan(
    likelihood: Likelihood,
    orders: tuple[int, ...],
    centre: np.ndarray,
    draws: np.ndarray,
    most_bias: float,
) -> Plan | None:
    """The coarsest rules whose error has an SD of ``most_bias`` over the draws, if any has."""
    plan = rough_plan(likelihood, thrifty_orders(likelihood, orders, centre, draws), centre)
    for sign in np.unique(likelihood.units.sign):
        units = np.flatnonzero(likelihood.units.sign == sign)
        level = _coarsest(likelihood.take(units), plan.take(units), draws, most_bias)
        if level is None:
            return None
        plan.levels[units] = level
    return plan._replace(coarsened_from=orders)


def _coarsest(
    likelihood: Likelihood, plan: Plan, draws: np.ndarray, most_bias: float
) -> int | None:
    totals = Totals(likelihood, plan, draws)
    levels = ladder(likelihood.design.n_effects, DENSE)[:-1]
    return next((j for j in levels if np.std(totals.at(j) - totals.at(j + 1)) <= most_bias), None)
