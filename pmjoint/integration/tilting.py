"""Few nodes for the effects, with their error put back as a quadratic in the parameters.

Where the posterior is narrow, a coarse rule's total error is a smooth function of parameters that
barely move. It is measured once, against a fine lattice, and the result is tested at other points.
"""

from functools import cache

import numpy as np

from pmjoint.integration.totals import Totals, Trial, are_small, lattice_level
from pmjoint.kernel.calls import gradient
from pmjoint.kernel.cost import work
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import BARE, DENSE, FAINT, LATTICE, Plan, Tilt
from pmjoint.parallel import each
from pmjoint.quadrature.effects import MOST_DENSE, MOST_GRIDDED

# The SD over the posterior of the error that is left, and of one that reweighting can take out.
_MOST_BIAS, _MOST_REWEIGHTED_BIAS = 0.025, 0.2
_REWEIGHTING_COST = 0.25  # of a run under the fine rule
_MOST_CURVED_BIAS = 0.5  # a quadratic will not take out more
# The posterior's own curvature is −1. Where that flattens, a large positive one raises a false mode.
_LEAST_CURVATURE, _MOST_CURVATURE = 0.002, 0.25
_SAFE_SHARE = 0.05  # of the fall in log density to a far point: an error that makes no false mode
_TYPICAL_SUBJECTS = 1_500  # who stand for all, in what is a sum of like terms
_STEP = 0.1  # posterior SDs


def tilted_plan(
    likelihood: Likelihood,
    sited: Plan,
    centre: np.ndarray,
    root: np.ndarray,
    trial: Trial,
    may_reweight: bool,
) -> Plan | None:
    """The cheapest that is accurate, if any. ``root`` is a square root of the posterior covariance.

    With ``may_reweight`` it may leave an error, if reweighting the draws costs less than avoiding it.
    The likelihood must have no added terms.
    """
    totals = typical = Totals(likelihood, sited, trial.all_points)
    if len(units := likelihood.evenly(_TYPICAL_SUBJECTS)) < likelihood.units.count:
        typical = Totals(likelihood.part(units), sited.take(units), trial.all_points)
    share = len(units) / likelihood.units.count
    # An error that all points share is harmless here.
    lenient = Trial(trial.points, trial.far_points, np.inf, trial.most_bias * share)
    is_dense = MOST_GRIDDED < likelihood.design.n_effects <= MOST_DENSE
    fine, is_accurate = lattice_level(typical, lenient, first=DENSE if is_dense else LATTICE)
    if not is_accurate:
        return None

    @cache
    def slope(level: int) -> np.ndarray:
        return gradient(totals.program(level), centre)[1]

    @cache
    def hessian(level: int) -> np.ndarray:
        points = [centre, *(centre + _STEP * root.T)]
        program = typical.program(level)
        first, *slopes = each(lambda point: gradient(program, point)[1], points)
        return (np.array(slopes) - first) @ root / _STEP / share

    n_near, moves = len(trial.points), totals.points - centre
    depths = np.abs(totals.at(fine)[:n_near].max() - totals.at(fine)[n_near:])

    def bias(errors: np.ndarray) -> float:
        near, far = np.split(errors, [n_near])
        is_safe = are_small((far - near.mean()) / np.maximum(_SAFE_SHARE * depths, 1))
        return float(near.std(ddof=1)) if is_safe else np.inf

    fine_work = work(typical.program(fine))
    best, least_work = None, np.inf
    for level in _cheap_levels(likelihood, fine):
        if (own_work := work(typical.program(level))) >= least_work:
            break
        errors = totals.at(fine) - totals.at(level)
        tilt = Tilt(fine, centre, np.zeros(len(centre)), np.empty((0, len(centre))), np.empty(0))
        # A needless slope could only do harm, where the posterior reaches further than was thought.
        if not bias(errors) <= _MOST_BIAS / 2:
            tilt = tilt._replace(slope=slope(fine) - slope(level))
            errors -= moves @ tilt.slope
        if _MOST_BIAS < bias(errors) < _MOST_CURVED_BIAS:
            curved = _curved(tilt, hessian(fine) - hessian(level), root)
            left = errors - (moves @ curved.directions.T) ** 2 @ curved.curvatures / 2
            if bias(left) < bias(errors) and curved.curvatures.max(initial=0) < _MOST_CURVATURE:
                tilt, errors = curved, left
        tilt = tilt._replace(bias=bias(errors))
        if tilt.bias <= _MOST_BIAS:
            return sited.at(level)._replace(tilt=tilt)
        own_work += _REWEIGHTING_COST * fine_work
        is_cheaper = own_work < min(least_work, fine_work)
        # The smallest rules' errors grow fast in the tails, where reweighting would fail.
        is_mendable = may_reweight and level > LATTICE and tilt.bias <= _MOST_REWEIGHTED_BIAS
        if is_cheaper and is_mendable:
            best, least_work = sited.at(level)._replace(tilt=tilt), own_work
    return best


def _cheap_levels(likelihood: Likelihood, fine_level: int) -> list[int]:
    design = likelihood.design
    is_gridded = design.n_effects <= MOST_GRIDDED
    levels = [0, *range(LATTICE, fine_level)] if is_gridded else [0, 1]
    # Without sites, the nodes would ignore any marker that is not normal.
    is_normal = design.is_gaussian
    if is_normal and is_gridded and all(hazard.is_constant for hazard in design.hazards):
        return [FAINT]  # if that fails, each unit's own rule is cheaper than a finer one for all
    return [FAINT if is_gridded else BARE, *levels] if is_normal else levels


def _curved(tilt: Tilt, hessian: np.ndarray, root: np.ndarray) -> Tilt:
    """``hessian`` is the error's, along the columns of ``root``."""
    curvatures, vectors = np.linalg.eigh(np.nan_to_num(hessian + hessian.T) / 2)
    kept = np.abs(curvatures) > _LEAST_CURVATURE
    # Parameters differ vastly in size, which would cost the inverse its precision.
    sds = np.linalg.norm(root, axis=1)
    scales = np.divide(1, sds, out=np.zeros(len(sds)), where=sds > 0)
    directions = vectors[:, kept].T @ np.linalg.pinv(root * scales[:, None]) * scales
    return tilt._replace(directions=directions, curvatures=curvatures[kept])
