"""The general route, which samples the model's own graph with the effects whitened.

Each subject's visits and outcome are replaced by a Gaussian stand-in, from the pilot fit. Joined to
the effects' prior at the present parameters, it gives b = mean + root × e with e nearly standard
normal. That is an exact change of variable, so a poor stand-in costs only time.
"""

from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt

from pmjoint.design.arrays import inner
from pmjoint.integration.modes import whitening
from pmjoint.kernel.plan import SAMPLED
from pmjoint.kernel.units import whole
from pmjoint.model.built import Inventory
from pmjoint.model.distributions import EntrantEffects
from pmjoint.model.graphs import Tensor
from pmjoint.model.likelihood import Planned, pilot_likelihood
from pmjoint.pilot.setup import Setup
from pmjoint.posterior.fit import Fit


def effects_from(
    whitened: Tensor,
    vector: Tensor,
    terms: Mapping[str, Tensor],
    setup: Setup,
    orders: tuple[int, ...],
) -> tuple[Tensor, Tensor]:
    """The effects (subject, effect), and the log Jacobian. ``terms`` are those the user added."""
    design, q, centre = setup.design, setup.design.n_effects, setup.pilot.parameters
    coefs = np.concatenate([design.at(marker, "coef") for marker in design.markers])
    information, pull, slopes = _stand_ins(setup, orders, coefs)
    pull = pull + inner(slopes, vector[coefs] - centre[coefs])
    for marker in design.markers:
        if (added := terms.get(f"{marker.slug}_added")) is not None:
            pull -= information[:, :, marker.first_effect] * added[:, None]
    inverse = vector[design.slices["precision"].reshape(q, q)]
    prior = (inverse[:, :, None] * inverse[:, None, :]).sum(axis=0)
    precision = [[information[:, i, j] + prior[i, j] for j in range(i + 1)] for i in range(q)]
    return _draw(precision, [pull[:, i] for i in range(q)], whitened)


def _stand_ins(
    setup: Setup, orders: tuple[int, ...], coefs: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each subject's precision and linear term in b, and that term's slope in the ``coefs``."""
    design, centre = setup.design, setup.pilot.parameters
    likelihood, plan = pilot_likelihood(setup, orders)
    program = likelihood.program(plan)
    mean, root = whitening(likelihood, program, centre)
    precision = np.linalg.inv(root).swapaxes(1, 2) @ np.linalg.inv(root)
    inverse = centre[design.slices["precision"]].reshape(design.n_effects, -1)
    steps = np.linalg.norm(setup.pilot.root, axis=1)
    moves = [
        (whitening(likelihood, program, centre + step * unit).mean - mean) / step
        for step, unit in zip(steps[coefs], np.eye(len(centre))[coefs], strict=True)
    ]
    pull = (precision @ mean[..., None])[..., 0]
    return precision - inverse.T @ inverse, pull, precision @ np.stack(moves, axis=-1)


def _draw(
    precision: list[list[Tensor]], pull: list[Tensor], noise: Tensor
) -> tuple[Tensor, Tensor]:
    """Gaussian elimination, entry by entry. A LAPACK call for each subject would be far slower.

    ``precision`` holds the lower triangle, and is overwritten.
    """
    q = len(pull)
    for last in reversed(range(q)):
        for i in range(last):
            share = precision[last][i] / precision[last][last]
            pull[i] -= share * pull[last]
            for j in range(i + 1):
                precision[i][j] -= share * precision[last][j]
    effects: list[Tensor] = []
    for i in range(q):
        own = precision[i][i]
        given = sum(precision[i][j] * effects[j] for j in range(i))
        effects.append((pull[i] - given) / own + noise[:, i] / pt.sqrt(own))
    log_jacobian = -sum(pt.log(precision[i][i]).sum() for i in range(q)) / 2
    return pt.stack(effects, axis=1), log_jacobian


def as_sampled(planned: Planned) -> Planned:
    """The kernel's plan that is most like this route, bar the chances of reaching entry."""
    design, cohort = planned.likelihood[:2]
    likelihood = planned.likelihood._replace(units=whole(design, cohort))
    sites = planned.plan.take(np.arange(len(cohort))).sites
    return Planned(likelihood, likelihood.plan(planned.plan.accurate_orders, SAMPLED, sites), False)


def entry_bias(inventory: Inventory, fit: Fit, draws: np.ndarray) -> float:
    """Like ``quadrature_bias``, for the model's own rule for the chances of reaching entry."""
    for variable in inventory.likelihood:
        if isinstance(variable.owner.op, EntrantEffects):
            selection, typical = variable.owner.op.selection, fit.typical_offsets
            offsets = typical if typical.size else None
            errors = selection.errors(draws, selection.level, offsets)
            return float(errors.sum(axis=1).std(ddof=1))
    return 0.0
