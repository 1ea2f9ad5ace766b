"""Take a small quadrature error out of a run's draws, which is cheaper than running again.

Each draw is weighed by its density under accurate rules, over that under the run's own.
"""

import numpy as np

from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.plan import Plan
from pmjoint.sampling.nuts import Run

MOST_BIAS = 0.5
"""The SD of log weights up to which draws are reweighted. It costs a fifth of their worth."""
_MOST_SHARE = 0.005  # of the weight: a heavier draw hints at a region that the run avoided


def log_weights(
    likelihood: Likelihood, used: Plan, accurate: Plan, points: np.ndarray
) -> np.ndarray:
    """``points`` is (chain, draw, parameter)."""
    flat = points.reshape(-1, points.shape[-1])
    change = likelihood.totals(accurate, flat) - likelihood.totals(used, flat)
    return change.reshape(points.shape[:2])


def resampled(run: Run, log_weights: np.ndarray, rng: np.random.Generator) -> Run | None:
    """Each chain's draws in proportion to their weights, or None if a few weigh too much.

    The draws stay in order, so R-hat and the effective sample size allow for the repeats.
    """
    weights = np.exp(log_weights - log_weights.max())
    if not weights.max() <= _MOST_SHARE * weights.sum():
        return None
    n_chains, n_draws = weights.shape
    shares = np.cumsum(weights, axis=1) / weights.sum(axis=1, keepdims=True)
    marks = (np.arange(n_draws) + rng.uniform(size=(n_chains, 1))) / n_draws
    chosen = np.array([np.searchsorted(*pair) for pair in zip(shares, marks, strict=True)])
    at = np.arange(n_chains)[:, None], chosen.clip(max=n_draws - 1)
    stats = run.stats.map(lambda values: values.copy(data=values.to_numpy()[at]), keep_attrs=True)
    return run._replace(points=run.points[at], stats=stats)
