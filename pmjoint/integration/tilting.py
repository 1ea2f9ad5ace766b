"""Few nodes for the effects, with their error put back as a quadratic in the parameters.

Where the posterior is narrow, a coarse rule's total error is a smooth function of parameters that
barely move. It is measured once, against a lattice, and the result is tested at other points.
"""

from functools import cache

import numpy as np

from pmjoint.integration.totals import Totals, Trial, are_small, lattice_level
from pmjoint.kernel.likelihood import NONE, Likelihood, gradient
from pmjoint.kernel.translate import BARE, FAINT, LATTICE, Plan, Tilt
from pmjoint.parallel import each
from pmjoint.quadrature.effects import MOST_GRIDDED, n_lattices

_MOST_BIAS = 0.015  # the SD of the error that is left, over the posterior
_LEAST_CURVATURE = 0.002  # that is worth a direction; the posterior's own is 1
_MOST_CURVED_BIAS = 0.5  # a quadratic will not take out more
_SAFE_SHARE = 0.05  # of the fall in log density to a far point: an error that makes no false mode
_CURVED_SUBJECTS = 2_000
_STEP = 0.1  # posterior SDs


def tilted_plan(
    likelihood: Likelihood, sited: Plan, centre: np.ndarray, root: np.ndarray, trial: Trial
) -> Plan | None:
    """The cheapest that is accurate, if any. ``root`` is a square root of the posterior covariance."""
    totals = Totals(likelihood, sited, trial.all_points)
    fine_level, is_accurate = lattice_level(totals, trial._replace(tolerance=np.inf))
    if not is_accurate:
        return None
    # The slope takes only one gradient, so it can afford the finer rule that checked that one.
    finest_level = fine_level + (fine_level + 2 < LATTICE + n_lattices(likelihood.design.n_effects))
    offsets, moves = likelihood.unit_offsets(likelihood.offsets), totals.points - centre

    @cache
    def slope_at_centre(level: int) -> np.ndarray:
        return gradient(totals.program(level), centre, NONE, offsets)[1]

    @cache
    def hessian(level: int) -> np.ndarray:
        return _hessian(likelihood, sited.at(level), centre, root)

    exact, n_near = totals.at(finest_level), len(trial.points)
    depths = np.abs(exact[:n_near].max() - exact[n_near:])

    def holds(errors: np.ndarray) -> bool:
        near, far = np.split(errors, [n_near])
        is_safe = are_small((far - near.mean()) / np.maximum(_SAFE_SHARE * depths, 1))
        return bool(near.std(ddof=1) <= _MOST_BIAS) and is_safe

    for level in _cheap_levels(likelihood, fine_level):
        slope = slope_at_centre(finest_level) - slope_at_centre(level)
        errors = exact - totals.at(level) - moves @ slope
        tilt = Tilt(finest_level, centre, slope, np.empty((0, len(centre))), np.empty(0))
        if not holds(errors) and errors[:n_near].std() < _MOST_CURVED_BIAS:
            tilt = _curved(tilt, hessian(fine_level) - hessian(level), root)
            errors -= (moves @ tilt.directions.T) ** 2 @ tilt.curvatures / 2
        if holds(errors):
            return sited.at(level)._replace(tilt=tilt)
    return None


def _cheap_levels(likelihood: Likelihood, fine_level: int) -> list[int]:
    design = likelihood.design
    is_gridded = design.n_effects <= MOST_GRIDDED
    levels = [0, *range(LATTICE, fine_level)] if is_gridded else [0, 1]
    # Without sites, the nodes would ignore any marker that is not normal.
    is_normal = all(marker.is_gaussian for marker in design.markers)
    return [FAINT if is_gridded else BARE, *levels] if is_normal else levels


def _hessian(
    likelihood: Likelihood, plan: Plan, centre: np.ndarray, root: np.ndarray
) -> np.ndarray:
    """Along the columns of ``root``. It is a sum of like terms, so some subjects stand for all."""
    units = likelihood.evenly(_CURVED_SUBJECTS)
    some = likelihood.part(units)
    program, offsets = some.program(plan.take(units)), some.unit_offsets(some.offsets)
    points = [centre, *(centre + _STEP * root.T)]
    first, *slopes = each(lambda point: gradient(program, point, NONE, offsets)[1], points)
    return (np.array(slopes) - first) @ root / _STEP * likelihood.units.count / len(units)


def _curved(tilt: Tilt, hessian: np.ndarray, root: np.ndarray) -> Tilt:
    """``hessian`` is the error's, along the columns of ``root``."""
    curvatures, vectors = np.linalg.eigh(np.nan_to_num(hessian + hessian.T) / 2)
    kept = np.abs(curvatures) > _LEAST_CURVATURE
    # Parameters differ vastly in size, which would cost the inverse its precision.
    sds = np.linalg.norm(root, axis=1)
    scales = np.divide(1, sds, out=np.zeros(len(sds)), where=sds > 0)
    directions = vectors[:, kept].T @ np.linalg.pinv(root * scales[:, None]) * scales
    return tilt._replace(directions=directions, curvatures=curvatures[kept])
